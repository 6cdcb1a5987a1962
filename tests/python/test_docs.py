"""Runs every Python example and `zarrdirect` command of the docs, among stores of the names that they use."""

import os
import re
import runpy
import shlex

import numpy as np
import pytest
import xarray as xr
from conftest import ROOT
from servers import KEY, SECRET
from support import run_command, run_python, values, write

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    return [shlex.split(line, comments=True) for line in re.findall(r"^zarrdirect (.*)", shell(page), re.MULTILINE)]


def shell(page):
    return "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


@pytest.fixture
def bucket(server):
    """An environment in which each folder beside the stores is a bucket."""
    return os.environ | {"AWS_ENDPOINT_URL": server.url, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}


@pytest.fixture
def folder(tmp_path):
    dims = ("time", "level", "latitude", "longitude")
    for year in (2019, 2020):
        variables = {name: (dims, values((12, 8, 6, 10), seed=year + n)) for n, name in enumerate("tuz")}
        time = np.datetime64("2019-12-29", "ns") + (np.arange(12) + 12 * (year - 2019)) * np.timedelta64(6, "h")
        xr.Dataset(variables, {"time": time}).chunk(time=1).to_zarr(tmp_path / f"era5/{year}.zarr", zarr_format=2)
    write(tmp_path / "volume.zarr", values((64, 256, 256), "u2"), chunks=(16, 64, 64), shards=(64, 128, 128))
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_one_after_another(page, folder, bucket):
    run_python("\n".join(examples(page)), cwd=folder, env=bucket)


def test_tensor_parallel_ranks_read_the_same_batches(folder):
    (recipe,) = [code for code in examples(ROOT / "docs/trainers.md") if "DeviceMesh" in code]
    code = """
        import multiprocessing, os, sys, torch, torch.distributed as dist, zarrdirect as zd

        def work(rank):
            dist.init_process_group("gloo", "file://" + os.path.abspath("group"), rank=rank, world_size=4)
            mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
            batches = [{key: value.tolist() for key, value in batch.items()} for batch in make_loader(mesh)]
            dist.barrier()
            return batches

        exec(sys.argv[1])
        with multiprocessing.get_context("fork").Pool(4) as pool:
            ranks = pool.map(work, range(4), chunksize=1)
        assert ranks[0] == ranks[1] and ranks[2] == ranks[3]
        assert sorted(index for batch in ranks[0] + ranks[2] for index in batch["index"]) == list(range(24))
    """
    run_python(code, recipe, cwd=folder, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})


def test_the_first_example_of_the_readme_runs_in_an_empty_folder(tmp_path):
    run_python(examples(ROOT / "README.md")[0], cwd=tmp_path)


def test_the_reference_is_that_of_the_docstrings():
    page = runpy.run_path(ROOT / "scripts/api_reference.py")["page"]()
    assert page + "\n" == (ROOT / "docs/api.md").read_text(), "run scripts/api_reference.py"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path


@pytest.mark.parametrize("command", [command for page in PAGES for command in commands(page)], ids=" ".join)
def test_a_command_runs(command, folder, bucket, options):
    (folder / "scratch").mkdir()
    (folder / "big.bin").write_bytes(bytes(1 << 20))
    brief = ["--size=8MiB", "--repeats=1", "--seconds=0.001"] if command[0] == "bench" else []
    done = run_command(*command, *brief, cwd=folder, env=bucket)
    if "--devices" in command and options["device"] == "cpu" and done.returncode:
        assert "no usable NVIDIA driver" in done.stderr
    else:
        assert done.returncode == 0, done.stderr
