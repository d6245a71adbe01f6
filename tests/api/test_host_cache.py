"""The prefix cache in host memory."""

import json
import subprocess

import pytest
from serving import CHECKPOINTS, DEVICES, DEVICES_FOR_TWO_RANKS, NIBBLE, TINY, Server

# The device holds two sequences.
FLAGS = ["--max-model-len", "256", "--max-num-seqs", "1", "--enable-prompt-tokens-details"]
PROMPTS = [[(agent * 41 + position * (agent + 1)) % 250 + 1 for position in range(230)] for agent in range(5)]


def turn(server, prompt):
    reply = server.complete(prompt, max_tokens=8, ignore_eos=True, logprobs=0)
    return reply.usage.prompt_tokens_details.cached_tokens, reply.choices[0].logprobs.token_logprobs


def assert_agents_come_back(name, *flags):
    with Server(CHECKPOINTS / name, *FLAGS, "--kv-offloading-size", "0.1", *flags) as server:
        first = [turn(server, prompt)[1] for prompt in PROMPTS]
        for prompt, wanted in zip(PROMPTS, first, strict=True):
            cached, logprobs = turn(server, prompt)
            assert cached >= 192
            assert logprobs == pytest.approx(wanted, abs=1e-3)
        assert server.metric("external_prefix_cache_hits_total") >= 3 * 192


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["plain-llama", "seed-gemma4-autoround", "seed-qwen3_next-ct-int4"])
def test_an_agent_that_comes_back_does_not_pay_again(name, device):
    assert_agents_come_back(name, "--device", device)


@pytest.mark.parametrize("device", DEVICES_FOR_TWO_RANKS)
@pytest.mark.parametrize("split", ["-tp", "-pp"])
def test_every_rank_keeps_its_own_part(split, device):
    assert_agents_come_back("seed-laguna-int4-int8-experts", split, "2", "--device", device)


def test_without_it_the_agent_pays():
    with Server(TINY, *FLAGS) as server:
        assert [turn(server, prompt)[0] for prompt in PROMPTS * 2] == [0] * 10


def test_check_shows_it_and_refuses_more_than_the_host_has():
    def check(size):
        command = [NIBBLE, "check", TINY, "--json", "--device", "cuda", "--device-memory", "8G", "-tp", "2"]
        return json.loads(subprocess.run([*command, "--kv-offloading-size", size], stdout=subprocess.PIPE).stdout)

    assert [rank["host_cache_bytes"] for rank in check("1")["memory"]["ranks"]] == pytest.approx([2**29] * 2, rel=0.01)
    assert "will seldom help" in check("0.001")["notes"][0]["message"]
    assert "--kv-offloading-size asks for" in check("900000")["problems"][0]["message"]
