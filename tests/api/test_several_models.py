"""Several models behind one port, and those that take turns in memory."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from serving import CHECKPOINTS, DEVICES, NIBBLE, POOLING, TINY, Server

OTHER = CHECKPOINTS / "seed-qwen3_5-autoround"
RAG = [
    {"model": str(POOLING / "bert-mean"), "served-model-name": "embedder"},
    {"model": str(TINY), "served_model_name": ["chat", "alias"], "max-model-len": 100},
    str(POOLING / "bert-reranker"),
]


def write_config(tmp_path, models, **flags):
    path = tmp_path / "models.yaml"
    path.write_text(json.dumps({"models": models} | flags))
    return str(path)


def run(*arguments, **options):
    return subprocess.run([NIBBLE, *arguments], capture_output=True, text=True, timeout=120, **options)


def check(config, *flags):
    return json.loads(run("check", "--config", config, "--json", *flags).stdout)


def tokens(server, model, **fields):
    body = {"model": model, "prompt": "Hello", "temperature": 0, "max_tokens": 24, "ignore_eos": True} | fields
    return [
        choice["token_ids"] for choice in server.json("/v1/completions", body | {"return_token_ids": True})["choices"]
    ]


def two_that_do_not_fit(tmp_path, device="cpu", **flags):
    models = [{"model": str(TINY), "served-model-name": "a"}, {"model": str(OTHER), "served-model-name": "b"} | flags]
    shared = {"device": device, "dtype": "float32", "max-model-len": 128, "kv-cache-memory-bytes": "32M"}
    config = write_config(tmp_path, models, **shared)
    report = check(config)
    assert report["fit_together"]
    sizes = [sum(rank["total_bytes"] for rank in model["memory"]["ranks"]) for model in report["models"]]
    limit = ["--memory-limit", str(max(sizes) + min(sizes) // 2)]
    assert check(config, *limit)["fit_together"] is False
    return ["--config", config, "--device", device, *limit]


@pytest.mark.parametrize("device", DEVICES)
def test_a_chat_model_an_embedder_and_a_reranker(tmp_path, device):
    config = write_config(tmp_path, RAG, **{"api-key": "k", "max-model-len": 60})
    with Server(None, "--config", config, "--device", device) as server:
        client = server.connect("k")
        listed = {model.id: model.max_model_len for model in client.models.list()}
        assert listed == {"embedder": 48, "chat": 100, "alias": 100, RAG[2]: 60}
        assert client.completions.create(model="alias", prompt="a", max_tokens=2).model == "chat"
        assert len(client.embeddings.create(model="embedder", input="a").data[0].embedding) == 64
        with pytest.raises(openai.BadRequestError, match="generates text"):
            client.embeddings.create(model="chat", input="a")
        with pytest.raises(openai.NotFoundError, match="`embedder`, `chat`"):
            client.completions.create(model=str(OTHER), prompt="a")

        bodies = {"/v1/completions": {"prompt": "a"}, "/rerank": {"query": "a", "documents": ["b"]}}
        replies = [server.request(path, body, {"Authorization": "Bearer k"}) for path, body in bodies.items()]
        assert [json.loads(reply.text)["model"] for reply in replies] == ["chat", RAG[2]]
        assert [server.metric("request_success_total", f'model_name="{name}"') for name in ("chat", "embedder")] == [
            2,
            1,
        ]
        assert server.metric("model_loads_total") == server.metric("model_loaded") == 3


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 1), ("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)])
def test_models_that_do_not_fit_together_take_turns(tmp_path, device, ranks):
    with Server(None, *two_that_do_not_fit(tmp_path, device, **{"tensor-parallel-size": ranks})) as server:
        assert server.metric("model_loaded") == 1
        expected = {name: tokens(server, name) for name in "ab"}
        assert expected["a"] != expected["b"]

        def ask(number):
            name = "ab"[number // 3 % 2]
            assert tokens(server, name, prompt=["Hello"] * 3, n=2) == expected[name] * 6
            stream = server.client.completions.create(model=name, prompt="a", max_tokens=100, stream=True)
            next(iter(stream))
            stream.close()
            assert server.metric("model_loaded") <= 1

        with ThreadPoolExecutor(8) as clients:
            list(clients.map(ask, range(48)))
        assert server.metric("model_loads_total") >= 4
        assert server.metric("request_success_total", 'finished_reason="error"') == 0


def test_a_reload_does_not_repeat_its_samples(tmp_path):
    with Server(None, *two_that_do_not_fit(tmp_path)) as server:
        samples = [tokens(server, name, temperature=2) for name in "abab"]
        assert samples[0] != samples[2]


def test_check_reports_each_model(tmp_path):
    report = check(write_config(tmp_path, RAG), "--device", "cuda", "--device-memory", "8G")
    assert report["fit_together"]
    assert [model["task"] for model in report["models"]] == ["embed", "generate", "score"]
    broken = run("check", "--config", write_config(tmp_path, [*RAG, str(tmp_path)]), "--device", "cpu")
    assert broken.returncode == 1
    assert (broken.stdout.count("OK: "), broken.stdout.count("NO: ")) == (3, 1)


@pytest.mark.parametrize(
    ("models", "flags", "said"),
    [
        ([], [], "must be a list of 1 to 256"),
        ([{"served-model-name": "a"}], [], "`model` names one"),
        ([str(TINY), str(TINY)], [], "a served-model-name of its own"),
        ([{"model": str(TINY), "port": 1}], [], "--port is the whole server's"),
        ([{"model": str(TINY), "nonsense": 1}], [], "--nonsense is not a flag"),
        (RAG, [str(OTHER)], "must be listed there too"),
        (RAG, ["--memory-limit", "100K"], "bert-mean: the model does not fit"),
        ([str(TINY), str(CHECKPOINTS)], [], "checkpoints: "),
    ],
)
def test_bad_lists_are_refused_at_launch(tmp_path, models, flags, said):
    result = run("serve", *flags, "--config", write_config(tmp_path, models), "--port", "0", "--device", "cpu")
    assert result.returncode != 0
    assert said in result.stderr


def test_several_models_are_refused_under_mpirun(tmp_path):
    launch = {
        f"OMPI_COMM_WORLD_{name}": value
        for name, value in [("SIZE", "2"), ("RANK", "0"), ("LOCAL_SIZE", "2"), ("LOCAL_RANK", "0")]
    }
    assert "under mpirun" in run("serve", "--config", write_config(tmp_path, RAG), env=os.environ | launch).stderr


def test_openapi_lists_the_routes_that_answer(server):
    paths = server.json("/openapi.json")["paths"]
    assert {"/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/rerank"} <= set(paths)
    for path, operations in paths.items():
        for method, operation in operations.items():
            response = server.request(path.replace("{id}", "m"), {} if method == "post" else None)
            assert response.status == (400 if "requestBody" in operation else 200), path
