"""The inside of a step's process: what a step is given, and how its checks are saved.

    python -m trial MODULE:FUNCTION PACK WORK RESULTS

RESULTS gets a line of JSON when a check starts and another when it ends, so a crash loses nothing and has a name.
"""

import contextlib
import faulthandler
import json
import pkgutil
import signal
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cuda_driver

from trial.outcomes import Check, Status

GPU = "cuda:0"
DUMP_STACKS = signal.SIGUSR1
"""The runner sends this before it ends a step that is out of time."""

OPTIONAL_PACKAGES = {"torch", "jax", "cupy", "numba", "ml_dtypes", "scipy", "xarray", "tensorstore"}
"""A check is skipped where one of these is absent. Any other failed import is a failure."""
TRACEBACK_FRAMES = 6


class Failure(Exception):
    """A check has found something wrong."""


class Skip(Exception):
    """This machine cannot make a check."""


def require(condition: object, failure: str) -> None:
    if not condition:
        raise Failure(failure)


class Step:
    def __init__(self, pack: Path, work: Path, results: Path) -> None:
        self.pack = pack
        self.work = work
        self.is_real = not cuda_driver.is_simulated()
        self.left_at_exit: list[Any] = []
        """What a step puts here is still alive, and at work, when Python ends."""
        self._results = results
        self._self_check_warnings: list[str] = []
        self._show_warning = warnings.showwarning
        warnings.showwarning = self._note_warning
        warnings.filterwarnings("always", ".*self-check")

    @contextlib.contextmanager
    def check(self, name: str) -> Iterator[Check]:
        """Saves the outcome of the `with` block. After a failure, the step goes on after the block."""
        self._save(Check(name, Status.FAILED, "the process ended during this check"))
        check = Check(name, Status.PASSED)
        with self._judging(check):
            yield check
        self._save(check)

    def run(self, target: str) -> None:
        """Calls a step's function. An error outside its checks is saved as one more check."""
        rest = Check("the step itself", Status.PASSED)
        with self._judging(rest):
            pkgutil.resolve_name(target)(self)
        if rest.status != Status.PASSED:
            self._save(rest)

    @contextlib.contextmanager
    def _judging(self, check: Check) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            check.status, check.detail = _judge(error)
        if self._self_check_warnings:
            check.status = Status.FAILED
            check.detail = "\n".join([*self._self_check_warnings, check.detail]).strip()
            self._self_check_warnings.clear()

    def _note_warning(self, message: Warning | str, *arguments: Any, **options: Any) -> None:
        if "self-check" in str(message):
            self._self_check_warnings.append(str(message))
        self._show_warning(message, *arguments, **options)

    def _save(self, check: Check) -> None:
        with self._results.open("a") as results:
            print(json.dumps(vars(check), default=str), file=results)


def _judge(error: Exception) -> tuple[Status, str]:
    match error:
        case Skip():
            return Status.SKIPPED, str(error)
        case ModuleNotFoundError(name=name) if name in OPTIONAL_PACKAGES:
            return Status.SKIPPED, f"{name} is not installed"
        case Failure():
            return Status.FAILED, str(error)
    frames = traceback.format_tb(error.__traceback__, -TRACEBACK_FRAMES)
    return Status.FAILED, "".join([*traceback.format_exception_only(error), *frames]).strip()


def main(target: str, pack: str, work: str, results: str) -> Step:
    faulthandler.enable()
    faulthandler.register(DUMP_STACKS)
    step = Step(Path(pack), Path(work), Path(results))
    step.run(target)
    return step
