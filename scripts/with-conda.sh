#!/usr/bin/env bash
# Runs a command with the compilers and libraries of environment.yml, which it installs in the user's cache. It needs
# micromamba, mamba or conda, but neither root nor any one distribution.
#
#   scripts/with-conda.sh make serve
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
readonly PREFIX=${XDG_CACHE_HOME:-$HOME/.cache}/nibble/env

if (($# == 0)); then
  echo "usage: with-conda.sh COMMAND..." >&2
  exit 2
fi

if [[ ! -f $PREFIX/environment.yml || $(<"$root/environment.yml") != "$(<"$PREFIX/environment.yml")" ]]; then
  if ! installer=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "with-conda: install micromamba, mamba or conda first. None of them needs root." >&2
    exit 1
  fi
  echo "with-conda: installing environment.yml in $PREFIX" >&2
  rm -rf "$PREFIX"
  "$installer" env create --yes --quiet --prefix "$PREFIX" --file "$root/environment.yml" >&2
  cp "$root/environment.yml" "$PREFIX/"
fi

# Not activated: that would add conda-forge's own -march and hardening flags to the kernels.
export NIBBLE_CONDA=$PREFIX PATH=$PREFIX/bin:$PATH CMAKE_PREFIX_PATH=$PREFIX
export CC=$PREFIX/bin/x86_64-conda-linux-gnu-gcc CXX=$PREFIX/bin/x86_64-conda-linux-gnu-g++
export AR=$PREFIX/bin/x86_64-conda-linux-gnu-ar CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=$CC
export PKG_CONFIG_LIBDIR=$PREFIX/lib/pkgconfig:$PREFIX/share/pkgconfig
export LDFLAGS=-L$PREFIX/lib # the libraries need a newer libstdc++ than the compiler has
exec "$@"
