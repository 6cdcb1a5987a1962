"""The GPU trial, packed and then rehearsed under the simulator on a machine that has neither cargo nor an index."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numcodecs
import numpy as np
import pytest
from conftest import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import write

sys.path += [str(ROOT), str(ROOT / "benches")]

from trial import plan, runner, samples, tools
from trial.outcomes import Status
from trial.pack import THIS_PYTHON, extract_packages
from trial.proofs import handover

pytestmark = pytest.mark.timeout(1200)

SIMULATOR = ROOT / "tests/cuda-sim/run"
SECRET = "a-token-that-no-report-may-hold"
PROVEN_BY_SIMULATOR = {
    *("upload", "kernels", "nvcomp", "corpus"),
    *("full-device", "fork", "exit"),
    *("default-io", "cufile", "doctor"),
}
PREPARATIONS = {"machine", "samples", "stores"}


def pack(folder, *options):
    return subprocess.run([ROOT / "scripts/gpu-trial", "pack", folder, *options], capture_output=True, text=True)


class Machine:
    """A fresh copy of the checkout's sources, with a pack in it."""

    def __init__(self, folder):
        self.folder = folder
        for name in ("scripts", "trial", "benches", "tests/python", "tests/cuda-sim"):
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        self.path = os.pathsep.join([str(folder / "bin"), str(Path(sys.executable).parent), "/usr/bin", "/bin"])
        # Where the system has cargo, this hides it.
        self.add_program("cargo", "exit 127")

    def add_program(self, name, script):
        program = self.folder / "bin" / name
        program.parent.mkdir(exist_ok=True)
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)

    def run(self, *command, hides_simulator=False, **simulator):
        """Runs a command under a simulator with these variables, and with no others but a secret."""
        kept = ["LD_LIBRARY_PATH", *([] if hides_simulator else ["CUDA_SIM_DIR", "CUDA_SIM_LOG", *simulator])]
        variables = " ".join(f'{name}="${name}"' for name in kept)
        offline = f'exec env -i {variables} PATH="$0" PIP_NO_INDEX=1 HOME="$PWD" SOME_TOKEN={SECRET} "$@"'
        wrapped = [SIMULATOR, "sh", "-c", offline, self.path, *command]
        return subprocess.run(wrapped, cwd=self.folder, env=os.environ | simulator, capture_output=True, text=True)

    def trial(self, *arguments, work="work", **simulator):
        options = [f"--work={work}", "--report=report.json", "--budget=1000"]
        done = self.run("scripts/gpu-trial", "run", "pack", *arguments, *options, **simulator)
        assert done.returncode in (0, 1), done.stderr
        text = (self.folder / "report.json").read_text()
        report = json.loads(text)
        assert (report["verdict"] == "failed") == (done.returncode == 1)
        steps = {step["name"]: step for step in report["steps"]}
        return SimpleNamespace(printed=done.stdout, text=text, report=report, steps=steps)


@pytest.fixture(scope="module")
def machine(shared, tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("offline"))
    # A development build is about twice the size of a release.
    done = pack(machine.folder / "pack", "--development", f"--python={THIS_PYTHON}", "--limit=96")
    assert done.returncode == 0, done.stderr
    return machine


@pytest.fixture(scope="module")
def rehearsal(machine):
    return machine.trial()


def checks_with(status, step):
    return {check["name"]: check["detail"] for check in step["checks"] if check["status"] == status}


def failures(trial):
    return {name: found for name, step in trial.steps.items() if (found := checks_with("failed", step))}


def test_the_rehearsal_passes_what_the_simulator_can_prove_and_names_the_rest(rehearsal):
    assert failures(rehearsal) == {}, rehearsal.text
    assert (rehearsal.report["version"], rehearsal.report["verdict"]) == (1, "rehearsed")
    assert list(rehearsal.steps) == [entry.name for entry in plan.STEPS]
    for name, step in rehearsal.steps.items():
        status = "passed" if name in PROVEN_BY_SIMULATOR else "prepared" if name in PREPARATIONS else "needs a real GPU"
        assert step["status"] == status and f"{status:<17}{name} " in rehearsal.printed
    assert f"(passed: {len(PROVEN_BY_SIMULATOR)}, " in rehearsal.report["summary"][-1]
    assert "\n".join(rehearsal.report["summary"]) in rehearsal.printed


def test_a_rehearsed_step_ran_but_passes_no_check_and_gives_no_figure(rehearsal):
    for entry in plan.STEPS:
        if entry.simulated == plan.Simulated.REHEARSED and not entry.peer:
            checks = rehearsal.steps[entry.name]["checks"]
            assert checks_with("needs a real GPU", rehearsal.steps[entry.name]), entry.name
            assert not any(check["status"] == "passed" or check["facts"] or check["summary"] for check in checks)


def test_only_what_this_machine_lacks_is_skipped_and_each_by_name(rehearsal):
    skipped = {name: found for name, step in rehearsal.steps.items() if (found := checks_with("skipped", step))}
    assert skipped.keys() == {"race-reads", "race-epochs", *plan.GROUPS["peers"]}
    assert list(skipped["race-reads"]) == ["zarr-python"] and "'cupy'" in skipped["race-reads"]["zarr-python"]
    for peer in plan.GROUPS["peers"]:
        assert f"{peer} is absent" in rehearsal.printed


def test_every_decoder_of_ours_is_reached_without_nvcomp(rehearsal):
    routes = " ".join(str(check["facts"].get("gpu_route")) for check in rehearsal.steps["kernels"]["checks"])
    tiled = [f"the tiled {codec} decoder" for codec in ("LZ4", "BloscLZ", "Zstd", "Deflate", "gzip")]
    assert all(decoder in routes for decoder in ["the LZ4 kernel", "the BloscLZ kernel", *tiled]), routes


def test_the_report_holds_no_secret_and_no_folder_of_the_users(machine, rehearsal):
    assert "<work>/" in rehearsal.text
    assert SECRET not in rehearsal.text and str(machine.folder) not in rehearsal.text


def test_wrong_bytes_from_a_decoder_fail_the_trial_which_goes_on(machine, rehearsal):
    # One stream, after those of the self-check, gets wrong bytes and a good status. A later one is refused.
    faults = [f"nvcomp_stream:0:{samples.NVCOMP_STREAMS - 1}:1", f"nvcomp_stream:12:{samples.NVCOMP_STREAMS}:1"]
    trial = machine.trial("nvcomp", "fork", CUDA_SIM_FAIL=",".join(faults))
    wrong, refused = failures(trial)["nvcomp"].values()
    assert "bytes differ from what was written" in wrong and refused.startswith("the CPU did the GPU's work")
    assert trial.steps["fork"]["status"] == "passed"


def test_one_wrong_byte_and_a_quiet_fall_back_to_the_cpu_each_fail_the_trial(machine, rehearsal):
    altered = shutil.copytree(machine.folder / "work/small-samples", machine.folder / "altered/small-samples")
    chunk = altered / "kernels/raw/c/0/0/0"
    stored = bytearray(chunk.read_bytes())
    stored[5] ^= 1
    chunk.write_bytes(stored)
    # The same values, under a codec that only the CPU decodes.
    write(altered / "kernels/zstd", np.load(altered / "kernels/zstd.npy"), zarr_format=2, compressors=numcodecs.BZ2())
    found = failures(machine.trial("default-io", work="altered"))["default-io"]
    assert found.keys() == {"kernels/raw", "kernels/zstd"}
    assert found["kernels/raw"].startswith("1 of ") and found["kernels/zstd"].startswith("the CPU did the GPU's work")


def test_a_self_check_that_warns_fails_the_trial(machine, rehearsal):
    # At decode="cpu" the values are right all the same.
    found = failures(machine.trial("upload", CUDA_SIM="compute_capability=60"))
    assert any("failed its self-check" in detail for detail in found["upload"].values())


def test_a_step_that_hangs_is_ended():
    process = subprocess.Popen(["sleep", "1000"], process_group=0)
    assert "ended at its limit" in runner.wait_for_step(process, 0.01) and process.poll() is not None


def test_a_step_for_which_no_time_is_left_fails_the_trial(machine):
    done = machine.run("scripts/gpu-trial", "run", "pack", "fork", "--budget=0")
    assert done.returncode == 1 and "failed, the proofs have used up their --budget" in done.stdout
    assert json.loads((machine.folder / "pack/report.json").read_text())["verdict"] == "failed"


def test_the_pack_holds_a_sample_of_every_writer_with_the_licences(machine, corpus):
    with tarfile.open(machine.folder / "pack/corpus.tar.gz") as archive:
        assert {name.partition("/")[0] for name in archive.getnames()} == {path.name for path in corpus.iterdir()}


def test_the_pack_holds_all_that_its_wheels_require_but_numpy(machine, tmp_path):
    packed = list(importlib.metadata.distributions(path=[str(extract_packages(machine.folder / "pack", tmp_path))]))
    requirements = [Requirement(line) for wheel in packed for line in wheel.requires or []]
    needed = {canonicalize_name(it.name) for it in requirements if not it.marker or it.marker.evaluate()}
    assert needed - {canonicalize_name(wheel.name) for wheel in packed} == {"numpy"}


def test_a_pack_past_the_limit_or_over_other_files_is_refused(tmp_path):
    done = pack(tmp_path / "new", "--peers", "--limit=20")
    assert done.returncode == 2 and "one copy may hold 20 MiB" in done.stderr and not (tmp_path / "new").exists()
    (tmp_path / "notes.txt").write_text("mine")
    assert "is no pack" in pack(tmp_path).stderr and [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_pack_for_another_python_and_an_unknown_step_are_refused(machine):
    (machine.folder / "other-python").mkdir()
    changed = json.loads((machine.folder / "pack/pack.json").read_text()) | {"python": "3.99"}
    (machine.folder / "other-python/pack.json").write_text(json.dumps(changed))
    assert f"--python {THIS_PYTHON}" in machine.run("scripts/gpu-trial", "run", "other-python").stderr
    assert "no step is called kernel;" in machine.run("scripts/gpu-trial", "run", "pack", "kernel").stderr


def test_the_race_to_the_device_runs_from_the_command_line_and_names_absent_peers(machine, rehearsal):
    race = ["benches/race.py", "work/small-stores", "steps-lz4", "--device=cuda:1", "--rounds=1"]
    done = machine.run("env", f"PYTHONPATH={machine.folder}/work/packages", "python3", *race)
    assert done.returncode == 0, done.stderr
    for words in ("are not a GPU's", "pinned memory to the device", "zarrdirect/auto", "tensorstore ", "bare-nvcomp "):
        assert words in done.stdout
    assert all(f"{peer}: absent" in done.stdout for peer in plan.GROUPS["peers"])


def test_the_gpu_tests_run_from_a_pack_beside_what_seems_a_real_gpu(machine):
    machine.add_program("nvidia-smi", "echo GPU 0")
    chosen = "test_neither_importing_nor_opening_starts_cuda or test_the_oldest_driver_takes_the_kernels"
    done = machine.run(
        "scripts/test-gpu", "pack", "-k", chosen, "--ignore-glob=tests/python/test_*", hides_simulator=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 passed, 1 skipped" in done.stdout and "needs the simulator" in done.stdout


class LateConsumer(handover.Consumer):
    """Copies from pinned memory only when asked for the values, as a GPU's delayed stream would."""

    def __init__(self, step):
        super().__init__(step)
        self.source = "pinned"

    def ways(self):
        return {"DLPack": np.from_dlpack}

    def view_raw(self, pointer):
        return np.asarray(pointer)

    def delay(self):
        return lambda: True

    def copy(self, view):
        return view

    def numpy(self, array):
        return array.copy()


def test_the_proof_of_safe_reuse_tells_a_raw_pointer_from_a_protected_tensor(machine, rehearsal):
    step = SimpleNamespace(work=machine.folder / "work", is_real=False)
    consumer = LateConsumer(step)
    ways = [np.from_dlpack, lambda tensor: consumer.view_raw(handover.RawPointer(tensor))]
    overwritten = [handover.count_overwritten(step, consumer, take, "default", "default") for take in ways]
    assert overwritten == [0, handover.COPIES]


@pytest.mark.parametrize(
    ("log", "status"),
    [
        ("========= COMPUTE-SANITIZER\n========= ERROR SUMMARY: 0 errors\n", Status.PASSED),
        ("========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)\n", Status.PASSED),
        ("========= Invalid __global__ write of size 4 bytes\n========= ERROR SUMMARY: 1 error\n", Status.FAILED),
        ("========= RACECHECK SUMMARY: 10 hazards displayed (0 errors, 10 warnings)\n", Status.FAILED),
        ("========= Error: Target application terminated before first instrumented API call\n", Status.FAILED),
    ],
)
def test_only_a_clean_summary_of_the_sanitizer_passes(log, status):
    sanitizer = tools.sanitizer("memcheck")
    assert sanitizer.judge(log).status == status and not sanitizer.refused(log)
    assert sanitizer.refused(f"========= Error: Device not supported. Please refer to the manual\n{log}")


def test_the_profilers_table_becomes_the_counters_of_each_launch():
    log = """==PROF== Connected to process 7
"ID","Kernel Name","Block Size","Grid Size","Metric Name","Metric Unit","Metric Value"
"0","decode_lz4","(128, 1, 1)","(26, 1, 1)","gpu__time_duration.sum","ns","4,100,000"
"0","decode_lz4","(128, 1, 1)","(26, 1, 1)","smsp__inst_executed.sum","inst","n/a"
"1","assemble","(256, 1, 1)","(9, 1, 1)","gpu__time_duration.sum","ns","12.5"
"""
    first, second = tools.PROFILER.judge(log).facts["launches"]
    assert (first["kernel"], first["gpu__time_duration.sum"], first["smsp__inst_executed.sum"]) == (
        "decode_lz4",
        41e5,
        "n/a",
    )
    assert (second["grid"], second["gpu__time_duration.sum"]) == ("(9, 1, 1)", 12.5)
    assert tools.PROFILER.judge("==WARNING== No kernels were profiled.").status == Status.FAILED
