"""Turns a checkpoint's files into float32 matrices, sharing no code with nibble or with the producers."""

import fnmatch
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

Config = dict[str, Any]
Tensors = dict[str, Tensor]

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
# What follows a module's name, in any format. Llama 4's stacked experts use "_" where others have ".".
PART = re.compile(
    r"(.+?)[._](q(?:weight|zeros)|scales|g_idx|(?:in|out)put_(?:global_scale|scale|scale_2|zero_point)|[kv]_scale"
    r"|weight(?:_packed|_shape|_g_idx|_zero_point|_global_scale|_scale|_scale_2|\.(?:nested_|absmax|quant_).*)?)"
)


def fields(packed: Tensor, bits: int) -> Tensor:
    """Each row as one little-endian stream of unsigned fields."""
    stream = (packed.contiguous().view(torch.uint8)[..., None].long() >> torch.arange(8) & 1).flatten(-2)
    return (stream.unflatten(-1, (-1, bits)) << torch.arange(bits)).sum(-1)


def reordered(codes: Tensor) -> Tensor:
    return codes.unflatten(-1, (-1, 8))[..., AWQ_ORDER].flatten(-2)


def spread(grid: Tensor, like: Tensor, block: list[int] | None = None) -> Tensor:
    """Scales or zero points, one for each weight."""
    grid = torch.exp2(grid.float() - 127) if grid.dtype == torch.uint8 else grid.float()
    grid = grid if grid.dim() == 2 else grid.reshape(-1, 1)
    rows, columns = block or (like.shape[0] // grid.shape[0], like.shape[1] // grid.shape[1])
    return grid.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: like.shape[0], : like.shape[1]]


def minifloats(packed: Tensor, kind: str) -> Tensor:
    if kind == "fp4":
        return E2M1[fields(packed, 4)]
    mantissa_bits, bias = {"fp6_e2m3": (3, 1), "fp6_e3m2": (2, 3)}[kind]
    codes = fields(packed, 6)
    exponent, fraction = (codes & 31) >> mantissa_bits, codes % 2**mantissa_bits / 2**mantissa_bits
    return (1 - 2 * (codes >> 5)) * ((exponent > 0) + fraction) * torch.exp2(exponent.clamp(min=1) - bias)


def gptq_or_awq(_module: str, parts: Tensors, config: Config) -> Tensor:
    packing = config.get("packing_format") or config.get("checkpoint_format") or config["quant_method"]
    scales = parts["scales"].float().T
    bits = 32 * parts["qzeros"].shape[1] // scales.shape[0]
    zeros = fields(parts["qzeros"], bits)
    if packing.endswith("awq"):
        codes, zeros = reordered(fields(parts["qweight"], bits)).T, reordered(zeros)
    else:
        codes = fields(parts["qweight"].T, bits)
        zeros = (zeros + 1) % 2**bits if packing.endswith("gptq") else zeros
    group = parts.get("g_idx", torch.arange(codes.shape[1]) // (codes.shape[1] // scales.shape[1])).long()
    return (codes - zeros.T[:, group]) * scales[:, group]


def compressed_tensors(_module: str, parts: Tensors, config: Config) -> Tensor:
    scales, packed = parts["weight_scale"], parts.get("weight_packed")
    if packed is None:
        codes = parts["weight"].float()
        block = next(iter(config["config_groups"].values()))["weights"].get("block_structure")
        return codes * spread(scales, codes, block)
    if packed.dtype == torch.uint8:
        codes = minifloats(packed, "fp4")
        return codes * spread(scales, codes) / parts.get("weight_global_scale", 1)
    rows, columns = parts["weight_shape"].tolist()
    bits = 32 * packed.shape[1] // columns
    codes = fields(packed, bits)
    zeros = torch.tensor(2 ** (bits - 1))
    if "weight_zero_point" in parts:
        zeros = fields(parts["weight_zero_point"].T, bits).T[:rows]
    return (codes - spread(zeros, codes)) * spread(scales, codes)


def quark(module: str, parts: Tensors, config: Config) -> Tensor:
    rules = [scheme for glob, scheme in config["layer_quant_config"].items() if fnmatch.fnmatch(module, glob)]
    spec = [*rules, config["global_quant_config"]][0]["weight"]
    spec = spec[0] if isinstance(spec, list) else spec
    codes, scales, zeros = parts["weight"], parts["weight_scale"], parts.get("weight_zero_point", torch.tensor(0))
    if spec["dtype"].startswith(("fp4", "fp6")):
        codes = minifloats(codes, spec["dtype"])
    elif spec["dtype"].endswith("int4"):
        offset = 8 if spec["dtype"] == "int4" else 0
        codes, zeros = (reordered(fields(words, 4)) ^ offset for words in (codes, zeros))
        if spec["qscheme"] == "per_group":
            codes, scales, zeros = codes.T, scales.T, zeros.T
    return (codes.float() - spread(zeros.long(), codes)) * spread(scales, codes) * parts.get("weight_scale_2", 1)


def modelopt(module: str, parts: Tensors, config: Config) -> Tensor:
    codes, scales = parts["weight"], parts["weight_scale"]
    if codes.dim() == 3:  # stacked experts, inputs first
        grids = scales.float().mT if scales.dim() == 3 else [scales] * len(codes)
        experts = (
            parts | {"weight": expert.T, "weight_scale": grid} for expert, grid in zip(codes, grids, strict=True)
        )
        return torch.stack([modelopt(module, expert, config).T for expert in experts])
    codes = minifloats(codes, "fp4") if codes.dtype == torch.uint8 else codes.float()
    return codes * spread(scales, codes) * parts.get("weight_scale_2", 1)


def bitsandbytes(_module: str, parts: Tensors, _config: Config) -> Tensor:
    state = json.loads(bytes(next(value for name, value in parts.items() if "quant_state" in name).tolist()))
    scales = parts["weight.absmax"]
    if "nested_offset" in state:
        outer = parts["weight.nested_absmax"].repeat_interleave(state["nested_blocksize"])[: len(scales)]
        scales = parts["weight.nested_quant_map"][scales.long()] * outer + state["nested_offset"]
    values = parts["weight.quant_map"][fields(parts["weight"], 4).flip(-1).flatten()]
    return (values * scales.repeat_interleave(state["blocksize"])[: len(values)]).reshape(state["shape"])


READERS: dict[str, Callable[[str, Tensors, Config], Tensor]] = {
    "auto-round": gptq_or_awq,
    "awq": gptq_or_awq,
    "bitsandbytes": bitsandbytes,
    "compressed-tensors": compressed_tensors,
    "gptq": gptq_or_awq,
    "modelopt": modelopt,
    "quark": quark,
}


def dequantize(folder: Path) -> Tensors:
    """Every weight of the model, under its name in the files. Scales of activations and caches are dropped."""
    config = json.loads((folder / "config.json").read_text()).get("quantization_config")
    modules: dict[str, Tensors] = {}
    bare: Tensors = {}
    for file in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            if (match := PART.fullmatch(name)) and not name.endswith("_weight"):
                modules.setdefault(match[1], {})[match[2]] = tensor
            else:
                bare[name] = tensor
    weights = dict(bare)
    for module, parts in modules.items():
        name = module if module in bare else f"{module}.weight"
        if module in bare:
            parts["weight"] = bare[module]
        if parts.keys() & {"qweight", "weight_scale", "weight.absmax"}:
            weights[name] = READERS[config["quant_method"]](module, parts, config)
        elif "weight" in parts:
            weights[name] = parts["weight"]
    return {name: tensor.float().contiguous() for name, tensor in weights.items()}
