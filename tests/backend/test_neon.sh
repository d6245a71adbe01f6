#!/usr/bin/env bash
# Builds the op tests for 64-bit Arm and runs the NEON kernels under qemu-user. Arguments go to GoogleTest.
# It needs these Debian packages: g++-aarch64-linux-gnu qemu-user googletest libfmt-dev
set -euo pipefail
cd "$(dirname "$0")/../.."

readonly BUILD=build-arm64
cmake -S tests/backend/arm64 -B $BUILD -G Ninja -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
cmake --build $BUILD

# Emulation is slow, so the tests at real models' sizes run only when a filter names them.
exec qemu-aarch64 -L /usr/aarch64-linux-gnu $BUILD/backend_test '--gtest_filter=*neon*:Cpu*-*OfL*:*OfG*:*OfS*:*portable*' "$@"
