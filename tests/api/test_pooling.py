"""Embeddings and reranking, against what sentence-transformers gives for the tiny models of tests/data/pooling."""

import json
import math
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from serving import CHECKPOINTS, DEVICES, DEVICES_FOR_TWO_RANKS, NIBBLE, POOLING, TINY, Server

NAMES = sorted(path.name for path in POOLING.iterdir())
EXACT_ERROR = 1e-4


def cosine(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b)


def embed(server, texts, **fields):
    return [entry["embedding"] for entry in server.json("/v1/embeddings", {"input": texts} | fields)["data"]]


def score(server, queries, documents, **fields):
    reply = server.json("/score", {"queries": queries, "documents": documents} | fields)
    return [entry["score"] for entry in reply["data"]]


def assert_right(folder, *flags, exact=True):
    expected = json.loads((folder / "expected.json").read_text())
    with Server(folder, "--dtype", "float32" if exact else "auto", *flags) as server:
        if "scores" in expected:
            got, wanted = [score(server, *zip(*expected["pairs"], strict=True))], [expected["scores"]]
        else:
            got, wanted = embed(server, expected["texts"]), expected["embeddings"]
    for row, reference in zip(got, wanted, strict=True):
        assert cosine(row, reference) >= 0.999
        assert row == pytest.approx(reference, abs=EXACT_ERROR if exact else 0.05 * max(map(abs, reference)))


def changed(tmp_path, name, file, **settings):
    folder = shutil.copytree(POOLING / name, tmp_path / name, dirs_exist_ok=True)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | settings))
    return folder


def refusal(command, folder, *flags):
    result = subprocess.run(
        [NIBBLE, command, folder, "--device", "cpu", *flags], capture_output=True, text=True, timeout=120
    )
    assert result.returncode != 0
    return result.stdout + result.stderr


@pytest.mark.parametrize("split", ["-pp", "-dp"])
@pytest.mark.parametrize("name", ["bert-mean", "xlm-roberta-reranker", "qwen3-last-int4"])
def test_stages_and_replicas(name, split):
    assert_right(POOLING / name, split, "3")


@pytest.fixture(scope="module")
def embedder():
    with Server(POOLING / "bert-mean") as server:
        yield server


@pytest.fixture(scope="module")
def reranker():
    with Server(POOLING / "xlm-roberta-reranker") as server:
        yield server


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("exact", [True, False], ids=["exact", "fast"])
@pytest.mark.parametrize("name", NAMES)
def test_one_rank(name, exact, device):
    assert_right(POOLING / name, "--device", device, exact=exact)


@pytest.mark.parametrize("device", DEVICES_FOR_TWO_RANKS)
@pytest.mark.parametrize("name", NAMES)
def test_two_ranks_and_small_steps(name, device):
    assert_right(POOLING / name, "-tp", "2", "--device", device, "--max-num-batched-tokens", "7", "--max-num-seqs", "3")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["bert-mean", "qwen3-last-int4"])
def test_the_same_alone_in_a_crowd_and_again(name, device):
    choose = random.Random(0)
    trunk = choose.choices(range(5, 320), k=32)
    prompts = [
        trunk[: choose.choice([0, 32])] + choose.choices(range(5, 320), k=choose.randint(1, 16)) for _ in range(90)
    ]
    prompts += [[token] for token in range(5, 15)]
    with Server(POOLING / name, "--device", device, "--max-num-batched-tokens", "100") as server:
        alone = [embed(server, prompt)[0] for prompt in prompts]
        with ThreadPoolExecutor(4) as clients:
            assert list(clients.map(lambda _: embed(server, prompts), range(4))) == [alone] * 4
        assert (server.metric("prefix_cache_hits_total") > 0) == name.startswith("qwen3")
        assert server.metric("iteration_tokens_total_sum") <= 5 * sum(map(len, prompts))  # nothing is padded
        assert server.metric("request_success_total", 'finished_reason="stop"') == 5 * len(prompts)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name",
    [
        "gptq-dynamic-qkv-lm-head",
        "ct-hadamard-spinquant",
        "gptoss-mxfp4",
        "seed-qwen3_next-ct-int4",
        "plain-deepseek-v3",
    ],
)
def test_any_decoder_scores_by_the_logits_of_two_tokens(name, device):
    with Server(CHECKPOINTS / name, "--device", device, "--max-logprobs", "-1", "--max-model-len", "128") as server:
        top = server.complete("Is it so?", max_tokens=1, logprobs=320).choices[0].logprobs.top_logprobs[0]
    words = ["--hf-overrides", '{"classifier_from_token": ["n", "y"]}', "--max-num-batched-tokens", "4"]
    words += ["--chat-template", "{{ messages[0].content }}{{ messages[1].content }}"]
    with Server(CHECKPOINTS / name, "--device", device, "--max-model-len", "128", *words) as server:
        assert score(server, "Is it", " so?", use_activation=False) == pytest.approx([top["y"] - top["n"]], abs=1e-3)


def test_a_yes_or_no_model_without_its_files_gets_its_own_prompt(tmp_path):
    folder = shutil.copytree(POOLING / "qwen3-reranker", tmp_path / "bare")
    for name in ("modules.json", "config_sentence_transformers.json"):
        (folder / name).unlink()
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}{% endfor %}"
    )
    start = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        "<Instruct>: Be kind\n<Query>: Why?\n"
    )
    end = "<Document>: Because.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    with Server(folder, "--convert", "classify", "--max-model-len", "512") as server:
        assert score(server, "Why?", "Because.", instruction="Be kind") == score(server, start, end)
        assert score(server, "Why?", "Because.") != score(server, start, end)
        long = "Because." * 200
        assert score(server, "Why?", long, instruction="Be kind") == score(server, start, end.replace("Because.", long))


def test_a_language_model_embeds_when_asked_to():
    pooled = {}
    for kind in ("LAST", "MEAN"):
        config = json.dumps({"pooling_type": kind, "use_activation": False})
        with Server(TINY, "--runner", "pooling", "--pooler-config", config, "--max-num-batched-tokens", "2") as server:
            pooled[kind] = embed(server, [[7], [7, 8], [7, 8, 9]])
            chat = server.json("/v1/embeddings", {"messages": [{"role": "user", "content": "Hi"}]})
            assert chat["data"][0]["embedding"] == embed(server, "<s><turn>user\nHi</s>", add_special_tokens=False)[0]
    assert pooled["MEAN"][2] == pytest.approx(
        [sum(column) / 3 for column in zip(*pooled["LAST"], strict=True)], abs=1e-5
    )


def test_the_openai_client_gets_base64_and_fewer_dimensions(embedder):
    floats = embed(embedder, ["a", "the nets"], encoding_format="float")
    reply = embedder.client.embeddings.create(model="m", input=["a", "the nets"])
    assert [entry.embedding for entry in reply.data] == [pytest.approx(row, abs=1e-7) for row in floats]
    assert [entry.index for entry in reply.data] == [0, 1]
    assert reply.usage.total_tokens == sum(
        embedder.json("/tokenize", {"prompt": text})["count"] for text in ("a", "the nets")
    )
    short = embedder.client.embeddings.create(model="m", input="a", dimensions=5).data[0].embedding
    assert short == pytest.approx([value / math.hypot(*floats[0][:5]) for value in floats[0][:5]], abs=1e-6)


def test_truncation_keeps_the_special_tokens(embedder):
    assert embed(embedder, "a b c d", truncate_prompt_tokens=4) == embed(embedder, "a b")
    assert embed(embedder, "a b c d", truncate_prompt_tokens=4, truncation_side="left") == embed(embedder, "c d")
    assert embed(embedder, [9] * 60, truncate_prompt_tokens=-1) == embed(embedder, [9] * 48)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 48"):
        embedder.client.embeddings.create(model="m", input=[9] * 60)


def test_several_bulk_requests_fit_in_the_queue(embedder):
    with ThreadPoolExecutor(6) as clients:
        assert list(clients.map(lambda _: len(embed(embedder, [[5] * 8] * 1000)), range(6))) == [1000] * 6


def test_word_pieces_are_put_together_again(embedder):
    tokens = embedder.json("/tokenize", {"prompt": "Tidewater rises"})["tokens"]
    assert embedder.json("/detokenize", {"tokens": tokens})["prompt"] == "[CLS] tidewater rises [SEP]"


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_orders_the_scores(reranker, path):
    documents = ["the tides", "a village", "dawn", "nets"]
    scores = score(reranker, "why", documents)
    best = sorted(range(4), key=lambda index: -scores[index])[:3]
    body = {"query": "why", "documents": [{"text": documents[0]}, *documents[1:]], "top_n": 3}
    assert reranker.json(path, body)["results"] == [
        {"index": index, "document": {"text": documents[index]}, "relevance_score": scores[index]} for index in best
    ]
    assert "document" not in reranker.json(path, body | {"return_documents": False})["results"][0]


def test_score_takes_each_spelling_and_limit(reranker):
    wanted = score(reranker, "why", "a")
    assert [entry["score"] for entry in reranker.json("/v1/score", {"text_1": "why", "text_2": "a"})["data"]] == wanted
    limit = reranker.json("/tokenize", {"prompt": "a", "add_special_tokens": False})["count"]
    assert score(reranker, "why", "a village at dawn", max_tokens_per_doc=limit) == wanted
    assert 1 / (1 + math.exp(-score(reranker, "why", "a", use_activation=False)[0])) == pytest.approx(wanted[0])


def test_an_embedder_scores_by_cosine(embedder):
    query, *documents = embed(embedder, ["why", "the tides", "nets"])
    assert score(embedder, "why", ["the tides", "nets"]) == pytest.approx([cosine(query, row) for row in documents])


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        ("/v1/embeddings", {}, "'input' is missing"),
        ("/v1/embeddings", {"input": []}, "from 1 to 4096"),
        ("/v1/embeddings", {"input": ["a"] * 4097}, "from 1 to 4096"),
        ("/v1/embeddings", {"input": [[]]}, "input 0 has no tokens"),
        ("/v1/embeddings", {"input": [320]}, "from 0 to 319"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, "from 1 to 64"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, "float or base64"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 1}, "alone are 2"),
        ("/v1/embeddings", {"input": "a", "priority": 1}, "--scheduling-policy"),
        ("/score", {"queries": ["a", "b"], "documents": ["a"]}, "must have one, or as many"),
        ("/rerank", {"documents": ["a"]}, "'query' is missing"),
        ("/rerank", {"query": "a", "documents": [1]}, "list of strings"),
        ("/v1/completions", {"prompt": "a"}, "makes embeddings"),
        ("/v1/messages", {"messages": []}, "makes embeddings"),
    ],
)
def test_bad_requests(embedder, path, body, said):
    response = embedder.request(path, body)
    assert response.status == 400
    assert said in response.text


def test_other_models_say_what_they_are_for(server, reranker):
    assert "--convert embed" in server.request("/v1/embeddings", {"input": "a"}).text
    assert "is a reranker" in reranker.request("/v1/embeddings", {"input": "a"}).text


@pytest.mark.parametrize(
    ("name", "file", "settings", "said"),
    [
        ("bert-mean", "1_Pooling/config.json", {"pooling_mode_cls_token": True}, "in one way only"),
        ("xlm-roberta-cls", "1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "in one way only"),
        ("xlm-roberta-cls", "1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("bert-mean", "config.json", {"position_embedding_type": "relative_key"}, "only absolute"),
        ("bert-mean", "config.json", {"hidden_act": "relu"}, "only gelu"),
        ("bert-reranker", "config.json", {"id2label": {"0": "a", "1": "b", "2": "c"}}, "classifier of 3 labels"),
        ("qwen3-last-int4", "config.json", {"is_causal": False}, "is_causal"),
        ("qwen3-reranker", "1_LogitScore/config.json", {"true_token_id": 320}, "outside the vocabulary"),
        ("qwen3-reranker", "config.json", {"classifier_from_token": ["nay", "aye"]}, "no token 'nay'"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, name, file, settings, said):
    assert said in refusal("check", changed(tmp_path, name, file, **settings))


def test_a_module_that_would_change_the_embedding_is_refused(tmp_path):
    folder = changed(tmp_path, "bert-mean", "config.json")
    (folder / "modules.json").write_text('[{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}]')
    assert "Dense" in refusal("serve", folder, "--port", "0")


def test_pairings_that_cannot_work_are_refused_at_launch():
    assert "generates no text" in refusal("run", POOLING / "bert-mean", "Hello")
    assert "only models that generate" in refusal("bench", TINY, "--runner", "pooling")
    assert "no classifier" in refusal("check", POOLING / "bert-mean", "--convert", "classify")
    assert "learned no positions" in refusal("check", POOLING / "bert-mean", "--max-model-len", "129")
    mean = ["--convert", "embed", "--pooler-config", '{"pooling_type": "MEAN"}']
    assert "only by its last token" in refusal("check", CHECKPOINTS / "plain-gemma3", *mean)
