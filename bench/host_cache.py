#!/usr/bin/env python3
"""Times the first token of a long prompt that is held in host memory, against computing it.

    bench/host_cache.py MODEL --prompt 32000 -- --load-format dummy

The device's cache is sized for two such prompts, and three take turns, so each has been evicted when it comes back.
Flags after -- go to nibble.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import urllib.request

from serving import NIBBLE, parse_with_flags, random_tokens, seconds_to_first_token, serve

AGENTS = 3


def tokens_from_host(port: int) -> float:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics") as page:
        return float(re.findall(r"^vllm:external_prefix_cache_hits_total\S* (\S+)", page.read().decode(), re.M)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--nibble", default=NIBBLE)
    parser.add_argument("--prompt", type=int, default=32000, help="tokens in each prompt")
    args, extra_flags = parse_with_flags(parser)
    flags = [args.model, "--max-num-seqs", "1", "--max-model-len", str(args.prompt + 1)]
    flags += extra_flags

    check = subprocess.run([args.nibble, "check", "--json", *flags], check=True, stdout=subprocess.PIPE)
    gibibytes = sum(rank["cache_bytes"] for rank in json.loads(check.stdout)["memory"]["ranks"]) / 2 / 2**30
    prompts = [random_tokens(args.prompt) for _ in range(AGENTS)]
    with serve([args.nibble, "serve", *flags, "--kv-offloading-size", str((AGENTS + 0.1) * gibibytes)]) as port:
        seconds_to_first_token(port, random_tokens(15))
        computed = statistics.median(seconds_to_first_token(port, prompt) for prompt in prompts)
        loaded = statistics.median(seconds_to_first_token(port, prompt) for prompt in prompts * 2)
        share = tokens_from_host(port) / (2 * AGENTS * args.prompt)
        on_device = seconds_to_first_token(port, prompts[-1])
    print(
        f"first token of {args.prompt:,} tokens ({gibibytes:.1f} GiB of cache): computed in {computed * 1000:.0f} ms, "
        f"from host memory in {loaded * 1000:.0f} ms ({computed / loaded:.1f}x sooner, {share:.1%} of them loaded), "
        f"from the device's cache in {on_device * 1000:.0f} ms"
    )
    if share < 0.95:
        sys.exit("too much was still on the device, or had left host memory, for that to be the figure")


if __name__ == "__main__":
    main()
