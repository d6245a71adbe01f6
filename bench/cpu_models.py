"""Random models of one shape in two forms: a checkpoint for nibble and a GGUF file for its peers."""

import json
import math
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np

GROUP = 128
WEIGHT_SIZE = 0.02
# These are the same at every size of Qwen3.5.
DELTA_HEAD_DIM = 128
CONVOLUTION_TAPS = 4
FULL_ATTENTION_INTERVAL = 4
ROTARY_FRACTION = 0.25

Tensor = tuple[str, str, tuple[int, ...]]
DTYPE_BYTES = {"I32": 4, "F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "U8": 1}


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    gguf_type: str  # the nearest
    config: dict[str, Any] | None = None


INT4 = Format("int4", 4, "Q4_0", {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True})
INT8 = Format("int8", 8, "Q8_0", {"quant_method": "gptq", "bits": 8, "group_size": GROUP, "sym": True})
FP8 = Format("fp8", 8, "Q8_0", {"quant_method": "fp8", "activation_scheme": "dynamic"})
NVFP4 = Format("nvfp4", 4, "IQ4_NL", {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16})
BF16 = Format("bf16", 16, "BF16")


@dataclass(frozen=True)
class Shape:
    model: str
    layers: int
    kv_heads: int
    head_dim: int
    width: int
    vocab: int
    format: Format = INT4
    tied: bool = True
    experts: int = 0
    top_k: int = 0
    hidden: int = 2048
    heads: int = 32
    delta_heads: int = 0  # for keys and for values; any make the model a Qwen3.5

    @property
    def name(self) -> str:
        return f"{self.model}-{self.format.name}"

    @property
    def delta_width(self) -> int:
        return self.delta_heads * DELTA_HEAD_DIM

    def is_delta(self, layer: int) -> bool:
        return self.delta_heads > 0 and (layer + 1) % FULL_ATTENTION_INTERVAL != 0

    def attention(self) -> dict[str, tuple[int, int]]:
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        gate = q if self.delta_heads else 0
        return {"q": (q + gate, self.hidden), "k": (kv, self.hidden), "v": (kv, self.hidden), "o": (self.hidden, q)}

    def delta_net(self) -> dict[str, tuple[int, int]]:
        width, hidden = self.delta_width, self.hidden
        return {"in_proj_qkv": (3 * width, hidden), "in_proj_z": (width, hidden), "out_proj": (hidden, width)}

    def mlp(self) -> dict[str, tuple[int, int]]:
        return {"gate": (self.width, self.hidden), "up": (self.width, self.hidden), "down": (self.hidden, self.width)}


# Llama 3.2 1B, Llama 3.1 8B, Qwen3-30B-A3B whole and with 8 of its layers, and Qwen3.5-2B.
LLAMA_1B = Shape("llama-1b", layers=16, kv_heads=8, head_dim=64, width=8192, vocab=128256)
LLAMA_8B = Shape("llama-8b", layers=32, kv_heads=8, head_dim=128, width=14336, vocab=128256, tied=False, hidden=4096)
WHOLE_MOE = Shape(
    "qwen3-30b", layers=48, kv_heads=4, head_dim=128, width=768, vocab=151936, tied=False, experts=128, top_k=8
)
MOE = replace(WHOLE_MOE, model="moe", layers=8)
QWEN35 = Shape("qwen35-2b", layers=24, kv_heads=2, head_dim=256, width=6144, vocab=248320, heads=8, delta_heads=16)


def code_scale(bits: int) -> float:
    return WEIGHT_SIZE * math.sqrt(12) / (1 << bits)


def log_decay_rates(heads: int) -> Any:
    """From heads that remember a hundred tokens to heads that remember one."""
    return np.linspace(-4, 0.5, heads, dtype=np.float32)


def matrix_tensors(name: str, rows: int, cols: int, form: Format) -> Iterator[Tensor]:
    if form is BF16:
        yield f"{name}.weight", "BF16", (rows, cols)
    elif form is FP8:
        yield f"{name}.weight", "F8_E4M3", (rows, cols)
        yield f"{name}.weight_scale", "F32", ()
    elif form is NVFP4:
        yield f"{name}.weight", "U8", (rows, cols // 2)
        yield f"{name}.weight_scale", "F8_E4M3", (rows, cols // 16)
        yield f"{name}.weight_scale_2", "F32", ()
    else:
        yield f"{name}.qweight", "I32", (cols * form.bits // 32, rows)
        yield f"{name}.qzeros", "I32", (cols // GROUP, rows * form.bits // 32)
        yield f"{name}.scales", "F16", (cols // GROUP, rows)


def attention_tensors(at: str, shape: Shape) -> Iterator[Tensor]:
    for name, size in shape.attention().items():
        yield from matrix_tensors(f"{at}.{name}_proj", *size, shape.format)
    if shape.experts or shape.delta_heads:
        for name in "qk":
            yield f"{at}.{name}_norm.weight", "BF16", (shape.head_dim,)


def delta_net_tensors(at: str, shape: Shape) -> Iterator[Tensor]:
    for name, size in shape.delta_net().items():
        yield from matrix_tensors(f"{at}.{name}", *size, shape.format)
    for name in "ab":
        yield f"{at}.in_proj_{name}.weight", "BF16", (shape.delta_heads, shape.hidden)
    for name in ("A_log", "dt_bias"):
        yield f"{at}.{name}", "BF16", (shape.delta_heads,)
    yield f"{at}.conv1d.weight", "BF16", (3 * shape.delta_width, 1, CONVOLUTION_TAPS)
    yield f"{at}.norm.weight", "BF16", (DELTA_HEAD_DIM,)


def checkpoint_tensors(shape: Shape) -> Iterator[Tensor]:
    for name in ["model.embed_tokens"] if shape.tied else ["model.embed_tokens", "lm_head"]:
        yield f"{name}.weight", "BF16", (shape.vocab, shape.hidden)
    yield "model.norm.weight", "BF16", (shape.hidden,)
    for layer in range(shape.layers):
        at = f"model.layers.{layer}"
        for name in ("input", "post_attention"):
            yield f"{at}.{name}_layernorm.weight", "BF16", (shape.hidden,)
        if shape.is_delta(layer):
            yield from delta_net_tensors(f"{at}.linear_attn", shape)
        else:
            yield from attention_tensors(f"{at}.self_attn", shape)
        if shape.experts:
            yield f"{at}.mlp.gate.weight", "BF16", (shape.experts, shape.hidden)
        for mlp in [f"mlp.experts.{expert}" for expert in range(shape.experts)] or ["mlp"]:
            for name, size in shape.mlp().items():
                yield from matrix_tensors(f"{at}.{mlp}.{name}_proj", *size, shape.format)


def byte_count(tensor: Tensor) -> int:
    return math.prod(tensor[2]) * DTYPE_BYTES[tensor[1]]


def random_bytes(rng: np.random.Generator, tensor: Tensor, shape: Shape) -> bytes:
    name, dtype, size = tensor
    bits = shape.format.bits
    if name.endswith("qweight") or dtype == "U8":
        return bytes(rng.bytes(byte_count(tensor)))
    if dtype == "F8_E4M3":
        # From 1 to 3.75, which is about 2.3 in the mean square. Only weights have signs.
        codes = rng.integers(0x38, 0x48, size, np.uint8)
        return bytes(codes if name.endswith("scale") else codes | rng.integers(2, size=size, dtype=np.uint8) << 7)
    if dtype == "F32":
        return struct.pack("<f", WEIGHT_SIZE / 2.3 / (2.9 if shape.format is NVFP4 else 1))  # and fp4 is about 2.9
    if name.endswith("qzeros"):
        return (b"\x77" if bits == 4 else b"\x7f") * byte_count(tensor)
    if dtype == "F16":
        return bytes((rng.choice([-1, 1], size) * code_scale(bits)).astype(np.float16).tobytes())
    if len(size) > 1:
        values = rng.standard_normal(size, np.float32) * WEIGHT_SIZE
    elif name.endswith("A_log"):
        values = log_decay_rates(*size)
    elif shape.delta_heads and not name.endswith("linear_attn.norm.weight"):
        values = np.zeros(size, np.float32)  # Qwen3.5 adds 1 to its other norms
    else:
        values = np.ones(size, np.float32)
    return bytes(values.view(np.uint16)[..., 1::2].tobytes())


def checkpoint_config(shape: Shape) -> dict[str, Any]:
    config: dict[str, Any] = {
        "model_type": "qwen3_moe" if shape.experts else "llama",
        "hidden_size": shape.hidden,
        "intermediate_size": shape.width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "vocab_size": shape.vocab,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "tie_word_embeddings": shape.tied,
    }
    if shape.format.config:
        config["quantization_config"] = shape.format.config
    if shape.delta_heads:
        return config | {
            "model_type": "qwen3_5_text",
            "full_attention_interval": FULL_ATTENTION_INTERVAL,
            "partial_rotary_factor": ROTARY_FRACTION,
            "linear_conv_kernel_dim": CONVOLUTION_TAPS,
            "linear_num_key_heads": shape.delta_heads,
            "linear_num_value_heads": shape.delta_heads,
            "linear_key_head_dim": DELTA_HEAD_DIM,
            "linear_value_head_dim": DELTA_HEAD_DIM,
        }
    routing = {"num_experts": shape.experts, "num_experts_per_tok": shape.top_k, "norm_topk_prob": True}
    return config | routing | {"moe_intermediate_size": shape.width} if shape.experts else config


def write_checkpoint(shape: Shape, folder: Path) -> None:
    tensors = list(checkpoint_tensors(shape))
    header, end = {}, 0
    for tensor in tensors:
        header[tensor[0]] = {"dtype": tensor[1], "shape": tensor[2], "data_offsets": [end, end + byte_count(tensor)]}
        end += byte_count(tensor)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    rng = np.random.default_rng(0)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(checkpoint_config(shape), indent=2))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in tensors:
            file.write(random_bytes(rng, tensor, shape))


def add_gguf_sizes(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.vocab)
    writer.add_context_length(32768)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(5e5)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.top_k)
        writer.add_expert_feed_forward_length(shape.width)
    if shape.delta_heads:
        writer.add_full_attention_interval(FULL_ATTENTION_INTERVAL)
        writer.add_rope_dimension_count(int(shape.head_dim * ROTARY_FRACTION))
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(CONVOLUTION_TAPS)
        writer.add_ssm_inner_size(shape.delta_width)
        writer.add_ssm_state_size(DELTA_HEAD_DIM)
        writer.add_ssm_group_count(shape.delta_heads)
        writer.add_ssm_time_step_rank(shape.delta_heads)


def write_gguf(shape: Shape, path: Path) -> None:
    """All of one type, head included, which is the peers' fastest case."""
    rng = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "qwen35" if shape.delta_heads else "qwen3moe" if shape.experts else "llama")
    add_gguf_sizes(writer, shape)
    kind = gguf.GGMLQuantizationType[shape.format.gguf_type]

    def add_matrix(name: str, *size: int) -> None:
        if shape.format is BF16:
            data = random_bytes(rng, (name, "BF16", size), shape)
        else:
            count = math.prod(size) // 32
            blocks = rng.integers(1 << 16, size=(count, 1 + 2 * shape.format.bits), dtype=np.uint16)
            scale = code_scale(8 if shape.format is NVFP4 else shape.format.bits)  # IQ4_NL's table spans a byte
            blocks[:, 0] = (rng.choice([-1, 1], count) * scale).astype(np.float16).view(np.uint16)
            data = blocks.tobytes()
        writer.add_tensor(f"{name}.weight", np.frombuffer(data, np.uint8).reshape(*size[:-1], -1), raw_dtype=kind)

    def add_norm(name: str, size: int) -> None:
        writer.add_tensor(f"{name}.weight", np.ones(size, np.float32))

    def add_attention(at: str) -> None:
        for name, size in shape.attention().items():
            add_matrix(f"{at}.attn_{'output' if name == 'o' else name}", *size)
        if shape.experts or shape.delta_heads:
            for name in "qk":
                add_norm(f"{at}.attn_{name}_norm", shape.head_dim)

    def add_delta_net(at: str) -> None:
        """The input projections are merged, as llama.cpp's converter writes them."""
        add_matrix(f"{at}.attn_qkv_gate", 4 * shape.delta_width, shape.hidden)
        add_matrix(f"{at}.ssm_beta_alpha", 2 * shape.delta_heads, shape.hidden)
        add_matrix(f"{at}.ssm_out", shape.hidden, shape.delta_width)
        add_norm(f"{at}.ssm_norm", DELTA_HEAD_DIM)
        taps = rng.standard_normal((3 * shape.delta_width, CONVOLUTION_TAPS), np.float32) * WEIGHT_SIZE
        writer.add_tensor(f"{at}.ssm_conv1d.weight", taps)
        writer.add_tensor(f"{at}.ssm_a", -np.exp(log_decay_rates(shape.delta_heads)))
        writer.add_tensor(f"{at}.ssm_dt.bias", np.zeros(shape.delta_heads, np.float32))

    for name in ["token_embd"] if shape.tied else ["token_embd", "output"]:
        add_matrix(name, shape.vocab, shape.hidden)
    add_norm("output_norm", shape.hidden)
    for layer in range(shape.layers):
        at = f"blk.{layer}"
        add_norm(f"{at}.attn_norm", shape.hidden)
        add_norm(f"{at}.{'post_attention' if shape.delta_heads else 'ffn'}_norm", shape.hidden)
        if shape.is_delta(layer):
            add_delta_net(at)
        else:
            add_attention(at)
        for name, size in shape.mlp().items():
            if shape.experts:
                add_matrix(f"{at}.ffn_{name}_exps", shape.experts, *size)
            else:
                add_matrix(f"{at}.ffn_{name}", *size)
        if shape.experts:
            router = rng.standard_normal((shape.experts, shape.hidden), np.float32) * WEIGHT_SIZE
            writer.add_tensor(f"{at}.ffn_gate_inp.weight", router)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make_models(shape: Shape, folder: Path) -> tuple[Path, Path]:
    """The checkpoint and the GGUF file, which are written unless they are already there."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = folder / shape.name, folder / f"{shape.name}.gguf"
    for path, write in zip(paths, (write_checkpoint, write_gguf), strict=True):
        if not path.exists():
            unfinished = path.with_name(f"{path.name}.{os.getpid()}.part")
            write(shape, unfinished)
            unfinished.rename(path)
    return paths
