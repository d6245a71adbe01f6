"""Measures what a client sees: the gain from the prefix cache, and decode speed through HTTP against `nibble bench`.

    python bench/http_speed.py prefix MODEL
    python bench/http_speed.py throughput MODEL --streams 64 -- --device cuda

Flags after -- go to nibble.
"""

import argparse
import json
import random
import re
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

WARM_STEPS = 4  # as in `nibble bench`
STEPS_BETWEEN_READS = 16  # of the streams that are not timed; the client shares the server's cores
SMALLEST_STEP = 256


@contextmanager
def serve(command: list[str]) -> Iterator[int]:
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            log = ""
            while not (found := re.search(r"Serving on \S+:(\d+)", log)):
                line = server.stderr.readline()
                log += line or sys.exit(log)
            threading.Thread(target=server.stderr.read, daemon=True).start()
            yield int(found[1])
        finally:
            server.terminate()


def random_tokens(count: int) -> list[int]:
    return random.choices(range(300), k=count)


class Stream:
    def __init__(self, port: int, prompt: list[int], max_tokens: int) -> None:
        body = json.dumps(
            {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        )
        head = f"POST /v1/completions HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.sendall((head + body).encode())
        self.lines = self.socket.makefile("rb")
        status = self.lines.readline()
        if b" 200 " not in status:
            sys.exit(f"the server answered {status.decode()}{self.lines.read1().decode()}")

    def await_tokens(self, count: int) -> None:
        while count > 0:
            line = self.lines.readline()
            if not line or line.startswith((b"data: [DONE]", b'data: {"error"')):
                sys.exit(f"a stream ended early: {line.decode()}")
            count -= line.startswith(b"data: ")

    def discard(self) -> None:
        with suppress(BlockingIOError):
            self.socket.recv(1 << 20, socket.MSG_DONTWAIT)

    def close(self) -> None:
        self.lines.close()
        self.socket.close()


def seconds_to_first_token(port: int, prompt: list[int]) -> float:
    start = time.perf_counter()
    stream = Stream(port, prompt, 1)
    stream.await_tokens(1)
    stream.close()
    return time.perf_counter() - start


def measure_prefix(args: argparse.Namespace, flags: list[str]) -> None:
    tail = 16
    cold, warm = [], []
    with serve([args.nibble, "serve", args.model, "--max-model-len", str(args.prefix + tail + 1), *flags]) as port:
        seconds_to_first_token(port, random_tokens(tail))
        for _ in range(args.repeats):
            prefix = random_tokens(args.prefix)
            cold.append(seconds_to_first_token(port, prefix + random_tokens(tail)))
            warm.append(seconds_to_first_token(port, prefix + random_tokens(tail)))
    first, again = statistics.median(cold), statistics.median(warm)
    print(
        f"first token in {first:.3f} s, and in {again:.3f} s with the prefix cached: {first / again:.1f} times sooner"
    )


def decode_rate(port: int, args: argparse.Namespace, max_tokens: int) -> float:
    """Timed by the stream that starts last, so that every step has the whole batch."""
    with ExitStack() as stack:
        streams = [Stream(port, random_tokens(args.depth), max_tokens) for _ in range(args.streams)]
        for stream in streams:
            stack.callback(stream.close)
        *others, last = streams
        last.await_tokens(WARM_STEPS)
        start = time.perf_counter()
        for step in range(args.tokens):
            last.await_tokens(1)
            for stream in others if step % STEPS_BETWEEN_READS == 0 else []:
                stream.discard()
        return float(args.streams * args.tokens / (time.perf_counter() - start))


def measure_throughput(args: argparse.Namespace, flags: list[str]) -> None:
    # The first stream must last while the others start, which on a GPU can take many steps.
    max_tokens = 2 * args.tokens + args.streams * (2 + args.depth // SMALLEST_STEP) + 2 * WARM_STEPS
    flags = ["--max-model-len", str(args.depth + max_tokens), "--max-num-seqs", str(args.streams), *flags]
    sizes = ["--batch", str(args.streams), "--depth", str(args.depth), "--decode-tokens", str(args.tokens)]
    bench = [args.nibble, "bench", args.model, *sizes, "--prompt-tokens", "0", "--repeats", "1", "--json", *flags]
    direct, through_http = [], []
    for _ in range(args.repeats):  # in turns, so that a drifting machine affects both alike
        report = json.loads(subprocess.run(bench, check=True, stdout=subprocess.PIPE).stdout)
        direct.append(report["decode"][0]["tokens_per_second"])
        with serve([args.nibble, "serve", args.model, *flags]) as port:
            through_http.append(decode_rate(port, args, max_tokens))
    for name, rates in [("nibble bench", direct), ("HTTP", through_http)]:
        print(f"{name:13}{statistics.median(rates):9.1f} tokens/s ({min(rates):.1f} to {max(rates):.1f})")
    print(f"HTTP gives {statistics.median(through_http) / statistics.median(direct):.1%} at {args.streams} streams")


def main() -> None:
    argv = sys.argv[1:]
    cut = argv.index("--") if "--" in argv else len(argv)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["prefix", "throughput"])
    parser.add_argument("model")
    parser.add_argument("--nibble", default="build/nibble")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--prefix", type=int, default=4000, help="tokens that are repeated")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--depth", type=int, default=32, help="prompt tokens in each stream")
    parser.add_argument("--tokens", type=int, default=64, help="decode steps to time")
    args = parser.parse_args(argv[:cut])
    (measure_prefix if args.what == "prefix" else measure_throughput)(args, argv[cut + 1 :])


if __name__ == "__main__":
    main()
