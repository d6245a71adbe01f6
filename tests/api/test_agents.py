import json
import re

import openai
import pytest
from scripted import write_scripted_model
from serving import Server

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
FORMATS = {
    "type": "object",
    "properties": {"format": {"type": "string", "format": "path", "maxLength": 0}, "const": {"const": {"format": "x"}}},
    "required": ["format", "const"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
STRICT_TOOLS = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
RAIN = {"properties": {"rain": {"const": True}}, "required": ["rain"], "additionalProperties": False, "type": "object"}
RAIN_FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": RAIN}}
ARGUMENTS = {"city": "Zürich", "days": 2}
TEXT = json.dumps(ARGUMENTS, ensure_ascii=False)

# What the model says, the markers that are special tokens, and how the prompt ends.
MARKUPS = {
    "laguna": (
        "Let me see.</think><tool_call>weather<arg_key>city</arg_key><arg_value>Zürich</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
        ["</think>", "<tool_call>", "</tool_call>"],
        "<think>",
    ),
    "gemma4": (
        '<|channel>thought\nLet me see.\n<channel|><|tool_call>call:weather{city:<|"|>Zürich<|"|>,days:2}<tool_call|>',
        ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'],
        "",
    ),
    "llama3": (f'<|python_tag|>{{"name": "weather", "parameters": {TEXT}}}', ["<|python_tag|>"], ""),
    "llama4": (
        '<|python_start|>[weather(city="Zürich", days=2)]<|python_end|>',
        ["<|python_start|>", "<|python_end|>"],
        "",
    ),
    "qwen3": (
        f'<think>\nLet me see.\n</think>\n\n<tool_call>\n{{"name": "weather", "arguments": {TEXT}}}\n</tool_call>',
        [],
        "",
    ),
    "qwen3-coder": (
        "<tool_call>\n<function=weather>\n<parameter=city>\nZürich\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
        "</function>\n</tool_call>",
        [],
        "",
    ),
    "mistral": (f"[TOOL_CALLS]weather[ARGS]{TEXT}", ["[TOOL_CALLS]", "[ARGS]"], ""),
    "gpt-oss": (
        "<|channel|>analysis<|message|>Let me see.<|end|><|start|>assistant<|channel|>commentary to=functions.weather "
        f"<|constrain|>json<|message|>{TEXT}<|call|>",
        ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>", "<|call|>"],
        "<|start|>assistant",
    ),
}


def serve_markup(folder, name, *flags):
    reply, special, prompt_end = MARKUPS[name]
    # Like a real template, it shows the markers that its model uses.
    template = f"{{# {reply} #}}{{% for m in messages %}}{{{{ m.content }}}}{{% endfor %}}{prompt_end}\n\n"
    return Server(write_scripted_model(folder, reply, template, special), *flags)


@pytest.mark.parametrize("name", MARKUPS)
def test_calls_and_reasoning_need_no_flag(tmp_path, name):
    with serve_markup(tmp_path, name) as server:
        whole = server.chat(tools=TOOLS).choices[0]
        request = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "temperature": 0}
        with server.client.chat.completions.stream(**request, tools=TOOLS) as stream:
            streamed = stream.get_final_completion().choices[0]
        answer = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "rain"}
        assert server.chat([*request["messages"], whole.message, answer], tools=TOOLS).choices[0].message.tool_calls

    for choice in [whole, streamed]:
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", ARGUMENTS)
        assert re.fullmatch(r"\w{9}" if name == "mistral" else r"chatcmpl-tool-\w+", call.id)
        assert (choice.finish_reason, choice.message.content or "") == ("tool_calls", "")
        assert getattr(choice.message, "reasoning", None) == ("Let me see." if "Let me" in MARKUPS[name][0] else None)


@pytest.mark.parametrize("name", MARKUPS)
def test_a_grammar_lets_the_models_own_calls_through(tmp_path, name):
    later = {"properties": PARAMETERS["properties"] | {"days": {"enum": [7]}}}
    other_tools = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS | later}}]
    with serve_markup(tmp_path, name) as server:

        def arguments(**fields):
            return json.loads(server.chat(max_tokens=400, **fields).choices[0].message.tool_calls[0].function.arguments)

        assert arguments(tools=STRICT_TOOLS) == ARGUMENTS
        assert arguments(tools=other_tools, response_format=RAIN_FORMAT) == ARGUMENTS
        other_tools[0]["function"]["strict"] = True
        assert arguments(tools=other_tools, parallel_tool_calls=False) == ARGUMENTS | {"days": 7}


def test_a_response_format_binds_the_answer_beside_tools(tmp_path):
    template = "{# <tool_call> #}{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}\n\n"
    with Server(write_scripted_model(tmp_path, '{"rain": false}', template, [])) as server:
        assert server.chat(tools=STRICT_TOOLS).choices[0].message.content == '{"rain": false}'
        choice = server.chat(tools=TOOLS, response_format=RAIN_FORMAT).choices[0]
        assert (json.loads(choice.message.content), choice.finish_reason) == ({"rain": True}, "stop")


def test_functions_are_tools_in_an_older_shape(tmp_path):
    functions = [TOOLS[0]["function"]]
    with serve_markup(tmp_path, "qwen3", "--trust-request-chat-template") as server:
        choice = server.chat(functions=functions).choices[0]
        call = choice.message.function_call
        assert (call.name, json.loads(call.arguments), choice.finish_reason) == ("weather", ARGUMENTS, "function_call")
        assert not choice.message.tool_calls
        deltas = [chunk.choices[0].delta.function_call for chunk in server.chat(functions=functions, stream=True)]
        assert [(delta.name, delta.arguments) for delta in deltas if delta] == [("weather", ""), (None, call.arguments)]
        assert server.chat(functions=functions, function_call="none").choices[0].message.function_call is None

        messages = [
            {"role": "assistant", "content": None, "function_call": {"name": "weather", "arguments": TEXT}},
            {"role": "function", "name": "weather", "content": "rain"},
        ]
        template = (
            "{% set call = messages[0].tool_calls[0] %}{{ tools[0].function.name }} {{ call.function.arguments.days }} "
            "{{ messages[1].role }} {{ messages[1].content }} {{ messages[1].tool_call_id == call.id }}"
        )
        tokens = server.json("/tokenize", {"messages": messages, "functions": functions, "chat_template": template})
        assert server.json("/detokenize", tokens)["prompt"] == "weather 2 tool rain True"


def test_requests_steer_reasoning_and_calls(tmp_path):
    with serve_markup(tmp_path, "qwen3") as server:
        unparsed = server.chat(tools=TOOLS, tool_choice="none", include_reasoning=False)
        assert unparsed.choices[0].message.content.startswith("<tool_call>")
        assert (unparsed.choices[0].message.reasoning, unparsed.choices[0].message.tool_calls) == (None, [])
        assert unparsed.usage.completion_tokens_details.reasoning_tokens > 0

        shaped = server.chat(structured_outputs={"choice": ["sun"]}).choices[0].message
        assert (shaped.reasoning, shaped.content) == ("Let me see.", "sun")
        hurried = server.chat(structured_outputs={"choice": ["sun"]}, thinking_token_budget=1).choices[0].message
        assert "Let me see."[:-2].startswith(hurried.reasoning) and hurried.content == "sun"
        assert "</think>" in server.complete("<think>", thinking_token_budget=1, max_tokens=9).choices[0].text


def test_flags_override_the_parsers(tmp_path):
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "mistral", "--reasoning-parser", "gemma4"]
    with serve_markup(tmp_path, "qwen3", *flags) as server:
        assert server.chat(tools=TOOLS).choices[0].message.content == MARKUPS["qwen3"][0]


def check_arguments(text):
    arguments = json.loads(text)
    assert list(arguments) == ["city", "days"]
    assert len(arguments["city"]) <= 6 and arguments["days"] in range(1, 10)


@pytest.mark.parametrize("seed", range(3))
def test_a_random_model_is_held_to_the_schema(server, seed):
    sampling = {
        "temperature": 2,
        "seed": seed,
        "logit_bias": dict.fromkeys(map(str, server.json("/tokenize", {"prompt": " 1\n2\t"})["tokens"]), -100),
    }
    schema = {"type": "json_schema", "json_schema": {"name": "w", "schema": PARAMETERS}}
    for choice in server.chat(response_format=schema, n=2, **sampling).choices:
        check_arguments(choice.message.content)
    check_arguments(
        server.complete(structured_outputs={"json": json.dumps(PARAMETERS)}, max_tokens=200, **sampling).choices[0].text
    )

    named = {"type": "function", "function": {"name": "weather"}}
    for tool_choice, reason in [("required", "tool_calls"), (named, "stop")]:
        choice = server.chat(tools=TOOLS, tool_choice=tool_choice, parallel_tool_calls=False, **sampling).choices[0]
        (call,) = choice.message.tool_calls
        assert (call.function.name, choice.finish_reason) == ("weather", reason)
        check_arguments(call.function.arguments)
    older = server.chat(functions=[TOOLS[0]["function"]], function_call={"name": "weather"}, **sampling)
    check_arguments(older.choices[0].message.function_call.arguments)


@pytest.mark.parametrize(
    ("outputs", "pattern"),
    [
        ({"regex": r"\d{3}-[a-c]{2}"}, r"[0-9]{3}-[a-c]{2}"),
        ({"choice": ["oui", "né"]}, "oui|né"),
        ({"json": FORMATS, "disable_any_whitespace": True}, r'\{"format":"","const":\{"format":"x"\}\}'),
        ({"json": {"const": [1]}, "whitespace_pattern": "~"}, r"~*\[~*1~*\]~*"),
        ({"grammar": 'root ::= "SELECT " column\ncolumn ::= "a" | "b"'}, "SELECT [ab]"),
    ],
)
def test_other_kinds_of_structure(server, outputs, pattern):
    for choice in server.chat(structured_outputs=outputs, temperature=2, seed=0, n=4).choices:
        assert re.fullmatch(pattern, choice.message.content)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": r"\d{3}", "guided_json": "", "guided_choice": []}, "[0-9]{3}"),
        ({"guided_choice": ["oui", "né"], "structured_outputs": {"choice": ["oui", "né"]}}, "oui|né"),
        ({"guided_grammar": 'root ::= "a" | "b"'}, "[ab]"),
        ({"guided_json": {"const": [1]}, "guided_whitespace_pattern": "~"}, r"~*\[~*1~*\]~*"),
        ({"guided_json": json.dumps(RAIN), "response_format": {"type": "json_object"}}, r'\s*\{\s*"rain":?.*'),
    ],
)
def test_the_guided_fields(server, fields, pattern):
    assert re.fullmatch(pattern, server.chat(**fields).choices[0].message.content, re.DOTALL)
    assert re.fullmatch(pattern, server.complete(max_tokens=200, **fields).choices[0].text, re.DOTALL)


def test_a_grammar_that_is_complete_may_end_before_min_tokens(server):
    choice = server.chat(structured_outputs={"choice": ["no"]}, min_tokens=9).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("no", "stop")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": TOOLS}, "--tool-call-parser"),
        ({"tool_choice": "required"}, "no 'tools'"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "tides"}}}, "tides"),
        ({"structured_outputs": {"regex": "("}}, "not usable"),
        ({"structured_outputs": {"json": {"type": "array", "uniqueItems": True}}}, r"uniqueItems[^|]*$"),
        ({"structured_outputs": {"choice": ["a"]}, "allowed_token_ids": [5]}, "no token to choose"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "just one"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "just one"),
        ({"functions": [TOOLS[0]["function"]], "tools": TOOLS}, "not both"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"web_search_options": {}}, "search the web"),
    ],
)
def test_refusals(server, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        server.chat(**fields)
