"""Ranks that a launcher starts: which samples and how many cores each takes."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import require, run_python
from training import counting

CORES = sorted(os.sched_getaffinity(0))

# It sees as many cores as its affinity holds, whatever quota this machine has.
THREADS = "import sys, zarrdirect as zd; print(zd.Loader(sys.argv[1], world_size=1).stats()['threads'])"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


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
