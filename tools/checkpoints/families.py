"""A tiny model of each family, with random weights that make every part of it matter."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

Config = dict[str, Any]

TEST_CHECKPOINTS = Path(__file__).resolve().parents[2] / "tests/data/checkpoints"

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32, "beta_fast": 32, "beta_slow": 1}
SIX_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 0}
GRANITE_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.35,
    "logits_scaling": 1.5,
}


def like_llama(model_type: str, architecture: str, **changes: Any) -> tuple[str, Config]:
    """A size of 0 follows the width."""
    names = {"architectures": [f"{architecture}ForCausalLM"], "model_type": model_type}
    return "plain-llama", names | {"rope_scaling": None, "tie_word_embeddings": False} | changes


# For each family: the test checkpoint whose config it starts from, and what differs.
FAMILIES: dict[str, tuple[str, Config]] = {
    "deepseek-v3": like_llama(
        "deepseek_v3",
        "DeepseekV3",
        num_attention_heads=6,
        num_key_value_heads=6,
        q_lora_rank=None,
        kv_lora_rank=64,
        qk_nope_head_dim=32,
        qk_rope_head_dim=16,
        v_head_dim=16,
        first_k_dense_replace=1,
        n_routed_experts=6,
        n_shared_experts=2,
        num_experts_per_tok=2,
        moe_intermediate_size=0,
        n_group=3,
        topk_group=2,
        norm_topk_prob=True,
        routed_scaling_factor=1.5,
        rope_theta=10000.0,
        rope_scaling=YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
    ),
    "gemma2": like_llama(
        "gemma2",
        "Gemma2",
        head_dim=0,
        num_hidden_layers=3,
        hidden_act="gelu_pytorch_tanh",
        hidden_activation="gelu_pytorch_tanh",
        query_pre_attn_scalar=8,
        attn_logit_softcapping=2.5,
        final_logit_softcapping=8.0,
        sliding_window=16,
        rope_theta=10000.0,
        tie_word_embeddings=True,
    ),
    "gemma3": ("plain-gemma3", {}),
    "gemma4": ("plain-gemma4-moe", {"enable_moe_block": False}),
    "gemma4-e2b": ("plain-gemma4-e2b", {"hidden_size_per_layer_input": 32}),
    "gemma4-moe": ("plain-gemma4-moe", {}),
    "glm4": like_llama("glm4", "Glm4", **SIX_HEADS, attention_bias=True, partial_rotary_factor=0.5, rope_theta=10000.0),
    "glm4-moe": like_llama(
        "glm4_moe",
        "Glm4Moe",
        num_hidden_layers=3,
        first_k_dense_replace=1,
        n_routed_experts=8,
        n_shared_experts=1,
        num_experts_per_tok=3,
        moe_intermediate_size=0,
        n_group=1,
        topk_group=1,
        norm_topk_prob=True,
        routed_scaling_factor=2.5,
        attention_bias=True,
        use_qk_norm=True,
        partial_rotary_factor=0.5,
    ),
    "gpt-oss": ("gptoss-mxfp4", {}),
    "granite": like_llama("granite", "Granite", **GRANITE_MULTIPLIERS, tie_word_embeddings=True),
    "granite-hybrid-moe": like_llama(
        "granitemoehybrid",
        "GraniteMoeHybrid",
        **GRANITE_MULTIPLIERS,
        layer_types=["mamba", "attention"],
        position_embedding_type="rope",
        mamba_n_heads=4,
        mamba_d_head="auto",
        mamba_d_state=64,
        mamba_n_groups=1,
        mamba_chunk_size=32,
        time_step_limit=[0.2, 1.0],
        num_local_experts=4,
        num_experts_per_tok=2,
        shared_intermediate_size=96,
        tie_word_embeddings=True,
    ),
    "laguna": ("seed-laguna-int4-int8-experts", {}),
    "llama4": ("seed-llama4-quark-mxfp4", {}),
    "llama4-maverick": ("plain-llama4", {}),
    "mistral": like_llama("mistral", "Mistral", sliding_window=16),
    "mixtral": ("plain-mixtral", {}),
    "nemotron-h-latent": like_llama(
        "nemotron_h",
        "NemotronH",
        **SIX_HEADS,
        num_hidden_layers=5,
        hybrid_override_pattern="M-*EM",
        layer_norm_epsilon=1e-5,
        mamba_num_heads=6,
        mamba_head_dim=32,
        n_groups=3,
        ssm_state_size=16,
        chunk_size=32,
        time_step_limit=[0.0, math.inf],  # not valid JSON, as published
        n_routed_experts=6,
        num_experts_per_tok=3,
        moe_latent_size=32,
        moe_intermediate_size=0,
        moe_shared_expert_intermediate_size=96,
        routed_scaling_factor=2.5,
    ),
    "olmo2": like_llama("olmo2", "Olmo2", num_key_value_heads=4),
    "olmo3": like_llama(
        "olmo3",
        "Olmo3",
        num_hidden_layers=3,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
        sliding_window=16,
        rope_scaling=YARN | {"attention_factor": 1.3},
    ),
    "phi3": ("plain-phi3", {}),
    "qwen3-moe": ("plain-qwen3-moe", {}),
    "qwen3_5-moe-text": like_llama(
        "qwen3_5_moe_text",
        "Qwen3_5Moe",
        **SIX_HEADS,
        full_attention_interval=2,
        linear_num_key_heads=3,
        linear_num_value_heads=9,
        linear_key_head_dim=64,
        linear_value_head_dim=32,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=0,
        shared_expert_intermediate_size=0,
        partial_rotary_factor=0.5,
        rope_theta=10000.0,
    ),
    "seed-oss": like_llama(
        "seed_oss",
        "SeedOss",
        **SIX_HEADS,
        attention_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        rope_scaling={"rope_type": "default"},
    ),
    "smollm3": like_llama(
        "smollm3", "SmolLM3", num_hidden_layers=3, no_rope_layers=[1, 0, 1], tie_word_embeddings=True
    ),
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
        elif name.endswith("A_log"):
            # Some heads forget within a token or two, and others remember the whole prompt.
            tensor.copy_(torch.linspace(-4, 0.5, len(tensor))[torch.randperm(len(tensor))])
        elif name.endswith("dt_bias"):
            tensor.normal_(mean=-0.5, std=0.7)
        elif name.endswith(".D"):
            tensor.normal_(mean=0.7, std=0.5)
        elif tied and name.endswith("model.norm.weight"):
            # Unless the gains are centred on 0, a tied model only repeats its last token. Gemma 2 adds 1 to them.
            tensor.normal_(mean=-1 if model.config.model_type == "gemma2" else 0)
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
    # Qwen3.5 is published with its experts stacked, as they are in memory.
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=not family.startswith("qwen3_5"))
    (folder / "config.json").write_text(config)
    copy_tokenizer(folder)
