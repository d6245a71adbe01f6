"""The Vulkan backend, from the command line. test_answers.py and others also run on it, as one of their DEVICES."""

import json
import os
import subprocess

import pytest
from checkpoints import assert_right, check, messages, nibble
from serving import CHECKPOINTS, TINY

LAGUNA = CHECKPOINTS / "seed-laguna-int4-int8-experts"

# It stands in for Vulkan's loader, and passes on all but the one call that FAULT names.
FAULTY_LOADER = """
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
typedef void* (*Find)(void*, const char*);
static int lost(void) { return -4; }
static int out_of_memory(void) { return -2; }
static void nothing(void) {}
static int (*enumerate)(void*, unsigned*, void**);
static int first_twice(void* instance, unsigned* count, void** devices) {
  unsigned one = 1;
  if (devices) enumerate(instance, &one, devices), devices[1] = devices[0];
  *count = 2;
  return 0;
}
void* vkGetInstanceProcAddr(void* instance, const char* name) {
  Find real = (Find)dlsym(dlopen(getenv("REAL_LOADER"), RTLD_NOW), "vkGetInstanceProcAddr");
  if (strcmp(name, getenv("FAULT")) != 0) return real(instance, name);
  if (strcmp(name, "vkQueueSubmit") == 0) return lost;
  if (strcmp(name, "vkEnumeratePhysicalDevices") == 0) return enumerate = real(instance, name), first_twice;
  return strcmp(name, "vkAllocateMemory") == 0 ? (void*)out_of_memory : (void*)nothing;
}
"""


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loader")
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libvulkan.so.1"]
    subprocess.run(compiler, input=FAULTY_LOADER, text=True, check=True)
    loading = nibble("--version", env=os.environ | {"LD_DEBUG": "libs"}).stderr.splitlines()
    real = next(line.split()[-1] for line in loading if "calling init" in line and "libvulkan.so" in line)
    folders = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return lambda call: os.environ | {"LD_LIBRARY_PATH": folders, "REAL_LOADER": real, "FAULT": call}


def test_check_plans_for_a_card_that_is_not_there():
    memory = check(LAGUNA, "--device", "vulkan", "--device-memory", "32G", "-tp", "2")["memory"]
    assert memory["device"] == "a GPU with 32.0 GiB"
    assert [rank["total_bytes"] <= memory["budget_bytes"] for rank in memory["ranks"]] == [True, True]
    assert "does not fit" in messages(check(LAGUNA, "--device", "vulkan", "--device-memory", "100M")["problems"])


def test_a_missing_driver_is_named():
    result = nibble("run", TINY, "Hi", "--device", "vulkan", env=os.environ | {"VK_DRIVER_FILES": "/nothing"})
    assert result.returncode == 1
    assert "--device cpu" in result.stderr


def test_the_self_test_takes_no_model_and_reports_each_kernel():
    assert nibble("check", TINY, "--self-test").returncode == 2
    report = json.loads(nibble("check", "--self-test", "--device", "cpu", "--json").stdout)
    errors = {(result["name"], result["precision"]): result["error"] for result in report["devices"][0]["results"]}
    assert report["ok"]
    assert errors["experts", "float32"] == 0 < errors["experts", "fast"]


@pytest.mark.vulkan
def test_auto_never_takes_a_software_gpu():
    first = next(line for line in nibble("--version").stdout.splitlines() if line.startswith("Vulkan: 0: "))
    assert "subgroups of" in first
    assert check(TINY, "--device", "vulkan")["memory"]["device"] == first.removeprefix("Vulkan: 0: ")
    assert "software" not in check(TINY, "--device", "auto")["memory"]["device"]


@pytest.mark.vulkan
def test_a_gpu_with_two_drivers_is_known_for_one(faulty):
    lines = nibble("--version", env=faulty("vkEnumeratePhysicalDevices")).stdout.splitlines()
    assert ["listed above too" in line for line in lines if line.startswith("Vulkan: ")] == [False, True]


@pytest.mark.vulkan
@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("vkQueueSubmit", "the GPU was lost"),
        ("vkAllocateMemory", "the GPU ran out of memory while allocating"),
        ("vkCmdDispatch", "gives wrong answers"),
    ],
)
def test_a_failing_driver_ends_the_launch_with_its_cause(faulty, call, message):
    result = nibble("run", TINY, "Hi", "--device", "vulkan", env=faulty(call))
    assert result.returncode == 1
    assert message in result.stderr


@pytest.mark.vulkan
def test_the_self_test_reports_a_failing_driver(faulty):
    result = nibble("check", "--self-test", "--device", "vulkan", env=faulty("vkQueueSubmit"))
    assert result.returncode == 1
    assert "experts: the GPU was lost" in result.stdout
    assert " ok" not in result.stdout


@pytest.mark.vulkan
def test_the_least_that_a_device_may_have(monkeypatch):
    monkeypatch.setenv("NIBBLE_VULKAN", "matrices=0,dots=0,threads=128,shared=32768,allocation=1000000")
    assert_right(LAGUNA, "--device", "vulkan", "--max-num-batched-tokens", "32", "--max-num-seqs", "8", exact=False)
