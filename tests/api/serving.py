"""Starts the real program for a test, and talks to it."""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path

import openai
import pytest

ROOT = Path(__file__).resolve().parents[2]
CHECKPOINTS = ROOT / "tests" / "data" / "checkpoints"
ADAPTERS = ROOT / "tests" / "data" / "adapters"
POOLING = ROOT / "tests" / "data" / "pooling"
TINY = CHECKPOINTS / "plain-llama"
NIBBLE = os.environ.get("NIBBLE", str(ROOT / "build" / "nibble"))
NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("vulkan", marks=pytest.mark.vulkan)]
DEVICES_FOR_TWO_RANKS = [
    "cpu",
    pytest.param("cuda:0,0", marks=pytest.mark.gpu),
    pytest.param("vulkan:0,0", marks=pytest.mark.vulkan),
]


def eventually(condition: Callable[[], object], seconds: float = 120) -> object:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.01)
    return value


class Server:
    """`nibble serve` on a free port, with the model named "m". Leaving it checks that it ends cleanly.

    Without a folder, the flags must give a --config file that lists models.
    Three threads share work unevenly. With two or three ranks, each has one.
    """

    def __init__(self, folder: Path | None, *flags: str, preexec_fn: Callable[[], None] | None = None) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        model = [str(folder), "--served-model-name", "m"] if folder else []
        command = [NIBBLE, "serve", *model, "--port", "0", "--device", "cpu"]
        command += ["--threads", "3", "--dtype", "float32", *flags]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, preexec_fn=preexec_fn)
        try:
            self.url = eventually(self._announced_url)
        except AssertionError:
            self.process.kill()
            raise
        self.client = self.connect()

    def _announced_url(self) -> str | None:
        assert self.process.poll() is None, self.log()
        found = re.search(r'Serving on (\S+?)(?:"})?\n', self.log())
        return found and found[1]

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self.client.close()
        self.process.send_signal(signal.SIGKILL if failure else signal.SIGTERM)
        status = self.process.wait(60)
        log = self.log()
        self._folder.cleanup()
        assert failure or status == 0, log[-30000:]

    def connect(self, api_key: str = "none", base_url: str | None = None, **options: object) -> openai.OpenAI:
        http_client = openai.DefaultHttpxClient(trust_env=False, **options)
        return openai.OpenAI(
            base_url=base_url or f"{self.url}/v1", api_key=api_key, max_retries=0, http_client=http_client
        )

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def request(self, path: str, body: object = None, headers: dict | None = None, method: str | None = None):
        """The response, whatever its status, with its body in `text`."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | (headers or {})
        try:
            response = NO_PROXY.open(urllib.request.Request(self.url + path, data, headers, method=method), timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            response.text = response.read().decode()
        return response

    def json(self, path: str, body: object = None) -> dict:
        return json.loads(self.request(path, body).text)

    def metric(self, name: str, labels: str = "") -> float:
        samples = re.findall(
            rf"^(?:vllm|nibble):{name}\{{.*{labels}.*\}} (\S+)$", self.request("/metrics").text, re.MULTILINE
        )
        assert samples, name
        return sum(map(float, samples))

    def complete(self, prompt: object = "Hello", stream: bool = False, **fields: object):
        """Greedy unless `fields` say otherwise. They may be vLLM's as well as OpenAI's."""
        return self.client.completions.create(
            model="m", prompt=prompt, stream=stream, extra_body={"temperature": 0} | fields
        )

    def chat(self, messages: object = "Hello", stream: bool = False, **fields: object):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.client.chat.completions.create(
            model="m", messages=messages, stream=stream, extra_body={"temperature": 0} | fields
        )

    def tokens(self, prompt: object = "Hello", **fields: object) -> list[int]:
        fields = {"ignore_eos": True, "return_token_ids": True} | fields
        return self.complete(prompt, **fields).choices[0].token_ids
