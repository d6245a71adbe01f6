"""What an operator relies on: the log, the metrics, a key from a file, systemd and the dashboard."""

import http.client
import json
import os
import re
import shlex
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime, timedelta

import pytest
from scripted import write_agent_model
from serving import NIBBLE, ROOT, TINY, Server, eventually

LONG = {"prompt": [5], "n": 128, "max_tokens": 255, "ignore_eos": True}
JSON_HEADERS = {"Content-Type": "application/json"}


def nibble(*arguments):
    return subprocess.run([NIBBLE, *map(str, arguments)], capture_output=True, text=True, timeout=120)


@pytest.fixture(scope="module")
def logging():
    with Server(TINY, "--log-format", "json", "--max-num-seqs", "1") as server:
        yield server


def record_of(server, request_id):
    def records():
        lines = server.log().split("\n")[:-1]
        return [record for record in map(json.loads, lines) if record.get("id") == request_id]

    (record,) = eventually(records)
    return record


def test_a_line_of_text_has_the_date_the_id_the_counts_and_the_times(server):
    response = server.request("/v1/completions", {"prompt": [9, 8, 7], "max_tokens": 4, "ignore_eos": True})
    request_id = response.headers["X-Request-Id"]
    assert json.loads(response.text)["id"] == f"cmpl-{request_id}"
    line = eventually(lambda: re.search(rf".*{request_id}.*\n", server.log()))[0]
    time, rest = line.split(" ", 1)
    assert abs(datetime.fromisoformat(time) - datetime.now(UTC)) < timedelta(minutes=10)
    assert re.fullmatch(
        rf"info 127\.0\.0\.1:\d+ POST /v1/completions 200 id={request_id} model=m prompt_tokens=3 cached_tokens=0 "
        r"completion_tokens=4 finish_reason=length queue_ms=\d+ ttft_ms=\d+ duration_ms=\d+\n",
        rest,
    )


def test_a_reply_so_long_that_a_worker_writes_it_is_logged_with_its_model():
    name = "a name that is too long to lie within its string"
    with Server(TINY, "--log-format", "json", "--served-model-name", name) as server:
        response = server.request("/v1/completions", {"prompt": [[1]] * 8, "logprobs": 20, "ignore_eos": True})
        assert record_of(server, response.headers["X-Request-Id"])["model"] == name


def test_a_client_cannot_forge_a_field(server):
    forged = 'x" status=200 id=y'
    server.request("/v1/completions", {"model": "a\nb\x9b", "prompt": "a"}, {"X-Request-Id": forged})
    line = eventually(lambda: re.search(r" 404 (id=.*status=200.*)\n", server.log()))[1]
    fields = dict(word.split("=", 1) for word in shlex.split(line))
    assert fields.keys() == {"id", "duration_ms", "reason"}
    assert fields["id"] == forged
    assert r"a\x0ab\xc2\x9b" in fields["reason"]


def test_json_lines_count_as_usage_does(logging):
    body = {"prompt": [[4] * 40, [5] * 3], "n": 2, "max_tokens": 3, "ignore_eos": True}
    logging.request("/v1/completions", body)
    usage = json.loads(logging.request("/v1/completions", body, {"X-Request-Id": "twice"}).text)["usage"]
    record = record_of(logging, "twice")
    assert (record["level"], record["method"], record["path"]) == ("info", "POST", "/v1/completions")
    assert (record["status"], record["cached_tokens"]) == (200, 32)
    assert (record["prompt_tokens"], record["completion_tokens"]) == (43, 12)
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (43, 12)
    assert 0 <= record["queue_ms"] <= record["ttft_ms"] <= record["duration_ms"]
    assert datetime.fromisoformat(record["time"]).tzinfo


def test_a_refusal_is_logged_with_its_reason_and_counted(logging):
    logging.request("/v1/chat/completions", {"messages": [], "top_p": 7}, {"X-Request-Id": "refused"})
    logging.request('/no"where', headers={"X-Request-Id": "lost"})
    assert record_of(logging, "refused")["status"] == 400
    assert "there is no route" in record_of(logging, "lost")["reason"]
    assert logging.metric("http_requests_total", 'route="/v1/chat/completions",status="400"') == 1
    assert logging.metric("http_requests_total", 'route="other",status="404"') == 1


@pytest.mark.parametrize("stream", [False, True])
def test_an_abandoned_request_is_logged_with_what_it_had_used(logging, stream):
    generated = logging.metric("generation_tokens_total")
    with closing(http.client.HTTPConnection(logging.url.removeprefix("http://"))) as client:
        headers = JSON_HEADERS | {"X-Request-Id": f"left-{stream}"}
        client.request("POST", "/v1/completions", json.dumps(LONG | {"prompt": [[5]] * 16, "stream": stream}), headers)
        eventually(lambda: logging.metric("generation_tokens_total") > generated)
    record = record_of(logging, f"left-{stream}")
    assert (record["status"], record["reason"]) == (499, "the client disconnected")
    assert record["completion_tokens"] > 0
    assert logging.metric("http_requests_total", 'status="499"') >= 1


def test_a_stream_that_fails_is_logged_with_its_error():
    with Server(TINY, "--max-num-seqs", "1", "--shutdown-timeout", "0") as server:
        with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as client:
            body = json.dumps(LONG | {"prompt": [[5]] * 16, "stream": True})
            client.request("POST", "/v1/completions", body, JSON_HEADERS)
            response = client.getresponse()
            server.process.terminate()
            assert response.status == 200 and b"shutting down" in response.read()
        server.process.wait(60)
        assert re.search(r'warning .* /v1/completions 503 .*reason="the server is shutting down"', server.log())


def test_a_failure_to_start_is_json_too():
    result = nibble("serve", "/nowhere", "--port", "0", "--log-format", "json")
    record = json.loads(result.stderr.splitlines()[-1])
    assert (result.returncode, record["level"]) == (1, "error")
    assert "/nowhere" in record["message"]


def test_an_error_of_several_lines_keeps_them_in_json():
    result = nibble("serve", TINY.parent, "--port", "0", "--log-format", "json")
    assert "problems:\n  - " in json.loads(result.stderr.splitlines()[-1])["message"]


def test_the_log_says_when_a_model_is_quantized_at_load():
    with Server(TINY, "--quantize-rest", "int8") as server:
        assert ", quantized at load)" in server.log()


def test_prefill_counts_what_was_computed(logging):
    before = logging.metric("prefill_tokens_total")
    for _ in range(2):
        logging.complete([11] * 100, max_tokens=3)
    assert logging.metric("prefill_tokens_total") - before == 100 + 100 % 16
    assert logging.metric("prefill_tokens_left") == 0


def test_the_launch_log_and_check_name_the_parsers(tmp_path):
    folder = write_agent_model(tmp_path, "f", {})
    with Server(folder, "--reasoning-parser", "qwen3") as server:
        assert "parsers of m: tool calls: hermes; reasoning: qwen3\n" in server.log()
    assert "\nParsers  tool calls: hermes; reasoning: think\n" in nibble("check", folder, "--device", "cpu").stdout
    report = json.loads(nibble("check", folder, "--device", "cpu", "--json", "--tool-call-parser", "none").stdout)
    assert (report["tool_call_parser"], report["reasoning_parser"]) == ("none", "think")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_keys_come_from_a_file_as_an_editor_saves_it(tmp_path, encoding):
    (tmp_path / "keys").write_bytes("first\r\n\r\n second \r\n".encode(encoding))
    with Server(TINY, "--api-key-file", str(tmp_path / "keys"), "--api-key", "third") as server:
        keys = ["first", "second", "third", "", "fourth"]
        statuses = [server.request("/v1/models", headers={"X-Api-Key": key}).status for key in keys]
    assert statuses == [200, 200, 200, 401, 401]


def test_a_key_file_that_gives_no_key_never_opens_the_server(tmp_path):
    (tmp_path / "blank").write_text(" \n")
    (tmp_path / "config.yaml").write_text("api-key-file:\n")
    for flags, cause in [
        (["--api-key-file", tmp_path / "blank"], "holds no key"),
        (["--api-key-file", tmp_path / "absent"], "No such file"),
        (["--api-key-file", ""], "is empty"),
        (["--config", tmp_path / "config.yaml"], "needs a value"),
    ]:
        result = nibble("serve", TINY, "--port", "0", *flags)
        assert result.returncode != 0 and cause in result.stderr


def activated(listener):
    """The command by which systemd would start the server on this socket."""
    script = f'exec 3<&{listener.fileno()}; LISTEN_FDS=1 LISTEN_PID=$$ exec "$@"'
    return ["bash", "-c", script, "-", NIBBLE, "serve", TINY, "--device", "cpu", "--threads", "1"]


@contextmanager
def service(listener, tmp_path):
    """Plays systemd's part: it waits for readiness, and at the end for a clean stop."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        address = tmp_path / "notify"
        address.unlink(missing_ok=True)
        manager.bind(str(address))
        manager.settimeout(120)
        environment = os.environ | {"NOTIFY_SOCKET": str(address)}
        process = subprocess.Popen(activated(listener), pass_fds=[listener.fileno()], env=environment)
        try:
            assert manager.recv(100) == b"READY=1"
            yield
            process.terminate()
            assert manager.recv(100) == b"STOPPING=1"
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_a_restart_under_socket_activation_drops_no_request(tmp_path):
    done = threading.Event()
    answered = [0] * 4

    def keep_asking(client_number, port):
        headers = JSON_HEADERS | ({"Connection": "close"} if client_number % 2 else {})
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as client:
            while not done.is_set():
                client.request("POST", "/v1/completions", '{"prompt": "a", "max_tokens": 2}', headers)
                assert json.load(client.getresponse())["choices"]
                answered[client_number] += 1

    def wait_for_answers():
        before = list(answered)
        eventually(lambda: all(answered[n] > before[n] + 2 or one.done() for n, one in enumerate(clients)))

    with ThreadPoolExecutor(len(answered)) as pool, ExitStack() as cleanup:
        cleanup.callback(done.set)
        listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        clients = [pool.submit(keep_asking, n, listener.getsockname()[1]) for n in range(len(answered))]
        for _ in range(3):
            with service(listener, tmp_path):
                wait_for_answers()
        with service(listener, tmp_path):
            wait_for_answers()
            done.set()
            assert [client.exception() for client in clients] == [None] * len(clients)


def test_a_unix_socket_from_systemd_outlives_the_server(tmp_path):
    path = tmp_path / "socket"
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as client:
        client.connect(str(path))
        client.sendall(b"GET /version HTTP/1.0\r\n\r\n")
        with service(listener, tmp_path):
            assert b'"version"' in client.makefile("rb").read()
    assert path.is_socket()


def test_a_socket_of_another_kind_is_refused():
    with socket.socket(type=socket.SOCK_DGRAM) as wrong:
        result = subprocess.run(activated(wrong), pass_fds=[wrong.fileno()], capture_output=True, timeout=120)
    assert result.returncode == 1 and b"ListenStream=" in result.stderr


def test_the_dashboard_asks_only_for_metrics_that_exist():
    wanted = set(re.findall(r"(?:vllm|nibble):\w+", (ROOT / "deploy/grafana-dashboard.json").read_text()))
    with Server(TINY, "--speculative-config", '{"method": "ngram", "num_speculative_tokens": 2}') as server:
        server.complete([5, 6] * 8)
        offered = set(re.findall(r"^([\w:]+)\{", server.request("/metrics").text, re.MULTILINE))
    assert len(wanted) > 10 and wanted <= offered
