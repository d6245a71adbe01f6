"""`convert` and `quantize`, and quantizing at load."""

import json
import math
import resource
import shutil
import signal
import subprocess

import pytest
from checkpoints import Checkpoint, Tensor, assert_right, check, messages, nibble, scores
from serving import CHECKPOINTS, NIBBLE, ROOT, TINY

EXACT = ("--dtype", "float32", "--device", "cpu")
QUANTIZED = sorted(path.name for path in CHECKPOINTS.iterdir() if not path.name.startswith("plain-"))
PLAIN = sorted(path.name for path in CHECKPOINTS.glob("plain-*"))
TEXT = ROOT / "tests" / "data" / "text" / "calibration.txt"


def write(command, source, folder, *flags):
    result = nibble(command, source, folder, *flags)
    assert result.returncode == 0, result.stderr
    return folder


def compare(*arguments):
    result = nibble("compare", *arguments, "--json", *EXACT)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def precision(folder, *flags):
    return {
        name: line["precision"] for line in check(folder, *flags)["precision"] for name in line["matrices"].split(", ")
    }


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_conversion_keeps_the_answers_or_names_what_it_cannot_express(name, tmp_path):
    for target in ("compressed-tensors", "gptq", "awq"):
        result = nibble("convert", CHECKPOINTS / name, tmp_path / target, "--to", target, "--language-model-only")
        if result.returncode == 0:
            assert_right(tmp_path / target)
            shutil.rmtree(tmp_path / target)
        else:
            assert f"{target} cannot express " in result.stderr
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("seed-gemma4-autoround", "compressed-tensors"),
        ("seed-llama4-quark-int8", "compressed-tensors"),
        ("seed-llama4-quark-mxfp4", "compressed-tensors"),
        ("modelopt-nvfp4", "compressed-tensors"),
        ("fp8-block", "compressed-tensors"),
        ("seed-laguna-int4-int8-experts", "gptq"),
        ("awq-mixtral", "gptq"),
        ("gptq-v2-asym", "awq"),
    ],
)
def test_what_a_format_can_express_is_converted(name, target, tmp_path):
    folder = write("convert", CHECKPOINTS / name, tmp_path / "out", "--to", target)
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"] == target
    assert compare(folder, CHECKPOINTS / name)["median_matrix_error"] < 1e-6


@pytest.mark.parametrize("name", QUANTIZED)
def test_bf16_only_rounds(name, tmp_path):
    result = nibble("convert", CHECKPOINTS / name, tmp_path / "out", "--to", "bf16", "--language-model-only")
    assert "rounds" in result.stderr
    assert check(tmp_path / "out")["quantization"] == "unquantized"
    errors = sorted(
        abs(a - b)
        for a, b in zip(*(scores(folder, *EXACT) for folder in (tmp_path / "out", CHECKPOINTS / name)), strict=True)
    )
    assert errors[len(errors) // 2] < 0.05


@pytest.mark.parametrize(
    ("scheme", "shown", "error"),
    [
        ("W4A16", "int4", 0.12),
        ("W4A16_ASYM", "int4", 0.11),
        ("W8A16", "int8", 0.01),
        ("FP8", "fp8", 0.03),
        ("NVFP4", "nvfp4", 0.1),
    ],
)
def test_each_scheme_is_as_close_as_its_codes_allow(scheme, shown, error, tmp_path):
    folder = write("quantize", TINY, tmp_path / "out", "--scheme", scheme)
    assert check(folder, "--deep")["ok"]
    assert shown in precision(folder)["attention"]
    matrices = compare(folder, TINY)["candidates"][0]["matrices"]
    assert error / 2 < matrices[0]["error"] < error
    assert json.loads((folder / "nibble.json").read_text())["scheme"] == scheme


@pytest.mark.parametrize("name", PLAIN)
def test_calibration_brings_every_family_closer(name, tmp_path):
    source = CHECKPOINTS / name
    (tmp_path / "calibration").write_text(TEXT.read_text()[:6000])
    (tmp_path / "held-out").write_text(TEXT.read_text()[6000:9000])
    rounded = write("quantize", source, tmp_path / "rounded")
    result = nibble("quantize", source, tmp_path / "calibrated", "--text", tmp_path / "calibration")
    if name == "plain-gemma4-e2b":
        assert "cannot calibrate" in result.stderr
        return
    assert result.returncode == 0, result.stderr
    report = compare(tmp_path / "calibrated", rounded, source, "--text", tmp_path / "held-out")
    calibrated, plain = report["candidates"]
    assert 0 < calibrated["layer_errors"][-1] < plain["layer_errors"][-1]
    assert calibrated["kl_divergence"] < plain["kl_divergence"]


def test_a_budget_goes_where_the_error_is_largest(copy, tmp_path):
    def spike(weights):
        return Tensor.of(
            weights.dtype,
            weights.shape,
            [value * (8 if index % 128 == 0 else 1) for index, value in enumerate(weights.values())],
        )

    source = copy("plain-llama").change(r"layers\.1\.self_attn\.o_proj\.weight", spike).save()
    folder = write("quantize", source, tmp_path / "out", "--bits", "4.5")
    tensors = Checkpoint(folder, tmp_path / "read").tensors
    shapes = {name: tensor.shape for name, tensor in Checkpoint(source, tmp_path / "before").tensors.items()}
    bits = {
        name: 32 * tensor.shape[1] // shapes[name.removesuffix("_packed")][1]
        for name, tensor in tensors.items()
        if name.endswith("_packed")
    }
    assert bits["model.layers.1.self_attn.o_proj.weight_packed"] == 8
    stored = sum(len(tensor.data) for name, tensor in tensors.items() if name.endswith(("_packed", "_scale")))
    weights = sum(rows * cols for rows, cols in (shapes[name.removesuffix("_packed")] for name in bits))
    assert 8 * stored / weights <= 4.5
    assert "already take" in nibble("quantize", source, tmp_path / "less", "--bits", "4").stderr


@pytest.mark.parametrize("name", ["gptoss-mxfp4", "seed-llama4-quark-int8"])
def test_bf16_stacks_the_experts_that_transformers_wants_stacked(name, tmp_path):
    folder = write("convert", CHECKPOINTS / name, tmp_path / "out", "--to", "bf16")
    written = Checkpoint(folder, tmp_path / "read")
    assert {name.split(".experts.")[1].removesuffix("_bias") for name in written.named(r"\.experts\.")} == {
        "gate_up_proj",
        "down_proj",
    }


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_rounding_hides_no_damage(value, copy, tmp_path):
    source = copy("plain-llama").change(r"1\.mlp\.down_proj", lambda weights: weights.with_value(5, value)).save()
    for result in nibble("quantize", source, tmp_path / "out"), nibble("run", source, "Hi", "-q", "int8"):
        assert result.returncode == 1
        assert "layers.1.mlp.down_proj" in result.stderr
    assert not (tmp_path / "out").exists()


def test_other_loaders_are_told_what_stays_in_16_bits(tmp_path):
    experts = precision(write("quantize", CHECKPOINTS / "plain-mixtral", tmp_path / "ragged"))["experts"]
    assert experts == "bf16"  # 32 divides the rows of gate_proj, but not those of down_proj
    folder = write("quantize", CHECKPOINTS / "plain-gemma3", tmp_path / "tower", "--language-model-only")
    assert "re:.*vision.*" in json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"]


def test_calibration_needs_its_text(tmp_path):
    assert "needs a --text" in nibble("quantize", TINY, tmp_path / "out", "--calibration-tokens", "1K").stderr
    assert "none.txt does not exist" in nibble("quantize", TINY, tmp_path / "out", "--text", "none.txt").stderr
    assert not list(tmp_path.iterdir())


def test_a_model_that_is_compared_with_itself_has_two_names():
    _, original, candidate, *_ = nibble("compare", TINY, TINY, "-q", "int8", "--exact-original").stdout.splitlines()
    assert original.startswith(f"{TINY}, in float32 ") and candidate.startswith(f"{TINY}, quantized at load ")


def test_a_quantized_model_is_not_quantized_again(tmp_path):
    assert "--to bf16" in nibble("quantize", CHECKPOINTS / "gptq-3bit", tmp_path / "out").stderr


def test_shards_towers_and_other_files_are_kept(copy, tmp_path):
    source = copy("seed-gemma4-autoround")
    (tmp_path / "linked").mkdir()
    (source.folder / "adapter").symlink_to(tmp_path / "linked")
    kept = ("LICENSE", "sparse_linear.pt", "adapter/adapter_model.safetensors")
    for name in (*kept, "pytorch_model.bin"):
        (source.folder / name).write_text(name)
    before = {path.name: path.read_bytes() for path in source.folder.glob("*.*")}
    folder = write("convert", source.folder, tmp_path / "out", "--max-shard-size", "100k")
    assert {path.name: path.read_bytes() for path in source.folder.glob("*.*")} == before
    for name in (*kept, "tokenizer.json"):
        assert (folder / name).read_bytes() == (source.folder / name).read_bytes()
    assert not (folder / "pytorch_model.bin").exists()
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shards = sorted(path.name for path in folder.glob("*.safetensors"))
    assert shards == sorted(set(index["weight_map"].values()))
    assert shards[1] == f"model-00002-of-{len(shards):05}.safetensors"
    written = Checkpoint(folder, tmp_path / "read").tensors
    assert index["metadata"]["total_size"] == sum(len(tensor.data) for tensor in written.values())
    for name in source.named("vision"):
        assert written[name] == source.tensors[name]
    assert_right(folder)


def test_nothing_is_written_over_or_into_the_source(copy, tmp_path):
    source = copy("plain-llama").folder
    (tmp_path / "taken").mkdir()
    assert "exists" in nibble("quantize", source, tmp_path / "taken").stderr
    assert "own folder" in nibble("quantize", source, source / "inner").stderr
    assert not list((tmp_path / "taken").iterdir())
    assert not (source / "inner").exists()


@pytest.mark.parametrize("killed", [False, True])
def test_a_full_disk_or_a_kill_leaves_no_checkpoint(killed, tmp_path):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    command = [NIBBLE, "quantize", TINY, tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, preexec_fn=limit_files)
    if killed:
        assert result.returncode == -signal.SIGXFSZ
        (left,) = tmp_path.iterdir()
        assert left.name.startswith("out.partial-")
        assert not (left / "config.json").exists()
    else:
        assert "cannot write" in result.stderr
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("codes", "bound"), [("int8", 0.01), ("fp8", 0.03), ("int4", 0.11)])
@pytest.mark.parametrize("name", ["plain-llama", "plain-mixtral", "plain-qwen3_5-moe-text", "plain-deepseek-v3"])
def test_a_model_is_quantized_at_load(name, codes, bound):
    source = CHECKPOINTS / name
    shown = precision(source, "-q", codes)
    assert any(codes in line and "at load" in line for line in shown.values())
    assert all("at load" not in line for matrices, line in shown.items() if "router" in matrices or "embed" in matrices)
    planned, stored = (check(source, *flags)["memory"]["ranks"][0]["weight_bytes"] for flags in (("-q", codes), ()))
    assert planned < stored
    report = compare(source, source, "-q", codes)
    assert bound / 2 < report["median_matrix_error"] < bound
    assert bound / 10 < report["layer_errors"][0] < 3 * bound


@pytest.mark.parametrize("codes", ["int8", "fp8", "int4"])
def test_ranks_that_round_their_own_shares_lose_no_more(codes):
    source = CHECKPOINTS / "plain-mixtral"
    one, two = (compare(source, source, "-q", codes, "-tp", ranks)["kl_divergence"] for ranks in (1, 2))
    assert one / 2 < two < 1.5 * one


@pytest.mark.gpu
@pytest.mark.parametrize("codes", ["int8", "fp8", "int4"])
def test_a_gpu_rounds_as_the_cpu_does(codes):
    source, flags = CHECKPOINTS / "plain-mixtral", ("-q", codes, "--dtype", "float32")
    on_gpu, on_cpu = (scores(source, *flags, "--device", device) for device in ("cuda", "cpu"))
    assert on_gpu == pytest.approx(on_cpu, abs=0.005)


def test_check_shows_the_groups_that_each_matrix_gets_at_load():
    shown = precision(TINY, "-q", "int8")
    assert shown["mlp.up_proj"] == "int8 g64 at load, from bf16"
    assert shown["mlp.down_proj"] == "int8 g128 at load, from bf16"


def test_only_the_kv_cache_loses_its_scales(copy, tmp_path):
    source = copy("ct-fp8-static-kv")
    source.tensors["vision_tower.attn.v_bias"] = Tensor.of("F32", [2], [1, 2])
    written = Checkpoint(write("convert", source.save(), tmp_path / "out"), tmp_path / "read").tensors
    assert "vision_tower.attn.v_bias" in written
    assert not written.keys() & set(source.named(r"\.[kv]_scale"))


def test_the_rest_of_a_quantized_model_needs_its_own_flag():
    laguna = CHECKPOINTS / "seed-laguna-int4-int8-experts"
    stored, rest = precision(laguna), precision(laguna, "--quantize-rest", "int8")
    assert precision(laguna, "-q", "fp8") == stored
    assert "--quantization has no effect" in messages(check(laguna, "-q", "fp8")["notes"])
    assert (rest["experts"], rest["router"]) == (stored["experts"], stored["router"])
    for name in ("shared_expert.gate_proj", "shared_expert.up_proj", "shared_expert.down_proj", "lm_head"):
        assert "at load" in rest[name]
    assert 0 < compare(laguna, laguna, "--quantize-rest", "int8")["layer_errors"][0] < 0.02
    both = precision(CHECKPOINTS / "plain-mistral", "-q", "int4", "--quantize-rest", "fp8")
    assert "int4" in both["mlp"] and "fp8" in both["lm_head"]
    assert "fp8, int8 or int4" in messages(check(TINY, "-q", "gptq")["problems"])


def test_compare_ranks_several_candidates(tmp_path):
    four, eight = (write("quantize", TINY, tmp_path / scheme, "--scheme", scheme) for scheme in ("W4A16", "W8A16"))
    coarse, fine = compare(four, eight, TINY)["candidates"]
    assert coarse["weight_bytes"] < fine["weight_bytes"]
    assert fine["kl_divergence_interval"][1] < coarse["kl_divergence_interval"][0] < coarse["kl_divergence"]
    assert coarse["kl_divergence"] < coarse["kl_divergence_p99"]
    assert fine == compare(eight, TINY)["candidates"][0]
    assert len(coarse["layer_errors"]) == 2
    assert sum(matrix["error"] > 0 for matrix in coarse["matrices"]) == 14
    shown = nibble("compare", four, eight, TINY, *EXACT).stdout
    assert f"{coarse['kl_divergence']:.4f} ±" in shown
    assert "█" in shown
