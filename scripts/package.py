"""Makes a relocatable archive and a wheel of a build in the conda environment. `make package` runs this."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

import licences

ROOT = Path(__file__).resolve().parent.parent
GLIBC = (2, 28)
# The machine supplies its C library, and the MPI that its mpirun belongs to.
LEFT_OUT = re.compile(r"ld-linux|lib(c|m|dl|rt|pthread|resolv|util|mpi)\.so")
OPENED_AT_RUN_TIME = ["libopenblas.so.0"]


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True).strip()


def needs_of(binary: Path) -> list[str]:
    return [name for name in output_of("patchelf", "--print-needed", binary).split() if not LEFT_OUT.match(name)]


def bundle_libraries(tree: Path, prefix: Path) -> list[Path]:
    """Copies in all that the tree's binaries need, and gives the originals."""
    program, folder = tree / "bin/nibble", tree / "lib/nibble"
    folder.mkdir(parents=True, exist_ok=True)
    wanted = OPENED_AT_RUN_TIME + [name for binary in [program, *folder.iterdir()] for name in needs_of(binary)]
    originals = []
    while wanted:
        if not (copy := folder / wanted.pop()).exists():
            originals.append((prefix / "lib" / copy.name).resolve(strict=True))
            shutil.copyfile(originals[-1], copy)
            wanted += needs_of(copy)
    # Unlike RUNPATH, RPATH comes before LD_LIBRARY_PATH, which on a GPU machine often has older copies.
    for binary in [program, *folder.iterdir()]:
        output_of(
            "patchelf",
            "--force-rpath",
            "--set-rpath",
            "$ORIGIN/../lib/nibble" if binary == program else "$ORIGIN",
            binary,
        )
        check_glibc(binary, prefix)
    return originals


def check_glibc(binary: Path, prefix: Path) -> None:
    symbols = output_of(prefix / "bin/x86_64-conda-linux-gnu-objdump", "--private-headers", binary)
    for major, minor in re.findall(r"GLIBC_(\d+)\.(\d+)", symbols):
        if (int(major), int(minor)) > GLIBC:
            sys.exit(f"{binary.name} needs glibc {major}.{minor}, and the packages promise {GLIBC[0]}.{GLIBC[1]}")


def write_archive(tree: Path, version: str, dist: Path) -> None:
    def without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)

    name = f"nibble-{version}-linux-x86_64"
    with tarfile.open(dist / f"{name}.tar.gz", "w:gz", compresslevel=6) as archive:
        archive.add(tree, name, filter=without_owner)


def write_wheel(tree: Path, version: str, dist: Path) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(tree, Path(folder, f"nibble-{version}.data/data"))
        information = Path(folder, f"nibble-{version}.dist-info")
        information.mkdir()
        (information / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: nibble\nVersion: {version}\nSummary: {project['description']}\n"
            f"License: {project['license']}; share/doc/nibble has those of what it bundles\n"
        )
        (information / "WHEEL").write_text(
            "Wheel-Version: 1.0\nGenerator: nibble\nRoot-Is-Purelib: false\n"
            f"Tag: py3-none-manylinux_{GLIBC[0]}_{GLIBC[1]}_x86_64\n"
        )
        output_of(sys.executable, "-m", "wheel", "pack", folder, "--dest-dir", dist)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the build folder")
    parser.add_argument("--dist", type=Path, default=ROOT / "dist", help="where the packages go")
    args = parser.parse_args()
    prefix = Path(os.environ["NIBBLE_CONDA"])
    args.dist.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder, "nibble")
        output_of("cmake", "--install", args.build, "--prefix", tree, "--strip")
        modules = sorted(module.name for module in tree.glob("lib/nibble/*"))
        bundled = bundle_libraries(tree, prefix)
        documents = tree / "share/doc/nibble"
        documents.mkdir(parents=True)
        shutil.copy(ROOT / "LICENSE", documents)
        (documents / "THIRD-PARTY-LICENSES").write_text(licences.collect(args.build, prefix, bundled), "utf-8")
        shutil.copytree(ROOT / "deploy", documents / "deploy")
        version = output_of(tree / "bin/nibble", "--version").split()[1]
        write_archive(tree, version, args.dist)
        write_wheel(tree, version, args.dist)
    print(f"{args.dist} has nibble {version}, with {', '.join(modules) or 'no modules'}")


if __name__ == "__main__":
    main()
