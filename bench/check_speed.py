#!/usr/bin/env python3
"""Times `nibble check` on a checkpoint, and on a copy of its headers with ten times the layers."""

import argparse
import json
import os
import re
import shutil
import statistics
import struct
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

LAYER = re.compile(r"(?<=layers\.)\d+")
RUNS = 7


def read_header(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        header: dict[str, Any] = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
    header.pop("__metadata__", None)
    return header


def write_sparse_shard(path: Path, tensors: dict[str, Any]) -> None:
    header, end = {}, 0
    for name, entry in tensors.items():
        size = entry["data_offsets"][1] - entry["data_offsets"][0]
        header[name] = entry | {"data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header, separators=(",", ":")).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)


def repeat_layers(source: Path, target: Path, times: int) -> None:
    config = json.loads((source / "config.json").read_text())
    text = config.get("text_config", config)
    layers = text["num_hidden_layers"]
    text |= {key: value * times for key, value in text.items() if isinstance(value, list) and len(value) == layers}
    text["num_hidden_layers"] = layers * times
    (target / "config.json").write_text(json.dumps(config))
    shutil.copy(source / "tokenizer.json", target)
    places: dict[str, str] = {}
    for shard in source.glob("*.safetensors"):
        header = read_header(shard)
        for turn in range(times):
            tensors = {}
            for name, entry in header.items():
                if found := LAYER.search(name):
                    tensors[LAYER.sub(str(int(found[0]) + turn * layers), name)] = entry
                elif turn == 0:
                    tensors[name] = entry
            write_sparse_shard(target / f"{turn}-{shard.name}", tensors)
            places |= dict.fromkeys(tensors, f"{turn}-{shard.name}")
    (target / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}, indent=2))


def measure(nibble: str, folder: Path) -> tuple[float, float]:
    """The median seconds, and the peak megabytes."""
    seconds, peak = [], 0.0
    for _ in range(RUNS):
        start = time.perf_counter()
        command = [nibble, "check", str(folder), "--device", "cuda", "--device-memory", "1T"]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            raise SystemExit(f"`{' '.join(command)}` failed")
        seconds.append(time.perf_counter() - start)
        peak = max(peak, usage.ru_maxrss * 1024 / 1e6)
    return statistics.median(seconds), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nibble")
    parser.add_argument("model", type=Path)
    args = parser.parse_args()
    # First, as a child's peak starts from this process's own size.
    seconds, megabytes = measure(args.nibble, args.model)
    print(f"as it is:       {seconds:.3f} s, {megabytes:.0f} MB")
    with tempfile.TemporaryDirectory() as folder:
        repeat_layers(args.model, Path(folder), 10)
        more_seconds, more_megabytes = measure(args.nibble, Path(folder))
    growth = f"{more_seconds / seconds:.1f} times the time, {more_megabytes / megabytes:.1f} times the memory"
    print(f"ten times over: {more_seconds:.3f} s, {more_megabytes:.0f} MB ({growth})")


if __name__ == "__main__":
    main()
