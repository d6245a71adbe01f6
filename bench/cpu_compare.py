#!/usr/bin/env python3
"""Times nibble and llama.cpp in turns, on random models of the same shapes, and prints a table.

    pip install gguf numpy
    cmake -S LLAMA_CPP -B LLAMA_CPP/build && cmake --build LLAMA_CPP/build --target llama-batched-bench
    bench/cpu_compare.py LLAMA_CPP/build/bin/llama-batched-bench

Build llama.cpp on the machine that runs it, so that it uses all of its instructions. It is tried with and without flash
attention, and the faster counts. The models take 13 GB of disk.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cpu_models import GROUP, LLAMA_INT4, LLAMA_INT8, MOE_INT4, QWEN35_INT4, Shape, make_models

BUILD = Path(__file__).resolve().parent.parent / "build"
DECODE_TOKENS = 64


@dataclass(frozen=True)
class Measure:
    name: str
    shape: Shape
    prefill: bool = False
    prompt: int = 16
    streams: int = 1
    temperature: int = 0  # llama.cpp's benchmark computes every logit and never samples

    def bytes_per_token(self, layer_bits: float, head_bits: float) -> float:
        shape = self.shape
        bits = shape.layer_weights_per_step(self.streams) * layer_bits + shape.vocab * shape.hidden * head_bits
        return bits / 8 / self.streams + shape.cache_bytes(self.prompt + DECODE_TOKENS // 2)

    def nibble_bytes(self) -> float:
        """Greedy decoding scans a 4-bit copy of the head."""
        return self.bytes_per_token(self.shape.bits + 16 / GROUP, 16 if self.temperature else 4 + 32 / GROUP)

    def peer_bytes(self) -> float:
        return self.bytes_per_token(self.shape.bits + 0.5, self.shape.bits + 0.5)


MEASURES = [
    Measure("int4 decode", LLAMA_INT4),
    Measure("int4 prefill, 512 tokens", LLAMA_INT4, prefill=True, prompt=512),
    Measure("int4 decode, 8 streams", LLAMA_INT4, streams=8),
    Measure("int4 decode at depth 4096", LLAMA_INT4, prompt=4096),
    Measure("int4 decode, sampled", LLAMA_INT4, temperature=1),
    Measure("MoE decode", MOE_INT4),
    Measure("MoE prefill, 512 tokens", MOE_INT4, prefill=True, prompt=512),
    Measure("Qwen3.5 decode", QWEN35_INT4),
    Measure("Qwen3.5 prefill, 512 tokens", QWEN35_INT4, prefill=True, prompt=512),
    Measure("int8 decode", LLAMA_INT8),
    Measure("int8 prefill, 512 tokens", LLAMA_INT8, prefill=True, prompt=512),
]


def output_of(program: Path, words: list[object], flags: dict[str, object]) -> str:
    command = [str(part) for part in (program, *words, *(part for flag in flags.items() for part in flag))]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def run_nibble(args: argparse.Namespace, measure: Measure, checkpoint: Path) -> dict[str, Any]:
    flags = {
        "--device": "cpu",
        "--threads": args.threads,
        "--repeats": 3 if measure.prefill else 1,
        "--prompt-tokens": measure.prompt if measure.prefill else 0,
        "--batch": 0 if measure.prefill else measure.streams,
        "--depth": measure.prompt,
        "--decode-tokens": DECODE_TOKENS,
        "--temperature": measure.temperature,
    }
    report: dict[str, Any] = json.loads(output_of(args.nibble, ["bench", checkpoint, "--json"], flags))
    return report


def run_peer(args: argparse.Namespace, measure: Measure, model: Path, flash_attention: str) -> float:
    flags = {
        "-m": model,
        "-t": args.threads,
        "-fa": flash_attention,
        "-c": measure.streams * (measure.prompt + 256),
        "-npp": ",".join([str(measure.prompt)] * (3 if measure.prefill else 1)),
        "-ntg": 1 if measure.prefill else DECODE_TOKENS,
        "-npl": measure.streams,
        "--output-format": "jsonl",
    }
    lines = output_of(args.llama_batched_bench, [], flags).splitlines()
    key = "speed_pp" if measure.prefill else "speed_tg"
    return statistics.median(float(json.loads(line)[key]) for line in lines if line.startswith("{"))


def compare(args: argparse.Namespace, measure: Measure) -> tuple[str, list[dict[str, Any]]]:
    """The table's row, and nibble's reports."""
    checkpoint, model = make_models(measure.shape, args.models)
    reports = []
    peer_rates: dict[str, list[float]] = {"on": [], "off": []}
    for _ in range(args.rounds):
        reports.append(run_nibble(args, measure, checkpoint))
        for flash_attention, rates in peer_rates.items():
            rates.append(run_peer(args, measure, model, flash_attention))
    own_rates = [report["prefill" if measure.prefill else "decode"][0]["tokens_per_second"] for report in reports]
    bandwidth = max(report["read_bytes_per_second"] for report in reports)
    best_peer_rates = max(peer_rates.values(), key=statistics.median)

    def cells(rates: list[float], bytes_per_token: float) -> str:
        rate = statistics.median(rates)
        share = "" if measure.prefill else f"{rate * bytes_per_token / bandwidth:.0%}"
        return f"{rate:.1f} ({min(rates):.0f}-{max(rates):.0f}) | {share}"

    ratio = statistics.median(own_rates) / statistics.median(best_peer_rates)
    own, peer = cells(own_rates, measure.nibble_bytes()), cells(best_peer_rates, measure.peer_bytes())
    return f"| {measure.name} | {own} | {peer} | {ratio:.2f}x | {bandwidth / 1e9:.0f} |", reports


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_batched_bench", type=Path, help="llama.cpp's program of that name")
    parser.add_argument("--nibble", type=Path, default=BUILD / "nibble")
    parser.add_argument("--models", type=Path, default=BUILD / "bench-models", help="where to keep the models")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3, help="the median counts")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the measures whose names contain this")
    args = parser.parse_args()
    measures = [measure for measure in MEASURES if args.only in measure.name]
    if not measures or args.rounds < 1:
        parser.error("that leaves nothing to run")

    print("| Tokens/s, median (range) | nibble | of bandwidth | llama.cpp | of bandwidth | Ratio | Read GB/s |")
    print("| --- " * 7 + "|", flush=True)
    reports: dict[str, list[dict[str, Any]]] = {}
    for measure in measures:
        row, own_reports = compare(args, measure)
        reports.setdefault(measure.shape.name, []).extend(own_reports)
        print(row, flush=True)
    print()
    for name, runs in reports.items():
        launch = statistics.median(run["first_token_seconds"] for run in runs)
        peaks = [run["peak_host_bytes"] / run["weight_bytes"] for run in runs]
        print(
            f"{name} on {runs[0]['device']}: first token after {launch:.2f} s; "
            f"peak memory {min(peaks):.2f} to {max(peaks):.2f} times the checkpoint, KV cache included"
        )


if __name__ == "__main__":
    main()
