"""What `nibble check` reports."""

import json
import os
import pty
import re
import subprocess

import pytest
from checkpoints import check, messages, nibble
from serving import CHECKPOINTS, NIBBLE, Server

LAGUNA = CHECKPOINTS / "seed-laguna-int4-int8-experts"


def test_the_verdict_comes_first_and_runs_of_layers_are_folded():
    result = nibble("check", LAGUNA)
    assert result.returncode == 0
    assert result.stdout.startswith("OK: ")
    assert re.search(r"experts: +layer 1 int4 g128; 2 int8 g128", result.stdout)
    assert re.search(r"shared_expert: +layers 1-2 bf16", result.stdout)
    assert re.search(r"v_proj: +absent by design in 1 layer", nibble("check", CHECKPOINTS / "plain-gemma4-moe").stdout)


@pytest.mark.parametrize(
    ("name", "allowed"),
    [
        ("ct-fp8-block", True),
        ("ct-int8-w8a8", True),
        ("fp8-tensor", True),
        ("modelopt-fp8", True),
        ("quark-fp8", True),
        ("ct-mxfp8-gemma3", False),
        ("ct-nvfp4-moe", False),
        ("seed-laguna-int4-int8-experts", False),
    ],
)
def test_it_says_where_activations_may_be_quantized(name, allowed):
    assert check(CHECKPOINTS / name)["w8a8"] == allowed
    assert ("--no-enable-w8a8" in nibble("check", CHECKPOINTS / name).stdout) == allowed
    assert not check(CHECKPOINTS / name, "--no-enable-w8a8")["w8a8"]


def test_weights_alone_give_no_leave_to_quantize_activations(copy):
    model = copy("ct-fp8-block")
    for group in model.quantization["config_groups"].values():
        group["input_activations"] = None
    assert not check(model.save())["w8a8"]


def test_colour_is_only_for_a_terminal():
    assert "\x1b" not in nibble("check", LAGUNA).stdout
    ours, theirs = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    subprocess.run([NIBBLE, "check", LAGUNA], stdout=theirs, env=environment, check=True)
    assert os.read(ours, 100).startswith(b"\x1b[1;32mOK")
    os.close(ours)
    os.close(theirs)


def test_weight_bytes_counts_the_tensors_that_are_used(copy):
    checkpoint = copy("seed-llama4-quark-mxfp4")
    text = [tensor for name, tensor in checkpoint.tensors.items() if name.startswith("language_model.")]
    report = check(checkpoint.folder)
    assert report["weight_bytes"] == sum(len(tensor.data) for tensor in text)
    assert report["set_aside"][0]["tensors"] == len(checkpoint.tensors) - len(text)
    assert "vision" in messages(report["notes"])


def test_every_problem_at_once_with_like_ones_folded(copy):
    checkpoint = copy(LAGUNA.name).drop(r"down_proj\.weight_scale").drop(r"1\.self_attn\.q_norm")
    problems = check(checkpoint.save(), "-tp", "5")["problems"]
    assert sorted(problem["count"] for problem in problems) == [1, 1, 8]
    assert all(fragment in messages(problems) for fragment in ("and 7 like it", "q_norm.weight", "at most 4"))


def test_a_family_that_is_not_served_still_has_its_quantization_described(copy):
    checkpoint = copy("awq-three-groups")
    checkpoint.config["model_type"] = "cohere"
    report = check(checkpoint.save())
    assert "cohere" in messages(report["problems"])
    assert report["quantization"] == "AWQ, 4-bit in groups of 64"


def test_it_answers_for_gpus_that_are_not_here():
    memory = check(LAGUNA, "--device", "cuda", "--device-memory", "20G", "-tp", "2")["memory"]
    assert memory["budget_bytes"] == int(0.92 * 20 * 2**30)
    assert len(memory["ranks"]) == 2
    assert all(rank["total_bytes"] <= memory["budget_bytes"] for rank in memory["ranks"])
    assert "does not fit" in messages(check(LAGUNA, "--device", "cuda", "--device-memory", "100M")["problems"])


def test_a_context_that_does_not_fit_says_what_would():
    flags = ("--kv-cache-memory-bytes", "600K", "--dtype", "float32", "--max-num-batched-tokens", "32")
    flags += ("--memory-limit", "1G")  # or the message would follow the free memory
    problem = messages(check(LAGUNA, *flags, "--max-model-len", "2K")["problems"])
    longest = int(re.search(r"--max-model-len (\d+) would fit", problem)[1])
    # Two full layers take 1 KiB a token, and the sliding one only its window.
    assert 550 < longest < 600
    assert check(LAGUNA, *flags, "--max-model-len", str(longest))["ok"]
    assert not check(LAGUNA, *flags, "--max-model-len", str(longest + 1))["ok"]
    assert problem in nibble("serve", LAGUNA, "--port", "0", "--device", "cpu", *flags, "--max-model-len", "2K").stderr
    with Server(LAGUNA, *flags) as server:
        assert server.json("/v1/models")["data"][0]["max_model_len"] == longest
        assert len(server.tokens([5] * (longest - 3), max_tokens=3)) == 3


def test_it_says_how_many_of_the_longest_sequences_fit():
    # Each takes 512 KiB in the two full layers, and a few pages in the sliding one.
    flags = ("--kv-cache-memory-bytes", "3M", "--dtype", "float32", "--max-model-len", "512")
    assert check(LAGUNA, *flags)["memory"]["max_concurrency"] == 5
    assert "sequences of 512 tokens that fit at once: 5\n" in nibble("check", LAGUNA, "--device", "cpu", *flags).stdout
    with Server(LAGUNA, *flags) as server:
        assert "room for 5 sequences" in server.log()
        server.complete([[token] * 500 for token in range(5, 10)], max_tokens=12, ignore_eos=True)
        assert server.metric("num_preemptions_total") == 0


def test_it_names_a_recurrent_state():
    report = nibble("check", CHECKPOINTS / "seed-qwen3_5_moe-gptq", "--device", "cpu").stdout
    assert "each sequence's recurrent state takes" in report
    assert " mlp:" not in report
    assert "recurrent" not in nibble("check", LAGUNA, "--device", "cpu").stdout


def test_a_context_beyond_the_config_needs_leave():
    assert "VLLM_ALLOW_LONG_MAX_MODEL_LEN" in messages(check(LAGUNA, "--max-model-len", "4K")["problems"])
    environment = os.environ | {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    assert nibble("check", LAGUNA, "--max-model-len", "4K", env=environment).returncode == 0


def test_each_of_two_ranks_holds_about_half_the_weights(copy):
    checkpoint = copy("plain-llama")
    checkpoint.config |= {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 32000}
    (checkpoint.save() / "model.safetensors").unlink()

    def weights(ranks):
        report = check(checkpoint.folder, "--load-format", "dummy", "-tp", str(ranks))
        return [rank["weight_bytes"] for rank in report["memory"]["ranks"]]

    assert max(weights(2)) <= 0.55 * weights(1)[0]


def test_a_model_that_is_not_there_is_a_problem_and_bad_usage_is_not(tmp_path):
    result = nibble("check", tmp_path / "nothing", "--json")
    assert result.returncode == 1
    assert "nothing" in messages(json.loads(result.stdout)["problems"])
    assert nibble("check").returncode == 2
    assert nibble("check", LAGUNA, "--device-memory", "lots").returncode == 2


def test_the_files_beside_a_large_tokenizer_are_read_too(copy):
    folder = copy("plain-qwen2").folder
    with (folder / "tokenizer.json").open("a") as tokenizer:
        tokenizer.write(" " * 2**20)
    (folder / "chat_template.jinja").write_text("{% if %}")
    assert "--chat-template" in messages(check(folder)["notes"])
    (folder / "tokenizer_config.json").write_text('{"eos_token": ')
    assert "tokenizer_config.json" in messages(check(folder)["problems"])


def test_a_cache_limit_that_is_too_low_is_named():
    assert "Raise --kv-cache-memory-bytes" in messages(check(LAGUNA, "--kv-cache-memory-bytes", "1K")["problems"])
