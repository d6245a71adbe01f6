#!/usr/bin/env python3
"""Measures what a client sees: the gain from the prefix cache, and decode speed through HTTP against `nibble bench`.

    bench/http_speed.py prefix MODEL
    bench/http_speed.py throughput MODEL --streams 64 -- --device cuda

Flags after -- go to nibble.
"""

import argparse
import json
import statistics
import subprocess
import time
from contextlib import ExitStack

from serving import NIBBLE, Stream, parse_with_flags, random_tokens, seconds_to_first_token, serve

WARM_STEPS = 4  # as in `nibble bench`
STEPS_BETWEEN_READS = 16  # of the streams that are not timed; the client shares the server's cores
SMALLEST_STEP = 256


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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["prefix", "throughput"])
    parser.add_argument("model")
    parser.add_argument("--nibble", default=NIBBLE)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--prefix", type=int, default=4000, help="tokens that are repeated")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--depth", type=int, default=32, help="prompt tokens in each stream")
    parser.add_argument("--tokens", type=int, default=64, help="decode steps to time")
    args, extra_flags = parse_with_flags(parser)
    (measure_prefix if args.what == "prefix" else measure_throughput)(args, extra_flags)


if __name__ == "__main__":
    main()
