"""`nibble run` at a terminal, and with piped input."""

import fcntl
import json
import os
import pty
import re
import select
import shutil
import stat
import subprocess
import termios
from pathlib import Path

import pytest
from checkpoints import nibble
from pictures import GEMMA3, WIDE
from scripted import write_scripted_model
from serving import CHECKPOINTS, NIBBLE, Server, eventually

EXACT = ("--device", "cpu", "--dtype", "float32", "--threads", "1", "--log-level", "ERROR")
# Asked "show", it fails with the conversation that it was given.
TEMPLATE = (
    "{% set shown %}<<{% for m in messages %}{{ m.role }}={{ m.content | tojson }};{% endfor %}>>{% endset %}"
    "{{ raise_exception(shown) if messages[-1].content.endswith('show') else '' }}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
)
UP, LEFT, CTRL_A, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x01", "\x03", "\x04"
PROMPT = "\x1b[?2004h"  # written each time that the editor is ready


def conversation_in(text):
    shown = text[text.rindex("<<") : text.rindex(">>")]
    return [(role, json.loads(content)) for role, content in re.findall(r'(\w+)=(".*?");', shown)]


class Terminal:
    def __init__(self, folder, *flags):
        self.screen, terminal = pty.openpty()
        self.unread = b""
        self.process = subprocess.Popen(
            [NIBBLE, "run", folder, *flags, *EXACT],
            stdin=terminal,
            stdout=terminal,
            stderr=terminal,
            env=os.environ | {"TERM": "xterm", "LC_ALL": "C"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(terminal)

    def __enter__(self):
        self.greeting = self.read_until(PROMPT)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.screen)

    def read_until(self, text):
        while text.encode() not in self.unread:
            assert select.select([self.screen], [], [], 120)[0], self.unread
            self.unread += os.read(self.screen, 4096)
        shown, _, self.unread = self.unread.partition(text.encode())
        return shown.decode(errors="replace")

    def press(self, keys):
        os.write(self.screen, keys.encode())

    def wait_until_asleep(self):
        """A signal that comes just before the editor waits for a key does not wake it."""
        eventually(lambda: "(sleeping)" in Path(f"/proc/{self.process.pid}/status").read_text())

    def enter(self, keys):
        """What is shown until the next prompt."""
        self.press(keys + "\r")
        return self.read_until(PROMPT)

    def conversation(self):
        return conversation_in(self.enter("show"))[:-1]

    def questions(self):
        return [content for role, content in self.conversation() if role == "user"]


@pytest.fixture(autouse=True)
def history(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state/nibble/history"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_scripted_model(tmp_path_factory.mktemp("model"), "Fine.", TEMPLATE, [], context=100_000)
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    return folder


def test_lines_are_edited_and_recalled(model):
    with Terminal(model) as chat:
        assert "Fine." in chat.enter(f"ac{LEFT}b{CTRL_A}é日")
        chat.enter(f"{UP}!")
        assert chat.questions() == ["é日abc", "é日abc!"]


def test_a_message_of_several_lines(model):
    with Terminal(model) as chat:
        for line in ['"""a', "", ' b"""', "c\\", "d", "e\x1b\rf", "\x1b[200~g\r\t/bye\x1b[201~"]:
            chat.enter(line)
        assert chat.questions() == ["a\n\n b", "c\nd", "e\nf", "g\n\t/bye"]


def test_commands(model):
    with Terminal(model, "--system", "Be brief") as chat:
        assert all(command in chat.enter("/help") for command in ["/clear", "/system", "/bye"])
        assert "/clean is not a command" in chat.enter("/clean")
        chat.enter("/etc/hosts is what?")
        assert "Be brief" in chat.enter("/system")
        chat.enter("/system Be kind")
        assert chat.conversation() == [("system", "Be kind"), ("user", "/etc/hosts is what?"), ("assistant", "Fine.")]
        chat.enter("/clear")
        assert chat.conversation() == [("system", "Be kind")]
        chat.enter('/system ""')
        assert chat.conversation() == []


def test_an_image_goes_with_the_next_message(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(WIDE, tmp_path / "a b.png")
    with Terminal(model) as chat:
        assert "takes text only" in chat.enter(f"/image {WIDE}")
        assert "Fine." in chat.enter("one")
    with Terminal(GEMMA3, "--max-tokens", "6", "--temperature", "0", "--image", WIDE) as chat:
        seen = chat.enter("the next")
        chat.enter("/clear")
        unseen = chat.enter("the next")
        assert seen != unseen
        chat.enter("/clear")
        assert "config.json cannot be used: it is not a JPEG" in chat.enter(f"/image {GEMMA3}/config.json")
        for name in [r"~/a\ b.png", f"'{tmp_path}/a b.png'"]:
            assert "goes with the next message" in chat.enter(f"/image {name}")
            assert chat.enter("the next") == seen
            chat.enter(f"/image {name}")
            chat.enter("/clear")
        assert chat.enter("the next") == unseen


@pytest.mark.parametrize("keys", ["/bye\r", CTRL_D])
def test_leaving_restores_the_terminal(model, keys):
    with Terminal(model) as chat:
        chat.press(keys)
        assert chat.process.wait(60) == 0
        assert termios.tcgetattr(chat.screen)[3] & termios.ECHO


def test_history_is_private_and_outlasts_the_chat(model, history):
    with Terminal(model) as first, Terminal(model) as second:
        first.enter("one\x1b\ré")
        second.enter("two")
    assert stat.S_IMODE(history.stat().st_mode) == 0o600
    with Terminal(model, "--disable-history") as chat:
        chat.enter("secret")
    with Terminal(model) as chat:
        chat.enter(UP + UP)
        assert chat.questions() == ["one\né"]
    assert "secret" not in history.read_text()


def test_a_history_of_another_version_is_left_alone(model, history):
    history.parent.mkdir(parents=True)
    history.write_text("something else\n")
    with Terminal(model) as chat:
        assert "Fine." in chat.enter("one")
    assert history.read_text() == "something else\n"


def test_ctrl_c_stops_the_answer_and_keeps_the_chat(model):
    endless = ("--override-generation-config", '{"min_new_tokens": 90000}')
    with Terminal(model, *endless) as chat:
        chat.press("one\r")
        chat.read_until("Fine.")
        chat.press(CTRL_C)
        assert "filled the context" not in chat.read_until(PROMPT)
        chat.press("dropped")
        chat.read_until("dropped")
        chat.wait_until_asleep()
        chat.press(CTRL_C)
        chat.read_until(PROMPT)
        chat.press("last show\r")
        shown = chat.read_until(PROMPT)
    assert "one" in shown and "Fine." in shown and "droppedlast" not in shown


def test_a_full_context_drops_the_oldest_turns_but_never_for_nothing(model):
    with Terminal(model, "--max-model-len", "200", "--system", "S") as chat:
        shown = [chat.enter(f"q{turn}") for turn in range(12)]
        assert "dropped" not in shown[1]
        assert "The context of 200 tokens is full, so the oldest" in shown[-1] and "Fine." in shown[-1]
        kept = chat.conversation()
        assert kept[0] == ("system", "S") and kept[1][0] == "user" and kept[-2] == ("user", "q11")
        assert 3 < len(kept) < 24
        assert "maximum context length" in chat.enter("x1 " * 200)
        assert chat.conversation() == kept


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_input_joins_the_prompt(model, encoding):
    piped = "é\r\nb\r\n".encode(encoding)
    result = subprocess.run([NIBBLE, "run", model, "show", *EXACT], input=piped, capture_output=True, timeout=120)
    assert conversation_in(result.stderr.decode()) == [("user", "é\nb\n\nshow")]


def test_the_sampling_flags_are_the_server_s_fields():
    folder = CHECKPOINTS / "plain-qwen2"
    plain = {"temperature": 0, "max_tokens": 24}

    def answer(fields):
        flags = [f"--{name}={value}" for name, value in fields.items()]
        return nibble("run", folder, "Hello", *flags, *EXACT).stdout

    greedy = answer(plain)
    with Server(folder) as server:
        for penalty in [{"presence_penalty": -2}, {"frequency_penalty": -2}, {"repetition_penalty": 0.1}]:
            expected = server.chat("Hello", **plain | penalty).choices[0].message.content
            assert greedy.split() != answer(plain | penalty).split() == expected.split()
    hot = plain | {"temperature": 50, "seed": 1}
    assert answer(hot) != greedy
    for only_the_likeliest in [{"top_k": 1}, {"top_p": 0.00001}, {"min_p": 1}]:
        assert answer(hot | only_the_likeliest) == greedy
    assert "--top-p is '7'" in nibble("run", folder, "Hello", "--top-p", "7").stderr


def test_a_stop_string(model):
    assert nibble("run", model, "Hello", "--stop", "ne", *EXACT).stdout == "Fi\n"
    assert nibble("run", model, "Hello", "--stop", "ne", "--stop", "never", *EXACT).stdout == "Fi\n"


def test_a_prompt_without_quotes_is_explained(model):
    assert "Put quotes round" in nibble("run", model, "Why", "not").stderr
