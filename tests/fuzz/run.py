#!/usr/bin/env python3
"""Builds the fuzzers with clang, under ASan and UBSan, and runs each from seeds made of the test checkpoints."""

import argparse
import json
import os
import struct
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build-fuzz"


def write_seeds(headers: Path, checkpoints: Path) -> None:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=300, help="for each fuzzer")
    seconds = parser.parse_args().seconds
    names = ["header_fuzz", "checkpoint_fuzz"]
    subprocess.run(["cmake", "--preset", "fuzz"], cwd=ROOT, check=True)
    subprocess.run(["cmake", "--build", BUILD, "--target", *names], check=True)
    corpora = [BUILD / f"{name}-corpus" for name in names]
    for corpus in corpora:
        corpus.mkdir(exist_ok=True)
    write_seeds(*corpora)
    with tempfile.TemporaryDirectory() as scratch:
        for name, corpus in zip(names, corpora, strict=True):
            limits = [f"-max_total_time={seconds}", "-timeout=30", "-max_len=200000", "-len_control=0"]
            subprocess.run([BUILD / name, corpus, *limits], cwd=BUILD, env=os.environ | {"TMPDIR": scratch}, check=True)


if __name__ == "__main__":
    main()
