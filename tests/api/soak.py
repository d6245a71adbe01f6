"""Many clients against a cache that is too small for them. Some hang up, and some send nonsense.

    build/venv-test/bin/python tests/api/soak.py --clients 256 --rounds 10 --requests 20

Every valid request must get the answer that it gets alone, or a 429. After each round all pages must be free, and the
server's memory must not grow over the second half of the rounds.
"""

import argparse
import asyncio
import json
import random
import re
from collections import Counter
from pathlib import Path

from serving import TINY, Server, eventually

SMALL_CACHE = ["--kv-cache-memory-bytes", "300K"]
MAX_GROWTH = 1.05


def post(body: bytes, path: str = "/v1/completions") -> bytes:
    return (
        f"POST {path} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    )


MALFORMED = [
    post(b'{"prompt": '),
    post(b'{"prompt": [99999]}'),
    post(b"[" * 5000),
    post(b'{"prompt": "a", "structured_outputs": {"regex": "(("}}'),
    post(b'{"messages": [{"role": 1}]}', "/v1/chat/completions"),
    b"\x00\x01\x02 / HTTP/9\r\n\r\n",
    b"POST /tokenize HTTP/1.1\r\nContent-Length: -1\r\n\r\n",
]


def make_jobs(server: Server) -> list[tuple[dict, list[int]]]:
    """Requests, each with the tokens that it gets from an idle server."""
    choose = random.Random(0)
    shared = choose.choices(range(4, 320), k=48)
    jobs = []
    for i in range(32):
        prompt = shared[: 16 * (i % 4)] + choose.choices(range(4, 320), k=choose.randint(1, 30))
        body = {"prompt": prompt, "max_tokens": choose.randint(1, 40), "temperature": 0, "return_token_ids": True}
        body |= [{}, {"logprobs": 2}, {"stop": "e"}, {"structured_outputs": {"regex": "[a-z ]+"}}, {}][i % 5]
        jobs.append((body, server.json("/v1/completions", body)["choices"][0]["token_ids"]))
    return jobs


async def one_request(port: int, jobs: list[tuple[dict, list[int]]], choose: random.Random) -> str:
    body, expected = choose.choice(jobs)
    stream, luck = choose.random() < 0.5, choose.random()
    request = post(json.dumps(body | {"stream": stream}).encode())
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        if luck < 0.2:
            writer.write(request[: choose.randrange(len(request))] if luck < 0.04 else request)
            await (reader.read(600) if stream and luck > 0.1 else asyncio.sleep(choose.random() * 0.05))
            return "disconnected"
        writer.write(choose.choice(MALFORMED) if luck < 0.3 else request)
        response = (await asyncio.wait_for(reader.read(), 600)).decode()
    finally:
        writer.transport.abort()

    status = int(response[9:12])
    if status == 429:
        await asyncio.sleep(choose.random() * 0.2)
        return "told 429"
    assert status == (400 if luck < 0.3 else 200), response
    if status == 400:
        return "malformed"
    assert not stream or response.endswith("data: [DONE]\n\n"), response
    documents = re.findall(r"^(?:data: )?(\{.*)$", response, re.MULTILINE)
    assert [token for text in documents for token in json.loads(text)["choices"][0]["token_ids"]] == expected, body
    return "answered"


async def one_round(port: int, jobs: list[tuple[dict, list[int]]], seeds: range, requests: int) -> list[str]:
    async def client(seed: int) -> list[str]:
        choose = random.Random(seed)
        return [await one_request(port, jobs, choose) for _ in range(requests)]

    return [outcome for outcomes in await asyncio.gather(*map(client, seeds)) for outcome in outcomes]


def soak(clients: int, rounds: int, requests: int) -> tuple[Counter, list[int]]:
    """Counts the outcomes, and gives the server's resident KiB after each round."""
    outcomes: Counter = Counter()
    resident = []
    with Server(TINY, *SMALL_CACHE, "--max-queued-requests", str(clients * 3 // 4)) as server:
        jobs, port = make_jobs(server), int(server.url.rpartition(":")[2])
        for i in range(rounds):
            outcomes.update(asyncio.run(one_round(port, jobs, range(i * clients, (i + 1) * clients), requests)))
            eventually(lambda: server.json("/load")["server_load"] + server.metric("num_requests_running") == 0)
            eventually(lambda: server.metric("kv_cache_usage_perc") + server.metric("num_requests_waiting") == 0)
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            resident.append(int(re.search(r"VmRSS:\s*(\d+)", status)[1]))
        outcomes["preemptions"] = int(server.metric("num_preemptions_total"))
    return outcomes, resident


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--requests", type=int, default=20, help="for each client in each round")
    outcomes, resident = soak(**vars(parser.parse_args()))
    print(dict(outcomes), "\nresident KiB:", resident)
    assert resident[-1] <= MAX_GROWTH * resident[len(resident) // 2], "memory grew"


if __name__ == "__main__":
    main()
