"""Damaged and hostile files get a refusal that names them, and ordinary oddities just work."""

import json
import shutil
import struct

import pytest
from checkpoints import Tensor, assert_refused, assert_right, check, messages, nibble, read_header, write_header

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 123\n"


@pytest.mark.parametrize(
    ("damage", "fragment"),
    [
        (lambda content: content[:-100], "truncated"),
        (lambda content: content[:200], "truncated"),
        (lambda content: b"", "truncated"),
        (lambda content: POINTER, "LFS"),
        (lambda content: b"GGUF" + content, "GGUF"),
        (lambda content: struct.pack("<Q", 1 << 60) + content[8:], "limit"),
        (lambda content: content[:8] + b"[" + content[9:], "not a JSON object"),
        (lambda content: struct.pack("<Q", 200_000) + b"[" * 100_000 + b"]" * 100_000, "not a JSON object"),
    ],
)
def test_a_damaged_shard(copy, damage, fragment):
    folder = copy("plain-llama").folder
    (folder / WEIGHTS).write_bytes(damage((folder / WEIGHTS).read_bytes()))
    assert_refused(folder, WEIGHTS, fragment)


@pytest.mark.parametrize(
    ("entry", "fragment"),
    [
        ({"data_offsets": [0, 128]}, "overlap"),
        ({"data_offsets": [1 << 40, (1 << 40) + 128]}, "past its end"),
        ({"data_offsets": [128, 0]}, "offsets"),
        ({"data_offsets": [-128, 0]}, "data_offsets"),
        ({"shape": [1 << 40, 1 << 40]}, "absurd"),
        ({"shape": [65]}, "offsets"),
        ({"shape": [8, 8]}, "64 floating-point numbers"),
        ({"dtype": "Q4_K"}, "Q4_K"),
    ],
)
def test_a_bad_header_entry(copy, entry, fragment):
    folder = copy("plain-llama").folder
    header, data = read_header(folder / WEIGHTS)
    header["model.norm.weight"] |= entry
    write_header(folder / WEIGHTS, header, data)
    assert_refused(folder, WEIGHTS, "model.norm.weight", fragment)


@pytest.mark.parametrize(("name", "fragment"), [("model-q4.gguf", "GGUF"), ("pytorch_model.bin", "Pickle")])
def test_a_folder_with_other_weights(copy, name, fragment):
    folder = copy("plain-llama").folder
    (folder / WEIGHTS).rename(folder / name)
    for bystander in (f"._{name}", f"._{WEIGHTS}", "consolidated.safetensors"):
        (folder / bystander).touch()
    assert_refused(folder, f"has {name}", fragment)


def test_a_folder_with_only_an_adapter(copy):
    folder = copy("plain-llama").folder
    (folder / WEIGHTS).rename(folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text("{}")
    assert_refused(folder, "is an adapter")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_missing_file(copy, name):
    folder = copy("plain-llama").folder
    (folder / name).unlink()
    assert_refused(folder, name)


@pytest.mark.parametrize("outside", ["../elsewhere.safetensors", "a/../../elsewhere.safetensors", "{absolute}"])
def test_an_index_that_leaves_the_folder(copy, outside):
    folder = copy("plain-llama").folder
    elsewhere = (folder / WEIGHTS).rename(folder.parent / "elsewhere.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": {"model.norm.weight": outside.format(absolute=elsewhere)}}))
    assert_refused(folder, INDEX, "outside")


@pytest.mark.parametrize(
    ("text", "fragment"),
    [("{", "not valid JSON"), ("[]", "object"), ('{"a":' * 100_000, "nested"), (POINTER.decode(), "LFS")],
    ids=["cut", "list", "deep", "pointer"],
)
def test_a_config_that_is_no_config(copy, text, fragment):
    folder = copy("plain-llama").folder
    (folder / "config.json").write_text(text)
    assert_refused(folder, "config.json", fragment)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_hidden_layers", 10**9),
        ("hidden_size", -64),
        ("hidden_size", "64"),
        ("vocab_size", None),
        ("num_key_value_heads", 3),
        ("head_dim", 1024),
        ("num_experts_per_tok", 7),
        ("hidden_act", "relu2"),
        ("rope_scaling", {"rope_type": "spiral"}),
        ("layer_types", ["full_attention"]),
        ("model_type", "mamba"),
    ],
)
def test_a_setting_that_cannot_be_right(copy, key, value):
    checkpoint = copy("plain-qwen3-moe")
    checkpoint.config[key] = value
    assert_refused(checkpoint.save(), "config.json", key)


def test_a_config_that_belongs_to_other_weights(copy):
    checkpoint = copy("gptq-3bit")
    checkpoint.config["intermediate_size"] = 256
    assert_refused(checkpoint.save(), "gate_proj.qweight", "I32 [12, 128]", "256 outputs")


def test_a_runaway_regular_expression(copy):
    checkpoint = copy("ct-mxfp4")
    checkpoint.quantization["ignore"] = ["re:(.*.*)*[XY]{2}$"]
    assert_refused(checkpoint.save(), "config.json", "(.*.*)*")


def test_names_cannot_send_escapes_to_the_terminal(copy):
    checkpoint = copy("plain-llama")
    checkpoint.tensors["evil\x1b[2J\x9b1m\nforged"] = Tensor.of("F32", [1], [0])
    folder = checkpoint.save()
    for output in (nibble("check", folder).stdout, nibble("serve", folder, "--port", "0").stderr):
        assert r"evil\x1b[2J\xc2\x9b1m\x0aforged" in output
        assert "\x1b" not in output


def test_files_as_editors_python_and_the_hub_cache_leave_them(copy, tmp_path):
    checkpoint = copy("plain-qwen3-moe")
    folder = checkpoint.folder
    checkpoint.config["time_step_limit"] = [float("nan"), float("inf")]
    for name, content in {"config.json": checkpoint.config, INDEX: json.loads((folder / INDEX).read_text())}.items():
        (folder / name).write_bytes(b"\xef\xbb\xbf" + json.dumps(content, indent=2).replace("\n", "\r\n").encode())
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(list(folder.iterdir())):
        path.rename(tmp_path / "blobs" / str(number))
        path.symlink_to(f"../blobs/{number}")
    assert_right(folder)


def test_leftovers_beside_the_weights(copy):
    folder = copy("plain-llama").folder
    (folder / INDEX).write_text(json.dumps({"weight_map": {"model.norm.weight": "model-00001-of-00009.safetensors"}}))
    (folder / "._model.safetensors").write_bytes(b"resource fork")
    shutil.copy(folder / WEIGHTS, folder / "consolidated.safetensors")
    assert_right(folder)


def test_two_models_in_one_folder(copy):
    folder = copy("gptq-legacy-desc-act").folder
    shutil.copy(folder / "gptq_model-4bit-32g.safetensors", folder / "other.safetensors")
    assert "stored twice" in messages(check(folder)["problems"])
