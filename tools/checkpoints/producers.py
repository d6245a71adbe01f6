"""Each quantizer, driven through its own interface and exporter. They are slow to import, so each is imported late."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from checkpoints.families import model_class

IMAGE_MODULES = ["*vision*", "*multi_modal*"]
# Heads, routers and the parts for images stay float, as in published checkpoints.
FLOAT_MODULES = ["*lm_head", "*.router", "*.router.*", "*.gate", "*.g_proj", *IMAGE_MODULES]


@dataclass(frozen=True)
class Scheme:
    package: str
    export: Callable[[Path, Path], None]  # from the original's folder to a new one
    activations: str | None = None  # the 8-bit rounding that the checkpoint permits


def load(folder: Path, **options: Any) -> Any:
    return model_class(folder).from_pretrained(folder, dtype=torch.bfloat16, **options).eval()


def calibration_tokens() -> list[Any]:
    return list(torch.randint(4, 320, (8, 1, 64)))


def plain(original: Path, folder: Path) -> None:
    shutil.copytree(original, folder)


def quark(scheme: str, original: Path, folder: Path, **options: Any) -> None:
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
    from quark.torch.utils.llm import preprocess_for_quantization
    from quark.torch.utils.llm.module_replacement.replacement_utils import replace_llama4_experts_with_sequential

    model = load(original)
    preprocess_for_quantization(model)
    # Quark splits Llama 4's experts unasked only under transformers 4, which made the published checkpoints.
    for module in list(model.modules()):
        if type(module).__name__ == "Llama4TextMoe":
            replace_llama4_experts_with_sequential(module, model.config.text_config)
    family = model.config.model_type
    known = family in LLMTemplate.list_available()
    template = LLMTemplate.get(family if known else "llama")
    config = template.get_config(scheme, exclude_layers=None if known else FLOAT_MODULES, **options)
    quantizer = ModelQuantizer(config)
    model = quantizer.quantize_model(model, torch.utils.data.DataLoader(calibration_tokens(), batch_size=None))
    export_safetensors(quantizer.freeze(model), folder)


def llm_compressor(preset: str, original: Path, folder: Path, everything: bool = False, **weights: Any) -> None:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modeling.moe.linearize import linearize_moe
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = load(original)
    linearize_moe(model)
    scheme = preset_name_to_scheme(preset, ["Linear", "re:.*embed_tokens.*"] if everything else ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=weights)
    globs = IMAGE_MODULES if everything else FLOAT_MODULES
    ignore = ["re:" + glob.replace(".", r"\.").replace("*", ".*") + "$" for glob in globs]
    oneshot(model=model, recipe=QuantizationModifier(config_groups={"group_0": scheme}, ignore=ignore))
    model.save_pretrained(folder, save_compressed=True)


def auto_round(packing: str, original: Path, folder: Path, **options: Any) -> None:
    from auto_round import AutoRound
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(original)
    # The processor is for images, and rounding to the nearest never calls it.
    rounder = AutoRound(
        load(original),
        tokenizer=tokenizer,
        processor=tokenizer,
        iters=0,
        disable_opt_rtn=True,
        device_map="cpu",
        **options,
    )
    work = original.parent / "auto-round"
    rounder.quantize_and_save(str(work), format=packing)
    shutil.copytree(next(work.rglob("config.json")).parent, folder)


def gptqmodel(original: Path, folder: Path, **options: Any) -> None:
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # its default on two cores is too few for it to start
    from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(group_size=32, device="cpu", offload_to_disk=False, **options)
    model = GPTQModel.load(str(original), config)
    model.quantize([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in calibration_tokens()])
    model.save(str(folder))


def modelopt(preset: str, original: Path, folder: Path) -> None:
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint

    config = getattr(quantization, preset)
    disabled = [{"quantizer_name": glob + "*", "enable": False} for glob in ("*vision", "*multi_modal", "*.g_proj")]
    config = config | {"quant_cfg": [*config["quant_cfg"], *disabled]}
    model = quantization.quantize(load(original), config, lambda model: [model(ids) for ids in calibration_tokens()])
    export_hf_checkpoint(model, export_dir=folder)


def bitsandbytes(kind: str, original: Path, folder: Path) -> None:
    from transformers import BitsAndBytesConfig

    skipped = [name for name, _ in load(original).named_modules() if any(map(Path(name).match, FLOAT_MODULES))]
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=kind == "nf4",
        llm_int8_skip_modules=skipped,
    )
    load(original, quantization_config=config, device_map="cpu").save_pretrained(folder)


SCHEMES = {
    "plain": Scheme("transformers", plain),
    "autoround-gptq": Scheme("auto-round", partial(auto_round, "auto_round", group_size=32)),
    "autoround-awq": Scheme("auto-round", partial(auto_round, "auto_round:auto_awq", group_size=32, sym=False)),
    "autoround-int8": Scheme("auto-round", partial(auto_round, "auto_round", bits=8, group_size=32)),
    "awq": Scheme("auto-round", partial(auto_round, "auto_awq", group_size=32, sym=False)),
    "gptq-3bit": Scheme("auto-round", partial(auto_round, "auto_gptq", bits=3, group_size=32)),
    "gptq-act-order": Scheme("gptqmodel", partial(gptqmodel, bits=4, sym=False, desc_act=True)),
    "bnb-fp4": Scheme("bitsandbytes", partial(bitsandbytes, "fp4")),
    "bnb-nf4": Scheme("bitsandbytes", partial(bitsandbytes, "nf4")),
    "ct-fp8": Scheme("llmcompressor", partial(llm_compressor, "FP8_DYNAMIC"), "fp8"),
    "ct-fp8-block": Scheme("llmcompressor", partial(llm_compressor, "FP8_BLOCK"), "fp8"),
    "ct-int4": Scheme("llmcompressor", partial(llm_compressor, "W4A16", group_size=32)),
    "ct-int4-asym": Scheme("llmcompressor", partial(llm_compressor, "W4A16_ASYM", group_size=32)),
    "ct-int4-everything": Scheme("llmcompressor", partial(llm_compressor, "W4A16", everything=True, group_size=32)),
    "ct-int8": Scheme("llmcompressor", partial(llm_compressor, "W8A8"), "int8"),
    "ct-mxfp4": Scheme("llmcompressor", partial(llm_compressor, "MXFP4A16")),
    "ct-mxfp8": Scheme("llmcompressor", partial(llm_compressor, "MXFP8A16")),
    "ct-nvfp4": Scheme("llmcompressor", partial(llm_compressor, "NVFP4A16")),
    "modelopt-fp8": Scheme("nvidia-modelopt", partial(modelopt, "FP8_DEFAULT_CFG"), "fp8"),
    "modelopt-nvfp4": Scheme("nvidia-modelopt", partial(modelopt, "NVFP4_DEFAULT_CFG"), "fp8"),
    "quark-fp8": Scheme("amd-quark", partial(quark, "fp8", kv_cache_scheme="fp8"), "fp8"),
    "quark-fp8-channel": Scheme("amd-quark", partial(quark, "ptpc_fp8"), "fp8"),
    "quark-int4": Scheme("amd-quark", partial(quark, "int4_wo_32")),
    "quark-int8": Scheme("amd-quark", partial(quark, "int8"), "int8"),
    "quark-mxfp4": Scheme("amd-quark", partial(quark, "mxfp4")),
    "quark-mxfp6": Scheme("amd-quark", partial(quark, "mxfp6_e2m3")),
    "quark-nvfp4": Scheme("amd-quark", partial(quark, "nvfp4"), "fp8"),
    "quark-uint4-channel": Scheme("amd-quark", partial(quark, "uint4_wo_per_channel")),
}
