"""Replies whose reading depends on the prompt, the flags or the vocabulary."""

import json

from scripted import write_scripted_model
from serving import Server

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
