#!/usr/bin/env bash
# Installs what a job lacks, and is silent when it lacks nothing.
#
#   setup.sh build          compilers, libraries and Rust
#   setup.sh test FOLDER    the tests' Python environment, in FOLDER/venv-test
#   setup.sh lint FOLDER    the linters, with the Python ones in FOLDER/venv-lint
set -euo pipefail
cd "$(dirname "$0")/.."

readonly OLDEST_RUST=1.87
readonly BUILD_PACKAGES=(
  ca-certificates cmake g++ ninja-build pkgconf
  libboost-dev libcli11-dev libcurl4-openssl-dev libfmt-dev libgtest-dev libhwloc-dev libpcre2-dev libsimdjson-dev
  libedit-dev libgif-dev libjpeg-dev libpng-dev libsystemd0 libwebp-dev
  libspdlog-dev libssl-dev libutfcpp-dev libyaml-cpp-dev nlohmann-json3-dev prometheus-cpp-dev zlib1g-dev
  libopenblas0-pthread libopenmpi-dev openmpi-bin
)

die() {
  echo "setup: $*" >&2
  exit 1
}

has() { command -v "$1" >/dev/null; }

apt_get() {
  local command=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 -o Dpkg::Use-Pty=0 "$@")
  if ((EUID == 0)); then
    "${command[@]}"
  elif has sudo; then
    sudo "${command[@]}"
  else
    die "there is no sudo. As root, install those packages with apt-get, then run make again"
  fi
}

update_lists() {
  # One broken source should not stop an install from the others.
  [[ -v lists_updated ]] || apt_get update || true
  lists_updated=1
}

install_packages() {
  if ! has apt-get; then
    echo "setup: this system has no apt. It needs its own equivalents of: $*" >&2
    return
  fi
  local package missing=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status} ' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  echo "setup: installing ${missing[*]}"
  update_lists
  apt_get install -y --no-install-recommends "${missing[@]}"
}

rust_is_recent() {
  local version
  version=$(cargo --version 2>/dev/null | cut -d' ' -f2) && printf '%s\n' "$OLDEST_RUST" "$version" | sort -CV
}

# A minimal Debian does not list the suite, and its sources are left as they are.
install_from_security_suite() {
  grep -qx ID=debian /etc/os-release || return 0
  local folder codename
  folder=$(mktemp -d)
  codename=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
  chmod 755 "$folder"
  mkdir -p "$folder/lists/partial"
  printf 'deb http://deb.debian.org/%s main\n' "debian $codename" "debian-security $codename-security" >"$folder/list"
  local only_these=(-o "Dir::Etc::SourceList=$folder/list" -o Dir::Etc::SourceParts=- -o "Dir::State::Lists=$folder/lists")
  apt_get "${only_these[@]}" update
  apt_get "${only_these[@]}" install -y --no-install-recommends "$@"
  rm -rf "$folder" 2>/dev/null || true # apt may have run as another user
}

install_rust() {
  rust_is_recent && return
  if ! has rustup && has apt-get; then
    # Debian's plain cargo is too old. It keeps a current one, for its browsers, under these names.
    echo "setup: Rust $OLDEST_RUST or later is needed; installing cargo-web and rustc-web in place of any older one"
    update_lists
    if apt-cache show cargo-web &>/dev/null; then apt_get install -y --no-install-recommends cargo-web rustc-web; fi
    hash -r
    rust_is_recent || install_from_security_suite cargo-web rustc-web
  fi
  rust_is_recent || die "Rust $OLDEST_RUST or later is needed. With rustup: rustup update stable && rustup default stable"
}

install_rust_linters() {
  cargo clippy --version &>/dev/null && cargo fmt --version &>/dev/null && return
  if has rustup; then
    rustup component add clippy rustfmt
  else
    install_packages rust-web-clippy rustfmt-web
  fi
}

install_web_linters() {
  cmp -s web/package-lock.json web/node_modules/installed.json && return
  (cd web && npm ci --ignore-scripts --no-audit --no-fund --no-update-notifier --loglevel=error)
  cp web/package-lock.json web/node_modules/installed.json
}

install_python_environment() {
  local folder=$1 requirements=$2
  cmp -s "$requirements" "$folder/requirements.txt" && "$folder/bin/python" -c '' 2>/dev/null && return
  python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
  echo "setup: installing $requirements in $folder"
  python3 -m venv --clear "$folder"
  "$folder/bin/python" -m pip install --quiet --disable-pip-version-check -r "$requirements"
  cp "$requirements" "$folder/requirements.txt"
}

case ${1-}:$# in
  build:1)
    [[ ! -v NIBBLE_CONDA ]] || exit 0 # with-conda.sh has brought it all
    install_packages "${BUILD_PACKAGES[@]}"
    has npm || install_packages npm
    install_rust
    ;;
  test:2)
    # The tests that need these are skipped without them.
    [[ -v NIBBLE_CONDA ]] || (install_packages chromium fish zsh) || echo "setup: going on without them" >&2
    install_python_environment "$2/venv-test" tests/requirements.txt
    ;;
  lint:2)
    install_packages clang-format-19 git
    # Earlier versions check the libraries' headers too, which takes several times as long.
    has clang-tidy-22 || (install_packages clang-tidy-22) || install_from_security_suite clang-tidy-22
    has clang-tidy-22 || die "linting needs clang-tidy-22 on the PATH"
    install_rust_linters
    install_web_linters
    install_python_environment "$2/venv-lint" scripts/requirements.txt
    ;;
  *)
    die "usage: setup.sh build | test FOLDER | lint FOLDER"
    ;;
esac
