"""`zarrdirect bench`. Its counts, its wording and its effects are checked, and never its speeds."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import zarr
from conftest import ROOT
from support import bench, run_command, values, write

import zarrdirect as zd

MARKUP = "<img src=x onerror=alert(1)>&\"'"


@pytest.fixture
def disk():
    """A folder whose files can be evicted, which the temporary folder's cannot where it is in memory."""
    (ROOT / "target").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "target") as folder:
        yield Path(folder)


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def fields(document):
    """The names in a document, without the values."""
    if isinstance(document, dict):
        return {name: fields(value) for name, value in document.items()}
    return fields(document[0]) if isinstance(document, list) and document else None


def stages(report, kind="stages"):
    return {entry["stage"] for entry in report[kind]}


def test_without_a_path_a_sample_is_written_measured_stage_by_stage_and_removed(disk):
    report = bench("--size=4MiB", "--repeats=3", env={**os.environ, "TMPDIR": str(disk)}, cwd=disk)
    assert list(disk.iterdir()) == []
    assert report["subject"]["kind"] == "sample" and report["subject"]["path"].startswith(str(disk))
    assert (report["settings"]["cache"], report["settings"]["resident_share"]) == ("cold", 0)
    on_cpu = {"storage_to_host", "store_reads", "cpu_decode", "cpu_assembly", "pipeline", "warm_pipeline"}
    assert stages(report) == on_cpu
    assert {"pread, direct", "pread, direct, huge pages"} < {stage["method"] for stage in report["stages"]}
    assert stages(report, "skipped") >= {"storage_to_device", "host_to_device", "gpu_decode", "gpu_assembly"}
    assert all(entry["reason"] for entry in report["skipped"])
    for stage in report["stages"]:
        low, median, high = sorted(stage["repeats"])
        assert low > 0 and stage["bytes_per_second"] == median
        assert stage["spread"] == pytest.approx((high - low) / median)
    assert report["verdict"]["limiting_stage"] in on_cpu
    assert report["verdict"]["remedy"] in report["verdict"]["sentence"]
    assert fields(report).items() >= fields(json.loads((ROOT / "tests/data/bench-v1.json").read_text())).items()


def test_a_folder_keeps_what_it_held(disk):
    (disk / "notes.txt").write_text("mine")
    before = snapshot(disk)
    assert bench(disk, "--size=1MiB")["subject"]["path"].startswith(str(disk))
    assert snapshot(disk) == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda stop: stop.name)
@pytest.mark.parametrize(("size", "awaited"), [("4GiB", "*/.zattrs"), ("1MiB", "*/15.0.0.0")], ids=["writing", "later"])
def test_a_signal_ends_the_run_and_leaves_nothing(disk, stop, size, awaited):
    command = [sys.executable, "-m", "zarrdirect", "bench", disk, "--size", size, "--seconds=600", "--device=cpu"]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(stop, signal.SIG_DFL)) as process:
        try:
            while not list(disk.glob(awaited)):
                assert process.poll() is None
                time.sleep(0.01)
            time.sleep(0.2)
            process.send_signal(stop)
            assert process.wait(timeout=60) == 130
        finally:
            process.kill()
    assert list(disk.iterdir()) == []


def test_the_sample_of_a_killed_run_matches_no_glob_and_the_next_run_names_it(disk):
    write(disk / "mine.zarr", values((4, 4)))
    command = [sys.executable, "-m", "zarrdirect", "bench", disk, "--size=1MiB", "--seconds=600", "--device=cpu"]
    with subprocess.Popen(command) as process:
        try:
            while not (chunks := list(disk.glob("*/15.0.0.0"))):
                assert process.poll() is None
                time.sleep(0.01)
        finally:
            process.kill()
    assert [zd.open(disk / pattern).shape for pattern in ("*.zarr", "*")] == [(4, 4)] * 2
    done = run_command("bench", disk, "--size=1MiB", "--seconds=0.001", "--repeats=1", "--device=cpu")
    assert f"{chunks[0].parent} is another run's sample" in done.stderr


def test_a_sample_that_does_not_fit_is_an_error_and_is_removed(disk):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    done = run_command("bench", disk, "--size=4MiB", preexec_fn=limit)
    assert done.returncode == 1 and "File too large" in done.stderr
    assert list(disk.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "amplification"),
    [([], 1), (["--pattern=shuffled", "--batch-size=1"], 8), (["--crop=1,1,1", "--batch-size=1"], 8 * 32 * 32)],
    ids=["sequential", "shuffled", "crops"],
)
def test_bytes_and_amplification_follow_from_the_pattern_and_the_store_is_unchanged(disk, options, amplification):
    store = write(disk / "a.zarr", values((64, 32, 32)), chunks=(8, 32, 32))
    before = snapshot(disk)
    whole = bench(store, "--size=1KiB", "--dtype=float16", *options)["pipeline"]
    assert snapshot(disk) == before
    assert whole["decode_amplification"] == amplification
    assert whole["read_amplification"] == pytest.approx(amplification, rel=0.1)
    assert whole["decoded_bytes"] == 2 * amplification * whole["delivered_bytes"]
    stored = sum(path.stat().st_size for path in store.glob("c/*/*/*"))
    assert whole["decoded_bytes"] / whole["stored_bytes"] == pytest.approx(64 * 32 * 32 * 4 / stored, rel=0.1)
    latency = whole["latency"]
    assert 0 < latency["median_seconds"] <= latency["p99_seconds"] <= latency["max_seconds"]
    assert sum(latency["histogram"]) == whole["batches"]


def test_a_plain_file_has_only_the_storage_stages_and_is_unchanged(disk):
    (disk / "data.bin").write_bytes(os.urandom(1_000_001))
    before = snapshot(disk)
    report = bench(disk / "data.bin", "--io=pread", "--block-size=10000", "--queue-depth=3", "--pattern=shuffled")
    assert snapshot(disk) == before
    assert [stage["method"] for stage in report["stages"]] == ["pread, buffered"]
    reasons = {entry["method"]: entry["reason"] for entry in report["skipped"]}
    assert "multiple of 4096" in reasons["pread, direct"] and "plain file" in reasons["to cpu"]
    assert (report["pipeline"], report["verdict"]["limiting_stage"]) == (None, "storage_to_host")


def test_cold_passes_read_from_storage_and_warm_ones_do_not(disk):
    (disk / "data.bin").write_bytes(os.urandom(32 << 20))

    def bytes_from_storage(cache):
        # This block size rules direct reads out, and one queue of such blocks is the whole file.
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
        bench(disk / "data.bin", cache, "--io=pread", "--repeats=3", f"--block-size={(1 << 20) + 1}")
        return 512 * (resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock - before)

    assert bytes_from_storage("--warm") < 32 << 20
    assert bytes_from_storage("--cold") >= 3 * (32 << 20)


def test_no_hole_is_read_as_storage(disk):
    with (disk / "data.bin").open("wb") as file:
        file.seek(30 << 20)
        file.write(os.urandom(2 << 20))
    report = bench(disk / "data.bin", "--io=pread", "--seconds=0.05", "--trace", disk / "trace.json")
    events = json.loads((disk / "trace.json").read_text())["traceEvents"]
    assert {event["args"]["bytes"] for event in events if event["name"] == "storage to host"} == {2 << 20}
    assert "94% of the bytes lie in holes" in report["verdict"]["sentence"]


def test_a_store_of_holes_has_no_figure_for_storage(disk):
    store = write(disk / "a.zarr", np.ones((4, 1 << 16), "u1"), chunks=(1, 1 << 16), compressors=None)
    for chunk in store.glob("c/*/0"):
        os.truncate(chunk, 0)
        os.truncate(chunk, 1 << 16)
    report = bench(store)
    assert "storage_to_host" not in stages(report)
    assert "100% of the bytes lie in holes" in report["verdict"]["sentence"]


def test_the_verdict_says_that_other_processes_took_the_cores(disk):
    def pin():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    with subprocess.Popen([sys.executable, "-c", "while True: pass"], preexec_fn=pin) as other:
        try:
            report = bench(disk, "--size=1MiB", "--seconds=0.03", preexec_fn=pin)
        finally:
            other.kill()
    assert "Other processes kept the cores busy" in report["verdict"]["sentence"]


def test_data_that_cannot_be_evicted_is_never_called_cold():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        report = bench(folder, "--size=1MiB")
        settings = report["settings"]
        assert "came from memory" in report["verdict"]["sentence"]
        assert settings["cache"] == "warm" and "still holds 100%" in settings["cache_note"]
        done = run_command("bench", folder, "--size=1MiB", "--cold")
        assert done.returncode == 1 and "a cold run is not possible" in done.stderr
        assert os.listdir(folder) == []


def test_a_group_an_archive_and_joined_stores_are_measured_on_their_largest_array(disk):
    for year in ("1", "2"):
        group = zarr.open_group(disk / f"{year}.zarr")
        group.create_array("small", data=values((4, 6)), dimension_names=["x", "time"])
        layout = {"chunks": (20, 1), "shards": (20, 3), "compressors": None, "dimension_names": ["x", "time"]}
        group.create_array("large", data=values((40, 6)), **layout)
    archive = shutil.make_archive(disk / "1.zarr", "zip", disk / "1.zarr")
    for source, length in [(archive, 6), (disk / "*.zarr", 12)]:
        report = bench(source, "--dim=time")
        assert (report["subject"]["array"]["name"], report["subject"]["array"]["shape"]) == ("large", [40, length])
        assert (report["settings"]["sample_shape"], report["settings"]["cache"]) == ([40, 1], "cold")
        assert "cpu_decode" in stages(report, "skipped")
    assert bench(archive, "--array=small")["subject"]["array"]["name"] == "small"


def test_a_store_on_a_server_is_measured(tmp_path, server):
    write(tmp_path / "rows.zarr", values((64, 4096)), chunks=(8, 4096))
    report = bench(f"{server.url}/rows.zarr")
    assert report["pipeline"]["delivered_bytes"] > 0 and report["verdict"]["limiting_stage"]
    assert "storage_to_host" in {skipped["stage"] for skipped in report["skipped"]}


def test_an_array_without_chunks_has_no_limiting_stage(disk):
    zarr.create_array(disk / "a.zarr", shape=(8, 8), dtype="f4")
    report = bench(disk / "a.zarr")
    assert (report["pipeline"]["absent_share"], report["verdict"]["limiting_stage"]) == (1, None)


def test_the_table_has_bars_and_ends_with_the_verdict_and_the_page_stands_alone(disk):
    zarr.open_group(disk / MARKUP).create_array(f"{MARKUP}\x1b[2J", data=values((16, 64)), chunks=(4, 32))
    done = run_command("bench", disk / MARKUP, "--seconds=0.001", "--repeats=1", "--html", disk / "page.html")
    assert "█" in done.stdout and "\x1b" not in done.stdout
    verdict = done.stdout.splitlines()[-1]
    assert verdict.startswith("The limiting stage is")

    tags, attributes, texts, page = set(), set(), [], HTMLParser()
    page.handle_starttag = lambda tag, given: (tags.add(tag), attributes.update(dict(given)))
    page.handle_data = texts.append
    page.feed((disk / "page.html").read_text())
    assert "svg" in tags and not tags & {"script", "img", "link"} and not attributes & {"src", "href", "onerror"}
    assert verdict in texts and str(disk / MARKUP) in texts


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["nothing"], 1, "No such file"),
        (["empty.bin"], 1, "the file is empty"),
        (["fifo"], 1, "FIFO"),
        (["a.zarr/c"], 1, "within the store"),
        (["cut.zarr"], 1, "c/1/0"),
        (["scalar.zarr"], 1, "no samples"),
        (["a.zarr", "--crop=9,9"], 1, "does not fit"),
        (["a.zarr", "--crop=2", "--pattern=shuffled"], 1, "--pattern crops"),
        (["a.zarr", "--dim=time"], 1, "no dimension"),
        (["a.zarr", "--devices=99"], 1, "cuda:99"),
        (["a.zarr", "--block-size=1GiB"], 1, "limit"),
        (["a.zarr", "--html=a.zarr/page.html"], 1, "within the store"),
        (["a.zarr", "--html=none/page.html"], 1, "No such file"),
        (["a.zarr", "--html=out", "--trace=out"], 1, "also the file of --trace"),
        (["holes.bin"], 1, "all holes"),
        (["data.html", "--html=./data.html"], 1, "being read"),
        (["--html", "data.bin"], 1, "not a .html file"),
        (["a.zarr", "--trace=a.zarr/zarr.json"], 1, "within the store"),
        (["--cold", "--warm"], 2, "cannot be used with"),
        (["--devices=0,0"], 2, "different ordinals"),
        *[([f"--{name}=0"], 2, name) for name in ("block-size", "queue-depth", "repeats", "seconds", "size", "crop")],
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_input_is_named_and_changes_nothing(tmp_path, arguments, status, words):
    for name in ("a.zarr", "cut.zarr"):
        write(tmp_path / name, values((8, 8)), chunks=(4, 8))
    write(tmp_path / "scalar.zarr", np.array(1.0))
    for name, content in [("cut.zarr/c/1/0", "cut"), ("empty.bin", ""), ("data.bin", "mine"), ("data.html", "mine")]:
        (tmp_path / name).write_text(content)
    os.mkfifo(tmp_path / "fifo")
    with (tmp_path / "holes.bin").open("wb") as file:
        file.truncate(1 << 20)
    before = snapshot(tmp_path)
    done = run_command("bench", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (status, "") and words in done.stderr, done.stderr
    assert snapshot(tmp_path) == before


def test_a_sweep_tries_each_pair_and_the_stages_run_at_the_fastest(disk):
    (disk / "data.bin").write_bytes(os.urandom(2 << 20))
    report = bench(disk / "data.bin", "--block-size=4KiB,256KiB", "--queue-depth=1,4,4", "--expect=1kB/s", "--io=pread")
    pairs = [(point["block_size"], point["queue_depth"]) for point in report["sweep"]]
    assert pairs == [(4096, 1), (4096, 4), (262144, 1), (262144, 4)]
    for point in report["sweep"]:
        assert point["from_storage"] and point["iops"] * point["block_size"] == pytest.approx(point["bytes_per_second"])
        assert 0 < point["latency"]["median_seconds"] <= point["latency"]["p99_seconds"]
    best = max(report["sweep"], key=lambda point: point["bytes_per_second"])
    assert all(report["settings"][name] == best[name] for name in ("block_size", "queue_depth"))
    assert (
        report["expectation"]["met"] and report["expectation"]["measured_bytes_per_second"] >= best["bytes_per_second"]
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["--expect=900TB/s"], "storage gave"), (["--expect=1kB/s", "--warm"], "the data came from the page cache")],
)
def test_a_rate_that_is_too_low_or_not_storages_fails_the_expectation(disk, arguments, words):
    (disk / "data.bin").write_bytes(os.urandom(1 << 20))
    brief = ["--seconds=0.001", "--repeats=1", "--io=pread", "--queue-depth=1,2", f"--html={disk / 'page.html'}"]
    done = run_command("bench", disk / "data.bin", *arguments, *brief)
    last = done.stdout.splitlines()[-1]
    assert done.returncode == 1 and last.startswith("FAILED") and words in last
    assert done.stdout.count("◀ best") == 1 == (disk / "page.html").read_text().count('class="best"')


@pytest.mark.parametrize("rate", ["100Gb/s", "10Gbit/s", "fast", "0"])
def test_an_expected_rate_is_in_bytes(rate):
    done = run_command("bench", f"--expect={rate}")
    assert done.returncode == 2 and "--expect" in done.stderr
