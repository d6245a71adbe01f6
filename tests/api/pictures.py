"""Chats about pictures, with the checkpoints that see them."""

import base64
import io
import json
from pathlib import Path

from PIL import Image
from serving import ROOT, Server

IMAGES = ROOT / "tests" / "data" / "images"
SEEING = sorted(file.parent for file in IMAGES.glob("*/expected.json"))
GEMMA3, GEMMA4, QWEN = IMAGES / "gemma3-siglip", IMAGES / "gemma4-31b-style", IMAGES / "qwen3_5-dense"
WIDE, TALL = IMAGES / "pictures/wide.png", IMAGES / "pictures/tall.png"


def data_url(file: bytes | Path) -> str:
    return "data:image/png;base64," + base64.b64encode(file if isinstance(file, bytes) else file.read_bytes()).decode()


def saved(picture: Image.Image, kind: str = "PNG", **options: object) -> bytes:
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def question(*images: bytes | Path | str, text: str = "the next") -> list[dict]:
    """About files, or about URLs."""
    urls = [image if isinstance(image, str) else data_url(image) for image in images]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def logprobs(server: Server, messages: list[dict], tokens: int = 3, **fields: object) -> list[float]:
    reply = server.chat(messages, max_tokens=tokens, logprobs=True, ignore_eos=True, **fields)
    return [step.logprob for step in reply.choices[0].logprobs.content]


def refusal(server: Server, messages: list[dict], **fields: object) -> str:
    response = server.request("/v1/chat/completions", {"messages": messages, "max_tokens": 1} | fields)
    assert response.status == 400, response.text
    return json.loads(response.text)["error"]["message"]
