"""Greedy output must not depend on what else the server is doing, or has done."""

import random

import pytest
from serving import CHECKPOINTS, Server, eventually
from soak import SMALL_CACHE, soak

# Between them: full, sliding and chunked attention, shared KV, and experts.
MODELS = ["plain-llama", "seed-laguna-int4-int8-experts", "plain-gemma4-e2b", "plain-llama4"]


def answers(server, prompts):
    reply = server.complete(prompts, max_tokens=40, ignore_eos=True, return_token_ids=True)
    return [choice.token_ids for choice in reply.choices]


@pytest.mark.parametrize("model", MODELS)
def test_the_same_alone_batched_cached_and_preempted(model):
    choose = random.Random(0)
    shared = choose.choices(range(4, 320), k=50)
    prompts = [shared[: 10 * (i % 6)] + choose.choices(range(4, 320), k=5 + 2 * i) for i in range(16)]
    folder, context = CHECKPOINTS / model, ["--max-model-len", "128"]

    with Server(folder, *context, "--no-enable-prefix-caching") as server:
        alone = [answers(server, prompt)[0] for prompt in prompts]
        assert answers(server, prompts) == alone
        assert server.metric("prefix_cache_hits_total") == 0

    with Server(folder, *context, "--enable-prompt-tokens-details") as server:
        for _ in range(2):
            assert [answers(server, prompt)[0] for prompt in prompts] == alone
        assert server.complete(prompts[-1]).usage.prompt_tokens_details.cached_tokens > 0

    with Server(folder, *context, *SMALL_CACHE, "--max-num-batched-tokens", "24") as server:
        assert answers(server, prompts) == alone
        assert server.metric("num_preemptions_total") > 0


def test_a_client_that_goes_frees_its_pages():
    with Server(CHECKPOINTS / "plain-llama", "--max-num-seqs", "1") as server:
        with server.complete([5], stream=True, n=128, max_tokens=255, ignore_eos=True) as stream:
            next(stream)
        eventually(lambda: server.metric("request_success_total", "abort") > 0)
        eventually(lambda: server.metric("num_requests_running") + server.metric("num_requests_waiting") == 0)
        assert server.metric("kv_cache_usage_perc") == 0
        assert server.metric("generation_tokens_total") < 128 * 255


def test_a_short_soak():
    outcomes, _ = soak(clients=64, rounds=2, requests=4)
    assert outcomes["answered"] and outcomes["disconnected"] and outcomes["malformed"]
