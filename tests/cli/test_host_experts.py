"""Experts that a GPU leaves in host memory."""

import json

import pytest
from checkpoints import assert_right, check, messages
from pictures import IMAGES
from serving import CHECKPOINTS

GIB = 2**30
SCOUT = IMAGES / "llama4-scout-style"
LAYER_BYTES = 64 * 3 * 2048 * 256 * 2


@pytest.fixture
def mixture(tmp_path):
    """Flags for 16 layers that have 3 GiB of experts together, of which there is only a config."""
    sizes = {"hidden_size": 2048, "intermediate_size": 4096, "num_hidden_layers": 16, "vocab_size": 1024}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 4096}
    experts = {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_moe"} | sizes | heads | experts))
    return tmp_path, "--load-format", "dummy", "--skip-tokenizer-init", "--device", "cuda"


def rank_of(report):
    assert report["ok"], report["problems"]
    (rank,) = report["memory"]["ranks"]
    assert rank["total_bytes"] <= report["memory"]["budget_bytes"]
    return rank


def test_experts_stay_on_a_gpu_that_has_room(mixture):
    rank = rank_of(check(*mixture, "--device-memory", "8G"))
    assert rank["host_expert_bytes"] == rank["expert_cache_bytes"] == 0


def test_the_gpu_caches_the_experts_that_do_not_fit(mixture):
    report = check(*mixture, "--device-memory", "3G")
    rank = rank_of(report)
    assert rank["host_expert_bytes"] == 16 * LAYER_BYTES
    assert rank["host_expert_token_bytes"] == LAYER_BYTES
    assert rank["expert_cache_bytes"] > GIB > rank["weight_bytes"]
    assert report["memory"]["context"] == 4096
    assert "the experts of 16 of the layers are in host memory" in messages(report["notes"])
    assert "tokens/s" in messages(report["notes"])
    assert "does not fit" in messages(check(*mixture, "--device-memory", "3G", "--cpu-offload-gb", "0")["problems"])


def test_a_named_size_is_freed_on_the_gpu(mixture):
    flags = [*mixture, "--device-memory", "8G", "--cpu-offload-gb", "1"]
    rank = rank_of(check(*flags))
    assert GIB <= rank["host_expert_bytes"] - rank["expert_cache_bytes"] < GIB + LAYER_BYTES
    fixed = rank_of(check(*flags, "--expert-cache-bytes", "0"))
    assert (fixed["host_expert_bytes"], fixed["expert_cache_bytes"]) == (6 * LAYER_BYTES, 0)


def test_a_host_that_lacks_the_memory_says_so(mixture):
    flags = [*mixture, "--device-memory", "80G", "--hf-overrides", '{"moe_intermediate_size": 1048576}']
    assert "of host memory" in messages(
        check(*flags, "--cpu-offload-gb", "13000", "--expert-cache-bytes", "0")["problems"]
    )
    assert "does not fit" in messages(check(*flags)["problems"])


def test_a_tower_comes_before_the_cache_and_before_layers_unless_it_cannot_fit(copy):
    model = copy(SCOUT)
    for file in model.folder.glob("*.safetensors"):
        file.unlink()
    model.config.pop("quantization_config")
    model.config["text_config"] |= {"hidden_size": 2048, "intermediate_size": 512, "num_local_experts": 128}
    model.config["text_config"] |= {"num_attention_heads": 256, "num_key_value_heads": 2, "head_dim": 128}

    def plan(tower_width):
        model.config["vision_config"]["intermediate_size"] = tower_width
        (model.folder / "config.json").write_text(json.dumps(model.config))
        flags = ["--load-format", "dummy", "--device", "cuda", "--max-num-batched-tokens", "256"]
        return check(model.folder, *flags, "--device-memory", "3G")

    small, large, larger, huge = plan(64), plan(2**19), plan(2**21), plan(2**24)
    assert small["images"] and large["images"]
    assert 0 < rank_of(large)["expert_cache_bytes"] < rank_of(small)["expert_cache_bytes"]
    assert larger["images"] and [stage["gpu"] for stage in larger["memory"]["stages"]] == [False, True]
    assert rank_of(huge)["host_expert_bytes"] and "tower does not fit" in messages(huge["notes"])


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["0", "100K", "64M"])
@pytest.mark.parametrize("split", [[], ["-tp", "2"], ["-tp", "2", "-ep"], ["-pp", "2"]], ids=" ".join)
def test_answers_are_right_with_any_cache(split, cache):
    flags = ["--device", "cuda:0,0" if split else "cuda", *split, "--kv-cache-memory-bytes", "64M"]
    flags += ["--cpu-offload-gb", "1", "--expert-cache-bytes", cache]
    folder = CHECKPOINTS / "seed-laguna-int4-int8-experts"
    assert all(rank["host_expert_bytes"] for rank in check(folder, *flags)["memory"]["ranks"])
    assert_right(folder, *flags)
