"""Runs clang-tidy on sources in groups.

Most of its time goes to reading library headers, so sources that share a folder and flags are checked as one unit,
which reads those headers once. A source that fails there is checked again alone, since the cause may be only a
private name that a neighbour also uses, as CUDA sources may.
"""

import json
import os
import re
import shlex
import subprocess
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# clang declares these for fewer types than nvcc does.
CACHE_HINTS = """
template <class T> __device__ T __ldcg(const T*);
template <class T> __device__ T __ldcs(const T*);
template <class T> __device__ void __stcg(T*, T);
template <class T> __device__ void __stcs(T*, T);
"""


@dataclass(frozen=True)
class Unit:
    sources: tuple[Path, ...]
    flags: tuple[str, ...]


def cuda_flags(nvcc: Path, flags: list[str], build: Path) -> list[str]:
    """What lets clang read a source as nvcc would."""
    toolkit = nvcc.resolve().parent.parent
    # conda-forge moves the whole toolkit under targets/.
    toolkit = next((folder.parent for folder in toolkit.glob("targets/*/bin")), toolkit)
    # clang includes these itself, though they may not be installed.
    stand_ins = build / "tidy-include"
    stand_ins.mkdir(exist_ok=True)
    for header in ("curand_mtgp32_kernel.h", "texture_fetch_functions.h"):
        (stand_ins / header).touch()
    (stand_ins / "cache_hints.h").write_text(CACHE_HINTS)
    return [
        *("-xcuda", "--cuda-host-only", f"--cuda-path={toolkit}", "-nocudalib", "-std=c++20"),
        "-D__CUDA_ARCH_FEAT_SM90_ALL",  # so that the code for Hopper is read too
        *(f"-isystem{toolkit}/include/cccl", f"-idirafter{stand_ins}", "-includecache_hints.h"),
        *(flag for flag in flags if flag.startswith(("-D", "-I", "-isystem"))),
    ]


def compile_flags(source: Path, command: str, build: Path) -> tuple[str, ...]:
    without_files = re.sub(r" -[oc] .*$", "", command)
    compiler, *flags = shlex.split(re.sub("-isystem[ =]", "-isystem", without_files))
    return tuple(cuda_flags(Path(compiler), flags, build) if source.suffix == ".cu" else flags)


def sources_in(file: Path) -> list[Path]:
    """CMake's unity files only include others."""
    names = re.findall(r'#include "(.+)"', file.read_text()) if file.parent.name == "Unity" else [file]
    return [Path(name).resolve() for name in names]


def plan_units(build: Path, sources: set[Path]) -> list[Unit]:
    groups: dict[tuple[Path, tuple[str, ...]], list[Path]] = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        for source in filter(sources.__contains__, sources_in(Path(entry["file"]))):
            groups[source.parent, compile_flags(source, entry["command"], build)].append(source)
    return [Unit(tuple(members), flags) for (_, flags), members in groups.items()]


def run_clang_tidy(unit: Unit, build: Path) -> str:
    """What it found: nothing if the unit is clean."""
    with tempfile.NamedTemporaryFile("w", suffix=unit.sources[0].suffix, dir=build) as joined:
        joined.writelines(f'#include "{source}"\n' for source in unit.sources)
        joined.flush()
        main = joined.name if len(unit.sources) > 1 else unit.sources[0]
        command = ["clang-tidy-22", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", str(main), "--", *unit.flags]
        result = subprocess.run(command, cwd=build, capture_output=True, text=True)
    return "" if result.returncode == 0 else result.stdout or result.stderr or f"clang-tidy crashed on {main}\n"


def check_unit(unit: Unit, build: Path) -> str:
    findings = run_clang_tidy(unit, build)
    if not findings or len(unit.sources) == 1:
        return findings
    blamed = {Path(name) for name in re.findall(r"^(.+?):\d+:\d+: error: ", findings, re.MULTILINE)}
    alone = [source for source in unit.sources if source in blamed] or list(unit.sources)
    rest = tuple(source for source in unit.sources if source not in alone)
    parts = [(source,) for source in alone] + ([rest] if rest else [])
    return "".join(check_unit(replace(unit, sources=part), build) for part in parts)


def check(build: Path, sources: set[Path]) -> bool:
    units = plan_units(build, sources)
    for source in sorted(sources.difference(*(unit.sources for unit in units))):
        print(f"not checked, as this configuration does not build it: {source.relative_to(ROOT)}")
    units.sort(key=lambda unit: -sum(source.stat().st_size for source in unit.sources))
    clean = True
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for findings in pool.map(lambda unit: check_unit(unit, build), units):
            print(findings, end="", flush=True)
            clean = clean and not findings
    return clean
