"""What a chat template can and cannot do to a running server."""

import shutil

import openai
import pytest
from serving import CHECKPOINTS, Server

TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Tells the weather. " * 40}}]
QUESTION = [{"role": "user", "content": "Rain?"}]


def test_a_checkpoints_template_fails_only_the_request_that_sets_it_off(tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "plain-llama", tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{% set n = namespace() %}{% set n.self = n %}"
        "{% for m in messages %}{{ n if m.content == 'crash' else m.content }}{% endfor %}"
    )
    with Server(folder) as server:
        with pytest.raises(openai.BadRequestError, match="chat template overflowed its stack"):
            server.chat(messages=[{"role": "user", "content": "crash"}])
        assert server.chat(messages=QUESTION, max_tokens=1).usage.completion_tokens == 1


def test_tools_that_the_template_lacks_are_added_as_far_as_there_is_room():
    with Server(CHECKPOINTS / "plain-llama", "--max-model-len", "128", "--tool-call-parser", "hermes") as server:
        tokens = server.json("/tokenize", {"messages": QUESTION, "tools": TOOLS})["tokens"]
        assert "Tells the weather" in server.json("/detokenize", {"tokens": tokens})["prompt"]
        reply = server.chat(messages=QUESTION, tools=TOOLS, max_tokens=1, return_token_ids=True)
        assert "forecast()" in server.json("/detokenize", {"tokens": reply.prompt_token_ids})["prompt"]
