"""Checks the formatting, lints and types of the C++, Rust, Python and TypeScript sources. `make lint` runs this."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import tidy
from tidy import ROOT


def project_files(paths: list[str]) -> list[Path]:
    """Those that git tracks or would track."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *paths]
    names = subprocess.check_output(command, text=True).split("\0")
    return sorted({Path(name).resolve() for name in names if Path(name).is_file()})


def with_suffix(files: list[Path], *suffixes: str) -> list[Path]:
    return [file for file in files if file.suffix in suffixes]


def sources_for_tidy(files: list[Path]) -> set[Path]:
    """A header is checked through the sources beside it."""
    folders = {header.parent for header in with_suffix(files, ".h", ".cuh")}
    beside = [file for file in project_files([str(ROOT)]) if file.parent in folders]
    return set(with_suffix(files + beside, ".cpp", ".cu"))


def plan_steps(files: list[Path], build: Path, rewrite: bool) -> dict[str, Callable[[], bool]]:
    def step(*command: str | Path) -> Callable[[], bool]:
        environment = os.environ | {"CARGO_TARGET_DIR": str(build / "clippy"), "RUSTC_BOOTSTRAP": "nibble_bridge"}
        return lambda: subprocess.run(command, cwd=ROOT, env=environment).returncode == 0

    cpp = with_suffix(files, ".h", ".cpp", ".cuh", ".cu")
    python = with_suffix(files, ".py")
    typed = [file for file in python if not file.is_relative_to(ROOT / "tests")]
    manifest = f"--manifest-path={ROOT / 'src/text/bridge/Cargo.toml'}"
    check = [] if rewrite else ["--check"]

    steps = {}
    if python:
        steps["ruff format"] = step(sys.executable, "-m", "ruff", "format", "--quiet", *check, *python)
        steps["ruff"] = step(sys.executable, "-m", "ruff", "check", "--quiet", *(["--fix"] if rewrite else []), *python)
    if typed and not rewrite:
        steps["mypy"] = step(sys.executable, "-m", "mypy", "--no-error-summary", *typed)
    if with_suffix(files, ".rs"):
        steps["rustfmt"] = step("cargo", "fmt", manifest, *check)
        if not rewrite:
            steps["clippy"] = step("cargo", "clippy", manifest, "--quiet", "--locked", "--", "-Dwarnings")
    if any(file.is_relative_to(ROOT / "web") for file in files):
        name, script = ("biome", "format") if rewrite else ("biome and tsc", "lint")
        steps[name] = step("npm", "run", "--silent", "--prefix", ROOT / "web", script)
    if cpp:
        steps["clang-format"] = step("clang-format-19", *(["-i"] if rewrite else ["--dry-run", "--Werror"]), *cpp)
        if not rewrite:
            steps["clang-tidy"] = lambda: tidy.check(build, sources_for_tidy(files))
    return steps


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", default=[str(ROOT)], help="files or folders; by default, all")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="a configured build folder")
    parser.add_argument("--format", action="store_true", help="rewrite the formatting instead of checking")
    args = parser.parse_args()

    steps = plan_steps(project_files(args.paths), args.build.resolve(), args.format)
    if not steps:
        parser.error(f"no C++, Rust, Python or TypeScript sources in {' '.join(args.paths)}")
    failed = []
    for name, step in steps.items():
        start = time.monotonic()
        if not step():
            failed.append(name)
        print(f"{name}: {'FAILED' if name in failed else 'ok'} ({time.monotonic() - start:.0f} s)", flush=True)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
