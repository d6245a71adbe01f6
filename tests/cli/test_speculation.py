"""Drafts change how many steps a reply takes, and nothing else. Only the counters can show that a drafter is wrong."""

import json
import math
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoints import Tensor, check, messages, nibble, read_header, write_header, write_tensors
from serving import CHECKPOINTS, DEVICES, DEVICES_FOR_TWO_RANKS, TINY, Server

DRAFTERS = CHECKPOINTS.parent / "drafters"
CASES = sorted(folder.name for folder in DRAFTERS.iterdir())
FIXED = {"enable_adaptive_verification": False}


def drafting(config):
    return "--speculative-config", json.dumps(config)


class Case:
    """A drafter that has half learned its target's replies, with the counts of a reference."""

    def __init__(self, name):
        folder = DRAFTERS / name
        expected = json.loads((folder / "expected.json").read_text())
        self.target = CHECKPOINTS / expected["base"] if "base" in expected else folder
        self.config = expected["speculative_config"]
        if "model" in self.config:
            self.config["model"] = str(folder)
        self.requests = next(iter(expected["readings"].values()))
        self.accepted = sum(request["counts"][0]["accepted_tokens"] for request in self.requests)

    def serve(self, *flags, **config):
        return Server(self.target, *drafting(self.config | config), *flags)

    def ask_all(self, server, threads=1):
        """Gives what that adds to the counts of steps with drafts, and of accepted drafts."""
        before = counts(server)
        with ThreadPoolExecutor(threads) as pool:
            replies = pool.map(lambda one: server.tokens(one["prompt"], max_tokens=len(one["greedy"])), self.requests)
            assert list(replies) == [request["greedy"] for request in self.requests]
        return tuple(now - then for now, then in zip(counts(server), before, strict=True))

    def assert_counts(self, server, threads=1):
        steps = sum(request["counts"][0]["drafts"] for request in self.requests)
        assert self.ask_all(server, threads) == (steps, self.accepted)


def counts(server):
    return tuple(server.metric(f"spec_decode_num_{name}_total") for name in ("drafts", "accepted_tokens"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_drafts_are_the_references_alone_from_the_prefix_cache_and_together(name, device):
    case = Case(name)
    with case.serve("--device", device) as server:
        for threads in (1, 1, 9):
            case.assert_counts(server, threads)
        assert server.metric("prefix_cache_hits_total") > 0


@pytest.mark.parametrize("device", DEVICES_FOR_TWO_RANKS)
@pytest.mark.parametrize("name", CASES)
def test_drafts_are_the_references_in_chunks_on_two_ranks(name, device):
    case = Case(name)
    with case.serve("--device", device, "-tp", "2", "--max-num-batched-tokens", "20", "--max-num-seqs", "2") as server:
        case.assert_counts(server)


@pytest.mark.parametrize("device", DEVICES_FOR_TWO_RANKS)
@pytest.mark.parametrize("name", CASES)
def test_drafts_are_the_references_in_a_pipeline_with_a_cache_in_host_memory(name, device):
    case = Case(name)
    flags = ["--max-num-batched-tokens", "48", "--max-num-seqs", "2", "--kv-offloading-size", "0.05"]
    with case.serve("--device", device, "-pp", "2", *flags) as server:
        for threads in (1, 4):
            case.assert_counts(server, threads)


def varied_requests(case, seed):
    choose = random.Random(seed)
    extras = [
        {"temperature": 0.4},
        {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "n": 3},
        {"repetition_penalty": 1.05, "frequency_penalty": 0.1, "presence_penalty": 0.1},
        {"logprobs": 2},
        {"logprobs": 1, "echo": True},
        {"logit_bias": {"87": 1, "170": -2}},
        {"ignore_eos": False, "min_tokens": 6, "stop_token_ids": list(range(100, 140))},
        {"stop": ["e", "ab"]},
        {"bad_words": ["a", "the"]},
        {"allowed_token_ids": list(range(40, 320))},
        {"ignore_eos": False, "structured_outputs": {"regex": "[^x]{30,60}"}},
    ]
    return [
        {"prompt": choose.choice(case.requests)["prompt"], "max_tokens": choose.choice([7, 40, 150]), "seed": n}
        | {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        | extra
        | (choose.choice(extras[:3]) if n >= len(extras) else {})
        for n, extra in enumerate(extras * 2)
    ]


def replies(server, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return [
            choice
            for reply in pool.map(lambda body: server.json("/v1/completions", body), requests)
            for choice in reply["choices"]
        ]


def assert_same(found, wanted):
    for ours, plain in zip(found, wanted, strict=True):
        assert (ours["text"], ours["token_ids"], ours["finish_reason"]) == (
            plain["text"],
            plain["token_ids"],
            plain["finish_reason"],
        )
        if plain["logprobs"]:
            assert ours["logprobs"]["token_logprobs"][1:] == pytest.approx(
                plain["logprobs"]["token_logprobs"][1:], abs=1e-3
            )


def smallest_cache(folder, *flags):
    """For one sequence that fills the context."""
    report = check(folder, "--dtype", "float32", "--max-num-seqs", "1", *flags)
    return str(report["memory"]["ranks"][0]["cache_bytes"])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_a_seed_gives_the_same_tokens_whatever_the_request_asks(name, device):
    case = Case(name)
    requests = varied_requests(case, CASES.index(name))
    with Server(case.target, "--device", device) as server:
        plain = replies(server, requests)
    cramped = ["--max-model-len", "224", "--max-num-batched-tokens", "48"]
    cramped += ["--kv-cache-memory-bytes", smallest_cache(case.target, *cramped, *drafting(case.config))]
    ranks = ["-tp", "2", "--device", "cpu" if device == "cpu" else f"{device}:0,0"]
    for flags, adaptive in ((cramped, False), (ranks, False), ([], True)):
        with case.serve("--device", device, *flags, enable_adaptive_verification=adaptive) as server:
            assert_same(replies(server, requests), plain)
            assert adaptive or counts(server)[1] > 0
            assert flags is not cramped or server.metric("num_preemptions_total") > 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", ["plain-gemma3", "plain-deepseek-v3", "plain-qwen3-moe"])
def test_a_model_that_drafts_for_itself_is_right_even_under_tools_and_budgets(model, device):
    folder, flags = CHECKPOINTS / model, ["--device", device, "--reasoning-parser", "deepseek_r1"]
    tool = {"name": "f", "parameters": {"type": "object", "properties": {"x": {"enum": [1, 22]}}, "required": ["x"]}}
    fields = {"tools": [{"type": "function", "function": tool}], "tool_choice": "required", "max_tokens": 60}

    def answers(server):
        budgeted = server.complete("<think>", thinking_token_budget=9, max_tokens=40, ignore_eos=True).choices[0].text
        assert "</think>" in budgeted
        call = server.chat(**fields, thinking_token_budget=3, return_token_ids=True).choices[0].token_ids
        return budgeted, call

    with Server(folder, *flags) as server:
        plain = answers(server)
    with Server(
        folder, *flags, *drafting(FIXED | {"method": "draft_model", "model": str(folder), "num_speculative_tokens": 3})
    ) as server:
        server.tokens(max_tokens=41)
        assert counts(server) == (10, 30)
        assert answers(server) == plain
        assert counts(server)[1] > 30


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", ["plain-deepseek-v3", "plain-glm4-moe"])
def test_an_mtp_layer_after_the_last(copy, model, device):
    """It repeats the only layer and ignores the state, so it drafts as the model would without the first token."""
    checkpoint = copy(model).drop(r"layers\.[02]\.").rename(r"layers\.1\.", "layers.0.")
    checkpoint.config |= {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_nextn_predict_layers": 1}
    tensors, hidden = checkpoint.tensors, checkpoint.config["hidden_size"]
    table = tensors["model.embed_tokens.weight"]
    signs = [math.copysign(1, value) for value in table.values()]
    tensors["model.embed_tokens.weight"] = Tensor.of("BF16", table.shape, signs)
    tensors |= {name.replace("layers.0.", "layers.1."): tensors[name] for name in checkpoint.named(r"layers\.0\.")}
    ones = Tensor.of("BF16", [hidden], [1] * hidden)
    first_half = [float(row == col) for row in range(hidden) for col in range(2 * hidden)]
    own = {
        "enorm": ones,
        "hnorm": ones,
        "shared_head.norm": tensors["model.norm.weight"],
        "eh_proj": Tensor.of("BF16", [hidden, 2 * hidden], first_half),
    }
    tensors |= {f"model.layers.1.{name}.weight": tensor for name, tensor in own.items()}
    folder, prompt = checkpoint.save(), list(range(5, 35))

    with Server(folder, "--device", device) as server:
        reply = server.tokens(prompt, max_tokens=90)
        steps, accepted, known = 0, 0, 1
        while known < len(reply) - 1:
            drafts = server.tokens(prompt[1:] + reply[:known], max_tokens=min(3, len(reply) - known - 1))
            run = next((n for n, draft in enumerate(drafts) if draft != reply[known + n]), len(drafts))
            steps, accepted, known = steps + 1, accepted + run, known + run + 1
    assert accepted > steps
    config = FIXED | {"model": str(folder), "num_speculative_tokens": 3}
    with Server(folder, "--device", device, *drafting(config)) as server:
        assert server.tokens(prompt, max_tokens=90) == reply
        assert counts(server) == (steps, accepted)


def test_eagle3_in_the_layout_of_speculators(tmp_path):
    case = Case("llama-eagle3")
    layer = json.loads((DRAFTERS / "llama-eagle3" / "config.json").read_text())
    own = {key: layer.pop(key) for key in ("draft_vocab_size", "eagle_aux_hidden_state_layer_ids")}
    proposals = {"proposal_methods": [{"speculative_tokens": 3}], "verifier": {"name_or_path": "some/llama"}}
    own |= {"speculators_model_type": "eagle3", "transformer_layer_config": layer, "speculators_config": proposals}
    header, data = read_header(DRAFTERS / "llama-eagle3" / "model.safetensors")
    write_header(
        tmp_path / "model.safetensors",
        {name.replace("midlayer.", "layers.0."): entry for name, entry in header.items()},
        data,
    )
    (tmp_path / "config.json").write_text(json.dumps(own | {"norm_before_residual": False}))
    flags = drafting(FIXED | {"model": str(tmp_path)})
    with Server(case.target, *flags) as server:
        case.assert_counts(server)
    (tmp_path / "config.json").write_text(json.dumps(own))
    with Server(case.target, *flags) as server:
        assert case.ask_all(server)[1] < case.accepted
    assert "a drafter for some/llama" in messages(check(tmp_path)["problems"])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [name for name in CASES if name != "llama-ngram"])
def test_a_drafter_that_is_quantized_at_load_is_smaller_and_nearly_as_good(name, device):
    case = Case(name)
    plans = [
        check(case.target, *drafting(case.config | {"quantization": bits, "draft_lm_head_quantization": "none"}))
        for bits in (None, "int4")
    ]
    assert plans[1]["memory"]["ranks"][0]["weight_bytes"] < plans[0]["memory"]["ranks"][0]["weight_bytes"]
    for quantization, share in (("int8", 0.9), ("int4", 0.5)):
        with case.serve("--device", device, quantization=quantization) as server:
            assert case.ask_all(server)[1] > share * case.accepted


def test_suffix_drafts_from_earlier_replies_with_the_same_salt():
    with Server(TINY, *drafting(FIXED | {"method": "suffix"})) as server:
        gains = []
        for salt in ("a", "a", "b"):
            before = counts(server)[1]
            server.tokens(max_tokens=80, temperature=9, seed=1, cache_salt=salt)
            gains.append(counts(server)[1] - before)
    assert gains[1] > 60
    assert gains[2] == gains[0] < 20


def test_drafts_follow_the_table_of_batch_sizes():
    with Case("llama-eagle3").serve(num_speculative_tokens_per_batch_size=[[1, 1, 2], [2, 99, 0]]) as server:
        server.tokens(max_tokens=30)
        assert [
            server.metric("spec_decode_num_verified_tokens_per_pos_total", f'position="{n}"') > 0 for n in range(3)
        ] == [True, True, False]


def test_a_recurrent_model_has_room_for_the_drafts_of_every_stream():
    synthetic = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 4}
    with Case("qwen3_5-mtp").serve("--max-num-batched-tokens", "2048", **synthetic) as server:
        server.complete([[1, 5 + n] for n in range(64)], max_tokens=201, ignore_eos=True)
        assert counts(server) == (64 * 50, 64 * 150)


def test_a_drafter_that_never_helps_is_reported():
    with Server(TINY, *drafting({"model": str(CHECKPOINTS / "plain-qwen3")})) as server:
        server.tokens(max_tokens=100, temperature=2, seed=0)
        assert server.log().count("trained for another model") == 1


@pytest.mark.parametrize(
    ("model", "config", "fragment"),
    [
        ("plain-llama", {"model": DRAFTERS / "gemma4-assistant"}, "assistant for Gemma 4, and this is a llama"),
        ("plain-gemma4-moe", {"model": DRAFTERS / "gemma4-assistant"}, "hidden size is 128"),
        ("plain-qwen3", {"model": DRAFTERS / "laguna-dflash"}, "number of layers is 3"),
        ("seed-laguna-int4-int8-experts", {"model": DRAFTERS / "llama-eagle3"}, "hidden size is 64"),
        ("plain-llama", {"method": "dflash", "model": DRAFTERS / "llama-eagle3"}, "describes eagle3"),
        ("plain-llama", {"model": CHECKPOINTS / "plain-qwen3_5-moe-text"}, "without recurrent layers"),
        ("plain-llama", {"method": "mtp"}, "no MTP layers in a llama model"),
        ("plain-glm4-moe", {"method": "mtp"}, "has no MTP layer"),
        (
            "plain-qwen3_5-moe-text",
            {"method": "qwen3_5_mtp", "model": DRAFTERS / "qwen3_5-mtp"},
            "number of layers is 3",
        ),
        ("../drafters/laguna-dflash", {}, "this is a drafter (dflash)"),
    ],
)
def test_a_wrong_pairing_is_refused_by_name(model, config, fragment):
    flags = drafting({key: str(value) for key, value in config.items()})
    assert fragment in messages(check(CHECKPOINTS / model, *flags)["problems"])
    served = nibble("serve", CHECKPOINTS / model, "--port", "0", "--device", "cpu", *flags)
    assert served.returncode == 1
    assert fragment in served.stderr


def test_an_export_that_dropped_its_mtp_layer_is_told_apart_and_can_borrow_the_originals(tmp_path):
    case = Case("qwen3_5-mtp")
    folder = shutil.copytree(case.target, tmp_path / "export")
    header, data = read_header(folder / "model.safetensors")
    header.pop("__metadata__", None)
    kept = {
        name: Tensor(entry["dtype"], entry["shape"], data[slice(*entry["data_offsets"])])
        for name, entry in header.items()
        if "mtp" not in name
    }
    write_tensors(folder / "model.safetensors", kept)
    assert "the export dropped the weights" in messages(check(folder, "--spec-method", "mtp")["problems"])
    with Server(folder, *drafting(case.config | {"model": str(case.target)})) as server:
        case.assert_counts(server)


def test_check_plans_the_drafter_and_bench_counts_its_tokens():
    case = Case("laguna-dflash")
    report = check(case.target, "--spec-model", case.config["model"])
    assert report["speculation"] == "dflash, up to 15 drafts a step"
    assert report["memory"]["ranks"][0]["weight_bytes"] > check(case.target)["memory"]["ranks"][0]["weight_bytes"]
    synthetic = case.config | {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3}
    timed = nibble(
        "bench",
        case.target,
        "--device",
        "cpu",
        "--json",
        "--prompt-tokens",
        "0",
        "--batch",
        "1,3",
        *drafting(synthetic),
    )
    assert [row["tokens_per_step"] for row in json.loads(timed.stdout)["decode"]] == pytest.approx([3, 3])
