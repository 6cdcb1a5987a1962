"""The command line of scripts/gpu-trial."""

import argparse
import contextlib
import signal
import sys
import tempfile
import textwrap
from pathlib import Path

from trial import TrialError, pack, packing, plan, privacy
from trial.report import Report, headline

BUDGET_SECONDS = 280
"""The budget of each phase. Both phases together, with unpacking, then take less than ten minutes."""


def _absolute(text: str) -> Path:
    return Path(text).resolve()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpu-trial", description="Proves and measures the GPU path on a real GPU. See docs/gpu-trial.md."
    )
    commands = parser.add_subparsers(required=True)

    packer = commands.add_parser("pack", help="build the folder that a GPU machine needs beside the checkout")
    packer.set_defaults(action=_pack)
    packer.add_argument("dir", type=_absolute)
    packer.add_argument("--python", default="3.12", help="the GPU machine's Python (default: %(default)s)")
    packer.add_argument("--cuda", type=int, choices=[12, 13], default=13, help="its driver's CUDA (default: 13)")
    packer.add_argument("--nvcomp", default="6.0.0.12", metavar="VERSION", help="(default: %(default)s)")
    packer.add_argument("--add", action="append", default=[], metavar="REQUIREMENT", help="bring this wheel too")
    packer.add_argument("--limit", type=int, default=64, metavar="MIB", help="with the checkout (default: 64)")
    contents = packer.add_mutually_exclusive_group()
    contents.add_argument("--development", action="store_true", help="pack what scripts/develop built, not a release")
    contents.add_argument("--peers", action="store_true", help="pack the larger peers instead, for `run --peers`")

    groups = (
        textwrap.fill(f"{name}: {' '.join(steps)}", subsequent_indent="    ", break_on_hyphens=False)
        for name, steps in plan.GROUPS.items()
    )
    runner = commands.add_parser(
        "run",
        help="run the trial, which needs neither cargo nor a network",
        epilog="\n".join(["The groups and their steps:", *groups]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    runner.set_defaults(action=_run)
    runner.add_argument("dir", type=_absolute)
    runner.add_argument("steps", nargs="*", metavar="STEP", help="a step or a group (default: all)")
    runner.add_argument("--report", type=_absolute, metavar="FILE", help="(default: DIR/report.json)")
    runner.add_argument("--peers", type=_absolute, metavar="DIR", help="a folder from `pack --peers`")
    runner.add_argument("--work", type=_absolute, metavar="DIR", help="keep the 3 GB of stores here, for further runs")
    runner.add_argument(
        "--budget",
        type=float,
        default=BUDGET_SECONDS,
        metavar="SECONDS",
        help="for the proofs, and again for the measurements (default: %(default)s)",
    )

    unpacker = commands.add_parser("unpack", help="extract a pack to SITE/packages and SITE/nvcomp, for PYTHONPATH")
    unpacker.set_defaults(action=_unpack)
    unpacker.add_argument("dir", type=_absolute)
    unpacker.add_argument("site", type=_absolute)
    return parser


def _pack(arguments: argparse.Namespace) -> int:
    target = packing.Target(arguments.python, arguments.cuda, arguments.limit)
    if arguments.peers:
        packing.build_peers(arguments.dir, target)
    else:
        packing.build(arguments.dir, target, arguments.nvcomp, arguments.development, arguments.add)
    return 0


def _unpack(arguments: argparse.Namespace) -> int:
    pack.Manifest.load(arguments.dir)
    pack.extract_packages(arguments.dir, arguments.site / "packages")
    pack.extract_nvcomp(arguments.dir, arguments.site / "nvcomp")
    return 0


def _run(arguments: argparse.Namespace) -> int:
    # These need NumPy, which packing does not.
    import cuda_driver

    from trial.runner import Runner

    entries = plan.choose(arguments.steps)
    manifest = pack.Manifest.load(arguments.dir)
    if arguments.peers:
        pack.Manifest.load(arguments.peers)
    path = arguments.report or arguments.dir / "report.json"
    is_simulated = cuda_driver.is_simulated()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="gpu-trial-") as temporary:
        work = arguments.work or Path(temporary)
        redactor = privacy.Redactor({"pack": arguments.dir, "work": work})
        report = Report(path, manifest, [entry.name for entry in entries], is_simulated, redactor)
        phases = " and the ".join(dict.fromkeys(entry.phase for entry in entries))
        print(f"{len(entries)} steps, with at most {arguments.budget:.0f} s for each of the {phases}.", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            for result in Runner(arguments.dir, arguments.peers, work, is_simulated).run(entries, arguments.budget):
                report.add(result)
                print(headline(result), file=sys.stderr, flush=True)
        print("", *report.summary(), f"The report is {path}.", sep="\n", flush=True)
    return int(report.has_failed)


def main() -> int:
    arguments = _parser().parse_args()
    try:
        status: int = arguments.action(arguments)
    except (TrialError, OSError) as error:
        print(f"gpu-trial: {error}", file=sys.stderr)
        return 2
    return status
