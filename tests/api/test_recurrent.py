"""A recurrent state is cached, shared and preempted like keys and values, and changes no answer."""

import random

import pytest
from serving import CHECKPOINTS, DEVICES, Server

# Their decays range from a token or two to the whole prompt.
MODELS = ["plain-qwen3_5-moe-text", "plain-nemotron-h-latent"]
# Every sequence fills the context, so those that a small cache admits together must outgrow it.
SAMPLED = {"temperature": 1, "seed": 5, "max_tokens": 256}


def branching_prompts(seed):
    choose = random.Random(seed)
    trunk = choose.choices(range(4, 320), k=130)
    return [
        trunk[: choose.choice([0, 70, 130])] + choose.choices(range(4, 320), k=choose.randint(1, 70)) for _ in range(12)
    ]


def together(server, prompts):
    choices = server.complete(prompts, ignore_eos=True, return_token_ids=True, **SAMPLED).choices
    return [choice.token_ids for choice in choices]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("model", MODELS)
def test_the_same_alone_batched_after_a_prefix_hit_and_after_preemption(model, seed, device):
    prompts = branching_prompts(seed)
    folder, flags = CHECKPOINTS / model, ["--max-model-len", "256", "--device", device]

    with Server(folder, *flags, "--no-enable-prefix-caching") as server:
        alone = [server.tokens(prompt, **SAMPLED) for prompt in prompts]
        assert together(server, prompts) == alone

    with Server(folder, *flags, "--max-num-batched-tokens", "7" if seed else "256") as server:
        for _ in range(2):
            assert [server.tokens(prompt, **SAMPLED) for prompt in prompts] == alone
        assert together(server, prompts) == alone
        assert server.metric("prefix_cache_hits_total") > sum(map(len, prompts))

    with Server(folder, *flags, "--kv-cache-memory-bytes", "400K", "--max-num-batched-tokens", "24") as server:
        assert together(server, prompts) == alone
        assert server.metric("num_preemptions_total") > 0


@pytest.mark.parametrize("device", DEVICES)
def test_a_later_turn_computes_little_of_a_long_history(device):
    choose = random.Random(0)
    history, last_turn = (choose.choices(range(4, 320), k=count) for count in (20000, 150))
    header, reasoning_opener = [1, 7, 8], [9, 10]
    flags = ["--hf-overrides.text_config.max_position_embeddings", "32768", "--dtype", "auto", "--device", device]
    with Server(CHECKPOINTS / "seed-qwen3_5-autoround", *flags, "--enable-prompt-tokens-details") as server:
        reply = server.tokens(history + header + reasoning_opener, max_tokens=30)
        # As a template does, this drops the reasoning.
        usage = server.complete(history + header + reply[20:] + last_turn, max_tokens=1).usage
        assert usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens <= len(last_turn) + 64


def test_a_turn_of_many_tool_calls_does_not_crowd_out_the_history_before_it():
    choose = random.Random(0)
    history = prompt = choose.choices(range(4, 320), k=4000)
    flags = [
        "--hf-overrides.text_config.max_position_embeddings",
        "32768",
        "--max-model-len",
        "8192",
        "--dtype",
        "auto",
    ]
    with Server(CHECKPOINTS / "seed-qwen3_5-autoround", *flags, "--kv-cache-memory-bytes", "4M") as server:
        for _ in range(80):
            server.complete(prompt, max_tokens=1)
            prompt = prompt + choose.choices(range(4, 320), k=40)
        hits = server.metric("prefix_cache_hits_total")
        server.complete(history + choose.choices(range(4, 320), k=100), max_tokens=1)
        assert server.metric("prefix_cache_hits_total") - hits >= len(history) - 600
