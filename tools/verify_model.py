#!/usr/bin/env python3
"""Serves a real model to the official openai client, and compares the answers with transformers'.

    tools/verify_model.py build/nibble smollm2-w4a16 [-- FLAGS FOR NIBBLE SERVE]

The prompts must have the same tokens, and in float32 each token must have the same log-probability as transformers
gives on the dequantized weights. The default precision's error is reported. Whether an answer is coherent is for
the reader to judge.
"""

import argparse
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import openai
import torch
from checkpoints.reference import load_dequantized, token_logprobs
from transformers import AutoTokenizer

EXACT_TOLERANCE = 0.005  # nats, on every token
NEW_TOKENS = 48
SECONDS_TO_START = 300
CONVERSATIONS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [
        {"role": "system", "content": "You answer in plain words."},
        {"role": "user", "content": "Hello! Ça va? 你好 🙂"},
        {"role": "assistant", "content": "Very well, thank you."},
        {"role": "user", "content": "Explain why the sky is blue."},
    ],
]


@contextmanager
def serve(program: str, folder: Path, flags: list[str]) -> Iterator[Any]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [program, "serve", str(folder), "--port", str(port), "--served-model-name", "model", *flags]
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, http_client=direct)
    with subprocess.Popen(command) as server:
        try:
            wait_until_ready(client, server)
            yield client
        finally:
            server.terminate()


def wait_until_ready(client: Any, server: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + SECONDS_TO_START
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(openai.APIError):
            client.models.list()
            return
        time.sleep(0.1)
    sys.exit("the server did not start")


def stream_answer(client: Any, messages: list[dict[str, str]]) -> tuple[list[int], list[str]]:
    """The server's tokens for the prompt, and the pieces of its answer."""
    options = {"temperature": 0, "max_tokens": NEW_TOKENS, "extra_body": {"return_token_ids": True}}
    chunks = list(client.chat.completions.create(model="model", messages=messages, stream=True, **options))
    pieces = [choice.delta.content for chunk in chunks for choice in chunk.choices if choice.delta.content]
    return chunks[0].prompt_token_ids, pieces


def logprob_errors(client: Any, reference: Any, prompt: list[int]) -> list[float]:
    """Over the prompt, and over the server's own continuation of it."""
    options = {"temperature": 0, "max_tokens": NEW_TOKENS, "extra_body": {"return_token_ids": True, "ignore_eos": True}}
    choice = client.completions.create(model="model", prompt=prompt, echo=True, logprobs=1, **options).choices[0]
    expected = token_logprobs(reference, prompt + choice.token_ids[-NEW_TOKENS:])
    return [abs(a - b) for a, b in zip(choice.logprobs.token_logprobs[1:], expected, strict=True)]


def verify(client: Any, reference: Any, tokenizer: Any, exact: bool) -> bool:
    passed = True
    errors = []
    for messages in CONVERSATIONS:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        served_prompt, pieces = stream_answer(client, messages)
        print(f"> {messages[-1]['content']}\n{''.join(pieces)}")
        print(f"[{len(pieces)} pieces; {len(prompt)} prompt tokens {'equal' if served_prompt == prompt else 'DIFFER'}]")
        passed = passed and served_prompt == prompt and len(pieces) > 1
        errors += logprob_errors(client, reference, prompt)
    print(f"{len(errors)} log-probabilities: median error {statistics.median(errors):.6f}, worst {max(errors):.6f}")
    return passed and (not exact or all(error <= EXACT_TOLERANCE for error in errors))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("folder", type=Path)
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    reference, tokenizer = load_dequantized(args.folder), AutoTokenizer.from_pretrained(args.folder)
    passed = True
    for dtype in ("float32", "auto"):
        print(f"\n--dtype {dtype}", flush=True)
        with serve(args.program, args.folder, ["--dtype", dtype, *args.flags]) as client:
            passed = verify(client, reference, tokenizer, exact=dtype == "float32") and passed
    print("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
