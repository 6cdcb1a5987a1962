"""Builds a pack, on a machine that has cargo and a package index."""

import contextlib
import dataclasses
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from trial import ROOT, TrialError, corpus_sample, pack

MIB = 1 << 20
EXTENSION = "zarrdirect/_native.abi3.so"
CORPUS_ARCHIVE = ROOT.parent / "shared/corpus/corpus.tar.gz"

PINNED_BY_TESTS = ("zarr", "numcodecs")
"""These are packed at the versions of scripts/requirements.txt."""
THEIR_DEPENDENCIES = (
    "donfig==0.8.1.post1",
    "google-crc32c==1.9.1",
    "msgspec==0.23.0",
    "packaging==26.4",
    "PyYAML==6.0.5",
    "typing_extensions==4.16.0",
)
"""NumPy is left out, since these packages must share one copy of it with PyTorch, JAX and CuPy."""

GLIBC_MINORS = range(17, 35)


@dataclasses.dataclass(frozen=True)
class Target:
    """The GPU machine, and how much one copy to it may hold."""

    python: str
    cuda: int
    limit_mib: int


def build(folder: Path, target: Target, nvcomp: str, development: bool, extra: Sequence[str]) -> None:
    """Builds the pack that the trial needs."""
    pins = (ROOT / "scripts/requirements.txt").read_text().splitlines()
    requirements = [line for line in pins if line.partition("==")[0] in PINNED_BY_TESTS]
    with _staged(folder, target, "development" if development else "release") as staging:
        _download([*requirements, *THEIR_DEPENDENCIES, *extra], target, staging / pack.WHEELS)
        _download([f"nvidia-libnvcomp-cu{target.cuda}=={nvcomp}"], target, staging / pack.NVCOMP)
        _zip_package(ROOT / "python" / EXTENSION if development else _build_release(), staging / pack.PACKAGE)
        if CORPUS_ARCHIVE.exists():
            corpus_sample.write(CORPUS_ARCHIVE, staging / pack.CORPUS)
        else:
            print(f"{CORPUS_ARCHIVE} is absent, so the pack has no stores of other writers, and that step is skipped.")


def build_peers(folder: Path, target: Target) -> None:
    """Builds the further pack of the larger peers."""
    with _staged(folder, target, "peers") as staging:
        # The peers are packed one at a time, since they need different versions of zarr-python.
        for requirements in pack.PEERS.values():
            _download([requirement.format(cuda=target.cuda) for requirement in requirements], target, staging)
    print(f"zarr-kvikio is on no index. To race it, build its wheel and put that in {folder}.")


@contextlib.contextmanager
def _staged(folder: Path, target: Target, build: str) -> Iterator[Path]:
    """Gives an empty folder to fill. If that fits the limit, it gets a manifest and replaces `folder`."""
    if folder.exists() and not (folder / pack.MANIFEST).exists() and (folder.is_file() or any(folder.iterdir())):
        raise TrialError(f"{folder} exists and is no pack, so it is left as it is")
    listed = _run("git", "ls-files", "--cached", "--others", "--exclude-standard", "-z").split("\0")
    checkout_bytes = _bytes_of(ROOT / name for name in listed if not (ROOT / name).is_relative_to(folder))
    commit = _run("git", "describe", "--always", "--dirty").strip()
    with tempfile.TemporaryDirectory() as temporary:
        staging = Path(temporary)
        yield staging
        wheels = sorted(wheel.name for wheel in staging.rglob("*.whl"))
        pack.Manifest(target.python, target.cuda, build, commit, wheels).save(staging)
        pack_bytes = _bytes_of(staging.rglob("*"))
        sizes = f"{pack_bytes / MIB:.1f} MiB, and {(pack_bytes + checkout_bytes) / MIB:.1f} with the checkout"
        if pack_bytes + checkout_bytes > target.limit_mib * MIB:
            raise TrialError(f"the pack would take {sizes}, but one copy may hold {target.limit_mib} MiB (--limit)")
        # Only what a pack is made of is replaced: a report or an added peer stays.
        for stale in (pack.WHEELS, pack.NVCOMP):
            shutil.rmtree(folder / stale, ignore_errors=True)
        (folder / pack.CORPUS).unlink(missing_ok=True)
        shutil.copytree(staging, folder, dirs_exist_ok=True)
    folder.chmod(0o755)
    print(f"{folder} takes {sizes}.")


def _bytes_of(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def _run(*command: str | Path, **variables: str) -> str:
    """Runs a program in the checkout, and gives what it printed."""
    try:
        done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
    except OSError as cause:
        raise TrialError(f"packing needs {command[0]}: {cause}") from cause
    if done.returncode:
        raise TrialError(f"`{' '.join(map(str, command[:4]))} ...` exited with {done.returncode}")
    return done.stdout


def _download(requirements: Sequence[str], target: Target, folder: Path) -> None:
    # pip takes a platform tag exactly as it is given.
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINORS)]
    options = [f"--platform={tag}_{platform.machine()}" for tag in tags]
    options += ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={target.python}", f"--dest={folder}"]
    _run(sys.executable, "-m", "pip", "download", *options, *requirements)


def _build_release() -> Path:
    """Builds as `scripts/develop --release` does, but leaves the checkout's own extension alone."""
    packages = ["--package=zarrdirect", "--package=zarrdirect-python", "--features=zarrdirect/tokio-uring"]
    _run("cargo", "build", "--release", "--lib", *packages, PYO3_BUILD_EXTENSION_MODULE="1")
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/lib_native.so"


def _zip_package(extension: Path, path: Path) -> None:
    if not extension.exists():
        raise TrialError(f"{extension} is absent: run scripts/develop first")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive, tempfile.TemporaryDirectory() as temporary:
        stripped = Path(temporary, extension.name)
        _run("strip", "-o", stripped, extension)
        archive.write(stripped, EXTENSION)
        for source in sorted((ROOT / "python/zarrdirect").rglob("*.py")):
            archive.write(source, source.relative_to(ROOT / "python"))
