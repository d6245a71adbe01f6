"""vLLM's command line: its spellings, its config file, and the flags that nibble ignores or lacks."""

import json
import os
from pathlib import Path

import pytest
from checkpoints import check, messages, nibble
from serving import CHECKPOINTS, TINY, Server

LAGUNA = CHECKPOINTS / "seed-laguna-int4-int8-experts"


def settings(*arguments):
    result = nibble("check", "--json", *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    memory = json.loads(result.stdout)["memory"]
    return memory["context"], len(memory["ranks"])


@pytest.mark.parametrize(
    "flags",
    [
        "--max-model-len 1024 --tensor-parallel-size 2",
        "--max_model_len=1K -tp 2",
        "--max-model 1.024k -tp=2",
        "--max-model-len 1K -tp 2 --kv-cache-d auto --hf-token --max-num-queued-reqs 9 --max-num-scheduled-tokens 1K",
        "--max-model-len 64 --tensor_par 2 --max-model-len 1024",
        '--hf-overrides {"max_position_embeddings":1024,"rope_parameters":null} -tp 2 --max-model-len -1',
        "--hf_overrides.max_position_embeddings 1024 --hf-overrides.rope_parameters.full_attention.factor=2 -tp 2",
    ],
)
def test_spellings(flags):
    assert settings(LAGUNA, "--device", "cpu", *flags.split()) == (1024, 2)


def test_the_model_may_come_last_or_as_a_flag():
    assert settings("--enforce-eager", LAGUNA) == settings("--model", LAGUNA) == (2048, 1)


def test_a_model_is_required():
    result = nibble("check", "--json")
    assert result.returncode == 2
    assert "MODEL is required" in result.stderr


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_both_scheduling_policies_are_accepted_without_a_note(policy):
    assert check(TINY, "--scheduling-policy", policy)["notes"] == check(TINY)["notes"]


def test_a_config_file_is_beaten_by_the_command_line(tmp_path):
    config = tmp_path / "serve.yaml"
    config.write_bytes(
        f"\ufeff---\r\nmodel: {LAGUNA}\r\nmax_model_len: 1k  # tokens\r\ntensor-parallel-size: 2\r\ndevice: cpu\r\n"
        "enforce-eager: yes\r\nenable-lora: false\r\nhost:\r\nserved-model-name: [a, b]\r\n".encode()
    )
    assert settings("--config", config) == (1000, 2)
    assert settings(TINY, "--config", config, "--max-model-len", "99") == (99, 2)


def test_other_commands_take_a_serving_config(tmp_path):
    config = tmp_path / "serve.yaml"
    config.write_text(
        "model: /nothing\nport: 1\ndevice: cpu\nmax-model-len: 1_00\n"
        "override-generation-config.max_new_tokens: 1\noverride-generation-config.temperature: 0\n"
    )
    expected = nibble("run", TINY, "--device", "cpu", "--max-tokens", "1", "--temperature", "0", input="Hi\n")
    result = nibble("run", TINY, "--config", config, input="Hi\n")
    assert (result.returncode, result.stdout) == (0, expected.stdout)
    assert settings(TINY, "--config", config) == (100, 1)


def test_a_config_file_gives_lists_and_maps(tmp_path):
    config = tmp_path / "serve.yaml"
    config.write_text("api-key:\n  - one\n  - '002'\noverride-generation-config:\n  max_new_tokens: 3\n")
    with Server(TINY, "--config", str(config)) as server:
        assert server.request("/v1/models").status == 401
        reply = server.request("/v1/completions", {"prompt": [1], "ignore_eos": True}, {"Authorization": "Bearer 002"})
        assert json.loads(reply.text)["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize(
    ("text", "fragment"),
    [
        ("port: [", "line"),
        ("- port", "map"),
        ("prot: 1", "--prot"),
        ("api-key: #secret", "--api-key"),
        ("port: [1, 2]", "--port"),
        ("hf-overrides: &a {b: *a}", "nested"),
        (
            "hf-overrides: {a0: &a0 [1, 1], "
            + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}], " for i in range(40))
            + "}",
            "values",
        ),
    ],
)
def test_a_bad_config_file(tmp_path, text, fragment):
    (tmp_path / "serve.yaml").write_text(text)
    result = nibble("check", TINY, "--config", tmp_path / "serve.yaml")
    assert result.returncode == 2
    assert "serve.yaml" in result.stderr
    assert fragment in result.stderr


def test_flags_that_cannot_change_results_are_accepted_with_a_note():
    flags = (
        "--trust-remote-code --moe-backend marlin -cc.cudagraph_mode=NONE -O3 --language-model-only -pp 1 --task auto"
    )
    notes = messages(check(TINY, *flags.split())["notes"])
    assert all(
        f"--{flag} has no effect" in notes for flag in ("trust-remote-code", "moe-backend", "compilation-config")
    )


@pytest.mark.parametrize(
    ("flags", "fragment"),
    [
        ("--default-mm-loras.image a", "adapters"),
        ("--speculative-config.method medusa", "no method 'medusa'"),
        ("--spec-tokens 3", "needs the drafter's `model`"),
        ("-sc.method ngram -sc.rejection_sample_method fly", "only exactly"),
        ("-sc.method ngram -sc.prompt_lookup_min 4 -sc.prompt_lookup_max 2", "prompt_lookup_max"),
        ("-sc.method ngram -sc.num_speculative_tokens 33", "limit is 32"),
        ("-sc.method ngram -sc.parallel_drafting true", "parallel_drafting"),
        ("-pp 0", "--pipeline-parallel-size"),
        ("--kv-offloading-size 1 --no-enable-prefix-caching", "extends the prefix cache"),
        ("--cpu-offload-gb some", "--cpu-offload-gb"),
        ("--structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace"),
        ("--masked-token-ids 1 2", "logit_bias"),
        ("--hf-config-path other", "--hf-overrides"),
        ("--exclude-tools-when-tool-choice-none", "leave out its tools"),
        ("--convert reward", "classify"),
        ("--ssl-ciphers ALL", "ciphers"),
        ("-dpl 2", "replicas"),
        ("--step-timeout -1", "--step-timeout"),
        ("--log-level loud", "loud"),
        ("--device-ids 2,3", "one for each rank"),
        ("--kv-cache-dtype fp8_e5m2", "fp8_e5m2"),
        ("--scheduling-policy lifo", "fcfs, priority"),
        ("--api-key []", "no key"),
        ("--api-key=", "--api-key"),
        ("--tool-call-parser hermez", "hermez is not known"),
        ("--chat-template-content-format xml", "xml is not known"),
        ("--ssl-keyfile key.pem", "needs --ssl-certfile"),
        ("--frobnicate", "--frobnicate"),
        ("--max 3", "could mean"),
        ("--port", "needs a value"),
        ("--port 70000", "65535"),
        ("--max-model-len 1.5", "whole number"),
        ("--gpu-memory-utilization 90", "--gpu-memory-utilization"),
        ("--hf-overrides {", "not valid JSON"),
        ("--device tpu", "tpu"),
        ("--device cuda:0 -tp 2", "one for each rank"),
        ("another-model", "another-model"),
    ],
)
def test_bad_usage(flags, fragment):
    result = nibble("serve", TINY, "--port", "0", *flags.split())
    assert result.returncode == 2
    assert fragment in result.stderr


def test_every_flag_of_vllm_is_known_by_its_whole_name_and_takes_what_it_takes_there():
    _, switches, with_values = Path(__file__).with_name("vllm_flags.txt").read_text().split("\n\n")
    for name in switches.split():
        assert nibble("serve", f"--{name}=1").stderr == f"nibble: --{name} takes no value\n"
    for name in set(with_values.split()) - {"hf-token"}:
        assert nibble("serve", f"--{name}").stderr == f"nibble: --{name} needs a value\n"


def test_values_that_ask_for_nothing_are_accepted():
    flags = "--convert auto --tool-strict-level auto --additional-config {} --kv-events-config None -pcp 1 --no-grpc"
    assert check(TINY, *flags.split(), "--step-timeout", "0")["notes"] == check(TINY)["notes"]


def test_an_ignored_list_gets_one_note():
    notes = check(TINY, "--numa-bind-nodes", "0", "1", "--mamba-backend", "triton")["notes"]
    assert [(note["message"].split()[0], note["count"]) for note in notes] == [
        ("--numa-bind-nodes", 1),
        ("--mamba-backend", 1),
    ]


@pytest.mark.parametrize(
    ("name", "refused", "harmless"),
    [
        ("VLLM_BATCH_INVARIANT", "1", "0"),
        ("VLLM_MODEL_REDIRECT_PATH", "models.json", ""),
        ("VLLM_DP_SIZE", "2", "1"),
        ("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "soon", "600"),
    ],
)
def test_a_variable_that_would_change_a_result_is_refused(monkeypatch, name, refused, harmless):
    monkeypatch.setenv(name, refused)
    result = nibble("check", TINY)
    assert (result.returncode, name in result.stderr) == (2, True)
    monkeypatch.setenv(name, harmless)
    assert check(TINY)["ok"]


def test_other_variables_are_named_in_a_note(monkeypatch):
    for name in ("VLLM_USE_DEEP_GEMM", "VLLM_USE_MODELSCOPE", "VLLM_API_KEY"):
        monkeypatch.setenv(name, "1")
    assert "no effect: VLLM_USE_DEEP_GEMM, VLLM_USE_MODELSCOPE\n" in messages(check(TINY)["notes"]) + "\n"


def test_the_key_may_come_from_the_environment(monkeypatch):
    monkeypatch.setitem(os.environ, "VLLM_API_KEY", "secret")
    with Server(TINY) as server:
        assert server.request("/v1/models").status == 401
        assert server.request("/v1/models", headers={"Authorization": "Bearer secret"}).status == 200


@pytest.mark.parametrize("command", ["serve", "run", "check", "compare", "bench"])
def test_help_gives_examples(command):
    assert command in nibble("--help").stdout
    assert f"Examples:\n  nibble {command} " in nibble(command, "--help").stdout


def test_a_model_from_a_flag_leaves_the_prompt_its_place():
    assert nibble("run", "--model", TINY, "some/prompt", "--max-tokens", "1", "--device", "cpu").returncode == 0


def test_a_named_format_needs_a_quantized_checkpoint():
    assert check(LAGUNA, "-q", "compressed-tensors")["ok"]
    assert "is unquantized" in messages(check(TINY, "-q", "awq")["problems"])


def test_overrides_reach_the_text_model_and_keep_their_nulls():
    wrapped = check(CHECKPOINTS / "plain-llama4", "--hf-overrides.max_position_embeddings", "77")
    assert wrapped["memory"]["context"] == 77
    flags = ("--hf-overrides", '{"sliding_window": null, "max_position_embeddings": 100000}')
    unwindowed = check(CHECKPOINTS / "plain-mistral", *flags, "--kv-cache-memory-bytes", "4M")
    assert unwindowed["memory"]["longest_context"] < 100000
    assert "rope_parameters" in messages(check(LAGUNA, "--hf-overrides.rope_theta", "5")["problems"])


@pytest.mark.parametrize("flag", ["--tool-call-parser", "--ssl-certfile", "--default-chat-template-kwargs"])
def test_check_refuses_the_flags_that_serve_would(flag):
    assert not check(TINY, flag, "/nothing")["ok"]
    assert not check(TINY, flag, __file__)["ok"]


def test_the_version_describes_the_cpu_as_a_model_would_use_it():
    name, cpu, cuda, mpi, *vulkan = nibble("--version").stdout.splitlines()
    assert {line.split()[0] for line in vulkan} == {"Vulkan:"}
    assert (name.split()[0], cuda.split()[0], mpi.split()[0]) == ("nibble", "CUDA:", "MPI:")
    sizes = ["--prompt-tokens", "8", "--depth", "8", "--batch", "1", "--decode-tokens", "2", "--repeats", "1"]
    assert cpu.removeprefix("CPU:").strip() in nibble("bench", TINY, "--device", "cpu", *sizes).stdout
