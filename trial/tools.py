"""NVIDIA's tools that a step runs under, and what their output means."""

import csv
import dataclasses
import functools
import os
import re
import shutil
from collections.abc import Callable
from typing import Any

from trial.outcomes import Check, Status

METRICS = (
    "gpu__time_duration.sum",
    "sm__cycles_elapsed.max",
    "smsp__inst_executed.sum",
    "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum",
    "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum",
    "launch__registers_per_thread",
)
"""The simulator counts warp instructions and sectors too."""


@dataclasses.dataclass(frozen=True)
class Tool:
    program: str
    options: tuple[str, ...]
    refusal: str
    """A pattern for the line by which it says that it cannot work on this machine."""
    judge: Callable[[str], Check]
    """The outcome, from all that was printed."""

    def find(self) -> str | None:
        toolkits = [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
        folders = [*os.get_exec_path(), *(f"{toolkit}/bin" for toolkit in toolkits if toolkit)]
        return shutil.which(self.program, path=os.pathsep.join(folders))

    def refused(self, log: str) -> str | None:
        line = re.search(f".*(?:{self.refusal}).*", log)
        return line and line[0].strip("= ")


def sanitizer(name: str) -> Tool:
    # Errors of driver calls are results that the library handles, such as an event that is not ready.
    own = ["--report-api-errors", "no"] if name == "memcheck" else []
    options = ("--tool", name, "--print-limit", "5", *own)
    return Tool("compute-sanitizer", options, "Device not supported", functools.partial(_judge_sanitizer, name))


def _judge_sanitizer(name: str, log: str) -> Check:
    summary = re.search(r"SUMMARY: (\d+) (?:error|hazard).*", log)
    if summary is None:
        return Check(name, Status.FAILED, "compute-sanitizer printed no summary")
    return Check(name, Status.FAILED, summary[0]) if int(summary[1]) else Check(name, Status.PASSED)


def _judge_profile(log: str) -> Check:
    launches: dict[str, dict[str, Any]] = {}
    for row in csv.DictReader(line for line in log.splitlines() if line.startswith('"')):
        launch = {"kernel": row["Kernel Name"], "grid": row.get("Grid Size"), "block": row.get("Block Size")}
        value = row["Metric Value"].replace(",", "")
        is_number = re.fullmatch(r"[\d.]+", value)
        launches.setdefault(row["ID"], launch)[row["Metric Name"]] = float(value) if is_number else value
    if not launches:
        return Check("counters", Status.FAILED, "ncu profiled no kernel")
    kernels = ", ".join(sorted({launch["kernel"] for launch in launches.values()}))
    return Check("counters", Status.PASSED, summary=kernels, facts={"launches": list(launches.values())})


PROFILER = Tool(
    "ncu",
    (
        "--clock-control=none",
        "--profile-from-start=off",
        "--csv",
        "--print-units=base",
        f"--metrics={','.join(METRICS)}",
    ),
    "ERR_NVGPUCTRPERM|Failed to initialize the profiler|Profiling is not supported",
    _judge_profile,
)
