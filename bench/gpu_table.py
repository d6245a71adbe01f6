#!/usr/bin/env python3
"""Prints the GPU table of docs/performance.md: the products against cuBLAS, and then whole models.

    bench/gpu_table.py LLAMA_8B LAGUNA GEMMA_4_31B SCOUT

Each is a checkpoint's folder. The first is timed with its own weights. The others get random ones, so they need only
their headers, unless --launch asks how soon they start.
"""

import argparse
import json
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

from serving import random_tokens, seconds_to_first_token, serve

BUILD = Path(__file__).resolve().parent.parent / "build"
DEPTH = 512
PROMPT = 2048


def print_speeds(nibble: Path, model: Path, flags: list[str]) -> None:
    sizes = ["--prompt-tokens", str(PROMPT), "--batch", "1,16,64", "--depth", str(DEPTH)]
    command = [str(nibble), "bench", str(model), "--device", "cuda", "--json", *sizes, *flags]
    report: dict[str, Any] = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    cells = [f"{row['tokens_per_second']:,.0f} ({row['bandwidth_share']:.0%})" for row in report["decode"]]
    cells.append(f"{report['prefill'][0]['tokens_per_second']:,.0f}")
    print(f"| {' '.join([model.name, *flags])} | {' | '.join(cells)} |", flush=True)


def seconds_from_launch(nibble: Path, model: Path) -> float:
    start = time.perf_counter()
    with serve([str(nibble), "serve", str(model), "--device", "cuda"]) as port:
        seconds_to_first_token(port, random_tokens(DEPTH))
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--launch", type=Path, nargs="*", default=[], help="also time these from launch to first token")
    parser.add_argument("--build", type=Path, default=BUILD)
    parser.add_argument("--formats", default="int4,int8,fp8,mxfp4,nvfp4", help="of the products")
    args = parser.parse_args()
    nibble = args.build / "nibble"

    subprocess.run([args.build / "gpu_products", "--formats", args.formats], check=True)
    print(f"\n| Tokens/s (share of bandwidth) | 1 stream | 16 streams | 64 streams | Prefill of {PROMPT:,} |")
    print("| --- " * 5 + "|", flush=True)
    first, *others = args.models
    print_speeds(nibble, first, [])
    print_speeds(nibble, first, ["--temperature", "1"])
    for model in others:
        print_speeds(nibble, model, ["--load-format", "dummy"])
    print()
    for model in [first, *args.launch]:
        seconds = statistics.median(seconds_from_launch(nibble, model) for _ in range(3))
        print(f"{model.name}: first token {seconds:.2f} s after launch", flush=True)


if __name__ == "__main__":
    main()
