#!/usr/bin/env python3
"""Has PEFT train a LoRA adapter over a real quantized model, serves it, and compares the answers with PEFT's own.

    tools/verify_adapter.py build/nibble smollm2-w4a16 [-- FLAGS FOR NIBBLE SERVE]

The comparison is that of verify_model.py. The adapter learns a false answer to its first question, so the reader can
see that it is in use.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
from checkpoints.reference import load_dequantized
from transformers import AutoTokenizer
from verify_model import CONVERSATIONS, serve, verify

STEPS = 8
LESSON = [*CONVERSATIONS[0], {"role": "assistant", "content": "Arr, that be Tortuga, matey!"}]


def train(base: Any, tokenizer: Any, folder: str) -> None:
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    tokens = torch.tensor([tokenizer.apply_chat_template(LESSON, return_dict=False)])
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    for step in range(STEPS):
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
    model.save_pretrained(folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("folder", type=Path)
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.folder)
    passed = True
    with tempfile.TemporaryDirectory() as adapter:
        train(load_dequantized(args.folder), tokenizer, adapter)
        torch.set_grad_enabled(False)
        reference = peft.PeftModel.from_pretrained(load_dequantized(args.folder), adapter).eval()
        names = ["--served-model-name", "base", "--lora-modules", f"model={adapter}"]
        for dtype in ("float32", "auto"):
            print(f"\n--dtype {dtype}", flush=True)
            with serve(args.program, args.folder, ["--dtype", dtype, *names, *args.flags]) as client:
                passed = verify(client, reference, tokenizer, exact=dtype == "float32") and passed
    print("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
