"""The same model under other producers' names loads. Under unknown names, the refusal shows what is there instead."""

import json

import pytest
from checkpoints import Tensor, assert_refused, assert_right, check, messages, scores, write_tensors
from serving import CHECKPOINTS

LAYER = "model.layers.0."
INDEX = "model.safetensors.index.json"
ONE = Tensor.of("F32", [1], [1])


def cut(tensor: Tensor, count: int) -> list[Tensor]:
    """Into equal parts along the first axis."""
    size = len(tensor.data) // count
    shape = [tensor.shape[0] // count, *tensor.shape[1:]]
    return [Tensor(tensor.dtype, shape, tensor.data[n * size :][:size]) for n in range(count)]


def joined(tensors: list[Tensor]) -> Tensor:
    shape = [sum(tensor.shape[0] if tensor.shape else 1 for tensor in tensors), *tensors[0].shape[1:]]
    return Tensor(tensors[0].dtype, shape, b"".join(tensor.data for tensor in tensors))


@pytest.mark.parametrize(
    ("name", "pattern", "spelling"),
    [
        ("plain-gemma4-moe", r"\.experts\.", ".moe."),
        ("autoround-gptq-gemma4-moe", r"\.experts\.", ".moe.experts."),
        ("gptoss-mxfp4", r"\.router\.", ".router.linear."),
        ("plain-glm4-moe", "shared_experts", "shared_expert"),
        ("plain-qwen3-moe", r"experts\.(\d+)\.(\w+)", r"experts.\2.\1"),
        ("ct-fp8-block", "weight_scale", "weight_scale_inv"),
        ("modelopt-fp8", "weight_scale", "weight_scale_inv"),
        ("quark-int4-order", "weight_(scale|zero_point)", r"weight_quantizer.\1"),
        ("quark-fp8", "(input|weight)_scale", r"\1_quantizer.scale"),
        ("modelopt-nvfp4-awq", "pre_quant_scale", "input_quantizer._pre_quant_scale"),
        ("ct-mxfp4", "weight_packed", "weight"),
        ("bnb-nf4", r"weight\.(\w+).*", r"weight_\1"),
    ],
)
def test_another_name_for_a_tensor(copy, name, pattern, spelling):
    assert_right(copy(name).rename(pattern, spelling).save())


def test_lists_of_fused_experts(copy):
    checkpoint = copy("plain-gemma4-moe")
    for stack in checkpoint.named(r"\.experts\."):
        for n, expert in enumerate(cut(checkpoint.tensors.pop(stack), 4)):
            checkpoint.tensors[f"{stack}s.{n}.weight"] = Tensor(expert.dtype, expert.shape[1:], expert.data)
    assert_right(checkpoint.save())


def test_a_global_scale_keeps_its_direction_under_another_label(copy):
    checkpoint = copy("ct-nvfp4-moe")
    checkpoint.config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "W4A8_NVFP4_FP8"}
    assert_right(checkpoint.save())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("awq-three-groups", {"quant_method": "awq_marlin"}),
        ("awq-three-groups", {"quant_method": "moe_wna16"}),
        ("gptq-v2-asym", {"quant_method": "gptq_marlin"}),
        ("gptq-v2-asym", {"quant_method": "moe_wna16"}),
        ("gptoss-mxfp4", {"quant_method": "gpt_oss_mxfp4"}),
        ("autoround-mixed-experts", {"packing_format": None, "backend": "auto_round:gptq:exllamav2"}),
        ("autoround-mixed-experts", {"packing_format": None, "backend": "gptq:tritonv2"}),
        ("autoround-mixed-experts", {"packing_format": None, "backend": "auto"}),
        ("autoround-asym-native", {"packing_format": None, "backend": "auto_round:exllamav2"}),
    ],
)
def test_a_method_named_after_a_kernel(copy, name, settings):
    checkpoint = copy(name).without_side_files()
    checkpoint.quantization.update(settings)
    assert_right(checkpoint.save())


def test_what_calibration_leaves_behind(copy):
    checkpoint = copy("modelopt-nvfp4")
    for name in ("weight_quantizer._amax", "input_observer.max_val", "act_max", "k_bias"):
        checkpoint.tensors[LAYER + "self_attn.k_proj." + name] = ONE
    assert_right(checkpoint.save())
    notes = messages(check(checkpoint.folder)["notes"])
    assert "calibration left behind (3 tensors" in notes
    assert "k_proj.k_bias" in notes


@pytest.mark.parametrize("name", ["fp8-tensor", "ct-nvfp4-moe"])
def test_a_scale_for_each_part_of_a_fused_tensor(copy, name):
    checkpoint = copy(name)
    for fused, parts in {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}.items():
        for first in checkpoint.named(rf"\.{parts[0]}\."):
            tensors = [checkpoint.tensors.pop(first.replace(parts[0], part)) for part in parts]
            checkpoint.tensors[first.replace(parts[0], fused)] = joined(tensors)
    assert_right(checkpoint.save(), "-tp", "2")


def test_a_scale_for_each_half_of_each_stacked_expert(copy):
    checkpoint = copy("modelopt-nvfp4")
    for first in checkpoint.named(r"experts\.0\.gate_proj"):
        at, suffix = first.split("0.gate_proj.")
        names = [f"{at}{n}.{part}_proj.{suffix}" for n in range(4) for part in ("gate", "up")]
        stack = joined([checkpoint.tensors.pop(name) for name in names])
        stack.shape[:1] = [4, stack.shape[0] // 4]
        checkpoint.tensors[f"{at}gate_up_proj_{suffix}"] = stack
    assert_right(checkpoint.save())


@pytest.mark.parametrize(
    ("pattern", "spelling", "expected", "nearest"),
    [
        (r"mlp\.up_proj", "mlp.fc_up", "mlp.up_proj is missing", "mlp.fc_up."),
        (r"o_proj\.weight_scale", "o_proj.w_scale", "o_proj.weight_scale is missing", "self_attn.o_proj.w_scale."),
        ("input_layernorm", "ln_1", "input_layernorm.weight is missing", "ln_1.weight."),
    ],
)
def test_an_unknown_name_is_shown_beside_the_expected_one(copy, pattern, spelling, expected, nearest):
    problems = messages(check(copy("fp8-tensor").rename(pattern, spelling).save())["problems"])
    assert expected in problems
    assert f"nearest stored name is {LAYER}{nearest}" in problems
    assert "incomplete" not in problems


def test_numbered_shards_show_an_incomplete_download_without_an_index(copy):
    folder = copy("plain-llama").folder
    (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    assert_refused(folder, "model-00002-of-00002.safetensors is missing", "incomplete")


@pytest.mark.parametrize("patch", ["a.safetensors", "z.safetensors"])
def test_the_index_chooses_between_two_copies(copy, patch):
    checkpoint = copy("plain-llama")
    name = "model.norm.weight"
    right = checkpoint.tensors[name]
    folder = checkpoint.change(name, lambda norm: norm.map(lambda _: 0)).save()
    write_tensors(folder / patch, {name: right})
    shards = dict.fromkeys(checkpoint.tensors, "model.safetensors") | {name: patch}
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}))
    assert_right(folder)
    assert f"stored twice, in {patch} and" in messages(check(folder)["notes"])


@pytest.mark.parametrize("key", ["text_config", "llm_config"])
def test_an_unknown_wrapper_around_a_served_family(copy, key):
    checkpoint = copy("plain-qwen2").rename("^", "language_model.")
    checkpoint.config = {"model_type": "seer", key: checkpoint.config}
    checkpoint.tensors |= {f"eye.layers.{n}.weight": ONE for n in range(100)} | {"mlp1.weight": ONE}
    assert_right(checkpoint.save())
    assert "outside its language model" in messages(check(checkpoint.folder)["notes"])
    checkpoint.tensors[f"language_model.{LAYER}cross_attn.weight"] = ONE
    assert_refused(checkpoint.save(), "cross_attn", "'seer' wrapper")


def test_a_wrapper_that_leaves_out_its_language_models_defaults(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llava", "text_config": {"model_type": "llama"}}))
    report = check(tmp_path, "--load-format", "dummy")
    assert "config.json" not in messages(report["problems"])
    assert report["parameters"] == 6_738_149_376  # in the matrices of Llama 2 7B


@pytest.mark.parametrize(
    ("files", "fragment"),
    [(["model-Q4_K_M.gguf"], "GGUF"), (["params.json", "consolidated.safetensors"], "Mistral's own layout")],
)
def test_another_layout_is_the_only_problem(tmp_path, files, fragment):
    for name in files:
        (tmp_path / name).touch()
    assert_refused(tmp_path, fragment)
    assert len(check(tmp_path)["problems"]) == 1


@pytest.mark.parametrize("recorded", ["nowhere", "in a list", "by compressed-tensors"])
def test_layers_that_kept_different_numbers_of_experts(copy, recorded):
    pruned, twin = copy("plain-glm4-moe"), copy("plain-glm4-moe")
    for layer, kept in {1: 5, 2: 7}.items():
        at = f"model.layers.{layer}.mlp."
        pruned.drop(rf"{at}experts\.[{kept}-7]\.").change(rf"{at}gate\.", lambda rows, n=kept: joined(cut(rows, 8)[:n]))
        # Each expert's score is its own sigmoid, so a bias that keeps it from being chosen is as good as pruning.
        bias = at + "gate.e_score_correction_bias"
        twin.tensors[bias] = Tensor.of("BF16", [8], twin.tensors[bias].values()[:kept] + [-100] * (8 - kept))
    if recorded == "in a list":
        pruned.config["n_routed_experts"] = [None, 5, 7]
    if recorded == "by compressed-tensors":
        sparsity = {"method": "prune", "num_experts": [None, 5, 7]}
        pruned.config["quantization_config"] = {"quant_method": "compressed-tensors", "moe_sparsity_config": sparsity}
    expected = scores(twin.save())
    assert expected != pytest.approx(scores(CHECKPOINTS / "plain-glm4-moe"), abs=0.01)
    for flags in ([], ["-tp", "2", "--enable-expert-parallel"]):
        assert scores(pruned.save(), *flags) == pytest.approx(expected, abs=1e-3)
    assert "layer 1 was pruned" in messages(check(pruned.folder)["notes"])


def test_pruned_stacks_of_experts(copy):
    checkpoint = copy("plain-gemma4-moe")
    checkpoint.change(r"\.experts\.|router\.(proj|per_expert)", lambda stack: joined(cut(stack, 4)[:3]))
    stale = scores(checkpoint.save())
    checkpoint.config["text_config"]["num_experts"] = 3
    assert scores(checkpoint.save()) == stale


def test_an_expert_that_the_router_still_has_is_needed(copy):
    assert_refused(copy("plain-glm4-moe").drop(r"experts\.7\.").save(), "experts.7.gate_proj is missing")
