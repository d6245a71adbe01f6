import json
import shutil
import subprocess
from collections import Counter

import openai
import pytest
from serving import NIBBLE, TINY, Server

CASE = json.loads((TINY / "expected.json").read_text())["cases"][0]
PROMPT, GREEDY = CASE["prompt"], CASE["greedy"]
LETTERS = list(range(68, 94))  # a to z


def test_echo_gives_the_reference_log_probabilities(server):
    reply = server.complete(PROMPT, max_tokens=len(GREEDY), echo=True, logprobs=2, ignore_eos=True)
    logprobs = reply.choices[0].logprobs
    assert logprobs.token_logprobs[0] is None and logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[1:] == pytest.approx(CASE["prompt_logprobs"] + CASE["greedy_logprobs"], abs=0.005)
    assert logprobs.text_offset == [len("".join(logprobs.tokens[:i])) for i in range(len(logprobs.tokens))]
    assert all(token in top for token, top in zip(logprobs.tokens[1:], logprobs.top_logprobs[1:], strict=True))
    assert (reply.object, reply.id[:5], reply.choices[0].finish_reason) == ("text_completion", "cmpl-", "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(PROMPT), len(GREEDY))


def test_a_prompt_can_be_scored_alone(server):
    assert server.complete("Hi é", max_tokens=0, echo=True).choices[0].text == "Hi é"
    first, *rest = server.complete(PROMPT, max_tokens=1, prompt_logprobs=2).choices[0].prompt_logprobs
    assert first is None
    for token, expected, position in zip(PROMPT[1:], CASE["prompt_logprobs"], rest, strict=True):
        assert position[str(token)]["logprob"] == pytest.approx(expected, abs=0.005)
        assert {entry["rank"] for entry in position.values()} == {1, 2, position[str(token)]["rank"]}


def test_a_stream_adds_up_to_the_whole(server):
    fields = {"max_tokens": 60, "ignore_eos": True, "echo": True, "logprobs": 1}
    whole = server.complete(**fields)
    *chunks, last = server.complete(stream=True, stream_options={"include_usage": True}, **fields)
    assert "".join(c.choices[0].text for c in chunks) == whole.choices[0].text
    assert [x for c in chunks for x in c.choices[0].logprobs.text_offset] == whole.choices[0].logprobs.text_offset
    assert [c.choices[0].finish_reason for c in chunks] == [None] * 59 + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_several_prompts_and_samples_are_numbered_in_order(server):
    reply = server.complete(["one", "other"], n=2, max_tokens=5, ignore_eos=True, return_token_ids=True)
    alone = [server.tokens(prompt, max_tokens=5) for prompt in ["one", "one", "other", "other"]]
    assert [(c.index, c.token_ids) for c in reply.choices] == list(enumerate(alone))
    assert reply.usage.prompt_tokens == sum(len(c.prompt_token_ids) for c in reply.choices[::2])
    assert reply.usage.completion_tokens == 20


def test_a_seed_repeats_and_samples_differ(server):
    def sample(seed):
        reply = server.complete(temperature=5, seed=seed, n=2, ignore_eos=True, return_token_ids=True)
        return [choice.token_ids for choice in reply.choices]

    assert sample(1) == sample(1) != sample(9)
    assert sample(1)[0] != sample(1)[1]


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_narrow_sampling_is_greedy(server, narrowing):
    assert server.tokens(PROMPT, max_tokens=len(GREEDY), temperature=5, **narrowing) == GREEDY


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 0.5)])
def test_penalties_count_the_output(server, presence, frequency):
    fields = {"logprobs": 20, "return_tokens_as_token_ids": True, "ignore_eos": True}
    reply = server.complete([[t] for t in LETTERS], presence_penalty=presence, frequency_penalty=frequency, **fields)
    changed = 0
    for choice in reply.choices:
        counts = Counter()
        for token, top in zip(choice.logprobs.tokens, choice.logprobs.top_logprobs, strict=True):
            penalized = {t: top[t] - presence * (counts[t] > 0) - frequency * counts[t] for t in top}
            assert token == max(penalized, key=penalized.get)
            changed += token != max(top, key=top.get)
            counts[token] += 1
    assert changed


def test_the_repetition_penalty_covers_the_prompt(server):
    favourite = server.tokens()[-1]
    prompt = [*server.json("/tokenize", {"prompt": "Hello"})["tokens"], favourite]
    assert server.tokens(prompt, max_tokens=1) == [favourite]
    assert favourite not in server.tokens(prompt, repetition_penalty=1000)


def test_ways_to_stop(server):
    ended = server.complete(logit_bias={"2": 100}).choices[0]
    assert (ended.text, ended.finish_reason, ended.stop_reason) == ("", "stop", None)
    assert server.complete(logit_bias={"2": 100}, min_tokens=5).usage.completion_tokens == 6
    assert server.tokens(logit_bias={"2": 100}, max_tokens=3) == [2, 2, 2]

    by_id = server.complete(logit_bias={"68": 100}, stop_token_ids=[68]).choices[0]
    assert (by_id.text, by_id.stop_reason) == ("", 68)
    by_text = server.complete(logit_bias={"68": 100}, stop=["aaa"], include_stop_str_in_output=True).choices[0]
    assert (by_text.text, by_text.finish_reason, by_text.stop_reason) == ("aaa", "stop", "aaa")


def test_tokens_can_be_restricted(server):
    assert set(server.tokens(allowed_token_ids=LETTERS, temperature=5)) <= set(LETTERS)
    assert server.tokens(allowed_token_ids=[68, 69], logit_bias={"68": 100}, bad_words=["a"], max_tokens=2) == [69, 69]


def test_special_tokens_are_skipped_unless_asked_for(server):
    fields = {"logit_bias": {"3": 100}, "max_tokens": 1}
    assert server.complete(**fields).choices[0].text == ""
    assert server.complete(skip_special_tokens=False, **fields).choices[0].text == "<turn>"


def test_a_prompt_can_be_truncated(server):
    def kept(**fields):
        return server.complete([5, 6, 7], return_token_ids=True, **fields).choices[0].prompt_token_ids

    assert kept(truncate_prompt_tokens=2) == [6, 7]
    assert kept(truncate_prompt_tokens=2, truncation_side="right") == [5, 6]
    assert kept(truncate_prompt_tokens=-1, max_tokens=255) == [7]


def test_chat_is_a_completion_of_the_rendered_prompt(server):
    fields = {"max_tokens": 20, "ignore_eos": True, "return_token_ids": True}
    plain = server.complete("<s><turn>user\nHello</s><turn>assistant\n", **fields).choices[0]
    reply = server.chat(logprobs=True, top_logprobs=3, **fields)
    assert (reply.prompt_token_ids, reply.choices[0].message.content) == (plain.prompt_token_ids, plain.text)
    entries = reply.choices[0].logprobs.content
    assert all(len(e.top_logprobs) == 3 and e.top_logprobs[0].logprob == e.logprob for e in entries)
    assert (
        bytes(b for e in entries for b in e.bytes).decode(errors="replace")
        == server.json("/detokenize", {"tokens": plain.token_ids})["prompt"]
    )

    options = {"include_usage": True, "continuous_usage_stats": True}
    first, *chunks, last = server.chat(stream=True, stream_options=options, **fields)
    assert (first.object, first.choices[0].delta.role) == ("chat.completion.chunk", "assistant")
    assert "".join(c.choices[0].delta.content for c in chunks) == plain.text
    assert [c.usage.completion_tokens for c in [*chunks, last]] == [*range(1, 21), 20]


def test_chat_may_fill_the_context(server):
    assert server.chat(ignore_eos=True).usage.total_tokens == 256
    assert server.chat(ignore_eos=True, max_tokens=9, max_completion_tokens=3).usage.completion_tokens == 3


def test_the_checkpoint_sets_the_defaults(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "eos_token_id": [2, GREEDY[1]]}))
    with Server(folder) as server:
        tokens = server.tokens(PROMPT, temperature=5, ignore_eos=False)
    assert tokens == GREEDY[: GREEDY.index(GREEDY[1]) + 1]


def with_generation_config(tmp_path, generation, model=None):
    folder = shutil.copytree(TINY, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(json.loads((TINY / "config.json").read_text()) | (model or {})))
    (folder / "generation_config.json").unlink(missing_ok=True)
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


BANNED = {"logit_bias": {GREEDY[0]: -100}}


@pytest.mark.parametrize(
    ("generation", "model", "fields"),
    [
        ({"suppress_tokens": [GREEDY[0], 9999]}, None, BANNED),
        ({"bad_words_ids": [[GREEDY[0]]]}, None, BANNED),
        ({"sequence_bias": [[[GREEDY[0]], -100.0]]}, None, BANNED),
        ({"presence_penalty": -2}, None, {"presence_penalty": -2}),
        ({"frequency_penalty": -2}, None, {"frequency_penalty": -2}),
        ({"do_sample": False, "temperature": 5}, None, {"temperature": 0, "seed": 1}),
        ({"eos_token_id": GREEDY[1], "min_new_tokens": 99}, None, {"stop_token_ids": [GREEDY[1]], "min_tokens": 16}),
        (None, {"suppress_tokens": [GREEDY[0]], "do_sample": False}, BANNED),
        ({"bos_token_id": 1}, {"eos_token_id": GREEDY[1]}, {"stop_token_ids": [GREEDY[1]]}),
        ({"eos_token_id": 2}, {"eos_token_id": GREEDY[1], "suppress_tokens": [GREEDY[0]]}, {}),
    ],
)
def test_the_generation_config_acts_as_a_request_would(server, tmp_path, generation, model, fields):
    wanted = server.tokens(PROMPT, ignore_eos=False, **fields)
    with Server(with_generation_config(tmp_path, generation, model)) as configured:
        assert configured.tokens(PROMPT, ignore_eos=False, temperature=None if "seed" in fields else 0) == wanted


def test_the_generation_config_bans_by_place_and_stops_at_strings(server, tmp_path):
    second = server.tokens(PROMPT, max_tokens=2, **BANNED)
    generation = {"begin_suppress_tokens": [GREEDY[0]], "bad_words_ids": [second], "stop_strings": ["b"]}
    with Server(with_generation_config(tmp_path, generation)) as configured:
        tokens = configured.tokens(PROMPT, max_tokens=2)
        assert tokens[0] == second[0] and tokens[1] != second[1]
        assert configured.tokens(PROMPT, max_tokens=2, logit_bias={GREEDY[0]: 100})[1] == GREEDY[0]
        assert configured.complete(guided_choice=["abc"]).choices[0].text == "a"
        assert configured.complete(guided_choice=["abc"], stop="c").choices[0].text == "ab"


def test_what_is_not_applied_of_the_generation_config_is_named(tmp_path):
    generation = {"num_beams": 4, "no_repeat_ngram_size": 3, "typical_p": 1.0, "token_healing": False}
    folder = with_generation_config(tmp_path, generation)
    flags = ["--override-generation-config", '{"num_beams": 1}']
    report = subprocess.run([NIBBLE, "check", folder, *flags], capture_output=True, text=True, check=True).stdout
    with Server(folder, *flags) as server:
        for text in [report, server.log()]:
            assert [key for key in generation if key in text] == ["no_repeat_ngram_size"]


def test_tokenize_and_detokenize(server):
    reply = server.json("/tokenize", {"prompt": "1é</s>", "return_token_strs": True})
    assert (reply["count"], reply["max_model_len"], reply["token_strs"]) == (4, 256, ["1", "Ã", "©", "</s>"])
    assert server.json("/detokenize", {"tokens": reply["tokens"]}) == {"prompt": "1é</s>"}
    begun = {"messages": [{"role": "assistant", "content": "It"}], "continue_final_message": True}
    assert server.json("/detokenize", server.json("/tokenize", begun)) == {"prompt": "<s><turn>assistant\nIt"}


def test_the_routes_that_report(server):
    (model,) = server.client.models.list()
    assert (model.id, model.max_model_len, model.root) == ("m", 256, str(TINY))
    assert [server.request(path).status for path in ["/health", "/ping", "/nowhere"]] == [200, 200, 404]
    assert server.json("/load") == {"server_load": 0}
    assert server.json("/version")["version"].count(".") == 2


def test_metrics_count_the_work(server):
    expected = {
        "prompt_tokens_total": 3,
        "generation_tokens_total": 5,
        "request_success_total": 1,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 4,
        "request_generation_tokens_sum": 5,
        "iteration_tokens_total_sum": 3 + 4,
        "cache_config_info": 0,
    }
    before = {name: server.metric(name) for name in expected}
    server.tokens([5, 6, 7], max_tokens=5)
    assert {name: server.metric(name) - before[name] for name in expected} == expected
    assert server.metric("request_success_total", 'finished_reason="length".*model_name="m"') >= 1


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"prompt": "7" * 300}, "prompt", "maximum context length is 256 tokens"),
        ({"prompt": "7" * 100_000}, "prompt", "maximum context length is 256 tokens"),
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": None}, "prompt", "missing"),
        ({"prompt": [320]}, "prompt", "0 to 319"),
        ({"max_tokens": 0}, "max_tokens", "from 1"),
        ({"temperature": "warm"}, "temperature", "a number"),
        ({"top_p": 0}, "top_p", "above 0"),
        ({"n": 1000}, "n", "128"),
        ({"logprobs": 21}, "logprobs", "--max-logprobs"),
        ({"logit_bias": {"x": 1}}, "logit_bias", "'x'"),
        ({"min_tokens": 17}, "min_tokens", "at most 16"),
        ({"stop": [1]}, "stop", "strings"),
        ({"stream_options": {"include_usage": True}}, "stream_options", "'stream'"),
        ({"priority": 1}, "priority", "--scheduling-policy priority"),
        ({"suffix": "end"}, "suffix", "not supported"),
        ({"best_of": 3, "n": 2}, "best_of", "above 'n'"),
        ({"logprob_token_ids": [5]}, "logprob_token_ids", "not supported"),
        ({"repetition_detection": {"max_pattern_size": 4}}, "repetition_detection", "not supported"),
        ({"watermarking": True}, "watermarking", "not supported"),
        ({"max_completion_tokens": 0}, "max_completion_tokens", "from 1"),
    ],
)
def test_a_bad_field_is_named(server, fields, param, words):
    with pytest.raises(openai.BadRequestError) as caught:
        server.complete(**fields)
    assert words in caught.value.body.pop("message")
    assert caught.value.body == {"type": "BadRequestError", "param": param, "code": 400}


def test_other_refusals(server):
    with pytest.raises(openai.NotFoundError, match="`other` does not exist"):
        server.complete(model="other")
    for part in [{"type": "image_url", "image_url": {"url": "data:,"}}, {"type": "input_audio", "input_audio": {}}]:
        with pytest.raises(openai.BadRequestError, match="text only"):
            server.chat([{"role": "user", "content": [{"type": "text", "text": "Look"}, part]}])
    with pytest.raises(openai.BadRequestError, match="--trust-request-chat-template"):
        server.chat(chat_template="{{ 1 }}")
    assert server.json("/v1/completions", b"{")["error"]["type"] == "Bad Request"


def test_no_field_of_any_type_causes_an_internal_error(server):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    tag = {"structures": [{"begin": "ab", "schema": {}, "end": "c"}], "triggers": ["a"]}
    messages = [
        {"role": "assistant", "content": [{"type": "text", "text": "a"}], "reasoning": "b", "tool_calls": [call]}
    ]
    chat = {"messages": messages, "max_tokens": 1}
    names = """model n seed stop stop_token_ids logprobs prompt_logprobs echo logit_bias min_tokens
        allowed_token_ids truncate_prompt_tokens bad_words cache_salt request_id stream stream_options
        structured_outputs top_k priority"""
    bodies = [
        {"prompt": [[5], "a"], "max_tokens": 1} | dict.fromkeys(names.split()),
        chat | {"tools": [tool], "tool_choice": {"function": {"name": "f"}}, "thinking_token_budget": 0},
        chat
        | {"continue_final_message": True, "response_format": {"type": "json_schema", "json_schema": {"schema": {}}}},
        chat | {"structured_outputs": {"structural_tag": tag}, "chat_template_kwargs": {"k": 1}, "documents": [{}]},
    ]

    def variations(value):
        yield from [None, True, -1, 2**63, 0.5, "", "x", [], [[]], {}, {"type": 1}]
        if isinstance(value, dict):
            yield from (value | {key: other} for key in value for other in variations(value[key]))
        if isinstance(value, list):
            yield from ([other, *value[1:]] for other in variations(value[0]))

    for body in bodies:
        path = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
        assert server.request(path, body).status == 200
        for varied in variations(body):
            response = server.request(path, json.dumps(varied).encode())
            assert response.status in (200, 400, 404), (varied, response.text)
