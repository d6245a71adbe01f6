"""Vision towers as checkpoints store them, and models that go without theirs."""

import json
import struct

import pytest
from checkpoints import Tensor, check, messages, nibble
from pictures import GEMMA3, GEMMA4, QWEN, WIDE, logprobs, question, refusal
from serving import DEVICES, TINY, Server


def answer(folder, *flags):
    with Server(folder, *flags) as server:
        return logprobs(server, question(WIDE))


def test_names_as_a_re_save_leaves_them(copy):
    saved = copy(GEMMA3).rename(r"^vision_tower\.vision_model\.", "model.vision_tower.")
    saved.rename("^multi_modal_projector", "model.multi_modal_projector")
    saved.tensors["model.vision_tower.head.probe"] = Tensor.of("F32", [1], [0])
    assert answer(saved.save()) == answer(GEMMA3)


@pytest.mark.parametrize("device", DEVICES)
def test_a_quantized_tower_answers_as_its_values_do(copy, device):
    packed, plain = copy(QWEN), copy(QWEN)
    for name in packed.named(r"visual.*(qkv|attn\.proj|fc\d)\.weight"):
        rows, cols = packed.tensors[name].shape
        codes = [max(-8, min(7, round(16 * value))) for value in packed.tensors.pop(name).values()]
        data = bytes(low + 8 | high + 8 << 4 for low, high in zip(codes[::2], codes[1::2], strict=True))
        packed.tensors[f"{name}_packed"] = Tensor("I32", [rows, cols // 8], data)
        packed.tensors[f"{name}_scale"] = Tensor.of("BF16", [rows, 1], [1 / 16] * rows)
        packed.tensors[f"{name}_shape"] = Tensor("I64", [2], struct.pack("<2q", rows, cols))
        plain.tensors[name] = Tensor.of("BF16", [rows, cols], [code / 16 for code in codes])
    packed.quantization["ignore"] = [name for name in packed.quantization["ignore"] if "visual" not in name]
    groups = packed.quantization["config_groups"]
    weights = groups["group_0"]["weights"] | {"strategy": "channel", "group_size": None}
    groups["tower"] = {"targets": ["re:.*visual.*"], "weights": weights}
    expected = answer(plain.save(), "--device", device)
    assert answer(packed.save(), "--device", device) == pytest.approx(expected, abs=1e-3)


def test_check_plans_the_tower():
    whole, bare = check(GEMMA4, "--deep"), check(GEMMA4, "--language-model-only")
    assert (whole["images"]["max_tokens"], whole["set_aside"]) == (70, [])
    assert (bare["images"], bare["set_aside"][0]["bytes"]) == (None, whole["images"]["weight_bytes"])
    assert whole["memory"]["ranks"][0]["weight_bytes"] > bare["memory"]["ranks"][0]["weight_bytes"]


def test_a_cpu_takes_smaller_images_unless_the_user_chooses(copy):
    large = {"size": {"longest_edge": 64 * 4000, "shortest_edge": 1024}}
    folder = copy(QWEN).folder
    (folder / "preprocessor_config.json").write_text(json.dumps(large))
    assert "scaled down to 1024 tokens, though the processor allows 4000" in messages(check(folder)["notes"])
    assert check(QWEN, "--mm-processor-kwargs", json.dumps(large))["images"]["max_tokens"] == 4000


def test_a_setting_that_the_family_lacks_is_noted():
    notes = messages(check(GEMMA4, "--mm-processor-kwargs", '{"max_pixels": 4096, "max_soft_tokens": 140}')["notes"])
    assert "max_pixels, which has no effect" in notes and "max_soft_tokens, which" not in notes


def test_a_tower_that_does_not_fit_is_left_out():
    flags = ["--max-model-len", "256", "--max-num-seqs", "1"]
    needed = check(GEMMA4, "--language-model-only", *flags)["memory"]["ranks"][0]["total_bytes"]
    report = check(GEMMA4, "--memory-limit", str(needed), *flags)
    assert report["ok"] and report["images"] is None
    assert "tower does not fit" in messages(report["notes"])


@pytest.mark.parametrize(
    ("change", "flags", "reason"),
    [
        (None, ["--language-model-only"], "--language-model-only leaves"),
        (None, ["--limit-mm-per-prompt.image", "0"], "--limit-mm-per-prompt leaves"),
        (None, ["--mm-processor-kwargs", '{"do_pan_and_scan": true}'], "do_pan_and_scan"),
        (lambda model: model.drop("post_layernorm.bias"), [], "post_layernorm.bias is missing"),
        (lambda model: model.drop("vision_tower|multi_modal"), [], "none of its vision tower's weights"),
        (lambda model: model.config["vision_config"].update(num_hidden_layers=1), [], "has no use for it"),
        (lambda model: model.config.update(model_type="other"), [], "vision towers only for"),
        (lambda model: (model.folder / "preprocessor_config.json").unlink(), [], "no preprocessor_config.json"),
    ],
)
def test_without_its_tower_a_model_serves_text_and_says_why(copy, change, flags, reason):
    model = copy(GEMMA3)
    if change:
        change(model)
    case = json.loads((GEMMA3 / "expected.json").read_text())["cases"][0]
    with Server(model.save(), *flags) as server:
        assert logprobs(server, case["messages"], 1) == pytest.approx(case["greedy_logprobs"][:1], abs=1e-3)
        assert reason in refusal(server, question(WIDE))


@pytest.mark.parametrize(
    ("model", "images", "reason"),
    [
        (TINY, [WIDE], "takes text only"),
        (GEMMA3, [WIDE.parent], "cannot be read: Is a directory"),
        (GEMMA3, ["none.png"], "none.png cannot be used: it cannot be read: No such file"),
        (GEMMA3, [WIDE, GEMMA3 / "config.json"], "config.json cannot be used: it is not a JPEG"),
    ],
)
def test_run_says_why_it_cannot_show_an_image(model, images, reason):
    result = nibble("run", model, "the", "--device", "cpu", *(f"--image={image}" for image in images), input="")
    assert result.returncode == 1
    assert reason in result.stderr
