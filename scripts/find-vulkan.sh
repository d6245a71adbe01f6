#!/usr/bin/env bash
# Prints the folder of a glslc and Vulkan headers that know cooperative matrices, which Debian 12's do not. It installs
# conda-forge's (400 MB, no root needed) in the user's cache, with lavapipe and the validation layer for the tests.
#
#   VULKAN_SDK=$(scripts/find-vulkan.sh) make
set -euo pipefail

readonly VERSION=1.4.341
readonly PREFIX=${XDG_CACHE_HOME:-$HOME/.cache}/nibble/vulkan-$VERSION

if [[ ! -e $PREFIX/installed ]]; then
  if ! installer=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "Install micromamba for this script to fetch glslc with, or set VULKAN_SDK to the Vulkan SDK." >&2
    exit 1
  fi
  rm -rf "$PREFIX"
  "$installer" create --yes --quiet --prefix "$PREFIX" --override-channels --channel conda-forge shaderc=2026.3 \
    mesa-lavapipe=26.2 "libvulkan-headers=$VERSION" "libvulkan-loader=$VERSION" "vulkan-validation-layers=$VERSION" >&2
  touch "$PREFIX/installed"
fi
echo "$PREFIX"
