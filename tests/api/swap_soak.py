"""Clients that use, in turn, two models that do not fit in memory together.

    build/venv-test/bin/python tests/api/swap_soak.py MODEL MODEL --memory-limit 600M --seconds 300 [FLAGS FOR NIBBLE]

Every request must get the answer that it gets alone. Each model's peak memory must not grow from the second quarter of
the time to the last.
"""

import argparse
import itertools
import json
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serving import Server

MAX_GROWTH = 1.05


def answer(server: Server, name: str) -> list[int]:
    body = {"model": name, "prompt": "The tide", "temperature": 0, "max_tokens": 8, "return_token_ids": True}
    return server.json("/v1/completions", body)["choices"][0]["token_ids"]


def resident_mib(server: Server) -> float:
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) / 1024


def soak(server: Server, clients: int, seconds: float) -> None:
    expected = {name: answer(server, name) for name in "ab"}
    assert server.metric("model_loaded") == 1, "they fit together; lower --memory-limit"
    start = time.monotonic()
    peaks = [0.0] * 4

    def client(number: int) -> int:
        for count in itertools.count():
            if time.monotonic() - start >= seconds:
                break
            name = "ab"[(number + count) % 2]
            assert answer(server, name) == expected[name]
            quarter = min(int(4 * (time.monotonic() - start) / seconds), 3)
            peaks[quarter] = max(peaks[quarter], resident_mib(server))
        return count

    with ThreadPoolExecutor(clients) as pool:
        counts = list(pool.map(client, range(clients)))
    loads = server.metric("model_loads_total")
    print(f"{sum(counts)} requests, at least {min(counts)} for each client; {loads:.0f} loads")
    print("peak MiB in each quarter:", *(f"{peak:.0f}" for peak in peaks))
    assert peaks[3] <= MAX_GROWTH * peaks[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs=2)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=300)
    args, flags = parser.parse_known_args()
    models = [{"model": model, "served-model-name": name} for model, name in zip(args.models, "ab", strict=True)]
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        json.dump({"models": models}, config)
        config.flush()
        with Server(None, "--config", config.name, *flags) as server:
            soak(server, args.clients, args.seconds)


if __name__ == "__main__":
    main()
