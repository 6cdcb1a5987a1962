"""A pack: the folder that holds what the GPU machine lacks.

pack.json          the Manifest
zarrdirect.zip     the Python package, with its stripped extension
wheels/            zarr-python and what it needs
nvcomp/            one wheel, kept apart so that steps can run without it
corpus.tar.gz      stores of other writers, if the checkout had the corpus beside it
"""

import dataclasses
import json
import shutil
import sys
import zipfile
from collections.abc import Iterable
from pathlib import Path

from trial import TrialError

MANIFEST = "pack.json"
PACKAGE = "zarrdirect.zip"
WHEELS = "wheels"
NVCOMP = "nvcomp"
CORPUS = "corpus.tar.gz"

THIS_PYTHON = "{}.{}".format(*sys.version_info)

_KVIKIO = ("kvikio-cu{cuda}==26.10.0", "libkvikio-cu{cuda}==26.10.0", "rapids-logger==0.3.0")
_NVCOMP_BINDINGS = ("nvidia-nvcomp-cu{cuda}==5.3.0.16", "nvidia-libnvcomp-cu{cuda}==5.3.0.16")
_RMM = ("rmm-cu{cuda}==26.10.0", "librmm-cu{cuda}==26.10.0", "rapids-logger==0.3.0")

PEERS = {
    "kvikio": _KVIKIO,
    "zarr-kvikio": (*_KVIKIO, *_NVCOMP_BINDINGS, "zarr==3.4.2", "msgspec==0.23.0"),
    "czarr": ("czarr==0.0.1a0", *_RMM, *_NVCOMP_BINDINGS, "zarr==3.2.1"),
}
"""The wheels of each larger peer, at versions that it was made for. zarr-kvikio's own wheel is on no index."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    python: str
    cuda: int
    build: str
    """The extension's profile: "release" or "development"."""
    commit: str
    wheels: list[str]

    def save(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(json.dumps(dataclasses.asdict(self), indent=1))

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        """The manifest of a pack that this Python can use."""
        try:
            manifest = cls(**json.loads((folder / MANIFEST).read_text()))
        except (OSError, TypeError, ValueError) as cause:
            raise TrialError(f"{folder} is no pack, which `gpu-trial pack` makes: {cause}") from cause
        if manifest.python != THIS_PYTHON:
            raise TrialError(
                f"{folder} was packed for Python {manifest.python}, and this is {THIS_PYTHON}: "
                f"pack again with --python {THIS_PYTHON}"
            )
        return manifest


def extract(archives: Iterable[Path], site: Path) -> Path:
    """Makes `site` a folder for PYTHONPATH that holds these wheels and no others."""
    shutil.rmtree(site, ignore_errors=True)
    site.mkdir(parents=True)
    for path in archives:
        try:
            with zipfile.ZipFile(path) as archive:
                archive.extractall(site)
        except (OSError, zipfile.BadZipFile) as cause:
            raise TrialError(f"{path} cannot be unpacked: {cause}") from cause
    return site


def extract_packages(pack: Path, site: Path) -> Path:
    return extract([pack / PACKAGE, *(pack / WHEELS).glob("*.whl")], site)


def extract_nvcomp(pack: Path, site: Path) -> Path:
    return extract((pack / NVCOMP).glob("*.whl"), site)


def extract_peer(peers: Path, peer: str, site: Path) -> Path:
    """Extracts what one peer needs from a pack of peers, with any wheel of the peer's own name that was put there."""
    cuda = Manifest.load(peers).cuda
    stems = [requirement.format(cuda=cuda).replace("-", "_").replace("==", "-") for requirement in (peer, *PEERS[peer])]
    return extract({wheel for stem in stems for wheel in peers.glob(f"{stem}-*.whl")}, site)
