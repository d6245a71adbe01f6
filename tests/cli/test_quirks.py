"""Ways in which published checkpoints have broken other servers. Each loads right, or is refused by name.

Those that a tiny checkpoint shows as it stands (mixed siblings and experts, short groups, activation order, cuts
through a group, rotations, stacked and fused tensors) are in test_answers.py.
"""

import json
import math
import struct

import pytest
from checkpoints import Tensor, assert_refused, assert_right, check, messages, read_header, scores, write_header
from serving import CHECKPOINTS, Server

LAYER = "model.layers.0."


def quark_weights(**spec):
    return {"global_quant_config": {"weight": {"dtype": "fp8_e4m3"} | spec}}


def test_a_skip_list_in_other_names_is_only_a_note(copy):
    checkpoint = copy("seed-laguna-int4-int8-experts")
    checkpoint.quantization["ignore"] = ["language_model.lm_head", "re:.*qkv_proj", "re:.*shared_experts.*"]
    assert_right(checkpoint.save())
    assert "shared_expert.up_proj is stored as bf16" in messages(check(checkpoint.folder)["notes"])


def test_a_skip_list_entry_that_is_also_a_substring(copy):
    checkpoint = copy("fp8-block")
    checkpoint.quantization["modules_to_not_convert"] = ["mlp.gate", "lm_head*"]
    assert_right(checkpoint.save())


def test_ministral_with_its_rope_in_the_older_keys(copy):
    checkpoint = copy("seed-mistral3-fp8-static")
    text = checkpoint.config["text_config"]
    text["rope_scaling"] = text.pop("rope_parameters")
    text["rope_theta"] = text["rope_scaling"].pop("rope_theta")
    assert_right(checkpoint.save())


def test_a_draft_layer_is_set_aside(copy):
    checkpoint = copy("modelopt-nvfp4")
    checkpoint.tensors["model.layers.2.eh_proj.weight"] = Tensor.of("BF16", [2, 2], [1] * 4)
    assert_right(checkpoint.save())
    assert "draft layers" in messages(check(checkpoint.folder)["notes"])


def test_a_head_that_is_excluded_yet_quantized(copy):
    checkpoint = copy("modelopt-mixed").without_side_files()
    del checkpoint.quantization["quantized_layers"]["lm_head"]
    checkpoint.quantization["ignore"] = ["lm_head*"]
    assert_right(checkpoint.save())
    assert "lm_head is stored as nvfp4" in messages(check(checkpoint.folder)["notes"])


def test_fp4_pairs_under_the_label_fp8(copy):
    checkpoint = copy("seed-llama4-quark-mxfp4")
    checkpoint.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    checkpoint.change(r"_proj\.weight$", lambda tensor: Tensor("I8", tensor.shape, tensor.data))
    checkpoint.change("weight_scale", lambda tensor: Tensor("F8_E8M0", tensor.shape, tensor.data))
    assert_right(checkpoint.rename("weight_scale", "scale").save())


def test_settings_inside_text_config_with_an_unknown_key(copy):
    checkpoint = copy("seed-gemma4-gptq-no-module-list")
    checkpoint.config["text_config"]["quantization_config"] = checkpoint.config.pop("quantization_config") | {"mood": 3}
    assert_right(checkpoint.save())
    assert "mood is unknown" in messages(check(checkpoint.folder)["notes"])


def test_config_files_that_disagree_on_the_layout(copy):
    checkpoint = copy("gptq-v2-asym")
    checkpoint.quantization["checkpoint_format"] = "gptq"
    assert_refused(checkpoint.save(), "config.json", "quantize_config.json", "checkpoint_format")


def test_a_wrong_group_size_yields_to_the_tensors_unless_they_are_ambiguous(copy):
    checkpoint = copy("autoround-awq-packing").without_side_files()
    checkpoint.quantization["group_size"] = 128
    assert_right(checkpoint.save())
    checkpoint = copy("gptq-v2-asym").without_side_files().drop("g_idx")
    checkpoint.quantization["group_size"] = 128
    assert_refused(checkpoint.save(), "down_proj.scales", "group size")


def test_v_proj_may_be_absent_only_by_design(copy):
    folder = copy("seed-gemma4-autoround").drop(r"layers\.1\.self_attn\.v_proj").save()
    assert_refused(folder, "layers.1.self_attn.v_proj is missing")


def test_a_scale_grid_of_unexpected_size_is_never_cropped(copy):
    checkpoint = copy("fp8-block").change("q_proj.weight_scale_inv", lambda _: Tensor.of("F32", [3, 1], [1] * 3))
    assert_refused(checkpoint.save(), "q_proj.weight_scale_inv", "F32 [3, 1]", "128x128")


def test_stacked_and_separate_experts_in_one_model(copy):
    checkpoint = copy("plain-gemma4-moe")
    at = "model.language_model.layers.1.experts."
    for stack, parts in {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.items():
        tensor = checkpoint.tensors.pop(at + stack)
        experts, rows, cols = tensor.shape
        size = len(tensor.data) // experts // len(parts)
        for index in range(experts * len(parts)):
            name = f"{at}{index // len(parts)}.{parts[index % len(parts)]}.weight"
            checkpoint.tensors[name] = Tensor("BF16", [rows // len(parts), cols], tensor.data[index * size :][:size])
    assert_right(checkpoint.save())


def test_interleaved_experts_that_the_exporter_cut_in_half(copy):
    checkpoint = copy("gptoss-mxfp4").drop(r"experts\.")
    checkpoint.config["quantization_config"] = {"quant_method": "gptq", "meta": {"quantizer": ["gptqmodel:7.3.4"]}}
    checkpoint.tensors[LAYER + "mlp.experts.0.gate_proj.weight"] = Tensor("BF16", [128, 64], bytes(128 * 64 * 2))
    checkpoint.tensors[LAYER + "mlp.experts.0.gate_proj.bias"] = Tensor("BF16", [128], bytes(128 * 2))
    assert_refused(checkpoint.save(), "experts.0.gate_proj was exported by GPTQModel")


def test_zero_points_that_are_off_by_one(copy):
    checkpoint = copy("gptq-8bit-per-channel").change("qzeros", lambda zeros: zeros.map(lambda _: -0x7F7F7F80))
    assert check(checkpoint.save())["ok"]  # the headers cannot show it
    assert_refused(checkpoint.folder, "qzeros", "sym", "checkpoint_format", deep=True)


def test_a_module_may_be_asymmetric_in_a_symmetric_model(copy):
    checkpoint = copy("gptq-v2-asym").without_side_files()
    checkpoint.quantization.update(sym=True, dynamic={"+:.*": {"sym": False}})
    assert_right(checkpoint.save())


@pytest.mark.parametrize("dtype", ["I8", "BF16"])
def test_compressed_tensors_zero_points_that_were_not_packed(copy, dtype):
    def unpack(tensor):
        words, (lines, groups) = tensor.values(), tensor.shape
        zeros = [(words[n // 8 * groups + g] >> n % 8 * 4 & 15) - 8 for n in range(lines * 8) for g in range(groups)]
        return Tensor.of(dtype, [lines * 8, groups], zeros)

    assert_right(copy("ct-int4-asym-actorder").change("weight_zero_point", unpack).save())


def test_three_bit_words_as_older_compressed_tensors_padded_them(copy):
    def pad(tensor):
        rows = [int.from_bytes(tensor.data[start : start + 48], "little") for start in range(0, len(tensor.data), 48)]
        return Tensor.of("I32", [128, 13], [row >> 30 * word & (1 << 30) - 1 for row in rows for word in range(13)])

    assert_right(copy("ct-mixed-precision").change(r"layers\.1\.mlp\.down_proj\.weight_packed", pad).save())


@pytest.mark.parametrize(("dtype", "width"), [("I8", 1), ("I16", 2)])
def test_gptq_in_narrower_words(copy, dtype, width):
    def narrow_weights(tensor):
        (lines, cols), parts = tensor.shape, 4 // width
        starts = [(line * cols + n) * 4 + p * width for line in range(lines) for p in range(parts) for n in range(cols)]
        return Tensor(dtype, [lines * parts, cols], b"".join(tensor.data[start : start + width] for start in starts))

    checkpoint = copy("gptq-v2-asym").without_side_files().change("qweight", narrow_weights)
    checkpoint.change("qzeros", lambda zeros: Tensor(dtype, [zeros.shape[0], zeros.shape[1] * 4 // width], zeros.data))
    assert_right(checkpoint.save())


@pytest.mark.parametrize(
    ("name", "missing"),
    [
        ("ct-int4-asym-actorder", "weight_zero_point"),
        ("ct-int4-asym-actorder", "weight_g_idx"),
        ("seed-laguna-int4-int8-experts", "weight_scale"),
        ("ct-nvfp4-moe", "weight_global_scale"),
        ("modelopt-nvfp4", "weight_scale_2"),
        ("fp8-block", "weight_scale_inv"),
        ("gptq-3bit", "qzeros"),
        ("gptoss-mxfp4", "down_proj_scales"),
        ("bnb-nf4", "nested_absmax"),
        ("plain-qwen2", "k_proj.bias"),
        ("plain-qwen2", "lm_head"),
        ("ct-hadamard-quip", "v_input.weight"),
    ],
)
def test_a_missing_companion_is_named(copy, name, missing):
    assert_refused(copy(name).drop(missing).save(), missing)


@pytest.mark.parametrize(
    ("name", "settings", "fragment"),
    [
        ("gptq-3bit", {"checkpoint_format": "gptq_p"}, "gptq_p"),
        ("gptq-3bit", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq-3bit", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq-3bit", {"bits": 5}, "bits is 5"),
        ("gptq-3bit", {"rotation": "hadamard"}, "rotation"),
        ("gptq-3bit", {"quant_method": "exl2"}, "exl2"),
        ("awq-three-groups", {"version": "GEMV"}, "GEMV"),
        ("awq-three-groups", {"pack_method": "order"}, "pack_method"),
        ("autoround-asym-native", {"packing_format": "auto_round:sideways"}, "sideways"),
        ("autoround-asym-native", {"data_type": "mx_fp"}, "mx_fp"),
        ("autoround-asym-native", {"rotation_config": {"size": 32}}, "rotation_config"),
        ("ct-mxfp4", {"format": "marlin-24"}, "marlin-24"),
        ("ct-mxfp4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("quark-int4-order", {"export": {"pack_method": "shuffle"}}, "shuffle"),
        ("quark-fp8", {"algo_config": [{"name": "quarot", "r4": True}]}, "r4"),
        ("quark-fp8", {"global_quant_config": {"weight": {"dtype": "mx9"}}}, "mx9"),
        ("fp8-block", {"fmt": "e5m2"}, "e5m2"),
        ("modelopt-nvfp4", {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ("modelopt-nvfp4", {"quantized_layers": {"lm_head": {"has_zero_point": True}}}, "has_zero_point"),
        ("fp8-block", {"format": "float8_e4m3fnuz"}, "fnuz"),
        ("fp8-block", {"weight_scale_semantics": "log"}, "weight_scale_semantics"),
        ("fp8-block", {"dynamic": {".*": {"weight_scale_method": "column"}}}, "weight_scale_method"),
        ("autoround-asym-native", {"spinquant_config": {"r4": True}}, "spinquant_config.r4"),
        ("autoround-asym-native", {"extra_config": {"lm_head": {"rotation_config": {"size": 32}}}}, "rotation_config"),
        ("autoround-asym-native", {"super_bits": 6}, "super_bits"),
        ("ct-mxfp4", {"config_groups": {"a": {"weights": {"type": "codebook"}}}}, "codebook"),
        ("ct-mxfp4", {"config_groups": {"a": {"weights": {"sub_block_structure": [1, 32]}}}}, "sub_block_structure"),
        ("ct-mxfp4", {"moe_sparsity_config": {"method": "novice"}}, "novice"),
        ("quark-fp8", {"algo_config": [{"name": "svdquant"}]}, "svdquant"),
        ("quark-fp8", quark_weights(qscheme="per_channel", ch_axis=1), "ch_axis"),
        ("quark-fp8", quark_weights(qscheme="per_group", ch_axis=0), "ch_axis"),
        ("quark-fp8", quark_weights(zero_point_type="float32"), "zero_point_type"),
    ],
)
def test_a_layout_that_is_not_implemented_is_refused_by_name(copy, name, settings, fragment):
    checkpoint = copy(name).without_side_files()
    checkpoint.quantization.update(settings)
    assert_refused(checkpoint.save(), fragment)


def test_half_a_pair_of_head_rotations_is_refused(copy):
    checkpoint = copy("ct-hadamard-spinquant")
    checkpoint.quantization["transform_config"]["config_groups"]["R3"]["apply"].pop()
    assert_refused(checkpoint.save(), "R3", "k_cache")


def test_a_permuted_rotation(copy):
    checkpoint = copy("ct-hadamard-quip")
    checkpoint.quantization["transform_config"]["config_groups"]["v"]["randomize"] = True
    (name,) = checkpoint.named(r"v_input\.weight")
    order, matrix = [5 * i % 32 for i in range(32)], checkpoint.tensors[name].data
    cells = [order.index(row) * 32 + order.index(col) for row in range(32) for col in range(32)]
    checkpoint.tensors[name].data = b"".join(matrix[8 * cell : 8 * cell + 8] for cell in cells)
    checkpoint.tensors[name.replace("weight", "perm")] = Tensor("I64", [32], struct.pack("<32q", *order))
    assert_right(checkpoint.save())


def test_nvfp4_means_the_same_in_both_dialects(copy):
    checkpoint = copy("ct-nvfp4-moe").change("weight_global_scale", lambda scale: scale.map(lambda value: 1 / value))
    checkpoint.rename("weight_global_scale", "weight_scale_2").rename("weight_packed", "weight")
    checkpoint.config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
    assert_right(checkpoint.save())


def test_quantized_weights_without_their_config(copy):
    for name, tensor in [("fp8-tensor", "F8_E4M3"), ("awq-three-groups", "qweight")]:
        checkpoint = copy(name)
        del checkpoint.config["quantization_config"]
        assert_refused(checkpoint.save(), tensor, "quantization_config")


@pytest.mark.parametrize(
    "stray",
    ["mlp.down_proj.weight_scale", "mlp.up_proj.weight_block_scale", "mlp.act.scales", "self_attn.q_norm.weight"],
)
def test_a_tensor_that_nothing_uses_is_refused(copy, stray):
    checkpoint = copy("awq-three-groups")
    checkpoint.tensors[LAYER + stray] = Tensor.of("F16", [192], [1] * 192)
    assert_refused(checkpoint.save(), LAYER + stray, "no use")


def test_bitsandbytes_codes_stored_as_floats(copy):
    def relabel(tensor):
        return Tensor("BF16", [tensor.shape[0] // 2, 1], tensor.data)

    assert_right(copy("bnb-nf4").change(r"_proj\.weight$", relabel).save())


def test_missing_activation_scales_do_not_matter(copy):
    assert_right(copy("modelopt-nvfp4").drop(r"experts\.[13]\..*input_scale").save(), exact=False)


def test_kv_scales_are_found_under_every_name(copy):
    fp8 = ("--kv-cache-dtype", "fp8")
    expected = scores(CHECKPOINTS / "ct-fp8-static-kv", *fp8)
    exact = scores(CHECKPOINTS / "ct-fp8-static-kv")
    assert 0 < sum(abs(a - b) for a, b in zip(expected, exact, strict=True)) / len(exact) < 0.5
    for spelling in (r"\1_proj.\1_scale", r"\1_proj.output_scale"):
        assert scores(copy("ct-fp8-static-kv").rename(r"\b([kv])_scale", spelling).save(), *fp8) == expected
    unscaled = copy("ct-fp8-static-kv").drop(r"\.[kv]_scale").save()
    assert scores(unscaled, *fp8) != expected
    assert "scale 1" in messages(check(unscaled, *fp8)["notes"])


def test_the_embedding_and_the_router_may_be_quantized(copy):
    quantized, twin = copy("ct-nvfp4-moe"), copy("ct-nvfp4-moe")
    for name in quantized.named(r"embed_tokens\.weight|mlp\.gate\.weight"):
        tensor = quantized.tensors.pop(name)
        (rows, cols), values = tensor.shape, tensor.values()
        scale = 2.0 ** math.ceil(math.log2(max(map(abs, values)) / 127))
        codes = [round(value / scale) for value in values]
        quantized.tensors[name + "_packed"] = Tensor("I32", [rows, cols // 4], bytes(code + 128 for code in codes))
        quantized.tensors[name + "_scale"] = Tensor.of("BF16", [rows, 1], [scale] * rows)
        twin.tensors[name] = Tensor.of("BF16", tensor.shape, [code * scale for code in codes])
    assert scores(quantized.save(), "-tp", "2") == pytest.approx(scores(twin.save()), abs=1e-3)


def test_redundant_tensors_load_and_those_that_differ_are_used(copy):
    checkpoint = copy("plain-llama")
    checkpoint.tensors["lm_head.weight"] = checkpoint.tensors["model.embed_tokens.weight"]
    checkpoint.tensors[LAYER + "self_attn.rotary_emb.inv_freq"] = Tensor.of("F32", [8], [1] * 8)
    assert_right(checkpoint.save())
    checkpoint.change("lm_head", lambda head: head.map(lambda _: 0))
    assert scores(checkpoint.save()) == pytest.approx([-math.log(320)] * 32)

    biased = copy("gptq-legacy-desc-act").change(r"o_proj\.bias", lambda bias: bias.map(lambda _: 1)).save()
    assert scores(biased) != pytest.approx(scores(CHECKPOINTS / "gptq-legacy-desc-act"), abs=0.01)
    assert scores(biased, "-tp", "2") == pytest.approx(scores(biased), abs=1e-3)


def test_an_incomplete_set_of_shards(copy):
    folder = copy("seed-laguna-int4-int8-experts").folder
    name = "model.layers.2.mlp.experts.1.down_proj.weight_scale"
    shard = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][name]
    header, data = read_header(folder / shard)
    del header[name]
    write_header(folder / shard, header, data)
    assert_refused(folder, name, f"places it in {shard}")
    (folder / shard).unlink()
    assert_refused(folder, f"{shard} is missing")


def test_activations_beyond_float16(copy):
    checkpoint = copy("plain-llama").change("layernorm", lambda norm: norm.map(lambda value: value * 2**18))
    checkpoint.change(r"([qkv]|gate|up)_proj", lambda weights: weights.map(lambda value: value / 2**18))
    assert_right(checkpoint.save(), exact=False)


@pytest.mark.parametrize(
    ("name", "tensor", "value", "fragment"),
    [
        ("gptq-3bit", LAYER + "mlp.up_proj.scales", math.inf, "non-finite"),
        ("quark-mx-mixed", LAYER + "mlp.experts.2.up_proj.weight_scale", 255, "non-finite"),
        ("ct-nvfp4-moe", LAYER + "self_attn.q_proj.weight_global_scale", 0, "non-finite"),
        ("plain-llama", LAYER + "input_layernorm.weight", math.nan, "non-finite"),
        ("gptq-legacy-desc-act", LAYER + "mlp.up_proj.g_idx", 4, "out of range"),
    ],
)
def test_a_bad_value_is_an_error_that_says_where(copy, name, tensor, value, fragment):
    folder = copy(name).change(tensor + "$", lambda stored: stored.with_value(-1, value)).save()
    assert_refused(folder, tensor, fragment, deep=True)


@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_non_finite_logits_are_an_error_and_never_token_0(copy, dtype):
    folder = copy("plain-llama").change(LAYER + "mlp.down_proj", lambda weight: weight.with_value(70, math.nan)).save()
    with Server(folder, "--dtype", dtype) as server:
        response = server.request("/v1/completions", {"prompt": [1, 2], "temperature": 0})
        assert response.status == 500
        assert "non-finite logits at position 1" in response.text
    assert "down_proj.weight holds a non-finite weight" in messages(check(folder, "--deep")["problems"])


def test_a_nan_among_fp8_weights(copy):
    name = LAYER + "self_attn.q_proj.weight"
    folder = copy("fp8-tensor").change(
        name + "$", lambda codes: Tensor(codes.dtype, codes.shape, b"\x7f" + codes.data[1:])
    )
    assert_refused(folder.save(), name, "non-finite", deep=True)


def test_an_optional_tensor_that_only_the_index_remembers(copy):
    checkpoint = copy("gptq-legacy-desc-act")
    index = {"weight_map": dict.fromkeys(checkpoint.tensors, "model.safetensors")}
    folder = checkpoint.drop(LAYER + "mlp.up_proj.g_idx").save()
    assert "no g_idx" in messages(check(folder)["notes"])
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_refused(folder, "up_proj.g_idx is missing")


def test_a_rotation_whose_targets_are_in_other_names(copy):
    checkpoint = copy("ct-hadamard-spinquant")
    rule = checkpoint.quantization["transform_config"]["config_groups"]["R4"]["apply"][0]
    rule["targets"] = ["re:language_model.*down_proj$"]
    assert_refused(checkpoint.save(), "R4", "match none")


def test_a_scheme_whose_targets_are_in_other_names_still_needs_its_zero_points(copy):
    checkpoint = copy("ct-int4-asym-actorder")
    checkpoint.quantization["config_groups"]["group_0"]["targets"] = ["re:language_model.*"]
    assert_right(checkpoint.save())
    assert_refused(checkpoint.drop("weight_zero_point").save(), "weight_zero_point is missing")


def test_laguna_with_the_older_keys(copy):
    checkpoint = copy("seed-laguna-int4-int8-experts")
    rope = checkpoint.config.pop("rope_parameters")
    del checkpoint.config["mlp_layer_types"]
    checkpoint.config |= {"rope_scaling": rope["full_attention"], "swa_rope_parameters": rope["sliding_attention"]}
    checkpoint.config["mlp_only_layers"] = [0]
    assert_right(checkpoint.save())


@pytest.mark.parametrize("name", ["fp8-tensor", "fp8-block-ragged"])
def test_fp8_scales_that_divide(copy, name):
    checkpoint = copy(name).change("weight_scale", lambda scales: scales.map(lambda value: 1 / value))
    checkpoint.rename("weight_scale.*", "weight_scale_inv").quantization["weight_scale_semantics"] = "inverse"
    assert_right(checkpoint.save(), "-tp", "2")
    checkpoint.change("q_proj.weight_scale", lambda scales: scales.with_value(0, 0))
    assert_refused(checkpoint.save(), "q_proj.weight_scale_inv", "non-finite", deep=True)


def test_fp8_scales_that_divide_by_row_and_in_a_module_with_its_own_blocks(copy):
    def by_row(scale):
        return Tensor.of("F32", [64], [1 / scale.values()[0]] * 64)

    checkpoint = copy("fp8-tensor").change("q_proj.weight_scale", by_row)
    checkpoint.change("o_proj.weight_scale", lambda scale: Tensor.of("F32", [2, 4], scale.values() * 8))
    checkpoint.quantization["dynamic"] = {
        "+:.*q_proj": {"weight_scale_method": "row", "weight_scale_semantics": "inverse"},
        ".*o_proj": {"weight_block_size": [32, 16]},
    }
    assert_right(checkpoint.save())


def test_a_group_index_that_was_never_filled(copy):
    checkpoint = copy("gptq-v2-asym").change("g_idx", lambda index: index.map(lambda _: 0))
    assert_right(checkpoint.save(), "-tp", "2")
    checkpoint = copy("gptq-v2-asym").change("down_proj.g_idx", lambda index: index.map(lambda group: min(group, 1)))
    assert_refused(checkpoint.save(), "down_proj.g_idx", "only in part", deep=True)
    for name in ("gptq-legacy-desc-act", "ct-int4-asym-actorder"):
        folder = copy(name).change("g_idx", lambda index: index.map(lambda _: 0)).save()
        assert_refused(folder, "g_idx was never filled", deep=True)


@pytest.mark.parametrize("bits", [5, 6, 7])
@pytest.mark.parametrize("packing", ["auto_round", "auto_round:auto_gptq", "auto_round:auto_awq"])
def test_autoround_at_five_to_seven_bits(copy, packing, bits):
    """Every bit is used: codes and zero points are shifted up, and the scales down."""
    factor, awq_order = 1 << bits - 4, [0, 2, 4, 6, 1, 3, 5, 7]

    def unpack(tensor):
        words, width = tensor.values(), tensor.shape[1]
        codes = [(word >> 4 * awq_order.index(n) & 15) * factor + 1 for word in words for n in range(8)]
        return [codes[start : start + 8 * width] for start in range(0, len(codes), 8 * width)]

    def pack(lines):
        if packing.endswith("awq"):
            lines = [[line[n - n % 8 + awq_order[n % 8]] for n in range(len(line))] for line in lines]
        streams = [sum(code << bits * n for n, code in enumerate(line)) for line in lines]
        size = len(lines[0]) * bits // 8
        return Tensor("I32", [len(lines), size // 4], b"".join(stream.to_bytes(size, "little") for stream in streams))

    def repack_codes(tensor):
        if packing.endswith("awq"):
            return pack(unpack(tensor))
        rows = pack(list(zip(*unpack(tensor), strict=True)))
        words, (outputs, width) = rows.values(), rows.shape
        return Tensor.of("I32", [width, outputs], [words[n * width + k] for k in range(width) for n in range(outputs)])

    def repack_zeros(tensor):
        return pack([[zero - packing.endswith("gptq") for zero in line] for line in unpack(tensor)])

    checkpoint = copy("autoround-awq-packing").without_side_files()
    checkpoint.change("qweight", repack_codes).change("qzeros", repack_zeros)
    checkpoint.change("scales", lambda scales: Tensor.of("F32", scales.shape, [s / factor for s in scales.values()]))
    checkpoint.quantization.update(bits=bits, packing_format=packing)
    assert_right(checkpoint.save(), "-tp", "2")


def test_mxfp6_from_compressed_tensors(copy):
    def widen(tensor):  # an E2M1 code with two more bits of mantissa
        codes = [code << 2 for byte in tensor.data for code in (byte & 15, byte >> 4)]
        words = [sum(code << 6 * n for n, code in enumerate(codes[at : at + 4])) for at in range(0, len(codes), 4)]
        shape = [tensor.shape[0], tensor.shape[1] * 3 // 2]
        return Tensor("U8", shape, b"".join(word.to_bytes(3, "little") for word in words))

    checkpoint = copy("ct-mxfp4").change("weight_packed", widen)
    group = checkpoint.quantization["config_groups"]["group_0"]
    checkpoint.quantization["format"] = group["format"] = "mxfp6-pack-quantized"
    group["weights"]["num_bits"] = 6
    assert_right(checkpoint.save())


def test_nvfp4_scales_as_plain_bytes_are_not_taken_for_exponents(copy):
    checkpoint = copy("ct-nvfp4-moe").change("weight_scale", lambda scales: Tensor("U8", scales.shape, scales.data))
    assert_refused(checkpoint.save(), "weight_global_scale", "plain bytes")


def test_dynamic_rope_takes_its_theta_from_a_context_beyond_the_trained_one(copy):
    dynamic, plain = copy("plain-llama"), copy("plain-llama")
    dynamic.config.update(max_position_embeddings=64, rope_scaling={"rope_type": "dynamic", "factor": 4})
    plain.config["rope_scaling"] = None
    assert scores(dynamic.save()) == scores(plain.save())
    assert "allows 256" in messages(check(dynamic.folder, "--max-model-len", "257")["problems"])
    unscaled = scores(plain.folder)
    plain.config["rope_theta"] *= (4 * 160 / 64 - 3) ** (16 / 14)
    extended = scores(dynamic.folder, "--max-model-len", "160")
    assert extended == pytest.approx(scores(plain.save()), abs=1e-4)
    assert extended != pytest.approx(unscaled, abs=0.01)


def test_linear_rope_extends_the_context_unless_the_family_has_counted_it(copy):
    checkpoint = copy("plain-llama")
    checkpoint.config.update(max_position_embeddings=32, rope_scaling={"type": "linear", "factor": 4})
    for folder, context in ((checkpoint.save(), 128), (CHECKPOINTS / "plain-gemma3", 256)):
        assert check(folder)["memory"]["context"] == context


@pytest.mark.parametrize("overrides", [{"rms_norm_eps": 0.1}, {"skip": ["mlp"]}])
def test_a_layer_with_settings_of_its_own_that_are_not_implemented(copy, overrides):
    checkpoint = copy("plain-llama")
    checkpoint.config["per_layer_config"] = {"1": overrides}
    assert_refused(checkpoint.save(), "per_layer_config.1." + next(iter(overrides)))
