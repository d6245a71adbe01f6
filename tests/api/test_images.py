"""Towers against their references, and images through each API."""

import base64
import json
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from pictures import GEMMA3, GEMMA4, IMAGES, QWEN, SEEING, TALL, WIDE, data_url, logprobs, question, refusal, saved
from PIL import Image
from serving import DEVICES, DEVICES_FOR_TWO_RANKS, NIBBLE, Server


def errors_of(server, case, tolerance):
    """As far as no near tie could have changed the reply."""
    messages = json.loads(
        json.dumps(case["messages"]),
        object_hook=lambda node: {"url": data_url(IMAGES / node["url"])} if "url" in node else node,
    )
    assert server.json("/tokenize", {"messages": messages})["count"] == case["prompt_tokens"], case["name"]
    ties = (n + 1 for n, margin in enumerate(case["greedy_margins"]) if margin < 4 * tolerance)
    got = logprobs(server, messages, next(ties, len(case["greedy"])))
    return [abs(one - other) for one, other in zip(got, case["greedy_logprobs"], strict=False)]


def compare(folder, *flags, exact=True):
    """All at once, and then again from the prefix cache."""
    expected = json.loads((folder / "expected.json").read_text())
    tolerance = expected["exact_tolerance" if exact else "fast_tolerance"]
    with Server(folder, "--max-model-len", "320", *flags) as server, ThreadPoolExecutor(8) as pool:
        for _ in range(2):
            cases = pool.map(lambda case: errors_of(server, case, tolerance), expected["cases"])
            errors = [error for case in cases for error in case]
            assert (max if exact else statistics.median)(errors) <= tolerance


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("folder", SEEING, ids=lambda folder: folder.name)
class TestAnswers:
    def test_exact_in_chunks_that_would_split_images(self, folder, device):
        compare(folder, "--device", device, "--max-num-batched-tokens", "23", "--max-num-seqs", "3")

    def test_fast(self, folder, device):
        compare(folder, "--device", device, "--dtype", "auto", exact=False)


@pytest.mark.parametrize("device", DEVICES_FOR_TWO_RANKS)
@pytest.mark.parametrize("folder", [GEMMA4, QWEN], ids=lambda folder: folder.name)
def test_two_ranks_with_drafts_and_a_small_cache(folder, device):
    drafts = ["--spec-model", str(IMAGES / "gemma4-e-style")] if folder == GEMMA4 else ["--spec-method", "ngram"]
    compare(folder, "--device", device, "-tp", "2", "--max-num-seqs", "3", "--kv-cache-memory-bytes", "900k", *drafts)


@pytest.fixture(scope="module")
def seer():
    with Server(GEMMA4, "--enable-prompt-tokens-details", "--limit-mm-per-prompt", '{"image": 2}') as running:
        yield running


def test_the_caches_know_which_image_they_hold(seer):
    first, second = (saved(Image.new("RGB", (30, 30), colour)) for colour in ("red", "blue"))

    def ask(image, opening="a", **fields):
        messages = [{"role": "system", "content": opening}, *question(image)]
        cached = seer.chat(messages, max_tokens=1, **fields).usage.prompt_tokens_details.cached_tokens
        return cached, seer.metric("encoded_images_total")

    _, encoded = ask(first)
    assert ask(first) == (96, encoded)
    assert ask(second) == (16, encoded + 1)  # the page before the image
    assert ask(first, "b") == (0, encoded + 1)
    assert ask(first, cache_salt="another") == (0, encoded + 2)


def test_every_api_shows_the_same_image(seer):
    reply = seer.chat(question(WIDE), max_tokens=6, n=2)
    text = reply.choices[0].message.content
    assert (
        reply.choices[1].message.content == text != seer.chat(question(TALL), max_tokens=6).choices[0].message.content
    )

    untyped = question(WIDE)
    del untyped[0]["content"][0]["type"]
    assert seer.chat(untyped, max_tokens=6).choices[0].message.content == text

    parts = [{"type": "input_image", "image_url": data_url(WIDE)}, {"type": "input_text", "text": "the next"}]
    response = seer.client.responses.create(
        model="m", input=[{"role": "user", "content": parts}], max_output_tokens=6, temperature=0
    )
    assert (response.output_text, response.usage.input_tokens) == (text, reply.usage.prompt_tokens)
    later = seer.client.responses.create(model="m", input="and", previous_response_id=response.id, max_output_tokens=1)
    assert later.usage.input_tokens > reply.usage.prompt_tokens

    inline = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(WIDE.read_bytes()).decode()}
    for source in (inline, {"type": "url", "url": data_url(WIDE)}):
        content = [{"type": "image", "source": source}, {"type": "text", "text": "the next"}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 6, "temperature": 0}
        assert seer.json("/v1/messages", body)["content"][0]["text"] == text

    command = [NIBBLE, "run", GEMMA4, "the next", "--image", WIDE, "--max-tokens", "6", "--temperature", "0"]
    command += ["--device", "cpu", "--dtype", "float32"]
    assert subprocess.check_output(command, stdin=subprocess.DEVNULL, timeout=60).decode() == text + "\n"
    assert seer.json("/v1/models")["data"][0]["input_modalities"] == ["text", "image"]


def test_a_tools_result_may_be_an_image(seer):
    def ask(image):
        shot = {"type": "image", "source": {"type": "url", "url": data_url(image)}}
        messages = [
            {"role": "user", "content": "read"},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [shot]}]},
        ]
        return seer.json("/v1/messages", {"messages": messages, "max_tokens": 6, "temperature": 0})["content"]

    assert ask(WIDE) != ask(TALL)


def test_refusals_say_why(seer):
    assert "has 3 images, and --limit-mm-per-prompt allows 2" in refusal(seer, question(WIDE, WIDE, WIDE))
    assert "1 image, but its prompt has 2 of <|image|>" in refusal(seer, question(WIDE, text="<|image|>"))
    assert "image 2 (messages[0].content[1]) cannot be used" in refusal(seer, question(WIDE, b"text"))
    assert "no URL" in refusal(seer, [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}])
    assert "truncated" in refusal(seer, question(WIDE), truncate_prompt_tokens=20)
    assert "--mm-processor-kwargs" in refusal(seer, question(WIDE), mm_processor_kwargs={"max_soft_tokens": 140})
    assert "log-probabilities" in refusal(seer, question(WIDE), prompt_logprobs=1)


def test_a_template_of_strings_gets_the_placeholder_in_the_text():
    template = "{% for m in messages %}{{ m.role + ': ' + m.content }}{% endfor %}"
    with Server(GEMMA3, "--chat-template", template, "--max-model-len", "100") as server:
        tokens = server.json("/tokenize", {"messages": question(WIDE), "return_token_strs": True})["token_strs"]
        assert tokens.count("<image_soft_token>") == 36
        assert "maximum context length is 100" in refusal(server, question(WIDE, WIDE, WIDE))
        assert "must not hold <image_soft_token>" in refusal(server, question(WIDE, text="<image_soft_token>"))


def test_the_user_chooses_a_size():
    with Server(QWEN, "--mm-processor-kwargs", '{"max_pixels": 1024, "min_pixels": 64}') as server:
        square = saved(Image.new("RGB", (100, 100)))
        tokens = server.json("/tokenize", {"messages": question(square), "return_token_strs": True})["token_strs"]
        assert tokens.count("<|image_pad|>") == 16
        assert "200 times as long" in refusal(server, question(saved(Image.new("RGB", (402, 2)))))
