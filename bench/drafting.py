#!/usr/bin/env python3
"""Times speculative decoding, as a ratio to the same program without it.

    bench/drafting.py assistant GEMMA_4_31B     or eagle3 LLAMA_8B, or dflash LAGUNA
    bench/drafting.py ngram HuggingFaceTB/SmolLM2-135M-Instruct -- --device cpu

The first three make a drafter of the published shape. All weights are random, so the targets need only their headers,
and the rate of acceptance is set. The last needs a real model, and has it repeat a text with small edits.
Flags after -- go to nibble.
"""

import argparse
import http.client
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from serving import NIBBLE, parse_with_flags, serve

Json = dict[str, Any]


def layers(count: int, hidden: int, width: int, heads: int, vocab: int) -> Json:
    sizes = {"num_hidden_layers": count, "hidden_size": hidden, "intermediate_size": width, "vocab_size": vocab}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": 8, "head_dim": 128}


# Each drafter's config, its drafts, and the tokens a step that are set.
DRAFTERS: dict[str, tuple[Json, int, float]] = {
    "assistant": (
        {
            "model_type": "gemma4_assistant",
            "backbone_hidden_size": 5376,
            "text_config": layers(4, 1024, 8192, 32, 262144)
            | {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]},
        },
        4,
        3.0,
    ),
    "eagle3": (
        layers(1, 4096, 14336, 32, 128256) | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 32000},
        4,
        3.0,
    ),
    "dflash": (
        layers(5, 2048, 8192, 64, 100352)
        | {"architectures": ["DFlashLagunaForCausalLM"], "model_type": "laguna", "rope_theta": 5e5}
        | {"layer_types": ["sliding_attention"] * 5, "sliding_window": 512}
        | {"dflash_config": {"mask_token_id": 12, "target_layer_ids": [1, 13, 25, 33, 39], "causal": True}},
        7,
        3.5,
    ),
}

TEXT = (
    "The harbour town woke slowly on market days. Fishermen carried their crates up the stone steps before sunrise, "
    "and the baker opened her shutters when the church bell struck six. By eight the square was full of stalls "
    "selling cheese, rope, apples and second-hand books. Children ran between the carts while their parents argued "
    "about the price of herring. At noon the ferry arrived from the islands, bringing sheep, letters and a few tired "
    "visitors who asked the way to the inn. When the tide turned, the boats went out again, and the square was left "
    "to the gulls."
)


def decode_rows(command: list[str], batches: str, config: Json | None) -> list[Json]:
    flags = ["--speculative-config", json.dumps(config)] if config else []
    sizes = ["--prompt-tokens", "0", "--batch", batches, "--depth", "512", "--load-format", "dummy", "--json"]
    report: Json = json.loads(subprocess.run([*command, *sizes, *flags], check=True, stdout=subprocess.PIPE).stdout)
    return list(report["decode"])


def time_drafter(command: list[str], kind: str, batches: str, cases: list[str]) -> None:
    drafter, drafts, length = DRAFTERS[kind]
    plain = {row["batch"]: row["tokens_per_second"] for row in decode_rows(command, batches, None)}
    print(f"{kind}, without drafts: " + ", ".join(f"{rate:,.0f} tokens/s at {batch}" for batch, rate in plain.items()))
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(drafter))
        config = {"model": folder, "num_speculative_tokens": drafts, "rejection_sample_method": "synthetic"}
        for case in cases:
            mode, _, quantization = case.partition(":")
            own = {
                "synthetic_acceptance_length": 1 if mode == "useless" else length,
                "quantization": quantization or None,
            }
            own |= {"enable_adaptive_verification": mode != "fixed"}
            for row in decode_rows(command, batches if mode == "adaptive" else "1", config | own):
                ratio = row["tokens_per_second"] / plain[row["batch"]]
                print(
                    f"  {case}, {row['batch']} streams: {ratio:.2f}x, {row['tokens_per_step']:.2f} tokens a step",
                    flush=True,
                )


def edit_text(port: int, edit: str) -> tuple[float, str]:
    """Gives the tokens a second, with the prompt's time, and the reply."""
    prompt = f"Original text:\n{TEXT}\n\nThe same text, with {edit}:\n{TEXT[:16]}"
    body = {"prompt": prompt, "max_tokens": 110, "temperature": 0, "ignore_eos": True, "cache_salt": str(time.time())}
    connection = http.client.HTTPConnection("127.0.0.1", port)
    start = time.perf_counter()
    connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
    reply = json.loads(connection.getresponse().read())
    return reply["usage"]["completion_tokens"] / (time.perf_counter() - start), reply["choices"][0]["text"]


def time_ngram(command: list[str]) -> None:
    edits = ["the baker a man", "mackerel in place of herring", "the bell striking seven", "pears in place of apples"]
    with serve(command) as plain, serve([*command, "--spec-method", "ngram"]) as drafting:
        pairs = [(edit_text(plain, edit), edit_text(drafting, edit)) for edit in edits * 3]
    ratios = [ours[0] / theirs[0] for theirs, ours in pairs]
    same = sum(ours[1] == theirs[1] for theirs, ours in pairs)
    print(f"ngram: {statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})")
    print(f"{same} of {len(pairs)} replies are the same")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=[*DRAFTERS, "ngram"])
    parser.add_argument("model")
    parser.add_argument("--nibble", default=NIBBLE)
    parser.add_argument("--batches", default="1,256", help="for the adaptive cases")
    parser.add_argument("--cases", default="fixed,fixed:int4,adaptive,useless", help="each may name a quantization")
    args, flags = parse_with_flags(parser)
    if args.kind == "ngram":
        time_ngram([args.nibble, "serve", args.model, *flags])
    else:
        time_drafter([args.nibble, "bench", args.model, *flags], args.kind, args.batches, args.cases.split(","))


if __name__ == "__main__":
    main()
