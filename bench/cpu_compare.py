#!/usr/bin/env python3
"""Times nibble and its peers in turns, on random models of the same shapes, and prints a table.

    pip install gguf numpy
    bench/cpu_compare.py llama.cpp=LLAMA_CPP/build/bin ik_llama.cpp=IK_LLAMA_CPP/build/bin

A peer is a name, and a folder with its llama-bench and llama-batched-bench. Build it on the machine that runs it, so
that it uses all of its instructions. The first round tries it with and without flash attention, and the others use the
faster. One that can repack its weights (-rtr) does. The ratio is to the fastest peer.

The models take 28 GB of disk, and those of --large 45 GB more.
"""

import argparse
import functools
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from cpu_models import BF16, FP8, INT8, LLAMA_1B, LLAMA_8B, MOE, NVFP4, QWEN35, WHOLE_MOE, Shape, make_models

BUILD = Path(__file__).resolve().parent.parent / "build"
DECODE_TOKENS = 64
SHALLOW = 16
LONGEST_WARM_UP = 512  # a peer warms up with the whole prompt, and a longer one hides a cold start anyway

Report = dict[str, Any]


@dataclass(frozen=True)
class Work:
    shape: Shape
    prefill: bool = False
    prompt: int = SHALLOW
    streams: int = 1


@dataclass(frozen=True)
class Measure:
    name: str
    work: Work
    sampled: bool = False  # the peers' benchmarks compute every logit, and never sample


MEASURES = [
    Measure("int4 decode, sampled", Work(LLAMA_1B), sampled=True),
    Measure("int4 decode, greedy", Work(LLAMA_1B)),
    Measure("MoE decode", Work(MOE)),
    Measure("MoE prefill of 512", Work(MOE, prefill=True, prompt=512)),
    Measure("int4 prefill of 8,192", Work(LLAMA_1B, prefill=True, prompt=8192)),
    Measure("bf16 prefill of 512", Work(replace(LLAMA_1B, format=BF16), prefill=True, prompt=512)),
    Measure("FP8 decode", Work(replace(LLAMA_1B, format=FP8))),
    Measure("NVFP4 decode", Work(replace(LLAMA_1B, format=NVFP4))),
    Measure("int4 prefill of 512", Work(LLAMA_1B, prefill=True, prompt=512)),
    Measure("int4, 8 streams", Work(LLAMA_1B, streams=8)),
    Measure("int4 at depth 4,096", Work(LLAMA_1B, prompt=4096)),
    Measure("int8 decode", Work(replace(LLAMA_1B, format=INT8))),
    Measure("int8 prefill of 512", Work(replace(LLAMA_1B, format=INT8), prefill=True, prompt=512)),
    Measure("Qwen3.5 decode", Work(QWEN35)),
    Measure("Qwen3.5 prefill of 512", Work(QWEN35, prefill=True, prompt=512)),
]
LARGE_MEASURES = [
    Measure("Llama 8B decode", Work(LLAMA_8B)),
    Measure("Llama 8B prefill of 512", Work(LLAMA_8B, prefill=True, prompt=512)),
    Measure("Qwen3-30B-A3B decode", Work(WHOLE_MOE)),
    Measure("Qwen3-30B-A3B prefill of 512", Work(WHOLE_MOE, prefill=True, prompt=512)),
]


def output_of(program: Path, words: list[object], flags: dict[str, object]) -> str:
    command = [str(part) for part in (program.absolute(), *words, *(part for flag in flags.items() for part in flag))]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
    # ik_llama.cpp's batched benchmark prints its table among its log.
    return result.stdout or result.stderr


@dataclass(frozen=True)
class Peer:
    name: str
    folder: Path

    @functools.cached_property
    def usage(self) -> str:
        return output_of(self.folder / "llama-bench", ["--help"], {})

    @property
    def repacks(self) -> bool:
        return "-rtr" in self.usage

    def rate(self, args: argparse.Namespace, work: Work, model: Path, flash_attention: int) -> float:
        flags: dict[str, object] = {"-m": model, "-t": args.threads, "-fa": flash_attention}
        # Only llama-bench feeds random tokens in every peer, which experts need. It has one stream, and no depth.
        if work.prefill or (work.streams, work.prompt) == (1, SHALLOW):
            flags |= {"-p": work.prompt, "-n": 0} if work.prefill else {"-p": 0, "-n": DECODE_TOKENS}
            flags |= {"-r": args.repeats, "-o": "json"} | ({"-rtr": 1} if self.repacks else {})
            cold: list[object] = ["--no-warmup"] if "--no-warmup" in self.usage else ["--warmup", 0]
            output = output_of(self.folder / "llama-bench", cold if work.prompt > LONGEST_WARM_UP else [], flags)
            samples = output.partition('"samples_ts": [')[2].partition("]")[0]
            return statistics.median(map(float, samples.split(",")))
        flags |= {"-c": work.streams * (work.prompt + 256), "-npp": work.prompt, "-ntg": DECODE_TOKENS}
        flags |= {"-npl": work.streams}
        output = output_of(self.folder / "llama-batched-bench", ["-rtr"] if self.repacks else [], flags)
        heading, _, row = (line.split("|") for line in output.splitlines() if line.startswith("|"))
        return float(row[[cell.strip() for cell in heading].index("S_TG t/s")])


def parse_peer(text: str) -> Peer:
    name, _, folder = text.partition("=")
    if not (Path(folder) / "llama-bench").is_file():
        raise argparse.ArgumentTypeError(f"'{text}' is not NAME=FOLDER, with llama-bench in that folder")
    return Peer(name, Path(folder).resolve())


def run_nibble(args: argparse.Namespace, measure: Measure, checkpoint: Path) -> Report:
    work = measure.work
    flags = {
        "--device": "cpu",
        "--threads": args.threads,
        "--repeats": args.repeats,
        "--prompt-tokens": work.prompt if work.prefill else 0,
        "--batch": 0 if work.prefill else work.streams,
        "--depth": work.prompt,
        "--decode-tokens": DECODE_TOKENS,
    } | ({"--temperature": 0.7, "--top-p": 0.9} if measure.sampled else {})
    report: Report = json.loads(output_of(args.nibble, ["bench", checkpoint, "--json"], flags))
    return report


def seconds_to_copy(file: Path, threads: int) -> float:
    """From the page cache to new memory."""
    with file.open("rb") as source, ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        copy = memoryview(np.empty(file.stat().st_size, np.uint8).data)
        piece = 32 << 20
        list(pool.map(lambda at: os.preadv(source.fileno(), [copy[at : at + piece]], at), range(0, len(copy), piece)))
        return time.perf_counter() - start


def table_row(measure: Measure, reports: list[Report], peer_rates: list[list[float]]) -> str:
    results = [report["prefill" if measure.work.prefill else "decode"][0] for report in reports]
    rates = [[result["tokens_per_second"] for result in results], *peer_rates]
    cells = [f"{statistics.median(some):.1f} ({min(some):.0f}-{max(some):.0f})" for some in rates]
    ratio = statistics.median(rates[0]) / max(map(statistics.median, peer_rates))
    share = ""
    if not measure.work.prefill:
        bandwidth = max(report["read_bytes_per_second"] for report in reports)
        read = statistics.median(result["bytes_per_second"] for result in results)
        share = f"{read / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s"
    return f"| {' | '.join([measure.name, *cells, f'{ratio:.2f}x', share])} |"


def compare(args: argparse.Namespace, work: Work, measures: list[Measure]) -> list[Report]:
    """Prints the rows of measures that are the same work for the peers, and returns nibble's reports."""
    checkpoint, model = make_models(work.shape, args.models)
    reports: list[list[Report]] = [[] for _ in measures]
    peer_rates: list[list[float]] = [[] for _ in args.peers]
    attentions = [args.flash_attention for _ in args.peers]
    for _ in range(args.rounds):
        copy_seconds = seconds_to_copy(checkpoint / "model.safetensors", args.threads)
        for measure, own in zip(measures, reports, strict=True):
            own.append(run_nibble(args, measure, checkpoint) | {"copy_seconds": copy_seconds})
        for index, peer in enumerate(args.peers):
            rate, faster = max((peer.rate(args, work, model, flash), flash) for flash in attentions[index])
            peer_rates[index].append(rate)
            attentions[index] = [faster]
    for measure, own in zip(measures, reports, strict=True):
        print(table_row(measure, own, peer_rates), flush=True)
    return [report for own in reports for report in own]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peers", type=parse_peer, nargs="+", metavar="NAME=FOLDER")
    parser.add_argument("--nibble", type=Path, default=BUILD / "nibble")
    parser.add_argument("--models", type=Path, default=BUILD / "bench-models", help="where to keep the models")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=9, help="the median counts")
    parser.add_argument("--repeats", type=int, default=1, help="within a round, for models that load slowly")
    parser.add_argument("--flash-attention", type=int, nargs="+", choices=(0, 1), default=[0, 1], help="those to try")
    parser.add_argument("--large", action="store_true", help="add the models that suit many cores")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the measures whose names match this")
    args = parser.parse_args()
    known = MEASURES + LARGE_MEASURES * args.large
    measures = [measure for measure in known if re.search(args.only, measure.name)]
    if not measures or args.rounds < 1:
        parser.error("that leaves nothing to run")

    heading = ["Tokens/s, median (range)", "nibble", *(peer.name for peer in args.peers), "Ratio", "nibble reads"]
    print(f"| {' | '.join(heading)} |\n{'| --- ' * len(heading)}|", flush=True)
    reports: dict[str, list[Report]] = {}
    for work, alike in itertools.groupby(measures, lambda measure: measure.work):
        reports.setdefault(work.shape.name, []).extend(compare(args, work, list(alike)))
    print()
    for name, runs in reports.items():
        launch, copy = (statistics.median(run[key] for run in runs) for key in ("first_token_seconds", "copy_seconds"))
        peaks = [run["peak_host_bytes"] / run["weight_bytes"] for run in runs]
        print(
            f"{name} on {runs[0]['device']}: first token after {launch:.2f} s, {launch / copy:.2f} times as long as a "
            f"copy; peak memory {min(peaks):.2f} to {max(peaks):.2f} times the checkpoint, KV cache included"
        )


if __name__ == "__main__":
    main()
