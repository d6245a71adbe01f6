"""Starts `nibble serve` for a benchmark, with a client that is light enough to share its cores."""

import argparse
import json
import random
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NIBBLE = str(ROOT / "build" / "nibble")


def parse_with_flags(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, list[str]]:
    """The script's own arguments, and the flags after -- that go to nibble."""
    argv = sys.argv[1:]
    cut = argv.index("--") if "--" in argv else len(argv)
    return parser.parse_args(argv[:cut]), argv[cut + 1 :]


@contextmanager
def serve(command: list[str]) -> Iterator[int]:
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            log = ""
            while not (found := re.search(r"Serving on \S+:(\d+)", log)):
                line = server.stderr.readline()
                log += line or sys.exit(log)
            threading.Thread(target=server.stderr.read, daemon=True).start()
            yield int(found[1])
        finally:
            server.terminate()


def random_tokens(count: int) -> list[int]:
    return random.choices(range(300), k=count)


class Stream:
    def __init__(self, port: int, prompt: list[int], max_tokens: int) -> None:
        body = json.dumps(
            {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        )
        head = f"POST /v1/completions HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.sendall((head + body).encode())
        self.lines = self.socket.makefile("rb")
        status = self.lines.readline()
        if b" 200 " not in status:
            sys.exit(f"the server answered {status.decode()}{self.lines.read1().decode()}")

    def await_tokens(self, count: int) -> None:
        while count > 0:
            line = self.lines.readline()
            if not line or line.startswith((b"data: [DONE]", b'data: {"error"')):
                sys.exit(f"a stream ended early: {line.decode()}")
            count -= line.startswith(b"data: ")

    def discard(self) -> None:
        with suppress(BlockingIOError):
            self.socket.recv(1 << 20, socket.MSG_DONTWAIT)

    def close(self) -> None:
        self.lines.close()
        self.socket.close()


def seconds_to_first_token(port: int, prompt: list[int]) -> float:
    start = time.perf_counter()
    stream = Stream(port, prompt, 1)
    stream.await_tokens(1)
    stream.close()
    return time.perf_counter() - start
