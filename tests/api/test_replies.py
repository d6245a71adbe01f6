"""Replies whose reading depends on the prompt, the flags or the vocabulary."""

import json
import shutil

import pytest
from scripted import write_scripted_model
from serving import ROOT, TINY, Server

TEMPLATE = "{# </think> #}{% for m in messages %}{{ m.content }}{% endfor %}{{ tools or '' }}"
QUESTION = {"role": "user", "content": "What does <think> mean?"}


def test_a_message_that_is_continued_inside_its_reasoning(tmp_path):
    with Server(write_scripted_model(tmp_path, " on.</think>Yes.", TEMPLATE, ["</think>"])) as server:

        def go_on(content):
            messages = [QUESTION, {"role": "assistant", "content": content}]
            message = server.chat(messages, continue_final_message=True, add_generation_prompt=False).choices[0].message
            return message.reasoning, message.content

        assert go_on("<think>I go") == (" on.", "Yes.")
        assert go_on([{"type": "text", "text": "<think>I go"}]) == (" on.", "Yes.")
        assert go_on("I go") == (None, " on.</think>Yes.")


def test_an_answer_with_no_tags_counts_no_reasoning(tmp_path):
    with Server(write_scripted_model(tmp_path, "It will rain.", TEMPLATE, []), "--reasoning-parser", "qwen3") as server:
        reply = server.chat()
    assert reply.choices[0].message.content == "It will rain."
    assert reply.usage.completion_tokens_details.reasoning_tokens == 0


def test_phi4_mini_is_known_by_its_vocabulary(tmp_path):
    reply = '<|tool_call|>[{"name": "f", "arguments": {"k": [1]}}]<|/tool_call|>'
    template = TEMPLATE.replace("</think>", "")
    with Server(write_scripted_model(tmp_path, reply, template, ["<|tool_call|>", "<|/tool_call|>"])) as server:
        message = server.chat(tools=[{"type": "function", "function": {"name": "f"}}]).choices[0].message
    assert [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls] == [
        ("f", {"k": [1]})
    ]
    assert not message.content


KIMI_MARKERS = [f"<|tool_call{x}|>" for x in ["s_section_begin", "_begin", "_argument_begin", "_end", "s_section_end"]]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"k": {"type": "integer"}}}}}]
STRICT_TOOLS = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]


def test_kimis_calls_are_numbered_through_the_conversation(tmp_path):
    reply = '{}{}functions.f:0{}{{"k": 1}}{}{}'.format(*KIMI_MARKERS)
    template = (
        "{{ tools }}{% for m in messages %}{{ m.content }}{{ m.tool_call_id }}"
        "{% for c in m.tool_calls %}[{{ c.id }} {{ c.function.arguments }}]{% endfor %}{% endfor %}"
    )
    earlier = {"id": "call_x", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        QUESTION,
        {"role": "assistant", "tool_calls": [earlier]},
        {"role": "tool", "tool_call_id": "call_x", "content": "Of "},
    ]
    with Server(write_scripted_model(tmp_path, reply, template, KIMI_MARKERS)) as server:
        whole = server.chat(messages, tools=STRICT_TOOLS, return_token_ids=True)
        chunks = list(server.chat(messages, stream=True, tools=TOOLS))
        prompt = server.json("/detokenize", {"tokens": whole.prompt_token_ids})["prompt"]
    assert prompt.endswith("[functions.f:0 {}]Of functions.f:0")
    (call,) = whole.choices[0].message.tool_calls
    assert (call.id, call.function.name, call.function.arguments) == ("functions.f:1", "f", '{"k": 1}')
    assert [call.id for chunk in chunks for call in chunk.choices[0].delta.tool_calls or [] if call.id] == [call.id]


@pytest.mark.parametrize("tools", [TOOLS, STRICT_TOOLS])
def test_muse_reasons_and_calls_in_messages(tmp_path, tools):
    reply = (
        ' to=self<|message|>Hm.<|eom|><|start|>assistant to=f<|message|><atem:function_calls>\n<atem:invoke name="f">\n'
        '<atem:parameter name="k">1</atem:parameter>\n</atem:invoke>\n</atem:function_calls><|eot|>never'
    )
    template = TEMPLATE.replace("</think>", "<atem:invoke") + "<|start|>assistant"
    with Server(
        write_scripted_model(tmp_path, reply, template, ["<|message|>", "<|eom|>", "<|start|>", "<|eot|>"])
    ) as s:
        choice = s.chat(tools=tools).choices[0]
    assert (choice.message.reasoning, choice.message.content, choice.finish_reason) == ("Hm.", None, "tool_calls")
    assert [(call.function.name, call.function.arguments) for call in choice.message.tool_calls] == [("f", '{"k": 1}')]


def test_a_model_with_only_a_tiktoken_vocabulary(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*", "generation*"))
    shutil.copytree(ROOT / "tests/data/text/tiktoken", folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | {"vocab_size": 704, "eos_token_id": None}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("</think>", ""))
    (folder / "model.safetensors").unlink()
    with Server(folder, "--load-format", "dummy", "--reasoning-parser", "none") as server:
        tokens = server.json("/tokenize", {"prompt": "[BOS]汉字 it's"})["tokens"]
        assert server.json("/detokenize", {"tokens": tokens})["prompt"] == "[BOS]汉字 it's"
        choice = server.chat(structured_outputs={"choice": ["汉字 🙂"]}).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("汉字 🙂", "stop")
