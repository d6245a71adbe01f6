#!/usr/bin/env python3
"""Builds the fuzzers with clang, under ASan and UBSan, and runs each from its seeds."""

import argparse
import json
import os
import struct
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build-fuzz"
LONGEST_INPUTS = {"header_fuzz": 200000, "checkpoint_fuzz": 200000, "gbnf_fuzz": 2000, "reply_fuzz": 600}


def write_checkpoint_seeds(headers: Path, checkpoints: Path) -> None:
    for folder in (ROOT / "tests/data/checkpoints").iterdir():
        tensors = {}
        for shard in folder.glob("*.safetensors"):
            content = shard.read_bytes()
            tensors |= json.loads(content[8 : 8 + struct.unpack_from("<Q", content)[0]])
        (headers / folder.name).write_text(json.dumps(dict(list(tensors.items())[:3])))
        tensors.pop("__metadata__", None)
        forms = {name: [entry["dtype"], entry["shape"]] for name, entry in tensors.items()}
        config = json.loads((folder / "config.json").read_text())
        (checkpoints / folder.name).write_text(json.dumps({"config": config, "tensors": forms}))
    (headers / "index").write_text('{"weight_map": {"a": "b/../c.safetensors"}, "n": [NaN, -Infinity]}')
    (headers / "small").write_text('{"a": {"dtype": "F16", "shape": [2, 4], "data_offsets": [16, 32]}}')


def write_text_seeds(source: str, corpus: Path) -> None:
    """An empty line separates two seeds."""
    for number, seed in enumerate((ROOT / "tests/fuzz" / source).read_bytes().split(b"\n\n")):
        (corpus / f"seed-{number}").write_bytes(seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(LONGEST_INPUTS), help=f"of {', '.join(LONGEST_INPUTS)}")
    parser.add_argument("--seconds", type=int, default=300, help="for each fuzzer")
    args = parser.parse_args()
    subprocess.run(["cmake", "--preset", "fuzz"], cwd=ROOT, check=True)
    subprocess.run(["cmake", "--build", BUILD, "--target", *args.names], check=True)
    corpora = {name: BUILD / f"{name}-corpus" for name in LONGEST_INPUTS}
    for corpus in corpora.values():
        corpus.mkdir(exist_ok=True)
    write_checkpoint_seeds(corpora["header_fuzz"], corpora["checkpoint_fuzz"])
    write_text_seeds("gbnf_seeds.txt", corpora["gbnf_fuzz"])
    write_text_seeds("reply_seeds.txt", corpora["reply_fuzz"])
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.names:
            limits = [f"-max_total_time={args.seconds}", "-timeout=30", f"-max_len={LONGEST_INPUTS[name]}"]
            command: list[str | Path] = [BUILD / name, corpora[name], *limits, "-len_control=0"]
            subprocess.run(command, cwd=BUILD, env=os.environ | {"TMPDIR": scratch}, check=True)


if __name__ == "__main__":
    main()
