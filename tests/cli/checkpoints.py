"""Copies of the tiny checkpoints that a test can damage or respell, and the checks that they must pass."""

import json
import math
import re
import shutil
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

from rounding import assert_median, assert_tail
from serving import CHECKPOINTS, NIBBLE, Server

EXACT_TOLERANCE = 0.005  # nats, on every token
PACKING = {"F32": "f", "F16": "e", "I32": "i", "I8": "b", "U8": "B"}


def nibble(*arguments, **options) -> subprocess.CompletedProcess:
    return subprocess.run([NIBBLE, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options)


def check(folder: Path, *flags: str) -> dict:
    result = nibble("check", folder, "--json", "--device", "cpu", *flags)
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1), result.stderr
    assert report["ok"] == (not report["problems"])
    return report


def messages(entries: list[dict]) -> str:
    return "\n".join(entry["message"] for entry in entries)


def assert_refused(folder: Path, *fragments: str, deep: bool = False) -> None:
    """`check` and `serve` both refuse, and both say each of the fragments."""
    problems = messages(check(folder, *["--deep"] * deep)["problems"])
    served = nibble("serve", folder, "--port", "0", "--device", "cpu")
    assert served.returncode == 1
    for fragment in fragments:
        assert fragment in problems
        assert fragment in served.stderr


def logprobs(server: Server, prompt: list[int], new_tokens: int) -> list[float]:
    body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "echo": True, "logprobs": 1}
    return server.json("/v1/completions", body | {"ignore_eos": True})["choices"][0]["logprobs"]["token_logprobs"][1:]


def assert_answers(server: Server, folder: Path, exact: bool = True, base: Path | None = None) -> None:
    """Exact bounds the worst token. Fast bounds the median and the tail. An adapter's folder needs its `base`."""
    expected = json.loads((folder / "expected.json").read_text())
    tolerance = EXACT_TOLERANCE if exact else expected["fast_tolerance"]
    prefill, decode = [], []
    for case in expected["cases"]:
        got = logprobs(server, case["prompt"], len(case["greedy"]))
        split = len(case["prompt_logprobs"])
        prefill += [abs(a - b) for a, b in zip(got[:split], case["prompt_logprobs"], strict=True)]
        for a, b, margin in zip(got[split:], case["greedy_logprobs"], case["greedy_margins"], strict=True):
            decode.append(abs(a - b))
            if margin < 4 * tolerance:  # after a near tie, the continuations may rightly part
                break
    if exact:
        assert max(prefill + decode) <= tolerance
    else:
        assert_median(prefill, folder)
        assert_median(decode, folder)
        assert_tail(prefill + decode, base or folder)


def assert_right(folder: Path, *flags: str, exact: bool = True) -> None:
    with Server(folder, "--max-model-len", "128", "--dtype", "float32" if exact else "auto", *flags) as server:
        assert_answers(server, folder, exact)


def scores(folder: Path, *flags: str) -> list[float]:
    with Server(folder, *flags) as server:
        return logprobs(server, list(range(1, 100, 3)), 0)


@dataclass
class Tensor:
    dtype: str
    shape: list[int]
    data: bytes

    @classmethod
    def of(cls, dtype: str, shape: list[int], values: list) -> "Tensor":
        assert len(values) == math.prod(shape)
        if dtype == "BF16":
            return cls(dtype, shape, b"".join(struct.pack("<f", value)[2:] for value in values))
        return cls(dtype, shape, struct.pack(f"<{len(values)}{PACKING[dtype]}", *values))

    def values(self) -> list:
        if self.dtype == "BF16":
            return [struct.unpack("<f", b"\0\0" + self.data[i : i + 2])[0] for i in range(0, len(self.data), 2)]
        return list(struct.unpack(f"<{math.prod(self.shape)}{PACKING[self.dtype]}", self.data))

    def map(self, function) -> "Tensor":
        return Tensor.of(self.dtype, self.shape, [function(value) for value in self.values()])

    def with_value(self, index: int, value: float) -> "Tensor":
        values = self.values()
        values[index] = value
        return Tensor.of(self.dtype, self.shape, values)


def read_header(path: Path) -> tuple[dict, bytes]:
    content = path.read_bytes()
    length = struct.unpack_from("<Q", content)[0]
    return json.loads(content[8 : 8 + length]), content[8 + length :]


def write_header(path: Path, header: dict, data: bytes) -> None:
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    header, end = {}, 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [end, end + len(tensor.data)]}
        end += len(tensor.data)
    write_header(path, header, b"".join(tensor.data for tensor in tensors.values()))


class Checkpoint:
    """Edit `config` and `tensors`, then `save()`. Saving writes one file, and leaves its tensors unaligned."""

    def __init__(self, name: str, folder: Path) -> None:
        self.folder = Path(shutil.copytree(CHECKPOINTS / name, folder))
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = {}
        for shard in folder.glob("*.safetensors"):
            header, data = read_header(shard)
            header.pop("__metadata__", None)
            for key, entry in header.items():
                self.tensors[key] = Tensor(entry["dtype"], entry["shape"], data[slice(*entry["data_offsets"])])

    @property
    def quantization(self) -> dict:
        return self.config["quantization_config"]

    def named(self, pattern: str) -> list[str]:
        names = [name for name in self.tensors if re.search(pattern, name)]
        assert names, pattern
        return names

    def drop(self, pattern: str) -> "Checkpoint":
        for name in self.named(pattern):
            del self.tensors[name]
        return self

    def rename(self, pattern: str, replacement: str) -> "Checkpoint":
        for name in self.named(pattern):
            self.tensors[re.sub(pattern, replacement, name)] = self.tensors.pop(name)
        return self

    def change(self, pattern: str, function) -> "Checkpoint":
        for name in self.named(pattern):
            self.tensors[name] = function(self.tensors[name])
        return self

    def without_side_files(self) -> "Checkpoint":
        for side_file in self.folder.glob("*quant*_config.json"):
            side_file.unlink()
        return self

    def save(self) -> Path:
        for old in self.folder.glob("*.safetensors*"):
            old.unlink()
        write_tensors(self.folder / "model.safetensors", self.tensors)
        (self.folder / "config.json").write_text(json.dumps(self.config))
        return self.folder
