"""What transformers computes from a checkpoint's dequantized weights."""

import json
import re
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from checkpoints.dequantize import Tensors, dequantize
from checkpoints.families import model_class

Case = dict[str, Any]
Rounding = Callable[[Tensor], Tensor]

PROMPT_LENGTHS = (5, 37, 96)  # the longer ones pass every window and chunk of the tiny models
NEW_TOKENS = 12
TOLERANCE_FACTOR = 3
LARGEST_WEIGHT_ERROR = 0.35  # relative; 3 bits lose about 0.25, and a misread layout 1 or more
EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.(weight|bias)")
PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def stack_experts(weights: Tensors, model_type: str) -> Tensors:
    """Quantizers store experts one by one, and transformers holds them stacked."""
    stacked: Tensors = {}
    experts: dict[str, dict[int, Tensor]] = {}
    for name, tensor in weights.items():
        if match := EXPERT.fullmatch(name):
            suffix = "_bias" if match[4] == "bias" else ""
            experts.setdefault(f"{match[1]}.{PROJECTIONS.get(match[3], match[3])}{suffix}", {})[int(match[2])] = tensor
        else:
            stacked[name] = tensor
    stacks = {name: torch.stack([parts[i] for i in range(len(parts))]) for name, parts in experts.items()}
    for name in [name for name in stacks if ".gate_proj" in name]:
        halves = [stacks.pop(name), stacks.pop(name.replace(".gate_proj", ".up_proj"))]
        fused = torch.stack(halves, 2).flatten(1, 2) if model_type == "gpt_oss" else torch.cat(halves, 1)
        stacks[name.replace(".gate_proj", ".gate_up_proj")] = fused
    inputs_first = model_type in ("gpt_oss", "llama4")
    for name, stack in stacks.items():
        stacked[name] = stack.mT.contiguous() if inputs_first and stack.dim() == 3 else stack
    return stacked


def fuse_phi3(weights: Tensors) -> Tensors:
    """GPTQModel cuts its gate_up_proj in two."""
    for name in [name for name in weights if ".gate_proj." in name]:
        halves = [weights.pop(name), weights.pop(name.replace(".gate_proj.", ".up_proj."))]
        weights[name.replace(".gate_proj.", ".gate_up_proj.")] = torch.cat(halves)
    return weights


def load_dequantized(folder: Path, dtype: Any = torch.float32) -> Any:
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    with tempfile.TemporaryDirectory() as name:
        plain = Path(name)
        (plain / "config.json").write_text(json.dumps(config))
        weights = stack_experts(dequantize(folder), config["model_type"])
        save_file(fuse_phi3(weights) if config["model_type"] == "phi3" else weights, plain / "model.safetensors")
        model, report = model_class(plain).from_pretrained(
            plain, dtype=dtype, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
        )
    if report["missing_keys"]:
        raise ValueError(f"{folder} lacks {sorted(report['missing_keys'])}")
    return model.eval()


def require_near(model: Any, original: Any) -> None:
    """Shows that the files were read as their producer meant."""
    originals = original.state_dict()
    for name, tensor in model.state_dict().items():
        error = (tensor - originals[name]).norm() / originals[name].norm()
        if error > LARGEST_WEIGHT_ERROR:
            raise ValueError(f"{name} is off by {error:.2f} of the original's size")


def next_token_logprobs(model: Any, tokens: list[int]) -> Tensor:
    """One row for each position."""
    return model(input_ids=torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def token_logprobs(model: Any, tokens: list[int]) -> list[float]:
    """Of each token after the first."""
    return list(next_token_logprobs(model, tokens)[range(len(tokens) - 1), tokens[1:]].tolist())


def make_case(model: Any, prompt: list[int]) -> Case:
    tokens, margins = list(prompt), []
    for _ in range(NEW_TOKENS):
        best = next_token_logprobs(model, tokens)[-1].topk(2)
        tokens.append(int(best.indices[0]))
        margins.append(round(float(best.values[0] - best.values[1]), 4))
    logprobs = [round(value, 5) for value in token_logprobs(model, tokens)]
    return {
        "prompt": prompt,
        "prompt_logprobs": logprobs[:-NEW_TOKENS],
        "greedy": tokens[-NEW_TOKENS:],
        "greedy_logprobs": logprobs[-NEW_TOKENS:],
        "greedy_margins": margins,
    }


def to_int8(values: Tensor) -> Tensor:
    step = values.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 127
    return (values / step).round() * step


def to_int8_blocks(values: Tensor) -> Tensor:
    return values if values.shape[-1] % 32 else to_int8(values.unflatten(-1, (-1, 32))).flatten(-2)


def to_fp8(values: Tensor) -> Tensor:
    step = values.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 448
    return (values / step).to(torch.float8_e4m3fn).float() * step


DECLARED_ROUNDINGS: dict[str, Rounding] = {"int8": to_int8, "fp8": to_fp8}


def median_error(model: Any, cases: list[Case]) -> float:
    """Over prompt tokens or over generated ones, whichever is worse."""
    prefill: list[float] = []
    decode: list[float] = []
    for case in cases:
        found = token_logprobs(model, case["prompt"] + case["greedy"])
        errors = [abs(a - b) for a, b in zip(found, case["prompt_logprobs"] + case["greedy_logprobs"], strict=True)]
        prefill += errors[:-NEW_TOKENS]
        decode += errors[-NEW_TOKENS:]
    return max(statistics.median(prefill), statistics.median(decode))


def error_when_rounding(model: Any, cases: list[Case], rounding: Rounding, skip: tuple[str, ...] = ()) -> float:
    hooks = [
        module.register_forward_pre_hook(lambda _module, inputs: (rounding(inputs[0]), *inputs[1:]))
        for name, module in model.named_modules()
        if (isinstance(module, torch.nn.Linear) or name.endswith(".experts")) and not name.endswith(skip)
    ]
    error = median_error(model, cases)
    for hook in hooks:
        hook.remove()
    return error


def fast_tolerance(folder: Path, model: Any, cases: list[Case], activations: str | None) -> float:
    """A multiple of the error that transformers itself shows under each rounding that a fast path may use."""
    errors = [median_error(load_dequantized(folder, torch.bfloat16), cases)]
    errors.append(error_when_rounding(model, cases, to_int8_blocks))
    if activations:
        errors.append(error_when_rounding(model, cases, DECLARED_ROUNDINGS[activations], skip=("lm_head", "router")))
    return round(TOLERANCE_FACTOR * max(errors), 4)


def expectations(folder: Path, original: Path, activations: str | None) -> dict[str, Any]:
    model = load_dequantized(folder)
    require_near(model, load_dequantized(original))
    vocabulary = model.config.get_text_config().vocab_size
    cases = [make_case(model, [1, *torch.randint(4, vocabulary, (size - 1,)).tolist()]) for size in PROMPT_LENGTHS]
    return {"fast_tolerance": fast_tolerance(folder, model, cases, activations), "cases": cases}
