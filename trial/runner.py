"""Runs each step in a process of its own, under a time limit, and goes on even if the step fails."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from trial import ROOT, pack, privacy
from trial.outcomes import Check, Status, StepResult
from trial.plan import Entry, Phase, Simulated
from trial.step import DUMP_STACKS

LOG_CHARACTERS = 6000
LEAST_SECONDS = 2
"""A step is not started with less time than this."""
SECONDS_TO_END = 1
"""How long a process that is out of time gets to print its stacks, and then to die."""
SIMULATED_SLOWNESS = 10
"""The factor by which a step's own time limit is longer under the simulated driver."""


class Runner:
    def __init__(self, packed: Path, peers: Path | None, work: Path, is_simulated: bool) -> None:
        self._pack = packed
        self._peers = peers
        self._work = work
        self._is_simulated = is_simulated
        self._packages = pack.extract_packages(packed, work / "packages")
        self._nvcomp = pack.extract_nvcomp(packed, work / "nvcomp")
        # The dynamic loader gives up at an empty file, and so does not find a copy that the system has.
        self._decoys = pack.extract([], work / "no-nvcomp")
        for major in (5, 6):
            (self._decoys / f"libnvcomp.so.{major}").touch()

    def run(self, entries: Sequence[Entry], budget_seconds: float) -> Iterator[StepResult]:
        """Gives each step's result as soon as it is known. Each phase has `budget_seconds`."""
        seconds_left = dict.fromkeys(Phase, budget_seconds)
        statuses: dict[str | None, Status] = {None: Status.PREPARED}
        for entry in entries:
            start = time.monotonic()
            if statuses[entry.needs] == Status.PREPARED:
                own_limit = entry.seconds * (SIMULATED_SLOWNESS if self._is_simulated else 1)
                try:
                    result = self._run_step(entry, min(own_limit, seconds_left[entry.phase]))
                except Exception as error:
                    result = _without_checks(entry, Status.FAILED, f"the runner met {error!r}")
            else:
                result = _without_checks(entry, Status.SKIPPED, f"it needs the step {entry.needs}")
            result.seconds = round(time.monotonic() - start, 1)
            seconds_left[entry.phase] -= result.seconds
            statuses[entry.name] = result.status
            yield result

    def _run_step(self, entry: Entry, seconds: float) -> StepResult:
        if self._is_simulated and entry.simulated == Simulated.LEFT_OUT:
            return StepResult(entry.name, Status.NEEDS_GPU)
        if seconds < LEAST_SECONDS:
            return _without_checks(entry, Status.FAILED, f"the {entry.phase} have used up their --budget")
        tool = None if self._is_simulated else entry.tool
        wrapper = []
        if tool:
            if (program := tool.find()) is None:
                return _without_checks(entry, Status.SKIPPED, f"{tool.program} is not installed")
            wrapper = [program, *tool.options]
        checks, log = self._run_process(entry, wrapper, seconds)
        if tool:
            if refusal := tool.refused(log):
                return _without_checks(entry, Status.SKIPPED, f"{tool.program} does not work here: {refusal}")
            checks.append(tool.judge(log))
        if not checks:
            checks.append(Check("the process", Status.FAILED, "it made no check"))
        if self._is_simulated and entry.simulated == Simulated.REHEARSED:
            checks = [Check(old.name, Status.NEEDS_GPU) if old.status == Status.PASSED else old for old in checks]
        status = self._status(entry, {check.status for check in checks})
        return StepResult(entry.name, status, checks=checks, log=log[-LOG_CHARACTERS:] * (status == Status.FAILED))

    def _status(self, entry: Entry, of_checks: set[Status]) -> Status:
        if Status.FAILED in of_checks:
            return Status.FAILED
        if self._is_simulated and entry.simulated == Simulated.REHEARSED:
            return Status.NEEDS_GPU
        return entry.success if Status.PASSED in of_checks else Status.SKIPPED

    def _run_process(self, entry: Entry, wrapper: list[str], seconds: float) -> tuple[list[Check], str]:
        """The checks that the step saved, with one more if its process ended badly, and what it printed."""
        results = self._work / f"{entry.name}.jsonl"
        results.write_text("")
        log = self._work / f"{entry.name}.log"
        arguments = [f"trial.{entry.target}", self._pack, self._work, results]
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*wrapper, sys.executable, "-u", "-m", "trial", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=self._work,
                env=self._environment(entry),
                process_group=0,
            )
        ending = wait_for_step(process, seconds)
        checks = _saved_checks(results)
        if ending:
            checks.append(Check("the process", Status.FAILED, ending))
        return checks, log.read_text(errors="replace")

    def _environment(self, entry: Entry) -> dict[str, str]:
        variables = privacy.environment() | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **entry.environment}

        def prepend(name: str, *folders: Path) -> None:
            variables[name] = os.pathsep.join(filter(None, [*map(str, folders), variables.get(name)]))

        prepend("PYTHONPATH", self._packages, ROOT, ROOT / "benches")
        if entry.hides_nvcomp:
            prepend("LD_LIBRARY_PATH", self._decoys)
        else:
            prepend("PYTHONPATH", self._nvcomp)
        if entry.peer and self._peers:
            prepend("PYTHONPATH", pack.extract_peer(self._peers, entry.peer, self._work / "peer"))
        if self._is_simulated:
            variables["JAX_PLATFORMS"] = "cpu"
        else:
            variables.pop("JAX_PLATFORMS", None)
        # The trial is one process on one GPU, also inside a job of several ranks.
        return variables | {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}


def _without_checks(entry: Entry, status: Status, reason: str) -> StepResult:
    return StepResult(entry.name, status, checks=[Check("the step itself", status, reason)])


def wait_for_step(process: "subprocess.Popen[bytes]", seconds: float) -> str | None:
    """Waits for a step, ends whatever it has started, and says what was wrong with how it ended."""

    def send(number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)

    try:
        code = process.wait(seconds)
    except subprocess.TimeoutExpired:
        send(DUMP_STACKS)
        time.sleep(SECONDS_TO_END)
        return f"it was ended at its limit of {seconds:.0f} s"
    finally:
        send(signal.SIGKILL)
        # A process that is stuck in the driver may never die.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_END)
    if code < 0:
        return f"it was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"it exited with {code}" if code else None


def _saved_checks(results: Path) -> list[Check]:
    """Returns the last saved result of each check. A line that was cut off is left out."""
    checks = {}
    for line in results.read_text().split("\n")[:-1]:
        fields = json.loads(line)
        checks[fields["name"]] = Check(**fields | {"status": Status(fields["status"])})
    return list(checks.values())
