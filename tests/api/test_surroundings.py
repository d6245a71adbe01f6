"""The server outlives its terminal and the reader of its log, and says what limits it."""

import fcntl
import os
import re
import resource
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from serving import NIBBLE, NO_PROXY, TINY, Server, eventually


@contextmanager
def serving_into_a_pipe() -> Iterator[tuple[subprocess.Popen, IO[str], str]]:
    """Its log has been read up to its URL. It must still end cleanly."""
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    process = subprocess.Popen([NIBBLE, "serve", TINY, "--port", "0", "--device", "cpu"], stderr=writer)
    os.close(writer)
    try:
        with os.fdopen(reader) as log:
            yield process, log, next(line.split()[-1] for line in log if "Serving on" in line)
            process.terminate()
            assert process.wait(60) == 0
    finally:
        process.kill()


def cause_lines(url: str, count: int) -> None:
    for _ in range(count):
        with NO_PROXY.open(f"{url}/v1/models", timeout=60) as response:
            assert response.status == 200


def test_a_log_whose_reader_has_gone():
    with serving_into_a_pipe() as (_, log, url):
        log.close()
        cause_lines(url, 5)


def test_a_log_that_nobody_reads_holds_up_neither_requests_nor_the_end():
    with serving_into_a_pipe() as (_, _, url):
        cause_lines(url, 300)


def test_the_log_counts_the_lines_that_it_dropped():
    with serving_into_a_pipe() as (process, log, url):
        cause_lines(url, 4500)
        process.terminate()
        text = log.read()
    dropped = re.search(r"(\d+) lines of the log were dropped", text)
    assert dropped and 4500 <= int(dropped[1]) + text.count("GET /v1/models") <= 4504


def test_a_terminal_that_closes(server):
    server.process.send_signal(signal.SIGHUP)
    assert server.complete(max_tokens=1).choices


def test_a_template_s_process_holds_none_of_the_server_s_sockets():
    def is_child(status: Path) -> bool:
        with suppress(OSError):  # it may have ended
            return f"PPid:\t{server.process.pid}\n" in status.read_text(errors="replace")

    with Server(TINY) as server:
        server.chat(max_tokens=1)
        children = [status.parent.name for status in Path("/proc").glob("[0-9]*/status") if is_child(status)]
        assert children
        for child in children:
            assert sorted(file.name for file in Path("/proc", child, "fd").iterdir()) == ["0", "1", "2"]


def test_a_low_limit_on_open_files_is_reported_and_silent_clients_give_way():
    def limit() -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 80))

    with Server(TINY, "--client-timeout", "1000", preexec_fn=limit) as server, ExitStack() as held:
        eventually(lambda: "the limit on open files is 80" in server.log())
        for _ in range(100):
            held.enter_context(socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))))
        assert server.request("/health").status == 200
