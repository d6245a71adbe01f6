"""LoRA adapters: against PEFT's answers and merged weights, beside one another, loaded while serving, and refused."""

import json
import math
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from checkpoints import Checkpoint, Tensor, assert_answers, check, messages, nibble, read_header, write_tensors
from serving import ADAPTERS, CHECKPOINTS, DEVICES, DEVICES_FOR_TWO_RANKS, POOLING, ROOT, TINY, Server, eventually

NAMES = sorted(path.name for path in ADAPTERS.iterdir())
USUAL, STACKED = "qwen3-gptq-all-linear", "gemma4-stacked-experts"
PROMPT = list(range(1, 120, 3))
PEFT = "base_model.model."
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


def base_of(name: str) -> Path:
    return CHECKPOINTS / json.loads((ADAPTERS / name / "expected.json").read_text())["base"]


class Adapter:
    """Edit `config` and `tensors`, then `save()`."""

    def __init__(self, folder: Path, like: str | None = None) -> None:
        self.folder, self.config, self.tensors = folder, {"peft_type": "LORA", "r": 3, "lora_alpha": 6}, {}
        if like:
            self.config = json.loads((ADAPTERS / like / "adapter_config.json").read_text())
            header, data = read_header(ADAPTERS / like / "adapter_model.safetensors")
            header.pop("__metadata__", None)
            self.tensors = {
                k: Tensor(v["dtype"], v["shape"], data[slice(*v["data_offsets"])]) for k, v in header.items()
            }

    def add_random(self, module: str, outputs: int, inputs: int, experts: int = 1) -> tuple[list, list]:
        draw, ranks = random.Random(f"{self.folder.name}{module}"), self.config["r"] * experts
        a = [draw.gauss(0, inputs**-0.5) for _ in range(ranks * inputs)]
        b = [draw.gauss(0, 0.05) for _ in range(outputs * ranks)]
        self.tensors[f"{PEFT}{module}.lora_A.weight"] = Tensor.of("F32", [ranks, inputs], a)
        self.tensors[f"{PEFT}{module}.lora_B.weight"] = Tensor.of("F32", [outputs, ranks], b)
        return a, b

    def save(self) -> Path:
        self.folder.mkdir(exist_ok=True)
        (self.folder / "adapter_config.json").write_text(json.dumps(self.config))
        write_tensors(self.folder / "adapter_model.safetensors", self.tensors)
        return self.folder


def adapt_and_merge(model: Checkpoint, adapter: Adapter, inputs_first: bool = False) -> None:
    """Adapts every matrix that can be, and adds the same to the model's own."""
    rank = adapter.config["r"]
    adapter.config |= {"peft_version": "0.22.0", "target_parameters": ["gate_up_proj", "down_proj"]}
    for name, tensor in model.tensors.items():
        if len(tensor.shape) < 2 or re.search("embed|lm_head|conv1d|kv_b_proj|vision|multi_modal|pooler", name):
            continue
        experts, outputs, inputs = [1, *tensor.shape][-3:]
        transposed = inputs_first and experts > 1
        outputs, inputs = (inputs, outputs) if transposed else (outputs, inputs)
        module = re.sub(r"\.weight$|(?<=experts)\.down_proj$", "", re.sub(r"gate_up_proj$", "base_layer", name))
        a, b = adapter.add_random(module, outputs, inputs, experts)
        values = tensor.values()
        for expert in range(experts):
            columns = [a[expert * rank * inputs + col :: inputs][:rank] for col in range(inputs)]
            for row in range(outputs):
                factors = b[row * rank * experts + expert :: experts][:rank]
                for col, column in enumerate(columns):
                    place = col * outputs + row if transposed else row * inputs + col
                    values[expert * outputs * inputs + place] += 2 * sum(map(float.__mul__, factors, column))
        model.tensors[name] = Tensor.of("F32", tensor.shape, values)


def on_attention(folder: Path, base: Path, rank: int = 3) -> Path:
    config, adapter = json.loads((base / "config.json").read_text()), Adapter(folder)
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim", hidden // heads)
    adapter.config["r"] = rank
    for layer in range(config["num_hidden_layers"]):
        adapter.add_random(f"model.layers.{layer}.self_attn.v_proj", config["num_key_value_heads"] * head_dim, hidden)
        adapter.add_random(f"model.layers.{layer}.self_attn.o_proj", hidden, heads * head_dim)
    return adapter.save()


def as_model(server: Server, name: str) -> SimpleNamespace:
    return SimpleNamespace(json=lambda path, body: server.json(path, body | {"model": name}))


def ask(server: Server, model: str, **fields: object) -> dict:
    body = {"model": model, "prompt": PROMPT, "max_tokens": 6, "temperature": 0, "logprobs": 1, "ignore_eos": True}
    return server.json("/v1/completions", body | fields)


def answer(server: Server, model: str, **fields: object) -> list[float]:
    return [x for x in ask(server, model, **fields)["choices"][0]["logprobs"]["token_logprobs"] if x is not None]


def close_to(values: list[float]) -> object:
    return pytest.approx(values, abs=2e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("exact", [True, False], ids=["exact", "fast"])
@pytest.mark.parametrize("name", NAMES)
def test_pefts_answers_beside_the_bases(name, exact, device):
    flags = ["--dtype", "float32" if exact else "auto", "--device", device, "--max-model-len", "128"]
    with (
        Server(base_of(name), "--lora-modules", f"a={ADAPTERS / name}", *flags) as server,
        ThreadPoolExecutor() as pool,
    ):
        jobs = [("a", ADAPTERS / name), ("m", base_of(name))] * 2
        list(pool.map(lambda job: assert_answers(as_model(server, job[0]), job[1], exact, base_of(name)), jobs))


@pytest.mark.parametrize("device", DEVICES_FOR_TWO_RANKS)
@pytest.mark.parametrize(("name", "flags"), [*((name, []) for name in NAMES), (STACKED, ["-ep"])])
def test_two_ranks(name, flags, device):
    flags = [*flags, "-tp", "2", "--device", device, "--max-model-len", "128", "--max-num-batched-tokens", "23"]
    with Server(base_of(name), "--lora-modules", f"a={ADAPTERS / name}", *flags) as server:
        assert_answers(as_model(server, "a"), ADAPTERS / name)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "family",
    ["deepseek-v3", "gemma4-e2b", "granite-hybrid-moe", "llama4", "mixtral", "nemotron-h-latent", "qwen3_5-moe-text"],
)
def test_every_kind_of_block_gives_what_merged_weights_do(copy, tmp_path, family, device):
    merged, adapter = copy(f"plain-{family}"), Adapter(tmp_path / "a")
    adapt_and_merge(merged, adapter, inputs_first=family == "llama4")
    with Server(merged.save()) as server:
        expected = answer(server, "m", echo=True)
    ranks = ["-tp", "3"] if device == "cpu" else ["--device", device, "--max-model-len", "128"]
    with Server(CHECKPOINTS / f"plain-{family}", "--lora-modules", f"a={adapter.save()}", *ranks) as server:
        assert answer(server, "m", echo=True) != close_to(expected)
        assert answer(server, "a", echo=True) == close_to(expected)


def test_an_embedder(copy, tmp_path):
    merged, adapter = copy(POOLING / "bert-mean"), Adapter(tmp_path / "a")
    adapt_and_merge(merged, adapter)
    with Server(merged.save()) as server:
        expected = server.json("/v1/embeddings", {"input": PROMPT})["data"][0]["embedding"]
    with Server(POOLING / "bert-mean", "--lora-modules", f"a={adapter.save()}") as server:
        base, adapted = (server.json("/v1/embeddings", {"input": PROMPT, "model": name}) for name in "ma")
    assert base["data"][0]["embedding"] != close_to(expected)
    assert (adapted["model"], adapted["data"][0]["embedding"]) == ("a", pytest.approx(expected, abs=1e-4))


@pytest.mark.parametrize("name", ["ct-hadamard-quip", "gptq-legacy-desc-act"])
def test_ranks_cut_an_adapter_over_rotated_or_reordered_weights_alike(tmp_path, name):
    flags = ["--lora-modules", f"a={on_attention(tmp_path / 'a', CHECKPOINTS / name)}"]
    with Server(CHECKPOINTS / name, *flags) as one, Server(CHECKPOINTS / name, *flags, "-tp", "3") as three:
        assert answer(three, "a", echo=True) == close_to(answer(one, "a", echo=True))


def test_stacked_experts_as_peft_saved_them_before_it_knew_their_order(tmp_path):
    adapter, rank, experts = Adapter(tmp_path / "a", STACKED), 4, 4
    for name in [name for name in adapter.tensors if re.search(r"experts.*lora_A", name)]:
        other = name.replace("lora_A", "lora_B")
        (ranks, inputs), (outputs, _) = adapter.tensors[name].shape, adapter.tensors[other].shape
        a, b = adapter.tensors[name].values(), adapter.tensors[other].values()
        new_a = [x for e in range(experts) for k in range(rank) for x in b[k * experts + e :: ranks]]
        new_b = [a[(e * rank + k) * inputs + i] for i in range(inputs) for k in range(rank) for e in range(experts)]
        adapter.tensors[name] = Tensor.of("F32", [ranks, outputs], new_a)
        adapter.tensors[other] = Tensor.of("F32", [inputs, ranks], new_b)
    del adapter.config["peft_version"]
    with Server(base_of(STACKED), "--lora-modules", f"a={adapter.save()}") as server:
        assert_answers(as_model(server, "a"), ADAPTERS / STACKED)


@pytest.mark.parametrize("device", DEVICES)
def test_more_adapters_than_slots_with_drafts_forks_and_preemption(tmp_path, device):
    listed = [
        f"{name}={on_attention(tmp_path / name, TINY, rank)}" for name, rank in zip("abc", (3, 20, 1), strict=True)
    ]
    with Server(TINY, "--lora-modules", *listed) as server:
        expected = {name: answer(server, name, max_tokens=40) for name in "mabc"}
    assert len({round(sum(values), 2) for values in expected.values()}) == 4
    flags = ["--max-loras", "2", "--max-model-len", "96", "--kv-cache-memory-bytes", "160K", "--device", device]
    flags += ["--spec-model", str(ROOT / "tests" / "data" / "drafters" / "llama-eagle3")]
    with Server(TINY, "--lora-modules", *listed, *flags) as server, ThreadPoolExecutor(16) as pool:
        replies = pool.map(
            lambda name: (name, ask(server, name, max_tokens=40, n=2, temperature=1, top_k=1)), "mabc" * 4
        )
        for name, reply in replies:
            assert [choice["logprobs"]["token_logprobs"] for choice in reply["choices"]] == [
                close_to(expected[name])
            ] * 2
        assert server.metric("num_preemptions_total") > 0 and server.metric("spec_decode_num_drafts_total") > 0


def test_each_is_a_model_on_every_route(tmp_path):
    name, folder = 'my "own"/one', on_attention(tmp_path / "a", TINY)
    listed = json.dumps({"name": name, "path": str(folder), "base_model_name": "m"})
    with Server(TINY, "--enable-lora", "--lora-modules", listed) as server:
        models = [(model["id"], model["root"], model["parent"]) for model in server.json("/v1/models")["data"]]
        assert models == [("m", str(TINY), None), (name, str(folder), "m")]
        turns = [{"role": "user", "content": "Hello"}]
        for path, body in {
            "/v1/chat/completions": {"messages": turns, "max_tokens": 12},
            "/v1/messages": {"messages": turns, "max_tokens": 12},
            "/v1/responses": {"input": turns, "max_output_tokens": 16},
        }.items():
            assert server.json(path, body | {"model": name})["model"] == name
        assert ask(server, name)["model"] == name and "my" in ask(server, "other")["error"]["message"]
        assert server.request(LOAD, {"lora_name": "b", "lora_path": str(folder)}).status == 404
        assert LOAD not in server.json("/openapi.json")["paths"]
        assert server.metric("lora_requests_info", 'max_lora="1"') > 0


def test_run_answers_with_its_adapter(tmp_path):
    flags = ["--lora-modules", f"a={ADAPTERS / USUAL}", "--device", "cpu", "--dtype", "float32"]
    with Server(base_of(USUAL), *flags) as server:
        body = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 8}
        base, adapted = (server.json("/v1/chat/completions", body | {"model": name})["choices"][0] for name in "ma")
    printed = nibble("run", base_of(USUAL), "Hello", "--temperature", "0", "--max-tokens", "8", *flags, input="").stdout
    assert printed.strip() == adapted["message"]["content"].strip() != base["message"]["content"].strip()


@pytest.mark.parametrize("ranks", ["1", "2"])
def test_loading_replacing_and_unloading(tmp_path, monkeypatch, ranks):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    first, second, wide = (on_attention(tmp_path / name, TINY, rank) for name, rank in (("1", 3), ("2", 16), ("3", 17)))
    flags = ["--enable-prompt-tokens-details", "-tp", ranks, "--api-key", "k"]
    with Server(TINY, "--lora-modules", f"1={first}", f"2={second}") as server:
        expected = {name: close_to(answer(server, name)) for name in "m12"}
    with Server(TINY, "--enable-lora", *flags) as server:
        loading = {"lora_name": "a", "lora_path": str(first)}
        assert server.request(LOAD, loading).status == 401
        plain = server.request
        server.request = lambda path, body=None: plain(path, body, {"Authorization": "Bearer k"})

        def cached(model: str) -> int:
            return (ask(server, model)["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)

        assert answer(server, "m") == expected["m"]
        assert server.request(LOAD, loading).text == "Success: LoRA adapter 'a' added successfully."
        shutil.copytree(second, first, dirs_exist_ok=True)  # as a trainer would, before it asks for a reload
        assert [cached("a"), cached("a")] == [0, 32] and answer(server, "a") == expected["1"]
        for change, fragment in [
            ({}, "already been loaded"),
            ({"lora_name": "m"}, "base model"),
            ({"lora_name": ""}, "lora_name"),
            ({"lora_path": str(wide), "load_inplace": True}, "--max-lora-rank 17"),
            ({"lora_path": str(tmp_path), "lora_name": "b"}, "no adapter_config.json"),
        ]:
            refusal = server.request(LOAD, loading | change)
            assert refusal.status == 400 and fragment in refusal.text
        assert answer(server, "a") == expected["1"]
        assert server.request(LOAD, loading | {"load_inplace": True}).status == 200
        assert cached("a") == 0 and answer(server, "a") == expected["2"]
        assert server.request(UNLOAD, {"lora_name": "a"}).status == 200
        assert server.request(UNLOAD, {"lora_name": "a"}).status == ask(server, "a")["error"]["code"] == 404
        assert answer(server, "m") == expected["m"]


@pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")
def test_a_request_outlives_the_unloading_of_its_adapter(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    with Server(TINY, "--lora-modules", f"a={on_attention(tmp_path / 'a', TINY)}", "--max-model-len", "1M") as server:
        body = {"ignore_eos": True, "max_tokens": 10**6}
        with server.client.completions.create(model="a", prompt=PROMPT, stream=True, extra_body=body) as stream:
            eventually(lambda: 'running_lora_adapters="a"' in server.request("/metrics").text)
            assert server.request(UNLOAD, {"lora_name": "a"}).status == 200
            made = server.metric("generation_tokens_total")
            assert all(next(stream).model == "a" for _ in range(int(made) + 20))


def test_check_reads_only_headers_and_plans_the_room(tmp_path, monkeypatch):
    adapter = Adapter(tmp_path / "a", USUAL)
    adapter.tensors = {name: tensor.with_value(0, math.nan) for name, tensor in adapter.tensors.items()}
    flags = ["--lora-modules", f"a={adapter.save()}"]
    bare, report = check(base_of(USUAL)), check(base_of(USUAL), *flags)
    assert report["adapters"] == [{"name": "a", "rank": 8, "matrices": len(adapter.tensors) // 2}]
    room = sum(len(tensor.data) for tensor in adapter.tensors.values()) // 2
    assert report["memory"]["ranks"][0]["weight_bytes"] - bare["memory"]["ranks"][0]["weight_bytes"] == room
    assert "not finite" in messages(check(base_of(USUAL), *flags, "--deep")["problems"])
    assert "not finite" in nibble("serve", base_of(USUAL), "--port", "0", *flags).stderr
    assert "no effect" in messages(check(base_of(USUAL), "--enable-lora")["notes"])
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    assert check(base_of(USUAL), "--enable-lora", "--max-loras", "3")["memory"]["adapter_bytes"] == 3 * 2 * room


def assert_adapter_refused(base: Path, folder: Path, fragment: str, *flags: str) -> None:
    flags = ("--lora-modules", f"mine={folder}", *flags)
    served = nibble("serve", base, "--port", "0", "--device", "cpu", *flags)
    assert served.returncode == 1
    for text in (messages(check(base, *flags)["problems"]), served.stderr):
        assert fragment in text and "'mine'" in text


@pytest.mark.parametrize(
    ("key", "value"),
    {
        "peft_type": "IA3",
        "use_dora": True,
        "lora_bias": True,
        "bias": "all",
        "modules_to_save": ["lm_head"],
        "trainable_token_indices": [3],
        "layer_replication": [[0, 1]],
        "alora_invocation_tokens": [5],
        "use_qalora": True,
        "use_bdlora": {"nblocks": 2},
        "arrow_config": {"top_k": 2},
        "init_lora_weights": "pissa_niter_4",
        "lora_alpha": "much",
    }.items(),
)
def test_a_setting_is_refused_by_name(tmp_path, key, value):
    adapter = Adapter(tmp_path / "a", USUAL)
    adapter.config[key] = value
    assert_adapter_refused(base_of(USUAL), adapter.save(), key)


@pytest.mark.parametrize(
    ("base", "module", "shape", "fragment"),
    [
        ("plain-llama", "lm_head", (320, 64), "lm_head, and nibble does not implement"),
        ("plain-llama", "model.layers.0.self_attn.o_proj", (64, 72), "for another base"),
        ("plain-llama", "model.layers.9.self_attn.o_proj", (64, 64), "layers.9"),
        ("plain-llama", "model.vision_model.layers.0.self_attn.o_proj", (64, 64), "tower"),
        ("plain-deepseek-v3", "model.layers.0.self_attn.kv_b_proj", (288, 64), "kv_b_proj"),
        ("plain-mixtral", "model.layers.0.block_sparse_moe.experts.4.w1", (48, 64), "4 experts"),
    ],
)
def test_a_matrix_is_refused_by_name(tmp_path, base, module, shape, fragment):
    adapter = Adapter(tmp_path / "a")
    adapter.add_random(module, *shape)
    assert_adapter_refused(CHECKPOINTS / base, adapter.save(), fragment)


def test_bad_files_and_too_little_room(tmp_path):
    base, adapter = base_of(USUAL), Adapter(tmp_path / "a", USUAL)
    assert_adapter_refused(base, adapter.save(), "--max-lora-rank 8", "--max-lora-rank", "4")
    assert_adapter_refused(base, adapter.folder, "k_proj, which --lora", "--lora-target-modules", "q_proj")
    name, tensor = adapter.tensors.popitem()
    assert_adapter_refused(base, adapter.save(), name.removeprefix(PEFT))
    adapter.tensors |= {name: tensor, f"{PEFT}model.embed_tokens.lora_embedding_A": tensor}
    assert_adapter_refused(base, adapter.save(), "lora_embedding_A")
    weights = adapter.folder / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert_adapter_refused(base, adapter.folder, weights.name)
    weights.rename(weights.with_suffix(".bin"))
    assert_adapter_refused(base, adapter.folder, "Pickle")


@pytest.mark.parametrize(
    ("command", "flags", "fragment"),
    [
        ("serve", ["folder"], "NAME=PATH"),
        ("serve", ["a=/x", "a=/y"], "two models are named a"),
        ("run", ["a=/x", "b=/y"], "answers with one"),
        ("compare", ["a=/x"], "takes no adapters"),
    ],
)
def test_bad_flags(command, flags, fragment):
    result = nibble(command, TINY, "--lora-modules", *flags)
    assert result.returncode == 2 and fragment in result.stderr
