"""The report: one JSON file that is complete after every step, and its summary."""

import dataclasses
import datetime
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from trial.outcomes import Status, StepResult
from trial.pack import Manifest
from trial.privacy import Redactor

VERSION = 1
LINE_CHARACTERS = 400
CHECKS_SHOWN = 12
"""The most lines that the summary gives to one step's checks."""


class Report:
    def __init__(
        self, path: Path, manifest: Manifest, planned: Sequence[str], is_simulated: bool, redactor: Redactor
    ) -> None:
        self._path = path
        self._manifest = manifest
        self._planned = planned
        self._is_simulated = is_simulated
        self._redactor = redactor
        self._started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        self._results: list[StepResult] = []
        self._save()

    def add(self, result: StepResult) -> None:
        self._results.append(result)
        self._save()

    @property
    def has_failed(self) -> bool:
        return any(result.status == Status.FAILED for result in self._results) or bool(self._not_run())

    def verdict(self) -> str:
        if self.has_failed:
            return "failed"
        if self._is_simulated:
            return "rehearsed"
        is_partial = any(check.status == Status.SKIPPED for result in self._results for check in result.checks)
        return "passed in part" if is_partial else "passed"

    def summary(self) -> list[str]:
        counts = Counter(result.status for result in self._results)
        lines = [line for result in self._results for line in describe(result)]
        if not_run := self._not_run():
            lines.append(f"Not run: {', '.join(not_run)}.")
        if self._is_simulated:
            lines.append("The driver was simulated. No GPU has run any of this, and no figure is given.")
        elif self._manifest.build != "release":
            lines.append(f"The extension is a {self._manifest.build} build, so its figures are not the product's.")
        tally = ", ".join(f"{status}: {counts[status]}" for status in Status if counts[status])
        lines.append(f"The trial {'was ' if self.verdict() == 'rehearsed' else ''}{self.verdict()} ({tally}).")
        return [self._redactor.redact(line) for line in lines]

    def _not_run(self) -> Sequence[str]:
        return self._planned[len(self._results) :]

    def _save(self) -> None:
        report = {
            "report": "zarrdirect GPU trial",
            "version": VERSION,
            "verdict": self.verdict(),
            "summary": self.summary(),
            "started": self._started,
            "simulated": self._is_simulated,
            "pack": dataclasses.asdict(self._manifest),
            "steps": self._redactor.redact([dataclasses.asdict(result) for result in self._results]),
        }
        partial = self._path.with_name(f"{self._path.name}.partial")
        partial.write_text(json.dumps(report, indent=1) + "\n")
        partial.replace(self._path)


def headline(result: StepResult) -> str:
    return f"{result.status:<17}{result.name:<21}{result.seconds:>4.0f} s"


def describe(result: StepResult) -> Iterator[str]:
    """A step's headline, and a line for each check that went wrong or has something to say. Failures come first."""
    yield headline(result)
    noted = [check for check in result.checks if check.detail or check.summary]
    noted.sort(key=lambda check: check.status != Status.FAILED)
    for check in noted[:CHECKS_SHOWN]:
        text = f"{check.status}, {check.detail.splitlines()[0]}" if check.detail else check.summary
        yield f"    {check.name}: {text}"[:LINE_CHARACTERS]
    if len(noted) > CHECKS_SHOWN:
        yield f"    and {len(noted) - CHECKS_SHOWN} more"
