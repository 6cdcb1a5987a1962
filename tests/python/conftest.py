import os
import sys
import tarfile
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# The tests, and the processes that they start, use the package in this checkout, or the one that scripts/test-gpu
# has taken from a pack.
PACKAGE = os.environ.get("ZARRDIRECT_TEST_PACKAGE", "python")
FOLDERS = [str(ROOT / folder) for folder in (PACKAGE, "tests/python", "tests/cuda-sim")]
sys.path[:0] = FOLDERS
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*FOLDERS, os.environ.get("PYTHONPATH")]))
# scripts/test-gpu lets JAX choose where there is a real GPU.
os.environ.setdefault("JAX_PLATFORMS", "cpu")


pytest_plugins = ["servers"]


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device of the tests that take `options`")
    parser.addoption("--decode", default="auto", help="where those tests decode")
    parser.addoption("--io", default="auto", help="how those tests read")


def has_other_options(config):
    return (config.getoption("device"), config.getoption("io")) != ("cpu", "auto")


def pytest_ignore_collect(collection_path, config):
    """Saves importing the modules whose every test would be deselected, and what they import."""
    if has_other_options(config) and collection_path.match("test_*.py"):
        return "options" not in collection_path.read_text() or None
    return None


def pytest_collection_modifyitems(config, items):
    """With another device or back end than the usual, only the tests that it concerns are run."""
    if has_other_options(config):
        config.hook.pytest_deselected(items=[item for item in items if "options" not in item.fixturenames])
        items[:] = [item for item in items if "options" in item.fixturenames]


@pytest.fixture(scope="session", autouse=True)
def _entry_points(tmp_path_factory):
    """Declares the entry points of pyproject.toml, as installing the package would."""
    folder = tmp_path_factory.mktemp("site") / "zarrdirect-0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: zarrdirect\nVersion: 0\n")
    with (folder / "entry_points.txt").open("w") as file:
        for group, points in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"].items():
            file.writelines([f"[{group}]\n", *(f"{name} = {target}\n" for name, target in points.items())])
    sys.path.append(str(folder.parent))
    os.environ["PYTHONPATH"] += os.pathsep + str(folder.parent)


@pytest.fixture
def options(request):
    """The options of `zd.open` for a test that must hold on every device and path."""
    return {name: request.config.getoption(name) for name in ("device", "decode", "io")}


@pytest.fixture(scope="session")
def shared():
    """The folder of other people's data beside the checkout, which CI must have."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs the conformance corpus in {folder}")
    return folder


@pytest.fixture(scope="session")
def corpus(shared, tmp_path_factory):
    """The conformance corpus, unpacked."""
    folder = tmp_path_factory.mktemp("shared")
    with tarfile.open(shared / "corpus/corpus.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "corpus"
