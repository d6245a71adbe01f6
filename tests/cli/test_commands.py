"""`run`, `compare` and `bench`."""

import json
import math
import os
import pty
import subprocess

import pytest
from checkpoints import logprobs, nibble
from scripted import write_scripted_model
from serving import CHECKPOINTS, NIBBLE, TINY, Server

EXACT = ("--device", "cpu", "--dtype", "float32", "--threads", "1")


def report_of(*arguments):
    result = nibble(*arguments, "--json", *EXACT)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_run_gives_the_answers_that_the_server_gives():
    folder = CHECKPOINTS / "plain-qwen2"
    with Server(folder) as server:
        first = server.chat("Hello", max_tokens=6).choices[0].message.content
        turns = [("user", "Hello"), ("assistant", first), ("user", "More")]
        history = [{"role": role, "content": content} for role, content in turns]
        second = server.chat(history, max_tokens=6).choices[0].message.content
    flags = ("--temperature", "0", "--max-tokens", "6", *EXACT)
    assert nibble("run", folder, "Hello", *flags).stdout.split() == first.split()
    assert nibble("run", folder, *flags, input="Hello\n\nMore\n").stdout.split() == f"{first}\n{second}".split()


@pytest.mark.parametrize("on_terminal", [("stdout", "stderr"), ("stderr",)])
def test_run_keeps_escape_codes_from_the_terminal(tmp_path, on_terminal):
    answer = "b\x1b]0;title\x07 \x9b31m\x7f\té\nend"
    template = "{# <think></think> #}{{ messages[0].content }}"
    folder = write_scripted_model(
        tmp_path, f"<think>a\x1b[2J \x9d0;</think>{answer}", template, ["<think>", "</think>"]
    )
    screen, terminal = pty.openpty()
    streams = {"stdout": subprocess.PIPE} | dict.fromkeys(on_terminal, terminal)
    command = [NIBBLE, "run", folder, "Hello", "--temperature", "0", "--log-level", "ERROR", *EXACT]
    result = subprocess.run(command, **streams, check=True, timeout=120)
    shown = os.read(screen, 4096).decode()
    assert r"a\x1b[2J \xc2\x9d0;" in shown
    if "stdout" in on_terminal:
        assert r"b\x1b]0;title\x07 \xc2\x9b31m\x7f" + "\té\r\nend" in shown
    else:
        assert result.stdout.decode() == answer + "\n"


def test_perplexity_agrees_with_the_server(tmp_path):
    text = "The river moves little more than silt, for most of the year. " * 2
    (tmp_path / "text").write_text(text)
    with Server(TINY) as server:
        scored = logprobs(server, server.json("/tokenize", {"prompt": text})["tokens"], 0)
    report = report_of("compare", TINY, "--text", tmp_path / "text")
    assert report["tokens"] == len(scored)
    assert math.log(report["perplexity"]) == pytest.approx(-sum(scored) / len(scored), abs=1e-4)


def test_a_model_equals_itself():
    report = report_of("compare", CHECKPOINTS / "gptq-3bit", CHECKPOINTS / "gptq-3bit")
    assert report["perplexity"] == report["original_perplexity"]
    assert (report["kl_divergence"], report["top1_agreement"], report["furthest_matrices"]) == (0, 1, [])


def test_an_exact_original_shows_what_the_fast_path_costs():
    model = CHECKPOINTS / "gptq-3bit"
    report = json.loads(nibble("compare", model, model, "--exact-original", "--device", "cpu", "--json").stdout)
    assert report["original_perplexity"] == pytest.approx(report_of("compare", model)["perplexity"], rel=1e-6)
    assert report["kl_divergence"] > 0


def test_compare_finds_the_matrix_that_an_exporter_got_wrong(copy):
    wrong = copy("gptq-3bit").change(r"1\.mlp\.up_proj\.scales", lambda scales: scales.map(lambda value: value * 2))
    report = report_of("compare", wrong.save(), CHECKPOINTS / "gptq-3bit")
    assert report["kl_divergence"] > 0.01
    assert report["top1_agreement"] < 1
    assert report["furthest_matrices"] == [{"name": "model.layers.1.mlp.up_proj.qweight", "error": pytest.approx(1)}]
    assert report["matrix_caveat"] is None


def test_compare_says_when_smoothing_makes_distances_meaningless(copy):
    smoothed = copy("plain-llama").change("input_layernorm", lambda norm: norm.map(lambda value: value / 2))
    smoothed.change(r"[qkv]_proj", lambda weights: weights.map(lambda value: value * 2))
    result = nibble("compare", smoothed.save(), TINY, *EXACT)
    assert "0.0000 ± 0.0000" in result.stdout
    assert "meaningless" in result.stdout
    assert "100%" in result.stderr


def test_compare_refuses_unrelated_models():
    result = nibble("compare", TINY, CHECKPOINTS / "plain-mixtral")
    assert result.returncode == 1
    assert "different models" in result.stderr


def test_bench_measures_each_batch_at_each_depth():
    flags = ("--prompt-tokens", "8,40", "--batch", "1,3", "--depth", "4", "300", "--decode-tokens", "4")
    report = report_of("bench", CHECKPOINTS / "plain-mixtral", *flags, "--repeats", "1")
    assert [row["tokens"] for row in report["prefill"]] == [8, 40]
    assert [(row["batch"], row["depth"]) for row in report["decode"]] == [(1, 4), (1, 300), (3, 4), (3, 300)]
    assert all(row["tokens_per_second"] > 0 and row["bandwidth_share"] > 0 for row in report["decode"])
    assert report["peak_host_bytes"] > report["weight_bytes"]


@pytest.mark.parametrize("name", ["ct-hadamard-quip", "seed-laguna-int4-int8-experts", "plain-gemma4-e2b"])
def test_dummy_weights_need_only_the_headers(copy, name):
    folder = copy(name).change(".", lambda tensor: type(tensor)(tensor.dtype, tensor.shape, b"\xff" * len(tensor.data)))
    with Server(folder.save(), "--load-format", "dummy", "-tp", "3") as server:
        assert len(server.tokens(max_tokens=4)) == 4


def test_an_unquantized_dummy_needs_only_the_config(copy):
    folder = copy("plain-llama").folder
    (folder / "model.safetensors").unlink()
    with Server(folder, "--load-format", "dummy") as server:
        assert len(server.tokens(max_tokens=4)) == 4


@pytest.mark.parametrize("command", ["check", "run", "serve", "bench", "compare"])
def test_no_command_repeats_the_escape_codes_of_a_config(copy, command):
    checkpoint = copy("gptq-3bit").without_side_files()
    checkpoint.quantization["quant_method"] = "new\x1b[2J\x9b2J"
    result = nibble(command, checkpoint.save(), "--device", "cpu", *["--port", "0"] * (command == "serve"))
    shown = result.stdout + result.stderr
    assert r"new\x1b[2" in shown
    assert "\x1b" not in shown and "\x9b" not in shown
