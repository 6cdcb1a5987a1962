"""The ceilings, and the race of benches/race.py to the GPU."""

import dataclasses
import functools
import importlib.util
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from trial.reading import folder, prepared
from trial.step import Skip, Step

if TYPE_CHECKING:
    from race_device import Rules

SECONDS_EACH = 1.5
"""A slow peer takes fewer turns, so that the races fit their time."""

RATE = 'GB/s at decode="gpu"'
COMMON_AIMS = {"auto over the best peer": 3.0, "auto over the better way": 0.9}
AIMS = {
    "steps-raw": {"auto over the lower ceiling": 0.9},
    "steps-lz4": {"auto over the lower ceiling": 0.9},
    "steps-zstd": {RATE: 10.0},
    "steps-zstd-prefetched": {RATE: 15.0},
    "steps-zstd-18": {RATE: 25.0, "gpu over bare nvCOMP": 10.0},
    "steps-zstd-18-prefetched": {RATE: 25.0, "gpu over bare nvCOMP": 10.0},
    "steps-lz4-18": {RATE: 35.0},
    "rows": {RATE: 5.0},
}
"""The aims for an H100 with warm stores. A missed aim is reported, but does not fail the trial."""


def write_stores(step: Step) -> None:
    import stores

    with step.check("write"):
        prepared(
            step, "stores", functools.partial(stores.write_all, sizes=stores.FULL if step.is_real else stores.TINY)
        )


def _rules(step: Step) -> "Rules":
    """Returns the rules of a race that leaves out the peers that open cuFile."""
    from race_device import BARE_NVCOMP, Rules

    others = ("tensorstore", "zarr-python", BARE_NVCOMP)
    return Rules(rounds=5 if step.is_real else 1, io="pread", others=others, seconds_each=SECONDS_EACH)


def _race(step: Step, jobs: Iterable[str], rules: "Rules", ceiling: float | None = None) -> None:
    import race_device

    warnings.filterwarnings("ignore", module="zarr")
    for job in jobs:
        problems = {}
        with step.check(job) as check:
            check.facts = race_device.race(job, folder(step, "stores"), rules, ceiling)
            check.facts["aims"] = aims = _against_aims(job, check.facts)
            missed = [f"{name} (aim {found['aim']:g})" for name, found in aims.items() if not found["is_met"]]
            check.summary = f"{race_device.describe(check.facts)}. Aims missed: {', '.join(missed) or 'none'}"
            problems = check.facts["problems"]
        # A peer has one entry, whatever the number of jobs that it could not do.
        for peer, problem in problems.items():
            with step.check(peer):
                raise Skip(f"{problem} (in {job})")


def _against_aims(job: str, result: dict[str, Any]) -> dict[str, dict[str, Any]]:
    figures = dict(result["ratios"])
    if on_gpu := result["contenders"].get("zarrdirect/gpu"):
        figures[RATE] = on_gpu["gb_per_second"]["median"]
    aims = {name: aim for name, aim in (COMMON_AIMS | AIMS.get(job, {})).items() if name in figures}
    return {name: {"found": figures[name], "aim": aim, "is_met": figures[name] >= aim} for name, aim in aims.items()}


def _measure_ceilings(step: Step) -> float | None:
    """Gives the lower one."""
    import ceilings

    with step.check("ceilings") as check:
        measured = ceilings.measure(folder(step, "stores"), _rules(step).rounds)
        check.facts = {"gb_per_second": measured}
        check.summary = ceilings.describe(measured)
        return ceilings.lower(measured)
    return None


def reads(step: Step) -> None:
    from race_jobs import READS

    _race(step, ["steps-raw", *READS], _rules(step), _measure_ceilings(step))


def decoders(step: Step) -> None:
    """Races our decoders against the CPU's and bare nvCOMP, on larger and on prefetched reads."""
    from race_device import BARE_NVCOMP
    from race_jobs import GPU_READS

    jobs = [job for job in GPU_READS if job != "steps-raw"]
    _race(step, jobs, dataclasses.replace(_rules(step), others=[BARE_NVCOMP]))


def epochs(step: Step) -> None:
    from race_jobs import EPOCHS

    _race(step, EPOCHS, _rules(step))


def _race_larger_peer(peer: str, step: Step) -> None:
    """Races one peer that opens cuFile, against zarrdirect's defaults."""
    if importlib.util.find_spec(peer.replace("-", "_")) is None:
        raise Skip(f"{peer} is absent: `pack --peers` and `run --peers` bring the larger peers")
    from race_jobs import EPOCHS, READS

    _race(step, READS | EPOCHS, dataclasses.replace(_rules(step), io="auto", decodes=["auto"], others=[peer]))


kvikio = functools.partial(_race_larger_peer, "kvikio")
zarr_kvikio = functools.partial(_race_larger_peer, "zarr-kvikio")
czarr = functools.partial(_race_larger_peer, "czarr")
