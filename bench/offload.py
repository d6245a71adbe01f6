#!/usr/bin/env python3
"""Times a model whose experts do not fit the GPU, against the limit that the machine's bandwidths set.

    bench/offload.py LAGUNA -- --memory-limit 11G

The weights are random, so the model needs only its headers, and the routing is synthetic. Flags after -- go to nibble.
The limit has the GPU read its own bytes, and then the CPU and the link both read the missed ones, each at full speed.
"""

import argparse
import ctypes
import json
import subprocess
import time
from typing import Any

from serving import NIBBLE, ROOT, parse_with_flags

Json = dict[str, Any]


def link_bandwidth() -> float:
    size = 1 << 29
    cuda = ctypes.CDLL("libcuda.so.1")
    context, host, device = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()

    def call(name: str, *arguments: object) -> float:
        start = time.perf_counter()
        if status := getattr(cuda, name)(*arguments):
            raise RuntimeError(f"{name} failed with status {status}")
        return time.perf_counter() - start

    call("cuInit", 0)
    call("cuCtxCreate_v2", ctypes.byref(context), 0, 0)
    call("cuMemAllocHost_v2", ctypes.byref(host), ctypes.c_size_t(size))
    call("cuMemAlloc_v2", ctypes.byref(device), ctypes.c_size_t(size))
    seconds = min(call("cuMemcpyHtoD_v2", device, host, ctypes.c_size_t(size)) for _ in range(4))
    call("cuCtxDestroy_v2", context)
    return size / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--nibble", default=NIBBLE)
    args, flags = parse_with_flags(parser)

    # Left to themselves, check and bench would size the KV cache differently, and so the experts' too.
    flags = ["--device", "cuda", "--max-model-len", "16384", "--max-num-seqs", "1", *flags]

    def report(*arguments: str) -> Json:
        command = [args.nibble, *arguments, "--load-format", "dummy", "--json"]
        result: Json = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        return result

    def bench(repeats: float, *more: str) -> Json:
        sizes = [
            "--depth",
            "512",
            "--prompt-tokens",
            "0",
            "--decode-tokens",
            "128",
            "--synthetic-routing",
            str(repeats),
        ]
        return report("bench", args.model, *sizes, *more, *flags)

    rank = report("check", args.model, *flags)["memory"]["ranks"][0]
    missed = rank["host_expert_bytes"] - rank["expert_cache_bytes"]
    tiny = str(ROOT / "tests" / "data" / "checkpoints" / "plain-llama")
    host = report("bench", tiny, "--device", "cpu", "--prompt-tokens", "0", "--batch", "0")["read_bytes_per_second"]
    link = link_bandwidth()
    uniform = bench(0, "--prompt-tokens", "8192")
    gpu = uniform["read_bytes_per_second"]
    print(f"GB/s: host {host / 1e9:.0f}, link {link / 1e9:.0f}, GPU {gpu / 1e9:.0f}")
    print(f"{missed / rank['host_expert_bytes']:.0%} of the experts are not on the GPU")
    print(f"prefill of 8,192: {uniform['prefill'][0]['tokens_per_second']:,.0f} tokens/s")

    rate = uniform["decode"][0]["tokens_per_second"]
    missed_by_token = rank["host_expert_token_bytes"] * missed / rank["host_expert_bytes"]
    on_gpu = uniform["decode"][0]["bytes_per_second"] / rate - missed_by_token
    limit = 1 / (on_gpu / gpu + missed_by_token / (host + link))
    print(f"uniformly random routing: {rate:.0f} tokens/s, {rate / limit:.0%} of the limit of {limit:.0f}", flush=True)
    repeating = bench(0.7)["decode"][0]["tokens_per_second"]
    print(f"a synthetic trace that repeats 70% of recent experts: {repeating:.0f} tokens/s", flush=True)
    placement = ["--cpu-offload-gb", str(missed / 2**30), "--expert-cache-bytes", "0"]
    fixed = bench(0, *placement)["decode"][0]["tokens_per_second"]
    print(f"fixed placement by layers: {fixed:.0f} tokens/s, so {rate / fixed:.2f}x and {repeating / fixed:.2f}x")


if __name__ == "__main__":
    main()
