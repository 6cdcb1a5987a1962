"""Ranks that a launcher starts: which samples and how many cores each takes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import require, run_python
from training import counting, free_port

import zarrdirect as zd

CORES = sorted(os.sched_getaffinity(0))

# It sees as many cores as its affinity holds, whatever quota this machine has.
THREADS = "import sys, zarrdirect as zd; print(zd.Loader(sys.argv[1], world_size=1).stats()['threads'])"


@pytest.fixture
def store(tmp_path):
    return counting(tmp_path, 10, 2)


@pytest.fixture
def all_threads(store):
    threads = int(run_python(THREADS, store))
    require(threads > 1, "needs two cores")
    return threads


@pytest.mark.parametrize(
    ("variables", "divided"),
    [
        ("LOCAL_RANK=0 LOCAL_WORLD_SIZE=2", True),
        ("SLURM_STEP_ID=0 SLURM_STEP_TASKS_PER_NODE=2(x4)", True),
        ("MASTER_ADDR=127.0.0.1 WORLD_SIZE=2", True),
        ("MASTER_ADDR=elsewhere WORLD_SIZE=2", False),
        ("ENVIRONMENT=BATCH SLURM_NTASKS_PER_NODE=2", False),
    ],
)
def test_ranks_that_share_cores_divide_them(store, all_threads, variables, divided):
    environment = os.environ | dict(pair.split("=") for pair in variables.split())
    assert int(run_python(THREADS, store, env=environment)) == (all_threads // 2 if divided else all_threads)


@pytest.mark.parametrize("start", ["script", "fork"])
def test_ranks_that_lightning_starts_on_one_of_several_nodes_divide_its_cores(store, all_threads, start):
    # As under Lightning's launchers, only the other ranks that run the script anew are started with their numbers.
    code = """
        import os, subprocess, sys, multiprocessing, zarrdirect as zd

        def show(rank, barrier=None):
            os.environ["LOCAL_RANK"] = str(rank)
            barrier and barrier.wait()
            os.write(1, b"%d " % zd.Loader(sys.argv[1], world_size=1).stats()["threads"])
            barrier and barrier.wait()

        os.environ.update(MASTER_ADDR="elsewhere", NODE_RANK="0", WORLD_SIZE="64")
        if sys.argv[2] == "script":
            waiting = [sys.executable, "-c", sys.argv[3] + "; sys.stdin.read()", sys.argv[1]]
            with subprocess.Popen(waiting, env=os.environ | {"LOCAL_RANK": "1"}, stdin=subprocess.PIPE):
                show(0)
        else:
            context = multiprocessing.get_context("fork")
            barrier = context.Barrier(2)
            for rank in range(2):
                context.Process(target=show, args=(rank, barrier)).start()
    """
    assert run_python(code, store, start, THREADS).split() == [str(all_threads // 2)] * 2


ALLOCATION = "SLURM_JOB_ID=7 SLURM_NTASKS=5 SLURM_PROCID=0"
STEP = f"{ALLOCATION} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=5"


def set_variables(monkeypatch, variables):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))


@pytest.mark.parametrize(
    ("variables", "samples"),
    [
        pytest.param(f"{ALLOCATION} ENVIRONMENT=production", 10, id="sbatch"),
        pytest.param(f"{ALLOCATION} SLURM_STEP_ID=4294967290", 10, id="salloc"),
        pytest.param(f"{STEP} SLURM_PTY_PORT=1", 10, id="srun --pty bash"),
        pytest.param(f"{STEP} SLURM_PTY_PORT=1 PMI_RANK=0 PMI_SIZE=5", 10, id="srun --pty --mpi=pmi2 bash"),
        pytest.param(f"{STEP} SLURM_PTY_PORT=1 SLURM_PROCID=3", 2, id="another task of srun --pty"),
        pytest.param(f"{ALLOCATION} PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=2", 5, id="mpiexec in sbatch"),
        pytest.param(f"{ALLOCATION} RANK=0 WORLD_SIZE=2", 5, id="torchrun in sbatch"),
        pytest.param(f"{STEP} SLURM_JOB_NAME=bash", 2, id="srun"),
    ],
)
def test_only_the_tasks_of_a_slurm_step_are_ranks(store, monkeypatch, variables, samples):
    set_variables(monkeypatch, variables)
    assert len(zd.Loader(store)) == samples


@pytest.mark.parametrize(("step", "shell", "samples"), [("3", "+m", 2), ("3", "-m", 10), ("batch", "+m", 10)])
def test_ancestors_tell_a_slurm_task_from_what_only_inherits_a_terminals_variables(
    store, monkeypatch, step, shell, samples
):
    set_variables(monkeypatch, f"{STEP} SLURM_PTY_PORT=1")
    # A stand-in for Slurm's daemon starts a shell on a terminal. With -m it controls jobs, as if interactive.
    daemon = ["bash", "-c", f'exec -a "slurmstepd: [7.{step}]" bash -c \'"$@"; :\' - "$@"', "-"]
    program = "import sys, zarrdirect as zd; print(len(zd.Loader(sys.argv[1])))"
    task = ["bash", shell, "-c", '"$@"; :', "-", sys.executable, "-c", program, store]
    on_terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    done = subprocess.run([*daemon, *on_terminal, *task], stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    assert int(done.stdout) == samples


@pytest.mark.parametrize("teller", ["launcher", "framework"])
def test_a_rank_or_a_world_size_alone_must_agree_with_the_launcher(store, monkeypatch, teller):
    early = zd.Loader(store, rank=0)
    if teller == "launcher":
        set_variables(monkeypatch, "RANK=3 WORLD_SIZE=5")
    else:
        for name, value in {"is_initialized": True, "get_rank": 3, "get_world_size": 5}.items():
            monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
        with pytest.raises(zd.Error, match="rank 3 of 5"):
            iter(early)
    for options in {"rank": 0}, {"rank": 4}, {"world_size": 4}, {"world_size": 10}:
        with pytest.raises(zd.Error, match=f"both rank and world_size .* the {teller} says that this is rank 3 of 5"):
            zd.Loader(store, **options)
    allowed = [{"rank": 3}, {"world_size": 5}, {"rank": 0, "world_size": 2}, {"world_size": 1}]
    assert [len(zd.Loader(store, **options)) for options in allowed] == [2, 2, 5, 10]


def test_a_wrapper_around_a_rank_is_not_taken_for_its_launcher(store, all_threads):
    # The launcher has one core and the rank has them all, as if it had been given its own.
    rank = f"import os; os.sched_setaffinity(0, {CORES}); {THREADS}"
    launcher = f"""
        import os, subprocess, sys

        wrapped = ["sh", "-c", '"$@"; :', "-", sys.executable, "-c", *sys.argv[1:]]
        variables = os.environ | dict(LOCAL_RANK="1", LOCAL_WORLD_SIZE="{all_threads}")
        subprocess.run(wrapped, env=variables, preexec_fn=lambda: os.sched_setaffinity(0, {CORES[:1]}), check=True)
    """
    assert run_python(launcher, rank, store) == "1"


def test_ranks_that_join_after_the_loader_is_made_divide_samples_and_cores(store, all_threads):
    code = """
        import sys, torch.distributed, zarrdirect as zd

        loader = zd.Loader(sys.argv[1], batch_size=5)
        torch.distributed.init_process_group("gloo", rank=int(sys.argv[2]), world_size=2)
        print(*next(iter(loader)).tolist(), loader.stats()["threads"])
        torch.distributed.barrier()
    """
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    with ThreadPoolExecutor() as pool:
        shown = list(pool.map(lambda rank: run_python(code, store, rank, env=os.environ | meeting).split(), range(2)))
    assert sorted(int(sample) for numbers in shown for sample in numbers[-6:-1]) == list(range(10))
    assert [int(numbers[-1]) for numbers in shown] == [all_threads // 2] * 2


def test_jax_processes_divide_the_samples(store):
    code = """
        import sys, jax, zarrdirect as zd

        address = sys.argv[3]
        jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)
        print(*next(iter(zd.Loader(sys.argv[1], batch_size=5, shuffle=True))).tolist())
    """
    address = f"127.0.0.1:{free_port()}"
    direct = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with ThreadPoolExecutor() as pool:
        shown = list(pool.map(lambda rank: run_python(code, store, rank, address, env=direct).split(), range(2)))
    assert sorted(int(sample) for numbers in shown for sample in numbers[-5:]) == list(range(10))
