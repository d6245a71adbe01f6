#!/usr/bin/env python3
"""Quantizes a real model to W4A16 with nibble and with llm-compressor's GPTQ, and compares their time and error.

    bench/quantize_compare.py build/nibble HuggingFaceTB/SmolLM2-360M --group-size 64

It needs the environment of tools/requirements.txt. Both calibrate on the same windows from the first half of the text,
and are judged on its second half.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512


def quantize_with_peer(model_id: str, text: str, group: int, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model_id)
    opening = tokenizer("").input_ids[:1]
    tokens = tokenizer(text, add_special_tokens=False).input_ids
    step = WINDOW - len(opening)
    windows = [opening + tokens[first : first + step] for first in range(0, len(tokens), step)]
    weights = QuantizationArgs(num_bits=4, symmetric=True, strategy="group", group_size=group)
    groups = {"group_0": QuantizationScheme(targets=["Linear"], weights=weights)}
    # Several times faster than bf16 on a CPU without instructions for that.
    model = AutoModelForCausalLM.from_pretrained(model_id, dtype="float32")
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_dict({"input_ids": windows, "attention_mask": [[1] * len(ids) for ids in windows]}),
        recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
        max_seq_length=WINDOW,
        num_calibration_samples=len(windows),
    )
    model.save_pretrained(folder, save_compressed=True)
    tokenizer.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("nibble")
    parser.add_argument("model")
    parser.add_argument("--group-size", type=int, default=128)
    parser.add_argument("--text", type=Path, help="Python's language reference by default")
    parser.add_argument("--tokens", type=int, default=16384, help="to calibrate on; half as many judge")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    # The reference repeats some paragraphs, which must not fall in both halves.
    text = args.text.read_text() if args.text else "\n\n".join(dict.fromkeys("".join(topics.values()).split("\n\n")))
    tokens = tokenizer(text, add_special_tokens=False).input_ids
    half = len(tokens) // 2
    if half < args.tokens:
        sys.exit(f"the text has {len(tokens)} tokens, and needs {2 * args.tokens}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "calibration").write_text(tokenizer.decode(tokens[: args.tokens]))
        (folder / "held-out").write_text(tokenizer.decode(tokens[half : half + args.tokens // 2]))

        def quantize(output: str, *flags: str | Path) -> None:
            command = [args.nibble, "quantize", args.model, folder / output, f"--group-size={args.group_size}", *flags]
            subprocess.run(command, check=True, stdout=sys.stderr)

        ways: dict[str, Callable[[], None]] = {
            "no-data": lambda: quantize("no-data"),
            "calibrated": lambda: quantize(
                "calibrated", "--text", folder / "calibration", f"--calibration-tokens={2 * args.tokens}"
            ),
            "llm-compressor": lambda: quantize_with_peer(
                args.model, (folder / "calibration").read_text(), args.group_size, folder / "llm-compressor"
            ),
        }
        seconds = {}
        for way, work in ways.items():
            start = time.perf_counter()
            work()
            seconds[way] = time.perf_counter() - start
        command = [args.nibble, "compare", *(folder / way for way in ways), args.model, "--text", folder / "held-out"]
        candidates = json.loads(subprocess.check_output([*command, "--json"]))["candidates"]
    peer = candidates[-1]["kl_divergence"]
    for way, figures in zip(ways, candidates, strict=True):
        low, high = figures["kl_divergence_interval"]
        print(
            f"{way:15} KL {figures['kl_divergence']:.4f} ({low:.4f} to {high:.4f}), "
            f"{figures['kl_divergence'] / peer:.2f} of the peer's; "
            f"{seconds[way]:.0f} s, {seconds[way] / seconds['llm-compressor']:.2f} of the peer's"
        )


if __name__ == "__main__":
    main()
