#!/usr/bin/env python3
"""Quantizes a model's linear layers to 4 bits with llm-compressor, rounding to the nearest. It needs no data set.

tools/quantize_w4a16.py smollm2-w4a16
"""

import argparse
from pathlib import Path

from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to write the result")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a Hub id")
    parser.add_argument("--group-size", type=int, default=32, help="must divide the width of every matrix")
    args = parser.parse_args()

    # Zero points and small groups keep so small a model coherent without calibration.
    scheme = preset_name_to_scheme("W4A16_ASYM", ["Linear"])
    scheme.weights = scheme.weights.model_copy(update={"group_size": args.group_size})
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="auto")
    oneshot(model=model, recipe=QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    model.save_pretrained(args.folder, save_compressed=True)
    AutoTokenizer.from_pretrained(args.model).save_pretrained(args.folder)


if __name__ == "__main__":
    main()
