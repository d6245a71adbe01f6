#!/usr/bin/env python3
"""Makes tiny checkpoints with the real quantizers, each with an expected.json of reference log-probabilities.

Each family is paired with each scheme, in FOLDER/SCHEME-FAMILY. These made the ones in tests/data:

    tools/make_checkpoints.py tests/data/checkpoints --width 64 --schemes plain --families glm4-moe mistral \\
        gemma2 olmo2 deepseek-v3 granite-hybrid-moe nemotron-h-latent qwen3_5-moe-text
    tools/make_checkpoints.py tests/data/checkpoints --width 64 --families llama4 \\
        --schemes quark-mxfp4 quark-int8 quark-fp8

and, at the default width, autoround-gptq-gemma4-moe, autoround-gptq-seed-oss, awq-glm4, ct-fp8-granite,
ct-int4-smollm3, ct-mxfp8-gemma3, ct-nvfp4-olmo3, modelopt-fp8-gpt-oss, modelopt-nvfp4-llama4, modelopt-nvfp4-phi3 and
quark-nvfp4-laguna.
"""

import argparse
import itertools
import json
import multiprocessing
import shutil
import sys
import tempfile
import traceback
import zlib
from concurrent.futures import Executor, ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

import torch
from checkpoints.families import FAMILIES, copy_tokenizer, write_original
from checkpoints.producers import SCHEMES
from checkpoints.reference import expectations


def run_producer(scheme_name: str, original: Path, export: Path) -> None:
    torch.manual_seed(0)
    with torch.no_grad():
        SCHEMES[scheme_name].export(original, export)


def make(family: str, scheme_name: str, width: int, folder: Path, producer_process: Executor) -> None:
    scheme = SCHEMES[scheme_name]
    torch.manual_seed(zlib.crc32(f"{scheme_name} {family}".encode()))
    with tempfile.TemporaryDirectory() as work:
        original, export = Path(work, "original"), Path(work, "export")
        write_original(family, width, original)
        producer_process.submit(run_producer, scheme_name, original, export).result()
        copy_tokenizer(export)
        expected = {
            "about": f"The family {family} at width {width}, in the scheme {scheme_name} of tools/make_checkpoints.py.",
            "producer": f"{scheme.package} {version(scheme.package)} wrote the tensors and any quantization_config. "
            f"Reference: transformers {version('transformers')} in float32, on the weights as "
            "tools/checkpoints/dequantize.py reads them.",
            **expectations(export, original, scheme.activations),
        }
        (export / "expected.json").write_text(json.dumps(expected) + "\n")
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(export, folder, copy_function=shutil.copyfile)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--width", type=int, default=128, help="the hidden size, which the other sizes follow")
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    failures = 0
    # Producers patch transformers for good, so each is kept apart from the others and from the reference.
    for _, schemes in itertools.groupby(args.schemes, key=lambda name: SCHEMES[name].package):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            for scheme, family in itertools.product(schemes, args.families):
                folder = args.folder / f"{scheme}-{family}"
                try:
                    make(family, scheme, args.width, folder, process)
                    print(f"made {folder}", flush=True)
                except Exception as error:  # not every producer handles every family
                    traceback.print_exc()
                    print(f"could not make {folder}: {error!r:.300}", flush=True)
                    failures += 1
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
