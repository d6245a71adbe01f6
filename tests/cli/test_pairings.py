"""Images and adapters together, over stages, layers on the CPU, replicas and the prefix cache in host memory."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoints import check, messages
from pictures import GEMMA4, IMAGES, QWEN, logprobs, question, saved
from PIL import Image
from serving import DEVICES, DEVICES_FOR_TWO_RANKS, Server
from test_adapters import LOAD, UNLOAD, Adapter, adapt_and_merge, close_to
from test_mpi import launch
from test_mpi import pytestmark as needs_mpi
from test_stages import GPUS, layers_of

# They have the same tokens, so only their keys tell them apart.
PICTURES = {colour: saved(Image.new("RGB", (30, 30), colour)) for colour in ("red", "blue")}
CASES = list(itertools.product("mab", PICTURES))
FLAGS = ["--max-model-len", "160", "--enable-prompt-tokens-details"]
CHUNKED = ["--max-num-batched-tokens", "23", "--max-num-seqs", "4"]


def ask(server, case):
    """The tokens that were cached, and the reply's log-probabilities."""
    model, colour = case
    reply = server.chat(question(PICTURES[colour]), model=model, max_tokens=4, logprobs=True, ignore_eos=True)
    return reply.usage.prompt_tokens_details.cached_tokens, [step.logprob for step in reply.choices[0].logprobs.content]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Two adapters that change every layer of either base."""
    adapters = {name: Adapter(tmp_path_factory.mktemp("adapters") / name) for name in "ab"}
    for adapter, layer in itertools.product(adapters.values(), range(4)):
        adapter.add_random(f"model.language_model.layers.{layer}.mlp.up_proj", 128, 64)
        adapter.add_random(f"model.language_model.layers.{layer}.mlp.down_proj", 64, 128)
    return {name: adapter.save() for name, adapter in adapters.items()}


@pytest.fixture(scope="module")
def listed(folders):
    return ["--lora-modules", *(f"{name}={folder}" for name, folder in folders.items())]


@pytest.fixture(scope="module")
def expected(listed):
    """For each base and case, from one rank without a prefix cache."""
    answers = {}
    for base in (GEMMA4, QWEN):
        with Server(base, *listed, *FLAGS, "--no-enable-prefix-caching") as server:
            answers[base] = {case: ask(server, case)[1] for case in CASES}
        assert all(one != close_to(other) for one, other in itertools.combinations(answers[base].values(), 2))
    return answers


def assert_all_at_once(server, answers):
    with ThreadPoolExecutor(12) as pool:
        for case, (_, got) in zip(CASES * 2, pool.map(lambda case: ask(server, case), CASES * 2), strict=True):
            assert got == close_to(answers[case]), case


@pytest.mark.parametrize("device", DEVICES)
def test_an_adapter_sees_an_image_as_merged_weights_do(copy, tmp_path, device):
    base = IMAGES / "gemma4-e-style"
    merged, adapter, asked = copy(base), Adapter(tmp_path / "a"), question(PICTURES["red"])
    adapt_and_merge(merged, adapter)
    with Server(merged.save()) as server:
        wanted = close_to(logprobs(server, asked))
    with Server(base, "--lora-modules", f"a={adapter.save()}", "--device", device, *FLAGS) as server:
        assert logprobs(server, asked) != wanted
        assert logprobs(server, asked, model="a") == wanted


@pytest.mark.parametrize("device", DEVICES_FOR_TWO_RANKS)
@pytest.mark.parametrize(
    ("base", "ranks", "flags"), [(GEMMA4, 4, ["-pp", "2", "-tp", "2"]), (QWEN, 3, ["-pp", "3", "--spec-method=ngram"])]
)
def test_stages_with_fewer_slots_than_adapters(listed, expected, base, ranks, flags, device):
    device += "" if device == "cpu" else ",0" * (ranks - 2)
    with Server(base, *listed, "--max-loras", "1", *FLAGS, *CHUNKED, *flags, "--device", device) as server:
        assert_all_at_once(server, expected[base])


@needs_mpi
def test_stages_as_processes(listed, expected, tmp_path):
    job = launch(tmp_path, 2, [*listed, "--max-loras", "1", *FLAGS, "-pp", "2", "--threads", "1"], folder=GEMMA4)
    try:
        assert_all_at_once(job, expected[GEMMA4])
    finally:
        job.process.terminate()
        job.process.wait(30)


def test_stages_that_have_nothing_to_adapt(listed, expected, monkeypatch):
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "0,4,0")
    with Server(GEMMA4, *listed, *FLAGS, "-pp", "3") as server:
        assert_all_at_once(server, expected[GEMMA4])


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("gib", ["0.00001", "0.0001"], ids=["embedding", "layers"])
def test_layers_on_the_cpu(listed, expected, device, gib):
    flags = [*listed, *FLAGS, *CHUNKED, "--device", device, "--cpu-offload-gb", gib]
    assert (layers_of(check(GEMMA4, *flags))[0] == 0) == (gib == "0.00001")
    with Server(GEMMA4, *flags) as server:
        assert_all_at_once(server, expected[GEMMA4])


@pytest.mark.parametrize("device", DEVICES_FOR_TWO_RANKS)
@pytest.mark.parametrize("split", ["-tp", "-pp"])
def test_the_host_cache_knows_the_adapter_and_the_image(listed, expected, split, device):
    flags = ["--max-num-seqs", "1", "--kv-offloading-size", "0.05", split, "2", "--device", device]
    with Server(GEMMA4, *listed, *FLAGS, *flags) as server:
        for cached, case in itertools.product((0, 80), CASES):
            assert ask(server, case) == (cached, close_to(expected[GEMMA4][case]))
        assert server.metric("external_prefix_cache_hits_total") >= 3 * 64


@pytest.mark.parametrize("device", DEVICES_FOR_TWO_RANKS)
def test_replicas_are_chosen_by_adapter_and_image_and_take_loaded_adapters(folders, expected, monkeypatch, device):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    with Server(GEMMA4, "--enable-lora", *FLAGS, "--max-num-seqs", "16", "-dp", "2", "--device", device) as server:
        for name, folder in folders.items():
            assert server.request(LOAD, {"lora_name": name, "lora_path": str(folder)}).status == 200
        # Each is new, so the replicas take turns. Then each goes back to its own.
        for cached, cases in ((0, CASES), (80, CASES[::-1])):
            for case in cases:
                assert ask(server, case) == (cached, close_to(expected[GEMMA4][case]))
        assert [server.metric("request_success_total", f'engine="{n}"') for n in range(2)] == [6, 6]

        assert server.request(UNLOAD, {"lora_name": "a"}).status == 200
        assert server.request(LOAD, {"lora_name": "a", "lora_path": str(folders["b"])}).status == 200
        for colour in PICTURES:
            assert ask(server, ("a", colour)) == (0, close_to(expected[GEMMA4]["b", colour]))
        assert [server.metric("request_success_total", f'engine="{n}"') for n in range(2)] == [7, 7]


def test_the_last_stage_holds_the_tower_and_each_its_own_part_of_the_adapters(listed, monkeypatch):
    def weights(*flags):
        return [rank["weight_bytes"] for rank in check(GEMMA4, *flags)["memory"]["ranks"]]

    def added(bare, *flags):
        return [more - less for more, less in zip(weights(*flags), bare, strict=True)]

    text = "--language-model-only"
    (tower,), (slots,) = added(weights(text)), added(weights(text), text, *listed)
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "1,3")
    bare = weights(text, "-pp", "2")
    assert added(bare, "-pp", "2") == [0, tower]
    assert added(bare, "-pp", "2", text, *listed) == [slots // 4, 3 * slots // 4]


def test_a_gpu_that_must_offload_keeps_the_tower_unless_it_cannot(copy):
    model = copy(GEMMA4)
    for file in model.folder.glob("*.safetensors"):
        file.unlink()
    model.config.pop("quantization_config")
    model.config["text_config"] |= {"hidden_size": 4096, "intermediate_size": 65536}

    def plan(tower_width):
        model.config["vision_config"]["intermediate_size"] = tower_width
        (model.folder / "config.json").write_text(json.dumps(model.config))
        return check(model.folder, "--load-format", "dummy", "--device", "cuda", "--device-memory", "6500M")

    small, large, huge = plan(64), plan(2**20), plan(2**24)
    assert small["images"] and large["images"] and 0 < layers_of(small)[0] < layers_of(large)[0]
    assert huge["ok"] and layers_of(huge) == layers_of(small) and "tower does not fit" in messages(huge["notes"])
