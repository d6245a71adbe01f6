"""Responses and Messages, through their makers' own clients."""

import json
from itertools import islice
from urllib.request import Request

import agents
import anthropic
import openai
import pydantic
import pytest
from scripted import write_agent_model
from serving import NO_PROXY, TINY, Server

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
ANTHROPIC_WEATHER = {"name": "weather", "input_schema": CITY}
QUESTION = [{"role": "user", "content": "Rain?"}]
RULES = "Be brief. " * 250
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with Server(write_agent_model(tmp_path_factory.mktemp("agent"), "weather", {"city": "Zürich"})) as server:
        yield server


def claude(server, key="none"):
    return anthropic.Anthropic(
        base_url=server.url, api_key=key, max_retries=0, http_client=anthropic.DefaultHttpxClient(trust_env=False)
    )


def send_message(server, stream, **fields):
    client = claude(server).with_options(timeout=120)
    fields = {"model": "m", "max_tokens": 32000, "extra_body": {"temperature": 0}} | fields
    if not stream:
        return client.messages.create(**fields)
    with client.messages.stream(**fields) as events:
        return events.get_final_message()


def respond(server, stream, **fields):
    fields = {"model": "m", "temperature": 0} | fields
    if not stream:
        return server.client.responses.create(**fields)
    events = list(server.client.responses.create(stream=True, **fields))
    for event in events:
        type(event).model_validate(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for index, item in enumerate(response.output):
        deltas = "".join(
            event.delta for event in events if event.type.endswith(".delta") and event.output_index == index
        )
        assert deltas == (
            item.content[0].text if hasattr(item, "content") else getattr(item, "input", None) or item.arguments
        )
    return response


@pytest.mark.parametrize("stream", [False, True])
def test_a_task_through_messages(agent, stream):
    def system(turn):
        return [{"type": "text", "text": f"x-anthropic-billing-header: {turn}"}, {"type": "text", "text": RULES}]

    history = [*QUESTION, {"role": "system", "content": [{"type": "text", "text": "It is May."}]}]
    first = send_message(agent, stream, system=system(1), messages=history, tools=[ANTHROPIC_WEATHER])
    thinking, call = first.content
    assert (thinking.thinking, call.name, call.input, first.stop_reason) == (
        "Let me see.",
        "weather",
        {"city": "Zürich"},
        "tool_use",
    )
    assert thinking.signature

    history[1]["content"] = "It is May."
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Dry."}, IMAGE]}
    history += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
        {"role": "system", "content": "Hurry."},
    ]
    fields = {"system": system(2), "messages": history, "tools": [ANTHROPIC_WEATHER]}
    second = send_message(agent, stream, **fields)
    assert ([block.text for block in second.content], second.stop_reason) == (["All done."], "end_turn")
    prompt = claude(agent).messages.count_tokens(model="m", **fields).input_tokens
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == prompt
    assert second.usage.cache_read_input_tokens >= 0.9 * prompt


@pytest.mark.parametrize("stream", [False, True])
def test_why_a_message_stops(agent, stream):
    assert send_message(agent, stream, messages=QUESTION, max_tokens=2).stop_reason == "max_tokens"
    stopped = send_message(agent, stream, messages=QUESTION, stop_sequences=["weather"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "weather")


FILE = {"path": "a.py", "text": "".join(f'print("é {n}")\n' for n in range(20))}
WRITE = {"name": "write", "parameters": {"type": "object"}}


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    with Server(write_agent_model(tmp_path_factory.mktemp("writer"), "write", FILE)) as server:
        yield server


def write_through_chat(server, limit):
    fields = {"tools": [{"type": "function", "function": WRITE}], "max_tokens": limit}
    whole = server.chat(**fields).choices[0]
    choices = [chunk.choices[0] for chunk in server.chat(stream=True, **fields)]
    pieces = [call.function.arguments for choice in choices for call in choice.delta.tool_calls or []]
    assert "".join(pieces) == whole.message.tool_calls[0].function.arguments
    assert choices[-1].finish_reason == whole.finish_reason
    return pieces, whole.finish_reason


def write_through_responses(server, limit):
    fields = {"input": "Go", "tools": [{"type": "function"} | WRITE], "max_output_tokens": limit}
    whole, streamed = (respond(server, stream, **fields).output[-1] for stream in (False, True))
    assert (whole.arguments, whole.status) == (streamed.arguments, streamed.status)
    events = server.client.responses.create(model="m", stream=True, **fields)
    return [event.delta for event in events if event.type == "response.function_call_arguments.delta"], whole.status


def write_through_messages(server, limit):
    fields = {"messages": QUESTION, "tools": [{"name": "write", "input_schema": {}}], "max_tokens": limit}
    whole = send_message(server, False, **fields)
    with claude(server).messages.stream(model="m", **fields) as events:
        pieces = [event.partial_json for event in events if event.type == "input_json"]
        streamed = events.get_final_message()
    assert (whole.content[-1].input, whole.stop_reason) == (streamed.content[-1].input, streamed.stop_reason)
    return pieces, whole.stop_reason


@pytest.mark.parametrize(
    ("write", "ends"),
    [
        (write_through_chat, ("tool_calls", "length")),
        (write_through_responses, ("completed", "incomplete")),
        (write_through_messages, ("tool_use", "max_tokens")),
    ],
)
def test_arguments_stream_while_they_are_written(writer, write, ends):
    pieces, end = write(writer, 1000)
    cut, cut_end = write(writer, 35)
    assert (json.loads("".join(pieces)), end, cut_end) == (FILE, *ends)
    assert len(pieces) > len(cut) > 10
    assert "".join(pieces).startswith("".join(cut))


def test_a_custom_tools_input_streams_too(tmp_path):
    fields = {"input": "Go", "tools": [{"type": "custom", "name": "patch"}]}
    with Server(write_agent_model(tmp_path, "patch", {"input": FILE["text"]})) as server:
        events = server.client.responses.create(model="m", stream=True, **fields)
        pieces = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
        cut = respond(server, True, max_output_tokens=35, **fields).output[-1]
    assert "".join(pieces) == FILE["text"] and len(pieces) > 10
    assert cut.status == "incomplete" and cut.input.startswith("print") and FILE["text"].startswith(cut.input)


@pytest.mark.parametrize(("arguments", "text"), [({"n": 1, "input": "a"}, "a"), ({"patch": "a"}, '{"patch": "a"}')])
def test_a_custom_tool_that_is_called_with_other_arguments(tmp_path, arguments, text):
    with Server(write_agent_model(tmp_path, "patch", arguments)) as server:
        assert respond(server, True, input="Go", tools=[{"type": "custom", "name": "patch"}]).output[-1].input == text


def test_a_chats_next_turn_is_cached_despite_a_new_system_message(tmp_path):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    history = [{"role": "system", "content": "Help."}, {"role": "user", "content": RULES}]
    with Server(write_agent_model(tmp_path, "weather", {"city": "Oslo"}), "--enable-prompt-tokens-details") as server:
        first = server.chat(history, tools=tools).choices[0].message
        result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "Dry."}
        second = server.chat([*history, first, result, {"role": "system", "content": "Hurry."}], tools=tools)
    assert second.choices[0].message.content == "All done."
    assert second.usage.prompt_tokens_details.cached_tokens >= 0.9 * second.usage.prompt_tokens


def prompt_size(server, *messages, **fields):
    return claude(server).messages.count_tokens(model="m", messages=[*QUESTION, *messages], **fields).input_tokens


def test_blocks_that_hold_text_are_read_and_those_of_hosted_tools_are_skipped(agent):
    def size(role, *blocks):
        return prompt_size(agent, {"role": role, "content": list(blocks)})

    def result(block):
        return {"type": "tool_result", "tool_use_id": "a", "content": [block]}

    text = {"type": "text", "text": "Title\n\nplace\n\nWords."}
    for block in [
        {"type": "search_result", "title": "Title", "source": "place", "content": [{"type": "text", "text": "Words."}]},
        {"type": "document", "title": "Title", "source": {"type": "text", "data": "place\n\nWords."}},
        {"type": "document", "source": {"type": "content", "content": [text]}},
    ]:
        assert (size("user", block), size("user", result(block))) == (size("user", text), size("user", result(text)))
    hosted = [{"type": "server_tool_use", "id": "a", "name": "web_search"}, {"type": "web_search_tool_result"}]
    assert size("assistant", *hosted, text) == size("assistant", text)


def test_a_system_message_may_add_and_remove_tools(agent):
    def change(kind, tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    search = {"name": "search", "input_schema": {"type": "object"}}
    tools = [search, ANTHROPIC_WEATHER | {"defer_loading": True}]
    reference = {"type": "tool_reference", "name": "weather"}
    defined = change("tool_addition", {"type": "tool_definition", "definition": ANTHROPIC_WEATHER})
    added = prompt_size(agent, change("tool_addition", reference), tools=tools)
    assert added == prompt_size(agent, defined, tools=[search])
    assert added > prompt_size(agent, change("tool_removal", reference), tools=tools) > prompt_size(agent, tools=tools)


@pytest.mark.parametrize("others", [[], [{"name": "search", "input_schema": CITY, "strict": True}]])
def test_a_tool_is_not_deferred_if_it_could_then_not_be_called(agent, others):
    tools = [*others, ANTHROPIC_WEATHER | {"defer_loading": True}]
    assert send_message(agent, False, messages=QUESTION, tools=tools).content[-1].name == "weather"


def test_a_responses_tools_may_be_added_by_an_item_or_narrowed(agent):
    def ask(items=(), **fields):
        response = respond(agent, False, input=[*items, *QUESTION], **fields)
        return response.output[-1].type, response.usage.input_tokens

    plain = ask(tools=[WEATHER])
    added = {"type": "additional_tools", "role": "developer", "tools": [WEATHER]}
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "weather"}]}
    assert plain[0] == "function_call"
    assert plain == ask([added]) == ask([added], tools=[WEATHER])
    assert plain == ask(tools=[WEATHER, WEATHER | {"name": "tides"}], tool_choice=choice)


def test_a_deferred_tool_is_shown_where_it_was_found(agent):
    search = {"name": "search", "input_schema": {"type": "object"}}
    tools = [ANTHROPIC_WEATHER | {"defer_loading": True}, search]

    def count(tools, found):
        result = {"type": "tool_result", "tool_use_id": "a", "content": found}
        call = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
        history = [*QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        return claude(agent).messages.count_tokens(model="m", messages=history, tools=tools).input_tokens

    assert count(tools, "") == count([search], "")
    reference = [{"type": "tool_reference", "tool_name": "weather"}]
    assert count(tools, reference) > count([search], reference) + 20
    assert send_message(agent, False, messages=QUESTION, tools=tools).content[-1].name == "weather"


def test_anthropics_key_and_errors():
    with Server(TINY, "--api-key", "k") as server:
        ask = {"model": "m", "max_tokens": 1, "messages": QUESTION}
        assert claude(server, "k").messages.create(**ask).usage.output_tokens == 1
        for key, fields, kind, words in [
            ("wrong", {}, "authentication_error", "key"),
            ("k", {"model": "other"}, "not_found_error", "other"),
            ("k", {"system": "7" * 300}, "invalid_request_error", "maximum context length is 256 tokens"),
            ("k", {"messages": [{"role": "user", "content": [IMAGE]}]}, "invalid_request_error", "text only"),
            ("k", {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "invalid_request_error", "web_search"),
        ]:
            with pytest.raises(anthropic.APIStatusError) as caught:
                claude(server, key).messages.create(**ask | fields)
            assert caught.value.body["error"]["type"] == kind
            assert words in caught.value.body["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stored", [False, True])
def test_a_task_through_responses(agent, stream, stored):
    fields = {"instructions": RULES, "tools": [WEATHER, {"type": "web_search"}], "store": stored}
    first = respond(agent, stream, input="Rain?", **fields)
    reasoning, call = first.output
    assert (reasoning.content[0].text, call.name, json.loads(call.arguments)) == (
        "Let me see.",
        "weather",
        {"city": "Zürich"},
    )

    result = [
        {
            "type": "function_call_output",
            "call_id": call.call_id,
            "output": [{"type": "input_image", "image_url": "data:"}],
        }
    ]
    resent = respond(agent, stream, input=[*QUESTION, *first.output, *result], **fields)
    assert (resent.output_text, resent.status) == ("All done.", "completed")
    assert resent.usage.input_tokens_details.cached_tokens >= 0.9 * resent.usage.input_tokens
    if stored:
        assert (
            respond(agent, stream, input=result, previous_response_id=first.id, **fields).usage.input_tokens
            == resent.usage.input_tokens
        )
    else:
        with pytest.raises(openai.NotFoundError, match="not stored"):
            respond(agent, stream, input=result, previous_response_id=first.id, **fields)


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool_in_a_namespace(tmp_path, stream):
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [{"type": "custom", "name": "patch"}]}]
    with Server(write_agent_model(tmp_path, "files__patch", {"input": 'a\n"b"'})) as server:
        call = respond(server, stream, input="Go", tools=tools).output[-1]
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", 'a\n"b"')


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_that_is_cut_short(agent, stream):
    response = respond(agent, stream, input="Rain?", max_output_tokens=2)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_an_overflow_has_the_code_that_codex_knows(agent):
    with pytest.raises(openai.BadRequestError) as caught:
        respond(agent, True, input="7" * 140_000)
    assert caught.value.code == "context_length_exceeded"


def test_the_oldest_responses_leave_the_store(agent):
    def store():
        return respond(agent, False, input=[QUESTION[0] | {"unread": "x" * 8_000_000}], max_output_tokens=1).id

    ids = [store() for _ in range(9)]
    assert respond(agent, False, input="On", previous_response_id=ids[1], store=False).output
    with pytest.raises(openai.NotFoundError):
        respond(agent, False, input="On", previous_response_id=ids[0])


class Verdict(pydantic.BaseModel):
    rain: bool


def test_the_agents_sdk_completes_a_task_with_a_typed_result(tmp_path):
    cities = []

    @agents.function_tool
    def weather(city: str) -> str:
        cities.append(city)
        return "Wet."

    agents.set_tracing_disabled(True)
    with Server(write_agent_model(tmp_path, "weather", {"city": "Zürich"}, '{"rain": true}')) as server:
        client = openai.AsyncOpenAI(
            base_url=f"{server.url}/v1", api_key="none", http_client=openai.DefaultAsyncHttpxClient(trust_env=False)
        )
        model = agents.OpenAIResponsesModel("m", client)
        settings = agents.ModelSettings(temperature=0)
        run = agents.Runner.run_sync(
            agents.Agent(
                "a", instructions=RULES, tools=[weather], model=model, model_settings=settings, output_type=Verdict
            ),
            "Rain?",
        )
    assert (cities, run.final_output) == (["Zürich"], Verdict(rain=True))
    usage = run.raw_responses[-1].usage
    assert usage.input_tokens_details.cached_tokens >= 0.9 * usage.input_tokens


@pytest.mark.parametrize(
    ("path", "body", "sign"),
    [
        ("/v1/chat/completions", {"messages": QUESTION}, b": keep-alive"),
        ("/v1/messages", {"messages": QUESTION}, b"event: ping"),
        ("/v1/responses", {"input": "Rain?"}, b"event: response.in_progress"),
    ],
)
def test_a_stream_that_waits_shows_life(path, body, sign):
    flags = [
        "--max-num-seqs",
        "1",
        "--sse-keep-alive-interval",
        "0.01",
        "--hf-overrides.max_position_embeddings",
        "200000",
    ]
    with Server(TINY, *flags) as server, server.complete([5], stream=True, max_tokens=199000, ignore_eos=True) as ahead:
        next(ahead)
        request = Request(
            server.url + path, json.dumps(body | {"stream": True}).encode(), {"Content-Type": "application/json"}
        )
        with NO_PROXY.open(request, timeout=60) as waiting:
            assert len(list(islice((line for line in waiting if line.startswith(sign)), 3))) == 3
            assert server.metric("num_requests_waiting") == 1


def test_a_limit_is_lowered_to_the_room_and_a_model_is_found_by_name():
    with Server(TINY, "--served-model-name", "m", "owner/m") as server:
        usage = server.chat(max_tokens=32000, ignore_eos=True).usage
        assert usage.total_tokens == server.client.models.retrieve("owner/m").max_model_len == 256
        with pytest.raises(openai.NotFoundError):
            server.client.models.retrieve("other")


def test_an_image_in_a_chats_tool_result_becomes_a_placeholder(agent):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}
    tokens = agent.json("/tokenize", {"messages": [*QUESTION, {"role": "assistant", "tool_calls": [call]}, result]})[
        "tokens"
    ]
    assert "cannot see" in agent.json("/detokenize", {"tokens": tokens})["prompt"]


def places(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else []):
        yield value, key
        yield from places(inner)


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
def test_a_wrong_value_anywhere_is_no_fault_of_the_server(agent, path):
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    body = {
        "/v1/messages": {
            "system": [{"type": "text", "text": "s"}],
            "messages": [
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "t"},
                        {"type": "tool_use", "id": "a", "name": "f", "input": {}},
                    ],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": found}]},
                {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "d"}}]},
                {"role": "system", "content": [{"type": "tool_addition", "tool": {"definition": {"name": "g"}}}]},
            ],
            "tools": [dict(ANTHROPIC_WEATHER, input_schema={"type": "object"})],
            "tool_choice": {"type": "auto"},
            "thinking": {"type": "enabled", "budget_tokens": 5},
            "output_config": {"effort": "high"},
            "max_tokens": 1,
        },
        "/v1/responses": {
            "input": [
                {"role": "developer", "content": [{"type": "input_text", "text": "d"}]},
                {"type": "reasoning", "content": [{"text": "t"}]},
                {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "a", "output": "r"},
            ],
            "tools": [
                {
                    "type": "namespace",
                    "name": "n",
                    "tools": [{"type": "custom", "name": "c", "format": {"definition": "g"}}],
                }
            ],
            "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"namespace": "n", "name": "c"}]},
            "text": {"format": {"type": "text"}},
            "max_output_tokens": 1,
        },
    }[path]
    assert agent.request(path, body).status == 200
    for holder, key in list(places(body)):
        right = holder[key]
        for holder[key] in [None, 7, "x", [], [7], {}, {"type": 7}]:
            response = agent.request(path, body)
            assert response.status in (200, 400), (body, response.text)
        holder[key] = right
