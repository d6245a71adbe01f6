"""Ranks as processes of Open MPI."""

import ctypes
import json
import os
import re
import resource
import shlex
import shutil
import signal
import subprocess
import threading
from pathlib import Path
from unittest import mock

import openai
import pytest
from checkpoints import assert_answers, logprobs, nibble, scores
from serving import CHECKPOINTS, NIBBLE, Server, eventually

LAGUNA = CHECKPOINTS / "seed-laguna-int4-int8-experts"
MPIRUN = ["mpirun", "--oversubscribe", "--allow-run-as-root", "--bind-to", "none"]

pytestmark = pytest.mark.skipif(
    not shutil.which("mpirun") or "MPI:  none" in nibble("--version").stdout, reason="needs Open MPI"
)

# Open MPI's plug-ins leak, and are unloaded before a suppression could name them. One takes locks in two orders.
OPEN_MPI_FAULTS = "LSAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=detect_deadlocks=0"
# NCCL refuses two ranks on one GPU, unless it takes them to be on two machines.
AS_TWO_MACHINES = (
    "NIBBLE_ALWAYS_NCCL=1 NCCL_DEBUG=VERSION NCCL_SOCKET_IFNAME=lo NCCL_HOSTID=machine$OMPI_COMM_WORLD_RANK"
)
SHARED_GPU = ["--device", "cuda:0,0", "--gpu-memory-utilization", "0.2", "--kv-cache-memory-bytes", "64M"]


def has_nccl():
    try:
        return bool(ctypes.CDLL("libnccl.so.2"))
    except OSError:
        return False


def launch(tmp_path, processes, flags, variables="", folder=LAGUNA):
    rank = ["sh", "-c", f'{OPEN_MPI_FAULTS} {variables} exec "$0" "$@"', NIBBLE]
    launcher = tmp_path / "launch"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join([*MPIRUN, "-n", str(processes), *rank])} "$@"\n')
    launcher.chmod(0o755)
    with mock.patch("serving.NIBBLE", str(launcher)):
        return Server(folder, *flags)


@pytest.fixture(
    params=[
        pytest.param(("", []), id="cpu"),
        pytest.param(("", SHARED_GPU), id="gpu", marks=pytest.mark.gpu),
        pytest.param((AS_TWO_MACHINES, SHARED_GPU), id="nccl", marks=pytest.mark.gpu),
    ]
)
def job(request, tmp_path):
    variables, flags = request.param
    through_nccl = variables == AS_TWO_MACHINES
    if through_nccl and not has_nccl():
        pytest.skip("needs NCCL")
    server = launch(tmp_path, 2, ["-tp", "2", *flags], variables)
    yield server
    server.process.terminate()
    server.process.wait(30)
    assert ("NCCL version" in server.log()) == through_nccl


def ranks_of(job):
    """Each rank's process id, in rank order."""
    children = Path(f"/proc/{job.process.pid}/task/{job.process.pid}/children").read_text().split()
    environments = {int(pid): Path(f"/proc/{pid}/environ").read_bytes() for pid in children}
    return sorted(environments, key=lambda pid: int(re.search(rb"WORLD_RANK=(\d+)", environments[pid])[1]))


def is_gone(pid):
    try:
        return "\nState:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


def test_two_processes_match_one_rank_and_stop_cleanly(job):
    assert_answers(job, LAGUNA)
    assert logprobs(job, list(range(1, 100, 3)), 0) == pytest.approx(scores(LAGUNA), abs=1e-3)
    os.kill(ranks_of(job)[0], signal.SIGTERM)
    assert job.process.wait(30) == 0, job.log()


@pytest.mark.parametrize("victim", [0, 1])
def test_the_death_of_a_rank_ends_the_job_and_its_requests(job, victim):
    ranks, outcome = ranks_of(job), []

    def ask():
        body = {"prompt": [1], "max_tokens": 2000, "n": 16, "ignore_eos": True}
        try:
            outcome.append(json.loads(job.request("/v1/completions", body).text).get("error", "an answer"))
        except OSError as error:
            outcome.append(error)

    client = threading.Thread(target=ask)
    client.start()
    eventually(lambda: job.metric("num_requests_running"))
    os.kill(ranks[victim], signal.SIGKILL)
    assert job.process.wait(10) != 0
    client.join(10)
    assert len(outcome) == 1
    assert outcome != ["an answer"]
    assert f"rank {victim}" in job.log()
    eventually(lambda: all(map(is_gone, ranks)), seconds=5)


def test_two_stages_of_two_ranks_match_one_rank_and_stop_cleanly(tmp_path):
    job = launch(tmp_path, 4, ["-pp", "2", "-tp", "2", "--threads", "1", "--max-num-batched-tokens", "16"])
    try:
        assert_answers(job, LAGUNA)
        os.kill(ranks_of(job)[0], signal.SIGTERM)
        assert job.process.wait(30) == 0, job.log()
    finally:
        job.process.terminate()


@pytest.mark.parametrize(
    ("stage", "fate", "error"),
    [(0, signal.SIGKILL, "has stopped"), (1, signal.SIGKILL, "has stopped"), (1, signal.SIGSTOP, "is stuck")],
)
def test_a_stage_that_dies_or_hangs_is_named_to_its_clients(tmp_path, stage, fate, error):
    timeout = "2" if fate == signal.SIGSTOP else "0"
    job = launch(tmp_path, 3, ["-pp", "3", "--threads", "1", "--step-timeout", timeout])
    try:
        ranks = ranks_of(job)
        stream = job.complete([1], stream=True, max_tokens=2000, n=16, ignore_eos=True)
        next(stream)
        os.kill(ranks[2 - stage], fate)
        with pytest.raises(openai.APIError, match=f"stage {stage} {error}"):
            list(stream)
        assert job.process.wait(30) != 0
        eventually(lambda: all(map(is_gone, ranks)), seconds=5)
    finally:
        job.process.terminate()


@pytest.mark.skipif(b"san_init\0" in Path(NIBBLE).read_bytes(), reason="sanitizers map terabytes")
@pytest.mark.parametrize("spare", [0, 200_000])
def test_a_stage_that_runs_out_of_memory_is_named(tmp_path, spare):
    error = "stage 0: (Cannot allocate|std::bad_alloc)" if spare else "stage 0(:| has stopped)"
    job = launch(tmp_path, 2, ["-pp", "2", "--threads", "1", "--step-timeout", "20"])
    try:
        job.complete([1])
        stage = ranks_of(job)[1]
        limit = int(Path(f"/proc/{stage}/statm").read_text().split()[0]) * resource.getpagesize() + spare
        resource.prlimit(stage, resource.RLIMIT_AS, (limit, limit))
        with pytest.raises(openai.APIError, match=error):
            job.complete([2] * 500)
        assert job.process.wait(30) != 0
    finally:
        job.process.terminate()


def test_the_number_of_ranks_must_match(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "3")
    result = nibble("serve", LAGUNA, "-tp", "2")
    assert result.returncode == 2
    assert "mpirun started 3 ranks" in result.stderr


def test_ranks_with_different_checkpoints_refuse_to_start(copy):
    other = copy(LAGUNA.name)
    other.config["moe_routed_scaling_factor"] = 1.0
    # Debian 13's mpirun crashes when it is given a command for each rank.
    script = 'shift "$OMPI_COMM_WORLD_RANK"; exec "$0" serve "$1" --port 0 -tp 2 --device cpu'
    command = [*MPIRUN, "-n", "2", "sh", "-c", script, NIBBLE, LAGUNA, other.save()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    assert "ranks 0 and 1 differ" in result.stderr
