#!/usr/bin/env python3
"""Compares the GPU memory that `nibble check` predicts with what `nibble serve` holds after a long prompt and a batch.

    bench/gpu_memory.py MODEL --prompt 131000 -- --load-format dummy --max-model-len 131072

Flags after -- go to nibble. Nothing else may be using the GPU.
"""

import argparse
import json
import subprocess
from contextlib import closing

from serving import NIBBLE, Stream, parse_with_flags, random_tokens, seconds_to_first_token, serve

MIB = 1 << 20
STREAMS = 32


def used_bytes() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.run(query, check=True, stdout=subprocess.PIPE).stdout.split()[0]) * MIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--nibble", default=NIBBLE)
    parser.add_argument("--prompt", type=int, default=8000, help="tokens in the long prompt")
    args, extra_flags = parse_with_flags(parser)
    flags = [args.model, "--device", "cuda", *extra_flags]

    check = subprocess.run([args.nibble, "check", "--json", *flags], check=True, stdout=subprocess.PIPE)
    report = json.loads(check.stdout)
    plan = report["memory"]["ranks"][0]
    before = used_bytes()
    with serve([args.nibble, "serve", *flags]) as port:
        seconds = seconds_to_first_token(port, random_tokens(args.prompt))
        for stream in [Stream(port, random_tokens(100), 16 + index) for index in range(STREAMS)]:
            with closing(stream):
                stream.await_tokens(16)
        used = used_bytes() - before
    weights = plan["weight_bytes"] / report["weight_bytes"]
    print(
        f"{args.model}: planned {plan['total_bytes'] / MIB:,.0f} MiB, used {used / MIB:,.0f} MiB "
        f"({used / plan['total_bytes'] - 1:+.2%}); weights are {weights:.3f} times the checkpoint's; "
        f"first token of a {args.prompt:,}-token prompt after {seconds:.2f} s"
    )


if __name__ == "__main__":
    main()
