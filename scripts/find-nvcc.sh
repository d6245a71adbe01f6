#!/usr/bin/env bash
# Prints the path of nvcc. If there is none, installs conda-forge's (2.1 GB, no root needed) in the user's cache.
#
#   CUDACXX=$(scripts/find-nvcc.sh) make
set -euo pipefail

readonly VERSION=13.0
readonly PREFIX=${XDG_CACHE_HOME:-$HOME/.cache}/nibble/cuda-$VERSION

if command -v "${CUDACXX:-nvcc}" || command -v /usr/local/cuda/bin/nvcc; then exit; fi

if [[ ! -e $PREFIX/installed ]]; then
  if ! installer=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "nvcc was not found. Install the CUDA toolkit, or micromamba for this script to fetch it with." >&2
    exit 1
  fi
  rm -rf "$PREFIX"
  "$installer" create --yes --quiet --prefix "$PREFIX" --override-channels --channel conda-forge \
    "cuda-version=$VERSION" "cuda-nvcc=$VERSION" cuda-cudart-dev cuda-cudart-static libcublas-dev >&2
  touch "$PREFIX/installed"
fi
echo "$PREFIX/bin/nvcc"
