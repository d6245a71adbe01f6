"""`list`, `pull`, `rm` and shell completion, over a cache of the test's own."""

import fcntl
import hashlib
import json
import os
import pty
import select
import shutil
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from checkpoints import nibble
from serving import CHECKPOINTS, NIBBLE, POOLING, TINY

OLD, NEW = "a" * 40, "b" * 40


def files_of(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def with_config(files, **changes):
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | changes).encode()}


class Hub(BaseHTTPRequestHandler):
    """Every model has the server's `files`, at the commit NEW for main and OLD for any other revision."""

    def do_GET(self):
        files, status, headers = self.server.files, 200, {}
        if self.path.startswith("/api/"):
            commit = NEW if "/revision/main" in self.path else OLD
            body = json.dumps({"sha": commit, "siblings": [{"rfilename": name} for name in files]}).encode()
        else:
            body = files[self.path.split("/", 5)[5]]
            headers["ETag"] = hashlib.sha256(body).hexdigest()
            if self.headers["Range"]:
                first, last = self.headers["Range"].removeprefix("bytes=").split("-")
                part = body[int(first) : int(last or len(body)) + 1]
                headers["Content-Range"] = f"bytes {first}-{int(first) + len(part) - 1}/{len(body)}"
                body, status = part, 206
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def cache(tmp_path, monkeypatch):
    for name in ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_TOKEN"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    return tmp_path / "hub"


@pytest.fixture
def pull(cache, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")

        def pull_files(name, files, *flags):
            hub.files = files
            return nibble("pull", name, *flags)

        yield pull_files
        hub.shutdown()


@pytest.fixture
def two_revisions(pull, cache):
    """They share all but their configs."""
    pull("owner/tiny", with_config(files_of(TINY), note="old"), "--revision", "v1")
    pull("owner/tiny", files_of(TINY))
    return cache / "models--owner--tiny"


def listed():
    return json.loads(nibble("list", "--json", "--device", "cpu").stdout)["models"]


def test_an_empty_cache_says_what_to_do(cache):
    result = nibble("list")
    assert (result.returncode, result.stdout) == (0, "")
    assert "nibble pull" in result.stderr and str(cache) in result.stderr


def test_what_was_pulled_is_listed_and_runs_offline(pull, cache):
    result = pull("owner/gptq", files_of(CHECKPOINTS / "gptq-3bit"))
    snapshot = cache / "models--owner--gptq/snapshots" / NEW
    assert (result.returncode, result.stdout) == (0, f"{snapshot}\n")
    (model,) = listed()
    assert (model["model"], model["commit"], model["refs"], model["ok"]) == ("owner/gptq", NEW, ["main"], True)
    assert model["bytes"] == sum(file.stat().st_size for file in snapshot.iterdir())
    assert "3-bit" in model["quantization"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    assert nibble("run", "owner/gptq", "Hi", "--max-tokens", "1", "--device", "cpu", env=offline).returncode == 0


def test_pull_fetches_no_weights_that_would_not_load_unless_forced(pull):
    unknown = with_config(files_of(TINY), model_type="unheard_of", architectures=["Unheard"])
    result = pull("owner/odd", unknown)
    assert result.returncode == 1 and "unheard_of" in result.stderr and "--force" in result.stderr
    assert listed() == []
    assert pull("owner/odd", unknown, "--force").returncode == 0
    assert "unheard_of" in listed()[0]["problem"]
    assert "is a folder" in nibble("pull", TINY).stderr


@pytest.mark.parametrize(
    ("folder", "kind"), [("adapters/qwen3-gptq-all-linear", "an adapter"), ("drafters/llama-eagle3", "a drafter")]
)
def test_adapters_and_drafters_are_pulled_and_listed_as_such(pull, cache, folder, kind):
    files = files_of(CHECKPOINTS.parent / folder)
    del files["expected.json"]
    for _ in ["from the Hub", "from the cache"]:
        assert pull("owner/extra", files).returncode == 0
    assert files_of(cache / "models--owner--extra/snapshots" / NEW) == files
    assert nibble("list", "--device", "cpu").stdout.endswith(f"  only as {kind}\n")


def test_an_interrupted_download_is_listed_as_such(pull, cache):
    pull("owner/slow", files_of(TINY))
    weights = cache / "models--owner--slow/snapshots" / NEW / "model.safetensors"
    weights.resolve().rename(weights.resolve().with_suffix(".incomplete"))
    weights.unlink()
    assert "partly downloaded" in listed()[0]["problem"]
    pull("owner/slow", files_of(TINY))
    assert listed()[0]["ok"]


def test_the_table_says_why_a_model_does_not_run(pull, cache):
    pull("owner/broken", files_of(TINY))
    (cache / "models--owner--broken/snapshots" / NEW / "model.safetensors").resolve().unlink()
    pull("owner/embedder", files_of(POOLING / "bert-mean"))
    (cache / "models--owner--empty/blobs").mkdir(parents=True)
    (cache / "datasets--owner--words").mkdir()
    head, broken, embedder, empty = nibble("list", "--device", "cpu").stdout.splitlines()
    assert head.split() == ["MODEL", "REVISION", "SIZE", "FORMAT", "RUNS", "HERE"]
    column = head.index("RUNS HERE")
    assert broken[column:].startswith("no: ") and "safetensors" in broken
    assert embedder[column:] == "yes, to embed"
    assert empty[column:].startswith("no: ")


@pytest.mark.parametrize(
    ("answer", "goes"), [("y\n", True), ("Yes\r\n", True), ("n\n", False), ("\n", False), ("", False)]
)
def test_rm_asks_first(two_revisions, answer, goes):
    result = nibble("rm", "owner/tiny", input=answer)
    assert "Remove owner/tiny (main; v1), which frees" in result.stderr
    assert (result.returncode == 0, two_revisions.exists()) == (goes, not goes)


@pytest.mark.parametrize("revision", ["v1", OLD[:7]])
def test_rm_leaves_the_blobs_that_another_revision_uses(two_revisions, revision):
    blobs = set((two_revisions / "blobs").iterdir())
    config = (two_revisions / "snapshots" / OLD / "config.json").resolve()
    size = config.stat().st_size + len(OLD)
    result = nibble("rm", "owner/tiny", "--revision", revision, "-y")
    assert result.stdout == f"Removed owner/tiny (v1), and freed {size} B\n"
    assert set((two_revisions / "blobs").iterdir()) == blobs - {config}
    assert [(model["refs"], model["ok"]) for model in listed()] == [(["main"], True)]
    assert nibble("rm", "owner/tiny", "--revision", "main", "--yes").returncode == 0
    assert not two_revisions.exists()


def test_a_mistake_removes_nothing(two_revisions):
    before = set(two_revisions.rglob("*"))
    for words, cause in [
        (["owner/tiny", "owner/typo"], "owner/typo is not in the cache"),
        (["owner/tiny", "--revision", "v2"], "It has: main; v1"),
        (["owner/tiny", "--revision", ""], "is empty"),
        (["owner/tiny/../tiny"], "is not a Hub id"),
    ]:
        result = nibble("rm", "--yes", *words)
        assert result.returncode != 0 and cause in result.stderr
    with next((two_revisions.parent / ".locks" / two_revisions.name).iterdir()).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another process is downloading" in nibble("rm", "--yes", "owner/tiny").stderr
    assert set(two_revisions.rglob("*")) == before


def test_rm_follows_no_link_out_of_a_snapshot(two_revisions, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes").write_text("mine")
    (two_revisions / "snapshots" / OLD / "notes").symlink_to(tmp_path / "mine/notes")
    (two_revisions / "snapshots" / NEW / "folder").symlink_to(tmp_path / "mine")
    for revision in ["v1", "main"]:
        assert nibble("rm", "owner/tiny", "--revision", revision, "-y").returncode == 0
    assert (tmp_path / "mine/notes").read_text() == "mine"


SHELLS = {
    "bash": (["--norc"], "source <(nibble completion bash)"),
    "zsh": (["-f"], "autoload compinit; compinit -u -D; source <(nibble completion zsh)"),
    "fish": (["--no-config"], "nibble completion fish | source"),
}
COMPLETED = {
    "qua": "quantize",
    "rm owner/t": "rm owner/tiny",
    "serve owner/t": "serve owner/tiny",
    "serve m --max-mod": "serve m --max-model-len",
    "serve -tp 2 --log-format j": "serve -tp 2 --log-format json",
    "check m --device cp": "check m --device cpu",
    "check m --config sett": "check m --config settings.yaml",
}


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_in_a_real_shell(cache, tmp_path, shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    (cache / "models--owner--tiny").mkdir(parents=True)
    (tmp_path / "settings.yaml").touch()
    # It completes as the program does, and otherwise writes down its arguments.
    (tmp_path / "bin").mkdir()
    recorder = tmp_path / "bin/nibble"
    recorder.write_text(
        f'#!/bin/sh\ncase $1 in *complet*) exec "{Path(NIBBLE).resolve()}" "$@";; esac\necho "$@" >>ran\n'
    )
    recorder.chmod(0o755)
    flags, setup = SHELLS[shell]
    screen, terminal = pty.openpty()
    environment = os.environ | {
        "PATH": f"{recorder.parent}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "TERM": "dumb",
    }
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    with subprocess.Popen(["setsid", "-cw", shell, *flags, "-i"], cwd=tmp_path, env=environment, **streams) as process:
        os.write(screen, "\n".join([setup, *(f"nibble {typed}\t" for typed in COMPLETED), "exit\n"]).encode())
        deadline = time.monotonic() + 120
        while process.poll() is None and time.monotonic() < deadline:
            if select.select([screen], [], [], 0.1)[0]:
                os.read(screen, 65536)
        process.kill()
    os.close(screen)
    os.close(terminal)
    assert (tmp_path / "ran").read_text().splitlines() == list(COMPLETED.values())
