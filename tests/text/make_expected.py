"""Rewrites tests/data/text with what transformers gives for our own tokenizers and templates.

Run it in an environment that has transformers, jinja2 and tiktoken: python tests/text/make_expected.py
"""

import base64
import json
import shutil
import tempfile
from pathlib import Path

import tiktoken
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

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
# Each line is printed as a list, by a template of its own.
EXPRESSIONS = r"""
'a' ~ 0.00001 ~ 1e16 ~ 2.0 ~ none ~ true ~ missing ~ ['b', 1e-7] ~ {'k': "it's"}
'min: ' ~ tools[0].function.parameters.properties.a.minimum ~ tools[0].function.parameters
[1e-5, 'a', none, ['b'], {'k': true}] | join(', '), 'abc' | join('-'), {'x': 1, 'y': 2} | join
messages | join('/', attribute='role'), ', '.join(['a', 'b']), ''.join(messages | map(attribute='role'))
'%s has %d, %s and %.2f%%' % ('x', 3, ['a'], 1.005), '%s' % 1e-5, '%(a)s' % {'a': 'b'}, '%5s|%-3d|' % ('a', 1)
'%s, %s' | format(none, {'a': 1.0}), '{} {} {n} {:>4}'.format(1e-5, ['a'], 'r', n=true), '{:.1f}'.format(0.25)
7 % 3, -7 % 3, (messages | length) % -3, 7.5 % 2, -7 // 2, 4 / 2, 2 ** 10, 1e15, 0.1 + 0.2, -0.0, 10 ** 18
2.5 | round, 2.675 | round(2), 2.1 | round(0, 'ceil'), 2.9 | round(method='floor'), 25 | round(-1), 3 | round
'12' | int, ' 1.9 ' | int, 'x' | int, 'x' | int(7), 'ff' | int(base=16), none | int, true | int, -2.7 | int
'1e3' | float, 'x' | float, 2 | float, none | float(1.5), -3 | abs
'é日本é'.find('本'), 'é日本é'.rfind('é'), 'abab'.find('a', 1), 'abc'.find('z'), 'éab'.index('b'), 'aaa'.count('')
'aaaa'.count('aa'), 'abc'.startswith('b', 1), 'abc'.endswith(('x', 'b'), 0, 2), ['a', 'b'].index('b')
' a  b c '.split(), ' a  b c '.split(None, 1), 'a,b,,c'.split(',', maxsplit=2), ''.split(','), ''.split()
'a</t>b</t>c'.rsplit('</t>', 1), ' a b  c '.rsplit(None, 1), 'a=b=c'.partition('=')[2], 'a=b'.rpartition('x')[2]
'a\r\nb\rc\u2028d\n'.splitlines(), 'a\r\nb'.splitlines(true)
'\x1c\u3000a\x85'.strip(), '\x1fa\u00a0' | trim, 'xxaxx'.lstrip('x'), 'xyaxy' | trim('yx'), none | trim, missing | trim
'abc'.removeprefix('a'), 'abc'.removesuffix('c'), '-7'.zfill(4), 'é'.ljust(3, '.'), 'é'.rjust(3), 'ab'.center(5, '*')
'aaa' | replace('a', 'b', 2), 'aaa'.replace('a', 'b', 1), 'é日'.replace('', '-'), 12 | replace(1, 3), 'a' | center(4)
"it's a_b x-y 2nd" | title, "it's a_b x-y 2nd".title(), 'éA b' | capitalize, 'ÉA'.capitalize(), ['a'] | capitalize
''.isdigit(), ''.isspace(), 'a1'.islower(), 'A_B'.isupper(), '1'.isupper(), 'a b' is lower, '' is upper
'a\n\nb\n' | indent(2), 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('> ', first=true), 'a\nb' | indent
'one two three four five' | truncate(12), 'one two three four five' | truncate(9, true, '~', 0), 'one' | truncate(3)
'<a href="/x">\'&' | e ~ 1e-5 | safe ~ {'a': 1} | safe, 1e-5 | string, missing | string
'' | default('x', boolean=true), '' | default('x'), none | default('x'), missing | d(default_value=1), 0 | d(2, true)
['b', 'A', 'C'] | max, ['b', 'A', 'a'] | min, messages | max(attribute='role') | length, [1, 2.5] | sum, [-1, -2] | sum
[[1], [2]] | sum(start=[]), [{'n': 1}, {'n': 2}] | sum(attribute='n'), ['a', 'A', 'b'] | unique | list
['b', 'A', 'c'] | sort(true), {'b': 1, 'A': 2} | dictsort(false, 'value') | map('first') | list
{'a': 1, 'b': 2} | last, missing | first is defined, [] | last is defined, 'é日' | last, 'é日' | reverse, 'é日' | length
'yes' if messages | selectattr('role', 'eq', 'no one') else 'no', 'yes' if [] | select | list else 'no'
messages | map(attribute='name', default='-') | list, messages | rejectattr('tool_calls', 'defined') | list | length
none | map('upper') | list, missing | select | list, missing | list, missing | join, 'a' in missing, missing == none
[1, 2, 3][::-1], [1, 2, 3][-2:], [1, 2, 3][5:], 'abcdef'[4:1:-1], 'abc'[-1], [1] + [2], [1, 2, 3][1:] | length
{'é': [1e-5, none, {}]} | tojson(true), [[], {'a': []}] | tojson(indent=0), '\x7f\u2028' | tojson, 1.0 | tojson
'\/ \d \U0001F642 \v \\/', ['\x7f\u200b\t'], 'a' 'b'
true == 1, 1 == 1.0, true is integer, 1.0 is float, none is none, 'a' is callable, 1 is in [1], '' or 0 or none
""".strip().splitlines()
TEMPLATES |= {
    "scope": "{% set x = 1 %}{% generation %}{% set x = 2 %}{% endgeneration %}{{ x }}{{ '{% generation %}' }}"
    "{% raw %}{% generation %} ~{% endraw %}{% for i in [1] %}{% set x = 3 %}{% endfor %}{{ x }}",
    "helpers": "{% set comma = joiner() %}{% set turn = cycler('a', 'b') %}"
    "{% for i in range(3) %}{{ comma() }}{{ turn.next() }}{{ loop.cycle('x', 'y') }}{{ loop.revindex }}{% endfor %}",
    "margins": "a  {% if true %}\n\t{# b #}\n c {% endif +%}\n  {{ 'd' }}\n {%- if true -%} \n e{% endif %}\n\n",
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


# Each way of splitting cuts these differently.
SPLIT_TEXTS = [
    "It's McDonald's HTTPServer, isn'T it? 1234567 ½",
    "汉字abc汉字，かな漢字Kana 々 é漢",
    "नमस्ते दुनिया q\u0301x",
    "a/\n/b  \r\n\n  c   aaaaaaa\u3000 🙂!",
]


def train_unsplit() -> Tokenizer:
    """Its merges cross every boundary, so the ids show where a text was split."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator(SPLIT_TEXTS, trainer)
    return tokenizer


def write_tiktoken(folder: Path, trained: Tokenizer) -> list[dict]:
    """Kimi's layout, and what tiktoken makes of it with Kimi's pattern."""
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    ranks = {bytes(map(byte_of.__getitem__, token)): rank for token, rank in trained.get_vocab().items()}
    ranks[b"xyzzy"] = len(ranks)  # which no merge reaches
    first = len(ranks)
    named = {first: "[BOS]", first + 1: "[EOS]", first + 3: "<think>", first + 255: "[PAD]"}
    folder.mkdir()
    lines = [b"%s %d\n" % (base64.b64encode(token), ranks[token]) for token in sorted(ranks, key=ranks.__getitem__)]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "added_tokens_decoder": {i: {"content": name, "special": name != "<think>"} for i, name in named.items()},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1) + "\n")

    upper, lower = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in [r"\p{Lu}\p{Lt}", r"\p{Ll}"])
    words = [
        rf"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        for letters in [f"{upper}*{lower}+", f"{upper}+{lower}*"]
    ]
    pattern = [r"\p{Han}+", *words, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
    special = {named.get(i, f"<|reserved_token_{i}|>"): i for i in range(first, first + 256)}
    encoding = tiktoken.Encoding("tiny", pat_str="|".join(pattern), mergeable_ranks=ranks, special_tokens=special)
    texts = ["", *SPLIT_TEXTS, "xyzzy xyzzy", f"[BOS] <think>a<|reserved_token_{first + 2}|>\n[PAD][EOS"]
    cases = [{"text": text, "ids": encoding.encode(text, allowed_special="all"), "decoded": text} for text in texts]
    return [{"folder": "text/tiktoken", "special": True} | case for case in cases]


SENTENCEPIECE, BYTE_LEVEL, UNSPLIT = "text/sentencepiece", "checkpoints/plain-llama", "text/unsplit"
FAMILIES = """qwen3_5 qwen3_5_moe qwen3_5_text qwen3_next glm4_moe_lite deepseek_v3 kimi_k25 minimax_m2 muse_glimmer
mistral3 ministral3 nemotron_h granitemoehybrid granite smollm3 gemma2 olmo2 olmo3 seed_oss glm4"""
LLAMA = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
QWEN = {"tokenizer_class": "Qwen2TokenizerFast", "eos_token": "</s>", "unk_token": None, "pad_token": None}
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast"}
STRIPS = {"content": "<turn>", "special": True, "normalized": False, "lstrip": True, "rstrip": True}
VARIANT_TEXTS = [" Hello</s>a line <turn> \n two <extra> <late>", "<s>a cafe\u0301's  123\n\n<new> <NEW>"]
# A tokenizer.json, its tokenizer_config.json, and other files.
VARIANTS: list[tuple[str, dict, dict]] = [
    (SENTENCEPIECE, LLAMA, {}),
    (SENTENCEPIECE, LLAMA | {"legacy": False, "tokenizer_class": "LlamaTokenizerFast"}, {}),
    (SENTENCEPIECE, LLAMA | {"legacy": True}, {}),
    (SENTENCEPIECE, LLAMA | {"add_prefix_space": False, "add_bos_token": False, "add_eos_token": True}, {}),
    *(
        (SENTENCEPIECE, LLAMA, {"config.json": {"model_type": name}})
        for name in ["llama", "mistral", "mixtral", "phi3"]
    ),
    (SENTENCEPIECE, LLAMA | {"tokenizer_class": "GemmaTokenizer", "pad_token": None, "mask_token": None}, {}),
    (BYTE_LEVEL, QWEN, {}),
    (BYTE_LEVEL, QWEN | {"add_prefix_space": True}, {}),
    *((BYTE_LEVEL, QWEN | PLAIN, {"config.json": {"model_type": name}}) for name in ["qwen2", "qwen3"]),
    (BYTE_LEVEL, QWEN, {"config.json": {"model_type": "glm4_moe"}}),
    (BYTE_LEVEL, PLAIN | {"added_tokens_decoder": {"3": STRIPS}}, {}),
    (BYTE_LEVEL, PLAIN | {"split_special_tokens": True}, {}),
    (BYTE_LEVEL, PLAIN, {"added_tokens.json": {"<new>": 321, "<late>": 320}}),
    (BYTE_LEVEL, PLAIN | {"added_tokens_decoder": {}}, {"added_tokens.json": {"<late>": 320}}),
    (BYTE_LEVEL, PLAIN | {"additional_special_tokens": ["<new>"], "pad_token": "<late>", "eos_token": "<extra>"}, {}),
    (BYTE_LEVEL, PLAIN, {"special_tokens_map.json": {"pad_token": {"content": "<extra>", "rstrip": True}}}),
    *((UNSPLIT, QWEN, {"config.json": {"model_type": name}}) for name in FAMILIES.split()),
    (UNSPLIT, QWEN | {"tokenizer_class": "Qwen3_5Tokenizer"}, {}),
]


def encode_variant(source: str, config: dict, others: dict) -> dict:
    files = {"tokenizer_config.json": config} | others
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(DATA / source / "tokenizer.json", folder)
        for name, body in files.items():
            Path(folder, name).write_text(json.dumps(body))
        tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = SPLIT_TEXTS[2:] if source == UNSPLIT else VARIANT_TEXTS
    ids = [tokenizer.encode(text) for text in texts]
    return {"folder": source, "files": files, "texts": texts, "ids": ids, "decoded": tokenizer.decode(ids)}


def main() -> None:
    shutil.rmtree(OUT, ignore_errors=True)
    write_sentencepiece(OUT / "sentencepiece")
    unsplit = train_unsplit()
    (DATA / UNSPLIT).mkdir()
    unsplit.save(str(DATA / UNSPLIT / "tokenizer.json"), pretty=False)
    encodings = write_tiktoken(OUT / "tiktoken", unsplit)
    for folder in [SENTENCEPIECE, BYTE_LEVEL]:
        tokenizer = AutoTokenizer.from_pretrained(DATA / folder)
        for text in TEXTS:
            for special in [True, False]:
                ids = tokenizer.encode(text, add_special_tokens=special)
                case = {"folder": folder, "text": text, "special": special}
                encodings.append(case | {"ids": ids, "decoded": tokenizer.decode(ids)})

    def render(source: str, messages: list, continued: bool = False) -> str:
        return tokenizer.apply_chat_template(
            messages, tools=TOOLS, chat_template=source, tokenize=False, continue_final_message=continued
        )

    sources = [*TEMPLATES.values(), *(f"{{{{ [{line}] }}}}" for line in EXPRESSIONS)]
    variables = {"messages": MESSAGES, "tools": TOOLS, "eos_token": tokenizer.eos_token}
    renderings = [variables, *({"template": source, "text": render(source, MESSAGES)} for source in sources)]
    begun = [{"role": "assistant", "content": "It is "}]
    continuations = [{"template": one, "messages": begun, "text": render(one, begun, True)} for one in CONTINUED]
    for name, cases in [
        ("encodings", encodings),
        ("tokenizer_configs", [encode_variant(*variant) for variant in VARIANTS]),
        ("renderings", renderings),
        ("continuations", continuations),
    ]:
        lines = ",\n".join(json.dumps(case, ensure_ascii=False) for case in cases)
        (OUT / f"{name}.json").write_text(f"[\n{lines}\n]\n", encoding="utf-8")


if __name__ == "__main__":
    main()
