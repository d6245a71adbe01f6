"""Pipeline stages in one process, and the layers that a GPU leaves to the CPU."""

import json

import pytest
from checkpoints import assert_right, check, messages, nibble
from serving import CHECKPOINTS, DEVICES_FOR_TWO_RANKS, TINY, Server

LAGUNA = CHECKPOINTS / "seed-laguna-int4-int8-experts"
SHARES_CACHES = CHECKPOINTS / "plain-gemma4-e2b"
RECURRENT = CHECKPOINTS / "seed-qwen3_next-ct-int4"
KINDS_OF_CACHE = [
    LAGUNA,
    SHARES_CACHES,
    RECURRENT,
    CHECKPOINTS / "seed-gemma4-autoround",
    CHECKPOINTS / "plain-nemotron-h-latent",
    CHECKPOINTS / "seed-glm4_moe_lite-ct-int4",
]
GPUS = [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("vulkan", marks=pytest.mark.vulkan)]
SMALL = ["--kv-cache-memory-bytes", "64M"]


@pytest.fixture
def llama_8b(tmp_path):
    """Flags for 15 GiB of weights, of which there is only a config."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | sizes | heads))
    return tmp_path, "--load-format", "dummy", "--skip-tokenizer-init", "--device", "cuda"


def layers_of(report):
    return [stage["layers"] for stage in report["memory"]["stages"]]


@pytest.mark.parametrize("device", DEVICES_FOR_TWO_RANKS)
@pytest.mark.parametrize("folder", KINDS_OF_CACHE, ids=lambda folder: folder.name)
def test_three_stages_with_chunks_in_flight(folder, device):
    device += "" if device == "cpu" else ",0"
    assert_right(folder, "-pp", "3", "--device", device, "--max-num-batched-tokens", "7", *SMALL)


@pytest.mark.parametrize("device", DEVICES_FOR_TWO_RANKS)
@pytest.mark.parametrize("folder", [LAGUNA, RECURRENT], ids=lambda folder: folder.name)
def test_two_stages_of_two_ranks_on_the_fast_path(folder, device):
    device += "" if device == "cpu" else ",0,0"
    assert_right(folder, "-pp", "2", "-tp", "2", "--device", device, *SMALL, exact=False)


@pytest.mark.parametrize("folder", [SHARES_CACHES, RECURRENT], ids=lambda folder: folder.name)
def test_stages_with_only_the_embedding_or_the_head(folder, monkeypatch):
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", f"0,{check(folder, '--dtype', 'auto')['layers']},0")
    assert layers_of(check(folder, "-pp", "3"))[::2] == [0, 0]
    assert_right(folder, "-pp", "3")


@pytest.mark.parametrize("device", DEVICES_FOR_TWO_RANKS)
@pytest.mark.parametrize("folder", [LAGUNA, RECURRENT], ids=lambda folder: folder.name)
def test_many_streams_with_too_little_cache_get_what_each_would_alone(folder, device):
    prompts = [list(range(1, 40)) + list(range(50 + n, 60 + 3 * n)) for n in range(8)]
    body = {"prompt": prompts, "max_tokens": 50, "temperature": 0, "n": 2, "ignore_eos": True, "return_token_ids": True}
    flags = ["--max-model-len", "128", "--device", device, "-pp", "2"]
    with Server(folder) as server:
        wanted = [choice["token_ids"] for choice in server.json("/v1/completions", body)["choices"]]
    one = check(folder, *flags, "--dtype", "float32", "--max-num-seqs", "1")["memory"]["ranks"]
    with Server(folder, *flags, "--kv-cache-memory-bytes", str(2 * max(rank["cache_bytes"] for rank in one))) as server:
        assert [choice["token_ids"] for choice in server.json("/v1/completions", body)["choices"]] == wanted
        assert server.metric("num_preemptions_total") > 0


def test_stages_are_sized_to_their_cards(llama_8b):
    assert layers_of(check(*llama_8b, "-pp", "2", "--device-memory", "12G")) == [16, 16]
    report = check(*llama_8b, "-pp", "2", "--device-memory", "16G,8G", "--max-model-len", "16K")
    assert report["ok"]
    assert 22 <= layers_of(report)[0] <= 25
    for stage, rank in zip(report["memory"]["stages"], report["memory"]["ranks"], strict=True):
        assert 0.9 * stage["budget_bytes"] < rank["total_bytes"] <= stage["budget_bytes"]
    assert "stage 1: layers 16 to 31 and the head" in nibble("check", *llama_8b, "-pp=2", "--device-memory=12G").stdout


def test_large_cards_are_filled_by_the_cache_and_not_by_the_weights(llama_8b):
    memory = check(*llama_8b, "-pp", "4", "--device-memory", "80G")["memory"]
    assert [stage["layers"] for stage in memory["stages"]] == [8, 8, 8, 8]  # though two have 1 GiB more of weights


def test_stages_together_hold_no_more_for_a_page_than_one_would(llama_8b):
    flags = ["--device-memory", "80G", "--max-model-len", "1K", "--max-num-seqs", "4"]
    caches = [[rank["cache_bytes"] for rank in check(*llama_8b, *flags, "-pp", n)["memory"]["ranks"]] for n in "13"]
    assert sum(caches[1]) == caches[0][0]


def test_cuts_that_cannot_be_made_are_refused(monkeypatch):
    assert "at most 4 stages" in messages(check(TINY, "-pp", "5")["problems"])
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "4,1")
    assert "keys and values that are shared" in messages(check(SHARES_CACHES, "-pp", "2")["problems"])
    assert "must deal 2 layers to 2 stages" in messages(check(TINY, "-pp", "2")["problems"])
    assert "one for each stage" in nibble("check", TINY, "--device-memory", "8G,8G").stderr


def test_a_stage_that_fails_is_named(copy, monkeypatch):
    name = "model.layers.0.mlp.up_proj.scales"
    folder = copy("gptq-3bit").change(name, lambda scales: scales.with_value(0, float("nan"))).save()
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "0,1,1")
    result = nibble("serve", folder, "--port", "0", "--device", "cpu", "-pp", "3")
    assert result.returncode == 1
    assert f"nibble: stage 1: {name} holds a non-finite scale" in result.stderr


def test_compare_sees_every_layer_of_a_pipeline():
    folder = CHECKPOINTS / "gptq-3bit"
    command = ["compare", folder, folder, "--exact-original", "--device", "cpu", "--threads", "1", "--json"]
    whole, staged = (json.loads(nibble(*command, "-pp", stages).stdout) for stages in "12")
    assert staged == whole


def test_the_cpu_takes_the_layers_that_do_not_fit(llama_8b):
    assert len(layers_of(check(*llama_8b, "--device-memory", "24G"))) == 1
    report = check(*llama_8b, "--device-memory", "16G")
    assert [stage["gpu"] for stage in report["memory"]["stages"]] == [False, True]
    assert 16384 <= report["memory"]["context"] < 2 * 16384
    assert f"the CPU runs the embedding and {layers_of(report)[0]} of the 32 layers" in messages(report["notes"])
    assert "does not fit" in messages(check(*llama_8b, "--device-memory", "16G", "--cpu-offload-gb", "0")["problems"])
    asked = check(*llama_8b, "--device-memory", "24G", "--cpu-offload-gb", "2")
    assert layers_of(asked) == [3, 29]  # the embedding takes 0.98 GiB, and a layer 0.41


def test_a_host_that_lacks_the_memory_too_says_so(llama_8b):
    report = check(*llama_8b, "--device-memory", "24G", "--hf-overrides", '{"intermediate_size": 1400000}')
    assert "does not fit in memory: stage 0, on the CPU, needs" in messages(report["problems"])


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("folder", [LAGUNA, RECURRENT, TINY], ids=lambda folder: folder.name)
def test_layers_on_the_cpu_before_a_gpu(folder, device):
    if device == "cuda" and folder != TINY:
        pytest.skip("CUDA leaves their experts to the host instead")
    flags = ["--device", device, *SMALL, "--cpu-offload-gb", str(check(folder)["weight_bytes"] / 2**31)]
    assert all(layers_of(check(folder, *flags)))
    assert_right(folder, *flags, "--kv-offloading-size", "0.01")
