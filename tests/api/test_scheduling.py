"""Output must not depend on what else the server is doing, or has done."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from rounding import assert_median, assert_tail
from serving import CHECKPOINTS, DEVICES, DEVICES_FOR_TWO_RANKS, TINY, Server, eventually
from soak import SMALL_CACHE, soak

# Between them: full, sliding, chunked and latent attention, shared KV, and experts.
MODELS = ["plain-llama", "seed-laguna-int4-int8-experts", "plain-gemma4-e2b", "plain-llama4", "plain-deepseek-v3"]
# A CPU rounds activations only for quantized matrices.
QUANTIZED_MODELS = ["gptq-3bit", "seed-laguna-int4-int8-experts", "seed-llama4-quark-mxfp4"]
NEW_TOKENS = 40
CRAMPED = [*SMALL_CACHE, "--max-num-batched-tokens", "24"]

PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.5}
BIAS = {"logit_bias": {"70": 6, "71": -100, "300": 6}}  # in each rank's part of the vocabulary
GRAMMAR = {"structured_outputs": {"regex": "[a-z ]+"}}
KINDS_OF_REQUEST = [
    {"temperature": 0},
    {},
    {"top_k": 40, "top_p": 0.9, "min_p": 0.01},
    PENALTIES,
    BIAS,
    {"logprobs": 5},
    GRAMMAR,
    PENALTIES | BIAS | GRAMMAR | {"logprobs": 2, "top_p": 0.9, "n": 2},
]


def overlapping_prompts():
    choose = random.Random(0)
    shared = choose.choices(range(4, 320), k=50)
    return [shared[: 10 * (i % 6)] + choose.choices(range(4, 320), k=5 + 2 * i) for i in range(16)]


def generate(server, prompts, **fields):
    return server.complete(prompts, max_tokens=NEW_TOKENS, ignore_eos=True, return_token_ids=True, **fields).choices


def answers(server, prompts):
    return [choice.token_ids for choice in generate(server, prompts)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", MODELS)
def test_the_same_alone_batched_cached_and_preempted(model, device):
    prompts = overlapping_prompts()
    folder, flags = CHECKPOINTS / model, ["--max-model-len", "128", "--device", device]

    with Server(folder, *flags, "--no-enable-prefix-caching", "--threads", "1") as server:
        alone = [answers(server, prompt)[0] for prompt in prompts]
        assert answers(server, prompts) == alone
        assert server.metric("prefix_cache_hits_total") == 0

    with Server(folder, *flags, "--enable-prompt-tokens-details") as server:
        for _ in range(2):
            assert [answers(server, prompt)[0] for prompt in prompts] == alone
        assert server.complete(prompts[-1]).usage.prompt_tokens_details.cached_tokens > 0

    with Server(folder, *flags, *CRAMPED) as server:
        assert answers(server, prompts) == alone
        assert server.metric("num_preemptions_total") > 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", QUANTIZED_MODELS)
def test_the_fast_path_keeps_within_rounding_batched_cached_and_preempted(model, device):
    """Rounding may depend on the batch, and so may the tokens. Whichever come are scored again, alone and at once."""
    prompts = overlapping_prompts()
    folder, flags = CHECKPOINTS / model, ["--max-model-len", "128", "--device", device, "--dtype", "auto"]
    sampled = {"temperature": 1, "seed": 0, "logprobs": 0}

    with Server(folder, *flags, *CRAMPED) as server:
        runs = [generate(server, prompts, **sampled)]
        assert server.metric("num_preemptions_total") > 0

    with Server(folder, *flags) as server:
        runs += [generate(server, prompts, **sampled) for _ in range(2)]
        assert server.metric("prefix_cache_hits_total") > 0

        for choices in runs:
            errors = []
            for i, (prompt, choice) in enumerate(zip(prompts, choices, strict=True)):
                scoring = {"max_tokens": 0, "echo": True, "logprobs": 0, "cache_salt": f"alone {i}"}
                alone = server.complete(prompt + choice.token_ids, **scoring).choices[0].logprobs.token_logprobs
                errors += [
                    abs(a - b) for a, b in zip(choice.logprobs.token_logprobs, alone[len(prompt) :], strict=True)
                ]
                assert_median(errors[-NEW_TOKENS:], folder)
            assert_tail(errors, folder)


def assert_seeded_requests_ignore_their_batch(*flags):
    def ask(number, tokens=NEW_TOKENS, stream=False):
        fields = {"temperature": 1.5, "seed": number, "max_tokens": tokens, "min_tokens": tokens}
        fields |= {"return_token_ids": True, "return_tokens_as_token_ids": True} | KINDS_OF_REQUEST[number]
        return server.complete(list(range(5, 10 + 3 * number)), stream, **fields)

    numbers = range(len(KINDS_OF_REQUEST))
    long_context = ["--hf-overrides.max_position_embeddings", "32768", "--kv-cache-memory-bytes", "256M"]
    with Server(TINY, *long_context, *flags) as server, ExitStack() as streams, ThreadPoolExecutor() as clients:
        alone = [choice for number in numbers for choice in ask(number).choices]
        for number in numbers:
            next(streams.enter_context(ask(number, tokens=32000, stream=True)))
        batched = [choice for reply in clients.map(ask, numbers) for choice in reply.choices]
        assert server.metric("num_requests_running") >= len(alone), "the streams were to outlast the requests"

    assert [choice.token_ids for choice in batched] == [choice.token_ids for choice in alone]
    for ours, theirs in zip(batched, alone, strict=True):
        if theirs.logprobs:
            assert ours.logprobs.top_logprobs == [pytest.approx(top, abs=1e-3) for top in theirs.logprobs.top_logprobs]


@pytest.mark.parametrize("device", DEVICES)
def test_a_seed_gives_the_same_alone_and_among_other_kinds_of_request(device):
    assert_seeded_requests_ignore_their_batch("--device", device)


@pytest.mark.parametrize("device", DEVICES_FOR_TWO_RANKS)
def test_a_seed_gives_the_same_alone_and_among_others_on_two_ranks(device):
    assert_seeded_requests_ignore_their_batch("--device", device, "-tp", "2", "--threads", "4")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", ["plain-llama", "seed-gemma4-autoround", "seed-qwen3_5-autoround"])
def test_choices_share_one_prefill_and_are_what_their_seeds_give_alone(model, device):
    prompt, sampled = list(range(5, 75)), {"temperature": 1, "max_tokens": 20}
    with Server(CHECKPOINTS / model, "--device", device, "--no-enable-prefix-caching") as server:
        choices = server.complete(prompt, n=6, seed=3, ignore_eos=True, return_token_ids=True, **sampled).choices
        assert server.metric("iteration_tokens_total_sum") == len(prompt) - 1 + 6 * 20
        alone = [server.tokens(prompt, seed=3 + index, **sampled) for index in range(6)]
    assert [choice.token_ids for choice in choices] == alone


def test_an_urgent_request_takes_the_only_slot():
    with Server(TINY, "--scheduling-policy", "priority", "--max-num-seqs", "1") as server:
        alone = server.tokens([7], max_tokens=3)
        with server.complete([5], stream=True, n=128, max_tokens=255, ignore_eos=True, priority=1) as stream:
            next(stream)
            assert server.tokens([7], max_tokens=3, priority=-1) == alone
            assert server.metric("num_requests_waiting") > 0


def test_a_client_that_goes_frees_its_pages():
    with Server(TINY, "--max-num-seqs", "1") as server:
        with server.complete([5], stream=True, n=128, max_tokens=255, ignore_eos=True) as stream:
            next(stream)
        eventually(lambda: server.metric("request_success_total", "abort") > 0)
        eventually(lambda: server.metric("num_requests_running") + server.metric("num_requests_waiting") == 0)
        assert server.metric("kv_cache_usage_perc") == 0
        assert server.metric("generation_tokens_total") < 128 * 255


def test_a_short_soak():
    outcomes, _ = soak(clients=64, rounds=2, requests=4)
    assert outcomes["answered"] and outcomes["disconnected"] and outcomes["malformed"]
