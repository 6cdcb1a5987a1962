"""The device stages of `zarrdirect bench`. Only counts are checked: a simulated device's times mean nothing."""

import os

import cuda_sim
import pytest
from support import bench, values, write
from zarr.codecs import BloscCodec, Crc32cCodec

ON_GPU = {"storage_to_device", "host_to_device", "gpu_decode", "gpu_assembly"}

simulated = pytest.mark.skipif(not cuda_sim.active(), reason="needs the simulated driver's settings")


@pytest.fixture
def store(tmp_path):
    return write(tmp_path / "a.zarr", values((8, 32, 32)), chunks=(1, 32, 32), compressors=BloscCodec(cname="lz4"))


def run(path, *options, **variables):
    report = bench(
        path,
        "--size=1MiB",
        "--block-size=4KiB",
        "--queue-depth=2",
        *options,
        device=None,
        env={**os.environ, **variables},
    )
    return report, {stage["stage"]: stage for stage in report["stages"]}, {e["stage"]: e for e in report["skipped"]}


@pytest.mark.parametrize("decode", ["gpu", "cpu"])
def test_the_ceiling_of_the_copy_counts_the_bytes_that_really_cross(store, decode):
    report, stages, _ = run(store, f"--decode={decode}")
    assert stages.keys() >= ON_GPU - {"storage_to_device"} and report["settings"]["devices"] == ["cuda:0"]
    whole, copy = report["pipeline"], stages["host_to_device"]
    assert whole["gpu_share"] == (decode == "gpu")
    assert (whole["uploaded_bytes"] < whole["delivered_bytes"]) == (decode == "gpu")
    expected = copy["bytes_per_second"] * whole["delivered_bytes"] / whole["uploaded_bytes"]
    assert copy["ceiling"] == pytest.approx(expected)
    assert report["verdict"]["limiting_stage"] not in (
        "cpu_assembly",
        "cpu_decode" if decode == "gpu" else "gpu_decode",
    )


@simulated
def test_every_stage_runs_on_several_devices_at_once(store):
    report, stages, _ = run(
        store, "--devices=all", "--batch-size=1", "--io=cufile", "--decode=gpu", CUDA_SIM="devices=3"
    )
    assert report["settings"]["devices"] == ["cuda:0", "cuda:1", "cuda:2"] and len(report["machine"]["gpus"]) == 3
    assert stages.keys() >= ON_GPU and stages["storage_to_device"]["method"] == "cuFile, direct"
    assert report["pipeline"]["cufile_bytes"] > 0 and report["pipeline"]["batches"] >= 6


@simulated
@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"CUDA_SIM_FAIL": "cuFileDriverOpen:5007"}, "no GPUDirect Storage"),
        ({"CUDA_SIM_FAIL": "cuFileRead:5"}, "cuFileRead"),
    ],
    ids=["opening", "reading"],
)
def test_a_stage_that_fails_is_listed_with_its_reason_and_the_others_run(store, variables, words):
    _, stages, skipped = run(store, CUFILE_USE_PCIP2PDMA="true", **variables)
    assert words in skipped["storage_to_device"]["reason"]
    assert stages.keys() >= {"pipeline", *ON_GPU} - {"storage_to_device"}


@simulated
def test_cufile_is_not_opened_without_a_sign_of_gpudirect_storage(store):
    # Opening this version is a violation here, unless the machine has /proc/modules.
    skipped = run(store, CUDA_SIM="cufile_version=1140")[2]
    assert "--io cufile tries it anyway" in skipped["storage_to_device"]["reason"]


@simulated
def test_compatibility_mode_is_not_called_direct(tmp_path):
    (tmp_path / "data.bin").write_bytes(os.urandom(10_000))
    _, stages, skipped = run(tmp_path / "data.bin", "--io=cufile", CUDA_SIM="gds=0")
    assert stages["storage_to_device"]["method"] == "cuFile, not proven direct"
    assert "host_to_device" in stages and "plain file" in skipped["gpu_decode"]["reason"]


def test_a_codec_without_a_gpu_decoder_and_a_run_on_the_cpu_say_so(tmp_path):
    store = write(tmp_path / "a.zarr", values((4, 64)), compressors=[Crc32cCodec(), BloscCodec(), Crc32cCodec()])
    assert "no decoder ran on the GPU" in run(store)[2]["gpu_decode"]["reason"]
    assert "--device cuda:0" in run(store, "--device=cpu")[2]["host_to_device"]["reason"]
