#!/usr/bin/env bash
# The Vulkan backend on lavapipe, under the validation layer: the op tests, and the founding checkpoints at two sizes of
# subgroup. Lavapipe is slow, so real models' shapes are left out. It takes a folder that `make test` has built.
set -euo pipefail
cd "$(dirname "$0")/../.."
[[ -v NIBBLE_REQUIRE_VULKAN ]] || exec scripts/on-lavapipe.sh tests/backend/test_vulkan.sh "$@"
build=${1:-build}

ops() { "$build/backend_test" --gtest_brief=1 --gtest_filter="$1"; }
program() { NIBBLE=$(realpath "$build/nibble") "$build/venv-test/bin/python" -m pytest -q -m vulkan "$@"; }

readonly SLOW='*.AttentionOf*:*.ExpertsOf*:*.LatentOf*:*.ProductsOf*:*.Draws*'
readonly FOUNDING='(seed-gemma4-autoround or seed-laguna or seed-llama4-quark-mxfp4)'

# Lavapipe compiles on one thread, so these two run together.
(
  ops "Vulkan.*:*/vulkan_fast-$SLOW"
  NIBBLE_TEST_CASE='edits and a mask' ops '*.Draws*/vulkan_float32'
  program tests/cli/test_stages.py -k 'before_a_gpu and laguna'
  program tests/cli/test_pairings.py -k 'on_the_cpu and layers-vulkan'
) &
first=$!
(
  ops "*/vulkan_float32-$SLOW:*.AttentionLongContext*:*.Bidirectional*"
  ops '*.Gated/vulkan_plain_fast:*.ExpertsThatDiffer/vulkan_plain_fast:*.AttentionMasks/vulkan_plain_fast'
  program tests/cli/test_vulkan.py
  program tests/cli/test_answers.py -k "$FOUNDING and (one_rank or two_ranks)"
  program tests/cli/test_speculation.py -k 'drafts_for_itself and qwen3-moe'
  program tests/cli/test_adapters.py -k 'more_adapters_than_slots'
  program tests/api/test_images.py -k 'test_exact and gemma4-31b'
  LP_NATIVE_VECTOR_WIDTH=512 program tests/cli/test_answers.py -k "$FOUNDING and one_rank and fast"
) &
status=0
for job in $first $!; do wait "$job" || status=1; done
exit $status
