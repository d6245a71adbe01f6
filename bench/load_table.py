#!/usr/bin/env python3
"""Prints a column of the table in docs/performance.md, for nibble or any other server with OpenAI's completions.

    nibble serve MODEL --served-model-name m --max-model-len 40960 &
    bench/load_table.py http://127.0.0.1:8000 m

Prompts are random token ids, so no prefix is cached. The server must know vLLM's ignore_eos and continuous_usage_stats.
"""

import argparse
import http.client
import json
import random
import re
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

PROCESSES = 8  # one would be slower than the server
DEPTH = 512
OUTPUT = 256
CLIENTS = 64
MIXED_SECONDS = 12
SAMPLED = {"temperature": 0.7}
COSTLY = {**SAMPLED, "repetition_penalty": 1.1, "logprobs": 5}


@dataclass
class Client:
    """Sends one request after another. Times are of time.monotonic()."""

    lengths: list[tuple[int, int]]  # of each prompt and its reply
    fields: dict[str, Any] = field(default_factory=dict)
    begin: float = 0
    end: float = float("inf")


@dataclass
class Timeline:
    sent: float
    times: list[float] = field(default_factory=list)  # of each token

    @property
    def wait_ms(self) -> float:
        return 1000 * (self.times[0] - self.sent)


@dataclass
class Server:
    url: str
    model: str

    def complete(self, client: Client, prompt: int, output: int) -> Timeline:
        request = {"model": self.model, "prompt": random.choices(range(32000), k=prompt), "max_tokens": output}
        streaming = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
        body = json.dumps({**request, **streaming, "ignore_eos": True, "temperature": 0, **client.fields})
        address = urlsplit(self.url)
        connection = http.client.HTTPConnection(address.netloc)
        time.sleep(max(client.begin - time.monotonic(), 0))
        timeline = Timeline(time.monotonic())
        connection.request(
            "POST", f"{address.path.rstrip('/')}/v1/completions", body, {"Content-Type": "application/json"}
        )
        with connection.getresponse() as response:
            if response.status != 200:
                raise OSError(f"the server answered {response.status}: {response.read().decode(errors='replace')}")
            for line in response:
                if time.monotonic() > client.end:
                    return timeline
                if count := re.search(rb'"completion_tokens": ?(\d+)', line):
                    timeline.times += [time.monotonic()] * (int(count[1]) - len(timeline.times))
        if len(timeline.times) != output:
            raise OSError(f"the server reported {len(timeline.times)} tokens of {output}")
        return timeline

    def serve_one(self, client: Client) -> list[Timeline]:
        return [self.complete(client, *lengths) for lengths in client.lengths if time.monotonic() < client.end]

    def serve_share(self, clients: list[Client]) -> list[list[Timeline]]:
        with ThreadPoolExecutor(len(clients)) as threads:
            return list(threads.map(self.serve_one, clients))

    def serve_all(self, clients: list[Client]) -> list[list[Timeline]]:
        shares = [clients[first::PROCESSES] for first in range(min(PROCESSES, len(clients)))]
        with ProcessPoolExecutor(len(shares)) as processes:
            return [timelines for share in processes.map(self.serve_share, shares) for timelines in share]


def rate(timelines: list[Timeline], begin: float, end: float) -> float | None:
    tokens = sum(begin < at <= end for timeline in timelines for at in timeline.times)
    return tokens / (end - begin) if end > begin else None


def decoding_rate(server: Server, fields: list[dict[str, Any]], depth: int = DEPTH) -> float | None:
    """While all of them decode."""
    timelines = [one for (one,) in server.serve_all([Client([(depth, OUTPUT)], own) for own in fields])]
    return rate(timelines, max(one.times[0] for one in timelines), min(one.times[-1] for one in timelines))


def longest_stall_ms(server: Server, prompt: int) -> float:
    begin = time.monotonic() + 0.5
    clients = [Client([(prompt, 1)], begin=begin + 0.3)] + [Client([(16, 4 * OUTPUT)], begin=begin)] * 8
    (long,), *streams = server.serve_all(clients)
    gaps = [b - a for (one,) in streams for a, b in pairwise(one.times) if b > long.sent and a < long.times[0]]
    return 1000 * max(gaps)


def mixed_rows(server: Server) -> Iterator[tuple[str, float | None]]:
    between = random.Random(0).randint
    end = time.monotonic() + MIXED_SECONDS
    clients = []
    for _ in range(CLIENTS):
        outputs = [between(1, OUTPUT)] + [between(OUTPUT // 2, 3 * OUTPUT // 2) for _ in range(200)]
        clients.append(Client([(between(DEPTH, 3 * DEPTH), output) for output in outputs], end=end))
    served = server.serve_all(clients)
    begin = max(first.times[0] if first.times else end for first, *_ in served)
    timelines = [one for own in served for one in own if one.times]
    yield f"Mixed load, {CLIENTS} clients", rate(timelines, begin, end)
    waits = [one.wait_ms for one in timelines if one.sent > begin]
    yield "Its median first token, ms", statistics.median(waits) if waits else None


def rows(server: Server, streams: list[int], long: int) -> Iterator[tuple[str, float | None]]:
    decoding_rate(server, [{}, COSTLY])  # warms up
    yield "1 stream", decoding_rate(server, [{}])
    yield f"1 stream at depth {long:,}", decoding_rate(server, [{}], long)
    for count in streams:
        yield f"{count} streams", decoding_rate(server, [{}] * count)
    yield f"{CLIENTS}, one with a penalty and logprobs", decoding_rate(server, [COSTLY] + [SAMPLED] * (CLIENTS - 1))
    yield f"{CLIENTS}, all with them", decoding_rate(server, [COSTLY] * CLIENTS)
    for prompt in 2048, long:
        timelines = server.serve_one(Client([(prompt, 1)] * 3))
        yield f"First token of {prompt:,}, ms", statistics.median(one.wait_ms for one in timelines)
    yield "Longest stall of 8 streams meanwhile, ms", longest_stall_ms(server, long)
    yield from mixed_rows(server)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, nargs="*", default=[16, 64, 256])
    parser.add_argument("--long", type=int, default=32768, help="tokens in the long prompt")
    args = parser.parse_args()
    print(f"| Tokens/s unless marked | {args.model} |\n| --- | --- |")
    try:
        for name, figure in rows(Server(args.url, args.model), args.streams, args.long):
            print(f"| {name} | {'Not all at once' if figure is None else f'{figure:,.0f}'} |", flush=True)
    except OSError as error:
        sys.exit(f"{args.url}: {error}")


if __name__ == "__main__":
    main()
