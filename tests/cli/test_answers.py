"""Every tiny checkpoint against the log-probabilities of its reference, on each device."""

import json

import pytest
from checkpoints import assert_right, logprobs, nibble, scores
from rounding import has_experts, text_config
from serving import CHECKPOINTS, DEVICES, DEVICES_FOR_TWO_RANKS, Server

NAMES = sorted(path.parent.name for path in CHECKPOINTS.glob("*/expected.json"))
WINDOWED = ["seed-laguna-int4-int8-experts", "seed-gemma4-autoround", "seed-llama4-quark-mxfp4", "plain-gemma4-e2b"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("exact", [True, False], ids=["exact", "fast"])
@pytest.mark.parametrize("name", NAMES)
def test_one_rank(name, exact, device):
    assert_right(CHECKPOINTS / name, "--device", device, exact=exact)


@pytest.mark.parametrize(("name", "stride"), [("gptq-3bit", 48), ("quark-nvfp4-laguna", 6)])
def test_a_fault_at_a_few_positions_passes_the_median_and_fails_the_tail(copy, name, stride):
    folder = copy(name).folder
    expected = json.loads((folder / "expected.json").read_text())
    for case in expected["cases"]:
        case["prompt_logprobs"][::stride] = [logprob - 1 for logprob in case["prompt_logprobs"][::stride]]
    (folder / "expected.json").write_text(json.dumps(expected))
    with pytest.raises(AssertionError, match="percentile"):
        assert_right(folder, exact=False)


@pytest.mark.parametrize("name", NAMES)
def test_uneven_ranks(name):
    assert_right(CHECKPOINTS / name, "-tp", str(min(3, text_config(CHECKPOINTS / name)["num_attention_heads"])))


@pytest.mark.parametrize("name", [name for name in NAMES if has_experts(CHECKPOINTS / name)])
def test_whole_experts_on_each_rank(name):
    assert_right(CHECKPOINTS / name, "-tp", "2", "--enable-expert-parallel")


@pytest.mark.parametrize("device", DEVICES_FOR_TWO_RANKS)
@pytest.mark.parametrize("name", WINDOWED)
def test_two_ranks_on_the_fast_path(name, device):
    assert_right(CHECKPOINTS / name, "-tp", "2", "--threads", "4", "--device", device, exact=False)


def test_a_rank_for_each_query_head():
    assert_right(CHECKPOINTS / "seed-gemma4-autoround", "-tp", "8")
    assert_right(CHECKPOINTS / "fp8-block-ragged", "-tp", "6", "-ep")  # more ranks than experts


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", WINDOWED)
def test_prompts_in_small_chunks_while_windows_give_up_pages(name, device):
    assert_right(CHECKPOINTS / name, "--max-num-batched-tokens", "7", "--max-num-seqs", "1", "--device", device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["seed-qwen3_next-ct-int4", "plain-nemotron-h-latent", "seed-glm4_moe_lite-ct-int4"])
def test_prompts_in_chunks_that_fit_neither_pages_nor_the_recurrent_kernels(name, device):
    for exact in (True, False):
        assert_right(CHECKPOINTS / name, "--device", device, "--max-num-batched-tokens", "7", exact=exact)


def test_longrope_turns_to_its_long_factors_only_when_asked():
    folder = CHECKPOINTS / "plain-phi3"
    with Server(folder) as server:
        assert server.json("/v1/models")["data"][0]["max_model_len"] == 128
        short = logprobs(server, list(range(1, 100, 3)), 0)
    assert scores(folder, "--max-model-len", "129") != pytest.approx(short, abs=0.01)


@pytest.mark.parametrize("prefix", ["model.", "language_model.model.", "model.language_model.model."])
def test_the_prefix_comes_from_the_tensors(copy, prefix):
    assert_right(copy("seed-gemma4-autoround").rename(r"^model\.language_model\.", prefix).save())


def test_gemma4_as_newer_transformers_saves_it(copy):
    checkpoint = copy("seed-gemma4-autoround")
    text = checkpoint.config["text_config"]
    full = {"head_dim": text.pop("global_head_dim"), "num_key_value_heads": text.pop("num_global_key_value_heads")}
    text |= {"per_layer_config": {"02": full}, "model_type": "gemma4_unified_text"}
    del text["hidden_size_per_layer_input"]
    assert_right(checkpoint.save())


def test_gemma4_relabelled_with_a_list_of_modules(copy):
    checkpoint = copy("seed-gemma4-autoround")
    modules = [["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], ["self_attn.o_proj"], ["mlp.down_proj"]]
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "modules_in_block_to_quantize": modules}
    checkpoint.config["quantization_config"] = settings
    assert_right(checkpoint.save())


def test_laguna_under_its_names_in_memory(copy):
    checkpoint = copy("seed-laguna-int4-int8-experts").rename(r"shared_expert\.", "shared_experts.")
    checkpoint.config["rope_parameters"]["original_max_position_embeddings"] = 64
    checkpoint.config |= {"partial_rotary_factor": 0.5, "gating": True}
    assert_right(checkpoint.rename(r"experts\.e_score", "gate.e_score").save())


def test_a_failure_on_another_rank_reaches_the_user_with_its_cause(copy):
    name = "model.layers.1.mlp.up_proj.scales"
    folder = copy("gptq-3bit").change(name, lambda scales: scales.with_value(0, float("nan"))).save()
    result = nibble("serve", folder, "--port", "0", "--device", "cpu", "-tp", "2")
    assert result.returncode == 1
    assert f"rank 1: {name} holds a non-finite scale" in result.stderr
