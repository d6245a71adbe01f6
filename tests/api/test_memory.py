"""Under a cap of 1 GiB, the largest requests of each kind are answered or refused, and the server goes on.

The cap is on address space, where a failed allocation gives a 503. A cgroup would kill the process instead, so none
may fail: the server's own budget has to keep it under the cap.
"""

import http.client
import json
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from serving import NIBBLE, TINY, Server

MIB = 1 << 20
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
CUT = {"truncate_prompt_tokens": 5, "max_tokens": 1}
MANY = {"prompt": [[5]] * 16, "n": 128, "ignore_eos": True}

pytestmark = pytest.mark.skipif(b"san_init\0" in Path(NIBBLE).read_bytes(), reason="sanitizers map terabytes")


def with_tool(values: list) -> dict:
    tool = {"type": "function", "function": {"name": "f", "parameters": {"enum": values}}}
    return HELLO | {"tools": [tool], "tool_choice": "none"}


def with_calls(arguments: object, count: int) -> dict:
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": json.dumps({"a": arguments})}}
    return CUT | {"messages": [{"role": "assistant", "tool_calls": [call] * count}]}


# Each gives the largest request of its kind that the limits allow, divided by `part`.
KINDS = {
    "token ids": lambda part: (COMPLETE, CUT | {"prompt": [5] * (16_000_000 // part)}),
    "numbers in a tool": lambda part: (CHAT, with_tool([0] * (999_000 // part))),
    "objects in a tool": lambda part: (CHAT, with_tool([{}] * (999_000 // part))),
    "numbers in documents": lambda part: (CHAT, HELLO | {"documents": [0] * (999_000 // part)}),
    "lists in calls": lambda part: (CHAT, with_calls([[]] * 30_000, 16 // part)),
    "messages": lambda part: (CHAT, CUT | {"messages": [{"role": "user", "content": ""}] * (199_000 // part)}),
    "one message": lambda part: (CHAT, CUT | {"messages": [{"role": "user", "content": "a" * (31 * MIB // part)}]}),
    "words": lambda part: ("/tokenize", {"prompt": "a." * (2 * MIB // part), "return_token_strs": True}),
    "text of ids": lambda part: ("/detokenize", {"tokens": [5] * (16_000_000 // part)}),
    "stop strings": lambda part: (COMPLETE, MANY | {"stop": ["s" * 1024] * (64 // part), "max_tokens": 1}),
    "prompt logprobs": lambda part: (
        COMPLETE,
        {
            "prompt": [[5] * 255] * 6,
            "n": 128 // part,
            "prompt_logprobs": 20,
            "logprobs": 20,
            "echo": True,
            "max_tokens": 0,
        },
    ),
    "logprobs": lambda part: (
        CHAT,
        HELLO | {"n": 128 // part, "max_tokens": 200, "ignore_eos": True, "logprobs": True, "top_logprobs": 320},
    ),
}


@pytest.fixture(scope="module")
def capped():
    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_AS, (1024 * MIB, 1024 * MIB))

    with Server(TINY, "--max-logprobs", "-1", "--threads", "1", preexec_fn=cap) as server:
        yield server


def encode(kind: str, part: int) -> tuple[str, bytes]:
    path, body = KINDS[kind](part)
    return path, json.dumps(body, separators=(",", ":")).encode()


def post(server: Server, path: str, body: bytes) -> tuple[int, str]:
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=600)
    with suppress(ConnectionError):  # the refusal may come before all is sent
        connection.request("POST", path, body, {"Content-Type": "application/json"})
    with connection.getresponse() as response:
        start = response.read(300).decode(errors="replace")
        while response.read(MIB):
            pass
    connection.close()
    return response.status, start


def assert_fits(status: int, text: str) -> None:
    assert status == 200 or (status, "longer than" in text or "context length" in text) == (400, True), text


@pytest.mark.parametrize("kind", KINDS)
def test_the_largest_that_is_let_in_fits_alone_and_several_at_once(capped, kind):
    for part in (1, 2, 4, 8, 16):
        request = encode(kind, part)
        status, text = post(capped, *request)
        if status != 413:
            break
        assert "give the server more memory" in text
    assert_fits(status, text)
    with ThreadPoolExecutor(4) as pool:
        for status, text in pool.map(lambda _: post(capped, *request), range(4)):
            if status != 429:
                assert_fits(status, text)
    assert capped.complete(max_tokens=1).choices


def test_the_largest_of_every_kind_at_once(capped):
    requests = [encode(kind, part) for kind in KINDS for part in (1, 8)]
    with ThreadPoolExecutor(len(requests)) as pool:
        for status, text in pool.map(lambda request: post(capped, *request), requests):
            if status not in (413, 429):
                assert_fits(status, text)
    assert capped.complete(max_tokens=1).choices


@pytest.mark.parametrize("sent", [0, 31 * MIB])
def test_uploads_that_never_end_leave_room_for_small_requests(capped, sent):
    head = f"POST {COMPLETE} HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {32 * MIB}\r\n\r\n"
    with ExitStack() as held:
        for _ in range(40):
            upload = held.enter_context(socket.create_connection(("127.0.0.1", int(capped.url.rpartition(":")[2]))))
            with suppress(ConnectionError):
                upload.sendall(head.encode() + bytes(sent))
        assert capped.complete(max_tokens=1, user="x" * 100_000).choices
