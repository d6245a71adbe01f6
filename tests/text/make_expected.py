"""Rewrites tests/data/text with what transformers gives for our own tokenizers and templates.

Run it in an environment that has transformers and jinja2: python tests/text/make_expected.py
"""

import json
import shutil
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

DATA = Path(__file__).resolve().parents[1] / "data"
OUT = DATA / "text"

TEXTS = [
    "",
    "Hello, world!",
    "  two spaces, then\ta tab\nand a line ",
    "naïve café, 日本語, 🙂 and a soft\u00adhyphen",
    "<s>special</s> tokens<turn> inside, <extra> and <late> too",
]

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "write",
            "description": "Writes <b> & 'é' to \"a file\"\n🙂",
            "parameters": {
                "type": "object",
                "properties": {"z": {"type": ["string", "null"]}, "a": {"minimum": 1e-7, "maximum": 1e16, "step": 2.0}},
                "required": [],
                "items": {},
                "default": None,
                "strict": True,
            },
        },
    }
]
CALL = {"id": "c1", "type": "function", "function": {"name": "write", "arguments": {"z": "it's", "a": [1, 2.5]}}}
MESSAGES = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "Où?\n"},
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\nHere.", "tool_calls": [CALL]},
    {"role": "tool", "content": "done", "tool_call_id": "c1"},
]

TEMPLATES = {
    "whitespace": "{% for m in messages %}\r\n  {% if m.role != 'tool' %}\n  [{{ m.role }}] {{- m.content | trim }}\n"
    "  {%+ endif %}\n{# note #}\n{% endfor %}{{ eos_token }}\n",
    "tojson": "{{ tools | tojson }}|{{ tools[0] | tojson(indent=2) }}|{{ messages | tojson(ensure_ascii=true) }}|"
    "{{ tools | tojson(separators=(',', ':'), sort_keys=true) }}|{{ '<a>' | tojson }}",
    "printing": "{{ tools }}|{{ messages[2].tool_calls[0].function.arguments | string }}|"
    "{{ none }} {{ true }} {{ 1.0 }}"
    " {{ 1e20 }} {{ 7 / 2 }} {{ missing }}|{{ tools[0].function.parameters.properties.z.type | upper }}"
    "|{{ ['a\\u00a0b', \"'\\\"\"] }}",
    "tests": "{% for v in [none, 'a', 1, true, [1], {'k': 1}] %}{{ v is iterable }} {{ v is sequence }} "
    "{{ v is mapping }} {{ v is number }} {{ v is string }};{% endfor %}"
    "{{ missing | length }} {{ missing | items | list }}",
    "methods": "{% set text = messages[2].content %}{{ text.split('</think>')[-1].lstrip('\\n') }}|"
    "{{ text.startswith(('<think>', 'x')) }}|{{ messages[1].content[::-1] }}|{{ messages[0].get('name', 'no one') }}|"
    "{% for k, v in tools[0].function.parameters.items() %}{{ k }},{% endfor %}",
    "loops": "{% set ns = namespace(last=-1) %}{% for m in messages %}{% if m.role == 'system' %}{% continue %}"
    "{% endif %}{% set ns.last = loop.index0 %}{{ loop.previtem.role }} {% if m.tool_calls %}{% break %}{% endif %}"
    "{% endfor %}{{ ns.last }} "
    "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join }}",
    "generation": "{% for m in messages %}\n  {%- generation -%}\n {{ m.content }} \n{% endgeneration %}\n{% endfor %}",
    "macros": "{% macro show(x, pad='') %}{% if x is mapping %}{% for k, v in x | dictsort %}{{ pad ~ k }}:\n"
    "{{ show(v, pad ~ ' ') }}{% endfor %}{% else %}{{ pad }}{{ x }}\n{% endif %}{% endmacro %}{{ show(tools[0]) }}",
}
CONTINUED = ["{% for m in messages %}{{ m.content }}</s>{% endfor %}", "{{ messages[-1].content | trim }}</s>"]


def write_sentencepiece(folder: Path) -> None:
    """A vocabulary of pieces with a fallback to bytes, that adds a leading space and a first token."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(["Hello, world! two spaces then a tab and a line"], trainers.BpeTrainer(vocab_size=50))
    model = json.loads(trained.to_str())["model"]
    special = ["<unk>", "<s>", "</s>"]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [tuple(m) for m in model["merges"]], unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken("<extra>", normalized=False)])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.enable_truncation(4)  # left in by some exporters, and ignored by transformers
    folder.mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": {"__type": "AddedToken", "content": "<s>", "normalized": False},
        "eos_token": "</s>",
        "added_tokens_decoder": {str(len(pieces) + 1): {"content": "<late>", "special": True, "normalized": False}},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1) + "\n")


def main() -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    write_sentencepiece(OUT / "sentencepiece")
    encodings = []
    for folder in ["text/sentencepiece", "checkpoints/plain-llama"]:
        tokenizer = AutoTokenizer.from_pretrained(DATA / folder)
        for text in TEXTS:
            for special in [True, False]:
                ids = tokenizer.encode(text, add_special_tokens=special)
                case = {"folder": folder, "text": text, "special": special}
                encodings.append(case | {"ids": ids, "decoded": tokenizer.decode(ids)})

    def render(source: str, messages: list, continued: bool) -> dict:
        text = tokenizer.apply_chat_template(
            messages, tools=TOOLS, chat_template=source, tokenize=False, continue_final_message=continued
        )
        return {"template": source, "continued": continued, "messages": messages, "tools": TOOLS, "text": text}

    renderings = [render(source, MESSAGES, False) for source in TEMPLATES.values()]
    renderings += [render(source, [{"role": "assistant", "content": "It is "}], True) for source in CONTINUED]
    for name, cases in [("encodings", encodings), ("renderings", renderings)]:
        lines = ",\n".join(json.dumps(case, ensure_ascii=False) for case in cases)
        (OUT / f"{name}.json").write_text(f"[\n{lines}\n]\n", encoding="utf-8")


if __name__ == "__main__":
    main()
