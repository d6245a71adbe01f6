#!/usr/bin/env python3
"""Makes tiny embedders and rerankers, each with an expected.json of what sentence-transformers gives.

tools/make_pooling_checkpoints.py tests/data/pooling
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import transformers
from checkpoints.dequantize import dequantize
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

STORY = (
    "The lighthouse keeper rowed out at dawn to mend the nets, and came back with a question about the tides. "
    "Yes or no? Nobody in the village could say why the water rises twice a day, though each had an answer. "
)
TEXTS = ["Why do tides rise?", "", "a", "  Ça va,\tSeñor Müller?\n你好 🙂 ", STORY[:70], STORY * 4, "no [SEP] </s> yes"]
PAIRS = [(TEXTS[0], text) for text in TEXTS] + [(STORY, STORY[:90]), (STORY * 2, STORY * 3)]
SIZES = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
PAIR_TEMPLATE = (
    "<|im_start|>{% for m in messages if m.role == 'system' %}{{ m.content }}{% else %}Judge{% endfor %}"
    "{% for m in messages if m.role != 'system' %}\n{{ m.role }}: {{ m.content }}{% endfor %}<|im_end|>\nThe answer is "
)


def word_pieces(lowercase: bool = True) -> Any:
    start = transformers.BertTokenizer(do_lower_case=lowercase)
    return start.train_new_from_iterator([STORY, *TEXTS[:4]], 200)


def unigrams() -> Any:
    pieces = Tokenizer(models.Unigram())
    pieces.pre_tokenizer = pre_tokenizers.Metaspace()
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    pieces.train_from_iterator(
        [STORY] * 3, trainers.UnigramTrainer(vocab_size=200, special_tokens=specials, unk_token="<unk>")
    )
    return transformers.XLMRobertaTokenizer(
        vocab=[tuple(entry) for entry in json.loads(pieces.to_str())["model"]["vocab"]]
    )


def byte_pairs(ends_texts: bool = False, **options: Any) -> Any:
    pairs = Tokenizer(models.BPE())
    pairs.pre_tokenizer, pairs.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=specials, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    pairs.train_from_iterator([STORY, *["yes", "no"] * 9], trainer)
    if ends_texts:
        pairs.post_processor = processors.TemplateProcessing(
            single="$A <|endoftext|>", special_tokens=[(specials[0], 0)]
        )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=pairs, pad_token=specials[0], **options)


def save(folder: Path, model_class: str, tokenizer: Any, **settings: Any) -> str:
    """Every weight is random, biases and norms too."""
    kind = getattr(transformers, model_class)
    model = kind(kind.config_class(**SIZES | {"pad_token_id": tokenizer.pad_token_id} | settings))
    for name, weight in model.named_parameters():
        is_gain = weight.dim() == 1 and name.endswith("weight")
        weight.normal_(float(is_gain), 0.2 if weight.dim() == 1 else 1.3 / weight.shape[1] ** 0.5)
    model.half().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_old_files(folder: Path, pooling: str, normalize: bool, **transformer: Any) -> None:
    """As version 2 of the library wrote them, which most published models have."""
    names = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")][: 2 + normalize]
    listed = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (path, name) in enumerate(names)
    ]
    flags = {
        f"pooling_mode_{mode}": mode == pooling for mode in ("cls_token", "mean_tokens", "max_tokens", "lasttoken")
    }
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 64} | flags))
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "sentence_bert_config.json").write_text(json.dumps(transformer))


def quantize(folder: Path, model_class: str) -> None:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = getattr(transformers, model_class).from_pretrained(folder)
    scheme = preset_name_to_scheme("W4A16", ["Linear"])
    scheme.weights = scheme.weights.model_copy(update={"group_size": 32})
    oneshot(model=model, recipe=QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    model.save_pretrained(folder, save_compressed=True)


def bert_mean(folder: Path) -> None:
    save(folder, "BertModel", word_pieces(), max_position_embeddings=128)
    write_old_files(folder, "mean_tokens", True, max_seq_length=48, do_lower_case=False)


def bert_max_int4(folder: Path) -> None:
    save(folder, "BertModel", word_pieces(lowercase=False), max_position_embeddings=80)
    quantize(folder, "BertModel")
    write_old_files(folder, "max_tokens", False, max_seq_length=80, do_lower_case=True)


def xlm_roberta_cls(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as work:
        original = save(Path(work), "XLMRobertaModel", unigrams(), max_position_embeddings=66, type_vocab_size=1)
        stack = [modules.Transformer(original, max_seq_length=64), modules.Pooling(64, "cls"), modules.Normalize()]
        prompts = {"query": "query: ", "document": "passage: "}
        SentenceTransformer(modules=stack, prompts=prompts, default_prompt_name="query").save(
            str(folder), create_model_card=False
        )


def qwen3_last_int4(folder: Path) -> None:
    """Like Qwen3-Embedding, it has no head and no prefix, and calls itself a causal language model."""
    tokenizer = byte_pairs(ends_texts=True, padding_side="left", model_max_length=131072)
    save(folder, "Qwen3Model", tokenizer, max_position_embeddings=160, num_key_value_heads=2, head_dim=16)
    quantize(folder, "Qwen3Model")
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["Qwen3ForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    write_old_files(folder, "lasttoken", True)


def bert_reranker(folder: Path) -> None:
    identity = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    save(folder, "BertForSequenceClassification", word_pieces(), max_position_embeddings=61, num_labels=1, **identity)


def xlm_roberta_reranker(folder: Path) -> None:
    tokenizer = unigrams()
    tokenizer.model_max_length = 96
    save(
        folder,
        "XLMRobertaForSequenceClassification",
        tokenizer,
        max_position_embeddings=98,
        type_vocab_size=1,
        num_labels=1,
    )


def qwen3_reranker(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as work:
        tokenizer = byte_pairs(chat_template=PAIR_TEMPLATE, padding_side="left", model_max_length=150)
        settings = {
            "max_position_embeddings": 512,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "tie_word_embeddings": True,
        }
        original = save(Path(work), "Qwen3ForCausalLM", tokenizer, **settings)
        model = CrossEncoder(original, prompts={"query": "Is it about the sea?"}, default_prompt_name="query")
        model.save(str(folder), create_model_card=False)


MAKERS: list[Callable[[Path], None]] = [
    bert_mean,
    bert_max_int4,
    xlm_roberta_cls,
    qwen3_last_int4,
    bert_reranker,
    xlm_roberta_reranker,
    qwen3_reranker,
]


def expectations(folder: Path) -> dict[str, Any]:
    options = {"model_kwargs": {"dtype": torch.float32}, "device": "cpu"}
    with tempfile.TemporaryDirectory() as work:
        plain = Path(shutil.copytree(folder, Path(work, "plain")))
        config = json.loads((plain / "config.json").read_text())
        if config.pop("quantization_config", None):
            assert any(name.endswith("weight_packed") for name in load_file(plain / "model.safetensors"))
            save_file(
                {name: tensor.contiguous() for name, tensor in dequantize(folder).items()}, plain / "model.safetensors"
            )
            (plain / "config.json").write_text(json.dumps(config))
        if folder.name.endswith("reranker"):
            scores = CrossEncoder(str(plain), **options).predict(PAIRS, batch_size=1)
            return {"pairs": PAIRS, "scores": [round(score, 7) for score in scores.tolist()]}
        rows = SentenceTransformer(str(plain), **options).encode(TEXTS, batch_size=1)
        return {"texts": TEXTS, "embeddings": [[round(value, 7) for value in row] for row in rows.tolist()]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    for seed, make in enumerate(MAKERS):
        torch.manual_seed(seed)
        folder = args.folder / make.__name__.replace("_", "-")
        shutil.rmtree(folder, ignore_errors=True)
        make(folder)
        for name in ("recipe.yaml", "generation_config.json"):
            (folder / name).unlink(missing_ok=True)
        reference = f"sentence-transformers {version('sentence-transformers')} in float32, on the dequantized weights"
        (folder / "expected.json").write_text(json.dumps({"reference": reference} | expectations(folder)) + "\n")
        print(f"made {folder}", flush=True)


if __name__ == "__main__":
    main()
