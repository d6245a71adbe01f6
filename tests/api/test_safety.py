import signal
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from serving import NIBBLE, TINY, Server, eventually


def test_the_key_guards_all_but_health_version_and_metrics():
    with Server(TINY, "--api-key", "first", "second") as server:
        assert [server.request(path).status for path in ["/health", "/version", "/metrics"]] == [200] * 3
        for path in ["/v1/models", "/v1/completions", "/tokenize", "/load", "/nowhere"]:
            response = server.request(path)
            assert (response.status, response.text) == (401, '{"error":"Unauthorized"}')
        for key in ["firs", "first1", "FIRST"]:
            with pytest.raises(openai.AuthenticationError):
                server.connect(key).completions.create(model="m", prompt="7" * 1_000_000)
        for key in ["first", "second"]:
            assert server.connect(key).models.list().data
        assert "first" not in server.log()


def test_cors(server):
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    ours, theirs = {"Origin": "https://app.example"}, {"Origin": "https://other.example"}
    assert server.request("/v1/models", headers=theirs).headers["Access-Control-Allow-Origin"] == "*"
    with Server(TINY, "--allowed-origins", '["https://app.example"]', "--api-key", "k") as strict:
        allowed = strict.request("/v1/completions", headers=ours | preflight, method="OPTIONS")
        assert (allowed.status, allowed.headers["Access-Control-Allow-Origin"]) == (200, ours["Origin"])
        assert allowed.headers["Access-Control-Allow-Headers"] == "authorization"
        assert strict.request("/v1/completions", headers=theirs | preflight, method="OPTIONS").status == 400
        assert "Access-Control-Allow-Origin" not in strict.request("/health", headers=theirs).headers


def test_tls(tmp_path):
    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "certificate.pem")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    extras = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *extras], check=True, capture_output=True)
    with Server(TINY, "--ssl-keyfile", key, "--ssl-certfile", certificate) as server:
        with pytest.raises(openai.APIConnectionError):
            server.connect(base_url=server.url.replace("https", "http") + "/v1").models.list()
        server.client = server.connect(verify=ssl.create_default_context(cafile=certificate))
        assert len(list(server.complete(stream=True, ignore_eos=True))) == 16
        assert len(server.complete([5] * 200, n=20, echo=True, logprobs=20).choices) == 20


def test_a_unix_socket_and_a_root_path(tmp_path):
    path = tmp_path / "socket"
    with Server(TINY, "--uds", str(path), "--root-path", "/llm"), socket.socket(socket.AF_UNIX) as client:
        client.connect(str(path))
        client.sendall(b"GET /llm/v1/models HTTP/1.0\r\n\r\n")
        assert b'"id":"m"' in client.makefile("rb").read()
    assert not path.exists()


def test_a_busy_port_ends_the_program(server):
    port = server.url.rpartition(":")[2]
    result = subprocess.run([NIBBLE, "serve", TINY, "--port", port], capture_output=True, text=True, timeout=60)
    assert result.returncode != 0 and "in use" in result.stderr


def test_sigterm_lets_a_stream_finish():
    with Server(TINY, "--max-num-seqs", "1") as server:
        stream = server.complete([5], stream=True, n=16, max_tokens=255, ignore_eos=True)
        server.process.send_signal(signal.SIGTERM)
        assert len(list(stream)) == 16 * 255
        assert server.process.wait(60) == 0


def test_prompts_are_logged_only_on_request(server):
    server.complete("a secret")
    assert "secret" not in server.log()
    with Server(TINY, "--enable-log-requests") as talkative:
        assert talkative.complete("a secret", request_id="x\nforged").id == "cmpl-x\nforged"
        assert eventually(lambda: "a secret" in talkative.log()) and "\nforged" not in talkative.log()


def test_the_program_ends_while_a_request_is_still_being_prepared():
    slow = "{% set s = 'a' * 20000000 %}{% for i in range(99999) %}{% set t = s | upper %}{% endfor %}"
    body = {"messages": [{"role": "user", "content": "Hello"}], "chat_template": slow}
    with (
        Server(TINY, "--trust-request-chat-template", "--shutdown-timeout", "0") as server,
        ThreadPoolExecutor() as pool,
    ):
        response = pool.submit(server.request, "/v1/chat/completions", body)
        eventually(lambda: server.json("/load")["server_load"] == 1)
        server.process.send_signal(signal.SIGTERM)
        assert response.result().status == 503
        assert server.process.wait(60) == 0
