"""The `gpu` and `vulkan` markers.

Without a GPU their tests are skipped. With NIBBLE_REQUIRE_GPU or NIBBLE_REQUIRE_VULKAN set they fail instead, and a
Vulkan device in software counts.
"""

import functools
import os
import re
import subprocess

import pytest
from serving import NIBBLE


@functools.cache
def version() -> str:
    return subprocess.run([NIBBLE, "--version"], capture_output=True, text=True, timeout=120, check=True).stdout


def why_no_gpu() -> str | None:
    found = re.search(r"^CUDA: none: (.*)", version(), re.MULTILINE)
    return found and f"needs a GPU: {found[1]}"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, which it can share with other tests")
    config.addinivalue_line("markers", "vulkan: needs a GPU with Vulkan")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        if "NIBBLE_REQUIRE_GPU" in os.environ:
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    if item.get_closest_marker("vulkan") and "NIBBLE_REQUIRE_VULKAN" not in os.environ:
        found = re.search(r"^Vulkan: (none: .*|0: .*(; software;|cannot be used).*)", version(), re.MULTILINE)
        if found:
            pytest.skip(f"needs a GPU with Vulkan: {found[1]}")
