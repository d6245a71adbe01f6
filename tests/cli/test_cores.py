"""Which cores the program uses."""

import os
from pathlib import Path

import pytest
from checkpoints import assert_answers, nibble
from serving import CHECKPOINTS, TINY, Server

CORES = sorted(os.sched_getaffinity(0))

pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")


def test_threads_keep_within_the_affinity_mask():
    assert ", 1 thread" in nibble("--version", preexec_fn=lambda: os.sched_setaffinity(0, CORES[-1:])).stdout


@pytest.mark.parametrize("memory", ["[numa]", "[numa] [numa]"], ids=["plain", "with nodes of memory alone"])
def test_each_rank_keeps_its_threads_on_a_numa_node_of_its_own(monkeypatch, memory):
    # hwloc takes two real cores for two sockets, and really binds to them.
    monkeypatch.setenv("HWLOC_SYNTHETIC", f"package:2 {memory} pu:1(indexes={CORES[0]},{CORES[1]})")
    monkeypatch.setenv("HWLOC_THISSYSTEM", "1")
    with Server(TINY, "-tp", "2", "--threads", "6") as server:
        assert_answers(server, TINY)
        masks = [os.sched_getaffinity(int(task.name)) for task in Path(f"/proc/{server.process.pid}/task").iterdir()]
    assert masks.count({CORES[0]}) >= 3  # rank 0 starts the server's threads too
    assert masks.count({CORES[1]}) == 3


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="needs a kernel with NUMA")
@pytest.mark.parametrize(("ranks", "interleaved"), [("1", True), ("2", False)])
def test_only_a_rank_that_spans_numa_nodes_interleaves_its_weights(monkeypatch, ranks, interleaved):
    monkeypatch.setenv("HWLOC_SYNTHETIC", f"package:2 [numa] pu:1(indexes={CORES[0]},{CORES[1]})")
    monkeypatch.setenv("HWLOC_THISSYSTEM", "1")
    model = CHECKPOINTS / "gptq-3bit"
    with Server(model, "-tp", ranks) as server:
        assert_answers(server, model)
        assert (" interleave:" in Path(f"/proc/{server.process.pid}/numa_maps").read_text()) == interleaved
