#!/usr/bin/env python3
"""Makes a tiny Gemma 4 in the style of E2B, with an expected.json of what transformers gives for chats about pictures.

tools/make_image_checkpoint.py tests/data/images

Its tower has clipped matrices, and its decoder per-layer inputs. The tokenizer and the chats are the 31B-style one's.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image, ImageOps

NEW_TOKENS = 8
TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "global_head_dim": 32,
    "layer_types": ["sliding_attention", "full_attention"],
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 8,
    "use_bidirectional_attention": None,
}
VISION = {"hidden_size": 32, "head_dim": 16, "intermediate_size": 48, "standardize": False, "use_clipped_linears": True}


def random_model(config: dict[str, Any]) -> Any:
    torch.manual_seed(0)
    model = transformers.Gemma4ForConditionalGeneration(transformers.Gemma4Config(**config))
    for name, tensor in model.state_dict().items():
        if name.endswith(("_min", "_max")):  # narrow enough to matter, and different for each
            tensor.uniform_(0.8, 1.6).mul_(-1 if name.endswith("_min") else 1)
        elif tensor.dim() > 1:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
        else:
            tensor.uniform_(0.5, 1)
    return model.to(torch.bfloat16)


def open_picture(file: Path) -> Image.Image:
    picture = ImageOps.exif_transpose(Image.open(file)).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def answer(model: Any, folder: Path, case: dict[str, Any]) -> dict[str, Any]:
    """The parts of the processor are used one by one, as the whole needs torchvision for its videos."""
    pictures = []

    def load(node: dict[str, Any]) -> dict[str, Any]:
        if node.get("type") != "image_url":
            return node
        pictures.append(open_picture(folder.parent / node["image_url"]["url"]))
        return {"type": "image"}

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    messages = json.loads(json.dumps(case["messages"]), object_hook=load)
    text, *rest = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False).split("<|image|>")
    inputs = {}
    if pictures:
        inputs = dict(transformers.Gemma4ImageProcessorPil.from_pretrained(folder)(pictures, return_tensors="pt"))
        for tokens, more in zip(inputs.pop("num_soft_tokens_per_image"), rest, strict=True):
            text += f"<|image>{'<|image|>' * int(tokens)}<image|>{more}"
    inputs["input_ids"] = tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
    reply = model.generate(
        **inputs,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(reply.logits).log_softmax(-1).topk(2)
    return {
        "name": case["name"],
        "messages": case["messages"],
        "prompt_tokens": inputs["input_ids"].shape[1],
        "greedy": best.indices[:, 0].tolist(),
        "greedy_logprobs": [round(first, 5) for first, _ in best.values.tolist()],
        "greedy_margins": [round(first - second, 4) for first, second in best.values.tolist()],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder
    like, folder = root / "gemma4-31b-style", root / "gemma4-e-style"
    config = json.loads((like / "config.json").read_text())
    del config["quantization_config"]
    config["text_config"] |= TEXT
    config["vision_config"] |= VISION
    random_model(config).save_pretrained(folder)
    for name in ("chat_template.jinja", "processor_config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(like / name, folder / name)

    model = transformers.Gemma4ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    expected = json.loads((like / "expected.json").read_text())
    written = {
        "about": "Gemma 4 as in E2B: a tower with clipped matrices, per-layer inputs, and causal images.",
        "producer": f"tools/make_image_checkpoint.py, with transformers {transformers.__version__} in float32",
        "exact_tolerance": expected["exact_tolerance"],
        "fast_tolerance": expected["fast_tolerance"],
        "cases": [answer(model, folder, case) for case in expected["cases"]],
    }
    (folder / "expected.json").write_text(json.dumps(written) + "\n")


if __name__ == "__main__":
    main()
