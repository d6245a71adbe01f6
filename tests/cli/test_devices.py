"""What the program says when its device, or the files behind it, let it down."""

import os
import shutil
import subprocess
import urllib.error

import pytest
from checkpoints import nibble
from serving import TINY, Server

OLD_DRIVER = """
extern "C" int cuInit(unsigned) { return 0; }
extern "C" int cuDriverGetVersion(int* version) { return *version = 11040, 0; }
"""


def test_auto_says_why_it_passes_over_a_gpu(tmp_path):
    compiler = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiler, input=OLD_DRIVER, text=True, check=True)
    folders = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    environment = os.environ | {"LD_LIBRARY_PATH": folders, "VK_DRIVER_FILES": "/nothing"}
    result = nibble("check", TINY, env=environment)
    assert result.returncode == 0
    assert "using the CPU, though this machine has NVIDIA's driver" in result.stderr
    has_module = "libnibble_cuda.so" not in result.stderr
    assert not has_module or "the NVIDIA driver supports CUDA 11.4" in result.stderr
    assert "NVIDIA" not in nibble("check", TINY, "--device", "cpu", env=environment).stderr


def test_weights_that_are_cut_short_under_a_server_are_named(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    server = Server(folder)
    os.truncate(folder / "model.safetensors", 0)
    with pytest.raises((ConnectionError, urllib.error.URLError)):
        server.request("/v1/completions", {"prompt": [1, 2, 3]})
    assert server.process.wait(30) == 1
    assert "model.safetensors was cut short" in server.log()
