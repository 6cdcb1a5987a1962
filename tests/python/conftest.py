import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# The tests, and the processes that they start, use the package in this checkout.
sys.path.insert(0, str(ROOT / "python"))
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT / "python"), str(Path(__file__).parent)])
os.environ["JAX_PLATFORMS"] = "cpu"


pytest_plugins = ["servers"]


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device of the tests that take `options`")
    parser.addoption("--decode", default="auto", help="where those tests decode")
    parser.addoption("--io", default="auto", help="how those tests read")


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
