"""The possible outcomes of a check and of a step."""

import dataclasses
import enum
from typing import Any


class Status(enum.StrEnum):
    PASSED = "passed"
    MEASURED = "measured"
    PREPARED = "prepared"
    """The step only records or writes something."""
    FAILED = "failed"
    SKIPPED = "skipped"
    """This machine lacks a package, a tool or a feature."""
    NEEDS_GPU = "needs a real GPU"


@dataclasses.dataclass
class Check:
    name: str
    status: Status
    detail: str = ""
    """The reason why the check failed or was skipped."""
    summary: str = ""
    """What the check found, as one line for the summary."""
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class StepResult:
    name: str
    status: Status
    seconds: float = 0.0
    checks: list[Check] = dataclasses.field(default_factory=list)
    log: str = ""
    """The end of what a failed step printed."""
