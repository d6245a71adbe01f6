#!/usr/bin/env python3
"""Times LoRA adapters, as a ratio to the same program without them.

    bench/adapters.py LLAMA_8B -- --device cuda

The adapters have one rank on all seven projections. All weights are random, so the model needs only its headers.
A GPU slows as it warms, so the runs take turns, and each figure is a median. Flags after -- go to nibble.
"""

import argparse
import json
import os
import random
import statistics
import struct
import subprocess
import tempfile
from pathlib import Path

from serving import NIBBLE, parse_with_flags

# The upper byte of a bf16 value near 0.001, with either sign.
SMALL_VALUES = bytes(0x3A | byte & 0x80 for byte in range(256))


def write_adapter(folder: Path, model: Path, rank: int) -> None:
    config = json.loads((model / "config.json").read_text())
    hidden, width, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim", hidden // heads)
    queries, keys = heads * head_dim, config["num_key_value_heads"] * head_dim
    shapes = {"self_attn.q": (queries, hidden), "self_attn.k": (keys, hidden), "self_attn.v": (keys, hidden)}
    shapes |= {"self_attn.o": (hidden, queries), "mlp.down": (hidden, width)}
    shapes |= {"mlp.gate": (width, hidden), "mlp.up": (width, hidden)}
    header, end = {}, 0
    for layer in range(config["num_hidden_layers"]):
        for module, (outputs, inputs) in shapes.items():
            for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                start, end = end, end + 2 * shape[0] * shape[1]
                name = f"base_model.model.model.layers.{layer}.{module}_proj.lora_{factor}.weight"
                header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    values = random.randbytes(end).translate(SMALL_VALUES)
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + values)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))


def rates(command: list[str], batches: list[int], *flags: str) -> dict[str, float]:
    environment = os.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    command = [*command, "--batch", ",".join(map(str, batches)), *flags]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout)
    prefill = {f"prefill of {row['tokens']}": row["tokens_per_second"] for row in report["prefill"]}
    return {f"batch of {row['batch']}": row["tokens_per_second"] for row in report["decode"]} | prefill


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--nibble", default=NIBBLE)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--adapters", type=int, default=8, help="which streams take in turn")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--prompt-tokens", default="2048")
    parser.add_argument("--depth", default="512")
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parse_with_flags(parser)
    command = [args.nibble, "bench", str(args.model), "--load-format", "dummy", "--json", "--depth", args.depth]
    command += ["--prompt-tokens", args.prompt_tokens, "--max-loras", str(args.adapters), *flags]
    command += ["--max-lora-rank", str(args.rank)]
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(Path(folder), args.model, args.rank)
        modules = ["--lora-modules", *(f"a{index}={folder}" for index in range(args.adapters))]
        settings = [("plain", []), ("adapted", modules), ("enabled and unused", ["--enable-lora"])]
        runs: dict[str, list[dict[str, float]]] = {title: [] for title, _ in settings}
        for _ in range(args.rounds):
            for title, own_flags in settings:
                runs[title].append(rates(command, args.batches, *own_flags))
            settings.append(settings.pop(0))
    plain = runs.pop("plain")
    for title, own in runs.items():
        for case in plain[0]:
            rate, base = (statistics.median(run[case] for run in some) for some in (own, plain))
            print(f"{title}, {case}: {rate:,.0f} of {base:,.0f} tokens/s, {rate / base:.1%}")


if __name__ == "__main__":
    main()
