"""A tiny model of each family, with random weights that make every part of it matter."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

Config = dict[str, Any]

TEST_CHECKPOINTS = Path(__file__).resolve().parents[2] / "tests/data/checkpoints"

# For each family: the test checkpoint whose config it starts from, and what differs.
FAMILIES: dict[str, tuple[str, Config]] = {
    "gemma3": ("plain-gemma3", {}),
    "gemma4": ("plain-gemma4-moe", {"enable_moe_block": False}),
    "gemma4-e2b": ("plain-gemma4-e2b", {"hidden_size_per_layer_input": 32}),
    "gemma4-moe": ("plain-gemma4-moe", {}),
    "glm4-moe": (
        "plain-llama",
        {
            "architectures": ["Glm4MoeForCausalLM"],
            "model_type": "glm4_moe",
            "num_hidden_layers": 3,
            "first_k_dense_replace": 1,
            "n_routed_experts": 8,
            "n_shared_experts": 1,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 0,
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": True,
            "routed_scaling_factor": 2.5,
            "attention_bias": True,
            "use_qk_norm": True,
            "partial_rotary_factor": 0.5,
            "rope_scaling": None,
            "tie_word_embeddings": False,
        },
    ),
    "gpt-oss": ("gptoss-mxfp4", {}),
    "laguna": ("seed-laguna-int4-int8-experts", {}),
    "llama4": ("seed-llama4-quark-mxfp4", {}),
    "llama4-maverick": ("plain-llama4", {}),
    "mistral": (
        "plain-llama",
        {
            "architectures": ["MistralForCausalLM"],
            "model_type": "mistral",
            "sliding_window": 16,
            "rope_scaling": None,
            "tie_word_embeddings": False,
        },
    ),
    "mixtral": ("plain-mixtral", {}),
    "phi3": ("plain-phi3", {}),
    "qwen3-moe": ("plain-qwen3-moe", {}),
}


def family_config(family: str, width: int) -> Config:
    source, changes = FAMILIES[family]
    config: Config = json.loads((TEST_CHECKPOINTS / source / "config.json").read_text())
    config.pop("quantization_config", None)
    text = config.get("text_config", config)
    text.update(changes)
    sizes = {
        "hidden_size": width,
        "head_dim": width // 4,
        "global_head_dim": width // 2,
        "intermediate_size": width,
        "intermediate_size_mlp": 2 * width,
        "moe_intermediate_size": width // 2,
        "shared_expert_intermediate_size": width // 2,
    }
    text.update({key: size for key, size in sizes.items() if key in text})
    rope = text.get("rope_scaling") or {}
    for key in {"short_factor", "long_factor"} & rope.keys():
        pairs = int(width // 4 * text["partial_rotary_factor"]) // 2
        rope[key] = torch.linspace(rope[key][0], rope[key][-1], pairs).tolist()
    return config


def model_class(folder: Path) -> Any:
    return getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])


def randomize(model: Any) -> None:
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    for name, tensor in model.state_dict().items():
        if "embed_tokens" in name or "lm_head" in name:
            tensor.normal_(std=2.4 * tensor.shape[-1] ** -0.5)
        elif tensor.dim() >= 2:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
        elif tied and name.endswith("model.norm.weight"):
            tensor.normal_()  # otherwise a tied model only repeats its last token
        elif tensor.dim() == 1:
            tensor.add_(torch.randn(tensor.shape) * (0.05 if "correction_bias" in name else 0.2))


def copy_tokenizer(folder: Path) -> None:
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(TEST_CHECKPOINTS / "plain-llama" / name, folder / name)


def write_original(family: str, width: int, folder: Path) -> None:
    """The unquantized model, in bfloat16, with config.json in the style of published ones."""
    folder.mkdir(parents=True)
    config = json.dumps(family_config(family, width), indent=1) + "\n"
    (folder / "config.json").write_text(config)
    model = model_class(folder)(transformers.AutoConfig.from_pretrained(folder))
    randomize(model)
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "config.json").write_text(config)
    copy_tokenizer(folder)
