"""Gathers the licence texts of all that a package holds, from the packages that it came in."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
LICENCE_FILE = re.compile(r"(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)
# Compiled into the program, so no library in the bundle shows them.
COMPILED_IN = {"libboost-headers", "nlohmann_json", "rust", "utfcpp"}
# libjpeg-turbo's licence asks a program's documentation for this sentence.
CREDIT = "This software is based in part on the work of the Independent JPEG Group."


@dataclass(frozen=True)
class Component:
    name: str
    licence: str
    source: str
    files: list[Path]


def licence_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("*") if file.is_file() and LICENCE_FILE.match(file.name))


def conda_records(prefix: Path) -> list[dict[str, Any]]:
    return [json.loads(file.read_text()) for file in sorted(prefix.glob("conda-meta/*.json"))]


def conda_component(record: dict[str, Any], prefix: Path) -> Component:
    information = Path(record["extracted_package_dir"], "info")
    files = sorted(file for file in information.glob("licenses/**/*") if file.is_file())
    files += [prefix / name for name in record["files"] if name.startswith("share/licenses/")]
    if record["name"] == "utfcpp":
        files.append(prefix / "include/utf8.h")  # its package has the licence nowhere else
    if record["name"] == "libgcc":
        # GCC's packages have only their exception to the GPL, version 3. make is under the same version.
        files += conda_component(next(one for one in conda_records(prefix) if one["name"] == "make"), prefix).files
    home = json.loads((information / "about.json").read_text()).get("home", "")
    source = f"{home}, as built by conda-forge ({record['build']})"
    return Component(f"{record['name']} {record['version']}", record["license"], source, files)


def conda_packages(prefix: Path, libraries: list[Path]) -> Iterator[Component]:
    names = {str(library.relative_to(prefix.resolve())) for library in libraries}
    for record in conda_records(prefix):
        if record["name"] in COMPILED_IN or not names.isdisjoint(record["files"]):
            yield conda_component(record, prefix)


def found_by_cmake(build: Path, variable: str) -> Path | None:
    found = re.search(rf"^{variable}:\w+=(/.*)", (build / "CMakeCache.txt").read_text(), re.MULTILINE)
    return Path(found[1]).resolve() if found else None


def package_around(path: Path, name: str) -> Component:
    """From the conda environment that the path lies in."""
    for prefix in path.parents:
        for record in conda_records(prefix):
            if record["name"] == name:
                return conda_component(record, prefix)
    sys.exit(f"no licence was found for {path}")


def gpu_modules(build: Path) -> Iterator[Component]:
    """What is compiled into them. It comes from outside environment.yml."""
    if runtime := found_by_cmake(build, "NIBBLE_CUDART"):
        if terms := [toolkit / "EULA.txt" for toolkit in runtime.parents if (toolkit / "EULA.txt").exists()]:
            yield Component("CUDA runtime", "NVIDIA's", "https://developer.nvidia.com/cuda", terms[:1])
        else:
            yield package_around(runtime, "cuda-cudart-static")
    if headers := found_by_cmake(build, "NIBBLE_VULKAN_HEADERS"):
        yield package_around(headers, "libvulkan-headers")


def crates() -> Iterator[Component]:
    command = ["cargo", "metadata", "--locked", "--format-version=1", "--filter-platform=x86_64-unknown-linux-gnu"]
    for crate in json.loads(subprocess.check_output(command, cwd=ROOT / "src/text/bridge"))["packages"]:
        if crate["source"]:
            files = licence_files(Path(crate["manifest_path"]).parent)
            yield Component(f"{crate['name']} {crate['version']}", crate["license"], crate["repository"] or "", files)


def npm_packages(build: Path) -> Iterator[Component]:
    for name in json.loads((ROOT / "web/package.json").read_text())["dependencies"]:
        folder = build / "web/node_modules" / name
        about = json.loads((folder / "package.json").read_text())
        yield Component(
            f"{name} {about['version']}", about["license"], about.get("homepage", ""), licence_files(folder)
        )


def collect(build: Path, prefix: Path, libraries: list[Path]) -> str:
    """A list of the components, and then each text once, under the names of those that it covers."""
    components = [*conda_packages(prefix, libraries), *gpu_modules(build), *crates(), *npm_packages(build)]
    if bare := [f"{one.name} ({one.licence})" for one in components if not one.files]:
        sys.exit(f"no licence text was found for {', '.join(bare)}")
    names_by_text = defaultdict(list)
    for component in components:
        for file in component.files:
            names_by_text[file.read_text("utf-8", "replace").strip()].append(component.name)
    parts = ["\n".join(f"{one.name}: {one.licence}. {one.source}" for one in components), CREDIT]
    parts += [f"{', '.join(dict.fromkeys(names))}\n\n{text}" for text, names in names_by_text.items()]
    return f"\n\n{'=' * 100}\n".join(parts) + "\n"
