#!/usr/bin/env bash
# Runs a command with lavapipe, Mesa's software GPU, as the only Vulkan device, and under the validation layer.
#
#   scripts/on-lavapipe.sh build/nibble check --self-test --device vulkan
#   LP_NATIVE_VECTOR_WIDTH=512 scripts/on-lavapipe.sh build/backend_test --gtest_filter='*vulkan*'   # subgroups of 16
set -euo pipefail

prefix=$("$(dirname "$0")/find-vulkan.sh")
# The driver needs conda's C++ runtime, but nibble must keep the system's other libraries.
mkdir -p "$prefix/runtime"
for library in libvulkan.so.1 libstdc++.so.6 libgcc_s.so.1 libVkLayer_khronos_validation.so; do
  [[ -e $prefix/runtime/$library ]] || ln -s "../lib/$library" "$prefix/runtime/"
done
export LD_LIBRARY_PATH=$prefix/runtime${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export VK_DRIVER_FILES=$prefix/share/vulkan/icd.d VK_LAYER_PATH=$prefix/share/vulkan/explicit_layer.d
export NIBBLE_REQUIRE_VULKAN=1 NIBBLE_VULKAN_VALIDATE=1
# Tests spend far longer compiling shaders than running them.
export GALLIVM_PERF=nopt
exec "$@"
