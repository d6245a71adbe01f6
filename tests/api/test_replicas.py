"""Replicas behind one port, and servers behind a router."""

import json
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from serving import DEVICES_FOR_TWO_RANKS, NIBBLE, NO_PROXY, TINY, Server, eventually

DETAILS = "--enable-prompt-tokens-details"


def history(agent, turns):
    return [(agent * 37 + position * (agent + 1)) % 250 + 1 for position in range(70 * turns)]


@pytest.mark.parametrize("device", DEVICES_FOR_TWO_RANKS)
def test_each_agent_keeps_to_a_replica_and_the_metrics_tell_them_apart(device):
    with Server(TINY) as server:
        wanted = [server.tokens(history(agent, 3)) for agent in range(4)]
    with Server(TINY, "-dp", "2", "--device", device, "--kv-cache-memory-bytes", "64M", DETAILS) as server:
        for agent in range(4):
            server.tokens(history(agent, 1))
        for agent in (1, 3, 2, 0):
            assert server.complete(history(agent, 2)).usage.prompt_tokens_details.cached_tokens == 64
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda agent: server.tokens(history(agent, 3)), range(4))) == wanted
        for engine in ('engine="0"', 'engine="1"'):
            assert server.metric("prompt_tokens_total", engine) == 2 * (70 + 140 + 210)
            assert server.metric("prefix_cache_hits_total", engine) == 2 * (64 + 128)
            assert server.metric("request_success_total", engine) == 6


def test_replicas_of_stages_share_one_requests_prompts_and_sample_apart():
    with Server(TINY, "-dp", "2", "-pp", "2") as server:
        choices = server.complete(["Hi", "Hi"], temperature=5, ignore_eos=True, return_token_ids=True).choices
        assert choices[0].token_ids != choices[1].token_ids
        assert server.metric("generation_tokens_total", 'engine="1"') == 16
        assert server.json("/plan")["models"][0]["memory"]["replicas"] == 2


def test_what_replicas_cannot_do_is_refused(tmp_path, monkeypatch):
    def refusal(*arguments):
        result = subprocess.run([NIBBLE, *map(str, arguments), "-dp", "2"], capture_output=True, text=True, timeout=120)
        assert result.returncode == 2
        return result.stderr

    assert "is for `nibble serve`" in refusal("run", TINY, "Hi")
    assert "runs 2 ranks" in refusal("serve", TINY, "--device", "cuda:0")
    (tmp_path / "several.yaml").write_text(f"models:\n- model: {TINY}\n")
    assert "a server of one model" in refusal("serve", "--config", tmp_path / "several.yaml")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    assert "router" in refusal("serve", TINY)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def test_vllms_router_before_two_servers(tmp_path):
    port = free_port()

    def ask(path, body=None):
        data = body and json.dumps({"model": "m", "temperature": 0, "max_tokens": 4} | body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
        with NO_PROXY.open(request, timeout=60) as response:
            return response.read().decode()

    def is_up():
        assert router.poll() is None, (tmp_path / "log").read_text()
        try:
            return ask("/v1/models")
        except OSError:
            return None

    def turn(agent, turns):
        return {"prompt": f"{agent} " * 40 * turns}

    with Server(TINY, DETAILS) as first, Server(TINY, DETAILS) as second, (tmp_path / "log").open("w") as log:
        command = [sys.executable, "-m", "vllm_router.launch_router", "--policy", "cache_aware"]
        command += ["--cb-failure-threshold", "2"]
        command += ["--host", "127.0.0.1", "--port", port, "--worker-urls", first.url, second.url]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        router = subprocess.Popen(command, stdout=log, stderr=log, env={"NO_PROXY": "*"})
        try:
            eventually(is_up)
            for agent in "ab":
                ask("/v1/completions", turn(agent, 2))
            for agent in "bba":
                reply = json.loads(ask("/v1/completions", turn(agent, 3)))
                assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64
            chat = {"messages": [{"role": "user", "content": "Hello"}]}
            answer = first.chat(max_tokens=4).choices[0].message.content
            assert json.loads(ask("/v1/chat/completions", chat))["choices"][0]["message"]["content"] == answer
            assert ask("/v1/chat/completions", chat | {"stream": True}).endswith("data: [DONE]\n\n")

            holder, other = sorted((first, second), key=lambda server: -server.metric("prefix_cache_hits_total"))
            holder.process.terminate()
            holder.process.wait(60)
            before = other.metric("request_success_total")
            for agent in "ab":
                ask("/v1/completions", turn(agent, 3))
            assert other.metric("request_success_total") == before + 2
        finally:
            router.kill()
            router.wait()
