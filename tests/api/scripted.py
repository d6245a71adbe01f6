"""Builds a checkpoint that answers every prompt with one fixed text, so that the real engine can speak any markup."""

import json
import struct
from array import array
from pathlib import Path

from serving import TINY

WIDTH = 128
END = 2


def spell(piece: bytes) -> str:
    """As a byte-level vocabulary does."""
    hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    return "".join(chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in piece)


def add_script(tokenizer: dict, reply: str, special: list[str]) -> list[int]:
    """Cuts the reply into tokens that each occur once, since a token alone decides the next."""
    vocab = tokenizer["model"]["vocab"]
    for marker in special:
        vocab[marker] = len(vocab)
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": vocab[marker], "content": marker})
    script: list[int] = []
    rest = reply.encode()
    while rest:
        unused = [m.encode() for m in special if vocab[m] not in script]
        size = next((len(m) for m in unused if rest.startswith(m)), None)
        if size is None:
            limit = min([rest.find(m) for m in unused if m in rest], default=len(rest))
            size = next(n for n in range(min(5, limit), len(rest) + 1) if vocab.get(spell(rest[:n])) not in script)
        script.append(vocab.setdefault(spell(rest[:size]), len(vocab)))
        rest = rest[size:]
    return script


def write_safetensors(path: Path, tensors: dict[str, tuple[list[int], array]]) -> None:
    header, data = {}, b""
    for name, (shape, values) in tensors.items():
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + 4 * len(values)]}
        data += values.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_scripted_model(folder: Path, reply: str, template: str, special: list[str], context: int = 2048) -> Path:
    """Its layer adds nothing, so the head maps each token straight to the next. `special` become special tokens."""
    tokenizer = json.loads((TINY / "tokenizer.json").read_text(encoding="utf-8"))
    script = add_script(tokenizer, reply, special)
    assert len(script) < WIDTH
    rows = len(tokenizer["model"]["vocab"]) + 7  # more than the tokenizer has, as in real models

    def matrix(height: int, ones: dict[int, int]) -> tuple[list[int], array]:
        values = array("f", bytes(4 * height * WIDTH))
        for row, column in ones.items():
            values[row * WIDTH + column] = 1
        return [height, WIDTH], values

    states = dict.fromkeys(range(rows), 0) | {token: i + 1 for i, token in enumerate(script)}
    tensors = {
        "model.embed_tokens.weight": matrix(rows, states),
        "lm_head.weight": matrix(rows, {token: i for i, token in enumerate([*script, END])}),
    }
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        tensors[f"model.{name}.weight"] = ([WIDTH], array("f", [1] * WIDTH))
    for name in [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{name}_proj.weight"] = matrix(WIDTH, {})
    write_safetensors(folder / "model.safetensors", tensors)

    config = json.loads((TINY / "config.json").read_text())
    config |= {"vocab_size": rows, "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1}
    config |= {"num_key_value_heads": 4, "tie_word_embeddings": False, "max_position_embeddings": context}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder


# A prompt that ends in a tool's result ends in <|resume|>, which is a later place in the script.
AGENT_TEMPLATE = (
    "{# <tool_call> </think> #}{{ tools | tojson if tools else '' }}{% for m in messages %}"
    "{{ raise_exception('A system message must come first.') if m.role == 'system' and not loop.first else '' }}"
    "[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}{% endfor %}"
    "{{ '<|resume|>' if messages[-1].role == 'tool' else '[assistant]' }}"
)


def write_agent_model(folder: Path, tool: str, arguments: dict, answer: str = "All done.") -> Path:
    """It thinks and calls the tool. Given a result, it answers."""
    call = json.dumps({"name": tool, "arguments": arguments}, ensure_ascii=False)
    reply = f"<think>Let me see.</think><tool_call>\n{call}\n</tool_call><|pause|><|resume|>{answer}"
    special = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|pause|>", "<|resume|>"]
    write_scripted_model(folder, reply, AGENT_TEMPLATE, special, context=131072)
    pause = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]["<|pause|>"]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, pause], "do_sample": False}))
    return folder
