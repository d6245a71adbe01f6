#!/usr/bin/env python3
"""Compares a real embedder or reranker with sentence-transformers on the CPU: its answers, and then its speed.

    bench/embed_compare.py build/nibble sentence-transformers/all-MiniLM-L6-v2 [-- FLAGS FOR NIBBLE SERVE]
    bench/embed_compare.py build/nibble cross-encoder/ms-marco-MiniLM-L6-v2 --rerank

It needs the environment of tools/requirements.txt. nibble is timed through HTTP, with tokenizing and JSON.
"""

import argparse
import base64
import http.client
import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer
from serving import parse_with_flags, serve

MAX_EXACT_ERROR = 1e-4
MIN_FAST_COSINE = 0.999
QUERY = "How are the weights of a quantized model stored?"
ODD_TEXTS = [
    "",
    "Ça va, Señor Müller?\n\tÅngström  ﬁn",
    "Почему небо голубое? 天空为什么是蓝色的？ لماذا السماء زرقاء 🙂",
]


def passages(count: int) -> list[str]:
    """Runs of 5 to 200 words from the manual."""
    words = " ".join(path.read_text() for path in sorted(Path(__file__).parents[1].glob("docs/*.md"))).split()
    words = [word for word in words if word.strip(".,:;").isalpha()]
    choose = random.Random(0)
    starts = [choose.randrange(len(words) - 200) for _ in range(count)]
    return [" ".join(words[start : start + round(5 * 40 ** choose.random())]) for start in starts]


def ask(port: int, texts: list[str], rerank: bool) -> Any:
    body = {"queries": QUERY, "documents": texts} if rerank else {"input": texts, "encoding_format": "base64"}
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(
        "POST", "/score" if rerank else "/v1/embeddings", json.dumps(body), {"Content-Type": "application/json"}
    )
    reply = json.load(connection.getresponse())
    connection.close()
    if rerank:
        return np.array([entry["score"] for entry in reply["data"]])
    return np.stack([np.frombuffer(base64.b64decode(entry["embedding"]), np.float32) for entry in reply["data"]])


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("model")
    parser.add_argument("--rerank", action="store_true")
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3, help="0 compares only the answers")
    args, flags = parse_with_flags(parser)

    peer = (CrossEncoder if args.rerank else SentenceTransformer)(args.model, device="cpu")

    def ask_peer(texts: list[str]) -> Any:
        return peer.predict([(QUERY, text) for text in texts]) if args.rerank else peer.encode(texts)

    texts = passages(args.passages)
    sample = [*texts[:60], *ODD_TEXTS, " ".join(texts[:30])]
    expected = ask_peer(sample)
    command = [args.program, "serve", args.model, "--device", "cpu", *flags]
    with serve([*command, "--dtype", "float32"]) as port:
        error = np.abs(ask(port, sample, args.rerank) - expected).max()
    with serve(command) as port:
        fast = ask(port, sample, args.rerank)
        # A reranker's scores count as one vector.
        cosine = ((fast * expected).sum(-1) / np.linalg.norm(fast, axis=-1) / np.linalg.norm(expected, axis=-1)).min()
        print(f"float32: worst error {error:.1e}")
        print(f"fast: worst error {np.abs(fast - expected).max():.1e}, least cosine {cosine:.6f}")
        ratios = []
        for _ in range(args.rounds):
            ours, theirs = seconds_of(lambda: ask(port, texts, args.rerank)), seconds_of(lambda: ask_peer(texts))
            ratios.append(theirs / ours)
            print(
                f"passages/s: nibble {len(texts) / ours:.1f}, sentence-transformers {len(texts) / theirs:.1f}",
                flush=True,
            )
    if ratios:
        print(f"nibble is {statistics.median(ratios):.2f} times as fast")
    return 0 if error <= MAX_EXACT_ERROR and cosine >= MIN_FAST_COSINE else 1


if __name__ == "__main__":
    sys.exit(main())
