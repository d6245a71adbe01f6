#!/usr/bin/env python3
"""Times what one 1,024-pixel JPEG adds to the first token, and text alone with and without the tower loaded.

    bench/images.py GEMMA_4_31B

All weights are random, so the model needs only its config and headers. It needs Pillow, or else --jpeg.
Every image is new to the caches, but all have one size, so the tower keeps their positions.
Flags after -- go to nibble.
"""

import argparse
import base64
import http.client
import io
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from serving import NIBBLE, ROOT, Stream, parse_with_flags, random_tokens, seconds_to_first_token, serve

TEXT_FILES = ("chat_template.jinja", "tokenizer.json", "tokenizer_config.json")
SIDE = 1024
REPEATS = 9


def make_jpeg() -> bytes:
    """With noise, so that it is as costly to decode as a photograph."""
    from PIL import Image

    bands = [Image.linear_gradient("L").rotate(angle).resize((SIDE, SIDE)) for angle in (0, 90, 180)]
    picture = Image.blend(Image.merge("RGB", bands), Image.effect_noise((SIDE, SIDE), 40).convert("RGB"), 0.2)
    picture.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def link_model(model: Path, text: Path, folder: Path) -> None:
    """The model, with a tokenizer that has Gemma 4's markers, and the published processor's size."""
    for file in [*model.glob("*.safetensors*"), model / "config.json", *(text / name for name in TEXT_FILES)]:
        (folder / file.name).symlink_to(file.resolve())
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": {"max_soft_tokens": 280}}))


def chat(port: int, content: list[dict[str, Any]]) -> tuple[float, int]:
    """The milliseconds to a reply of one token, and the prompt's tokens."""
    body = json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 1}).encode()
    connection = http.client.HTTPConnection("127.0.0.1", port)
    start = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
    reply = json.load(connection.getresponse())
    if "error" in reply:
        raise SystemExit(reply["error"]["message"])
    return 1000 * (time.perf_counter() - start), reply["usage"]["prompt_tokens"]


def time_images(port: int, jpeg: bytes) -> None:
    def median(image_for: Any) -> tuple[float, int]:
        runs = [chat(port, [*image_for(run), {"type": "text", "text": "the next"}]) for run in range(REPEATS + 1)]
        return statistics.median(time for time, _ in runs[1:]), runs[0][1]

    def image(ending: int) -> list[dict[str, Any]]:
        # A byte after the file's end makes it new to every cache.
        url = "data:image/jpeg;base64," + base64.b64encode(jpeg + bytes([ending])).decode()
        return [{"type": "image_url", "image_url": {"url": url}}]

    plain, plain_tokens = median(lambda _: [])
    new, tokens = median(image)
    known, _ = median(lambda _: image(0))
    print(f"first token: {plain:.1f} ms for {plain_tokens} tokens of text; {new:.1f} ms with an image, {tokens} tokens")
    print(f"one {len(jpeg) // 1000} kB JPEG adds {new - plain:.1f} ms", end="; ")
    print(f"{new - known:.1f} ms of that is decoding, resizing and the tower", flush=True)


def time_text(port: int, tokens: int) -> tuple[float, float]:
    """Tokens a second, of prefill and of decoding."""
    prefill = min(seconds_to_first_token(port, random_tokens(16 * tokens)) for _ in range(3))
    rates = []
    for _ in range(3):
        stream = Stream(port, random_tokens(16), tokens + 8)
        stream.await_tokens(8)
        start = time.perf_counter()
        stream.await_tokens(tokens)
        rates.append(tokens / (time.perf_counter() - start))
        stream.close()
    return 16 * tokens / prefill, max(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--nibble", default=NIBBLE)
    parser.add_argument("--jpeg", type=Path, help="in place of one that Pillow makes")
    parser.add_argument("--tokenizer", type=Path, default=ROOT / "tests/data/images/gemma4-31b-style")
    parser.add_argument("--tokens", type=int, default=128, help="that are decoded; 16 times as many are prefilled")
    args, flags = parse_with_flags(parser)
    with tempfile.TemporaryDirectory() as folder:
        link_model(args.model, args.tokenizer, Path(folder))
        command = [args.nibble, "serve", folder, "--load-format", "dummy", "--max-model-len", "4096"]
        command += ["--no-enable-prefix-caching", *flags]
        with serve(command) as port:
            time_images(port, args.jpeg.read_bytes() if args.jpeg else make_jpeg())
            with_tower = time_text(port, args.tokens)
        with serve([*command, "--language-model-only"]) as port:
            without = time_text(port, args.tokens)
    for name, loaded, bare in zip(("prefill", "decoding"), with_tower, without, strict=True):
        print(f"text {name}: {loaded:.1f} tokens/s with the tower, {bare:.1f} without: {loaded / bare:.1%}")


if __name__ == "__main__":
    main()
