"""The `gpu` marker. Without a GPU its tests are skipped, or fail if NIBBLE_REQUIRE_GPU is set."""

import functools
import os
import re
import subprocess

import pytest
from serving import NIBBLE


@functools.cache
def why_no_gpu() -> str | None:
    version = subprocess.run([NIBBLE, "--version"], capture_output=True, text=True, timeout=120, check=True)
    found = re.search(r"^CUDA: none: (.*)", version.stdout, re.MULTILINE)
    return found and f"needs a GPU: {found[1]}"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, which it can share with other tests")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        if "NIBBLE_REQUIRE_GPU" in os.environ:
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
