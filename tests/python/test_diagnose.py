"""`LoaderEvaluator`, `diagnose` and traces. Time passes on a clock of the tests' own, so each figure is exact."""

import json
import pickle
import sys
import types

import numpy as np
import pytest
from support import run_command, run_python, skip_unless_read_without_waiting, values, write

import zarrdirect as zd
from zarrdirect import _diagnose, _evaluator


class Machine:
    """A clock, and a GPU that works through its queue while the host goes on."""

    def __init__(self):
        self.now = self.gpu_free = 0.0

    def spend(self, seconds):
        self.now += seconds

    def queue(self, seconds):
        self.gpu_free = max(self.gpu_free, self.now) + seconds

    def synchronize(self):
        self.now = max(self.now, self.gpu_free)

    def loader(self, count, seconds):
        for number in range(count):
            self.spend(seconds)
            yield number


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(_evaluator, "clock", lambda: machine.now)
    return machine


@pytest.mark.parametrize(
    ("stall", "verdict"), [(0, "none"), (0.09, "none"), (0.11, "possible"), (0.49, "possible"), (0.51, "bottleneck")]
)
def test_a_stall_is_found_and_judged(machine, stall, verdict):
    report = zd.diagnose(machine.loader(50, stall), lambda _: machine.spend(1))
    assert (report.speedup, report.stall_seconds) == pytest.approx((1 + stall, 50 * stall))
    assert (report.verdict, report.steps, report.stage) == (verdict, 50, None)
    assert f"{1 + stall:.2f} times" in str(report) and "ran 101 times, so the model's weights" in str(report)


def test_a_first_step_that_compiles_is_no_stall(machine):
    times = iter([1000] + [1] * 20)
    assert zd.diagnose(range(10), lambda _: machine.spend(next(times))).speedup == 1
    assert next(times, None) is None


@pytest.mark.parametrize(("loading", "speedup"), [(0.9, 1), (3, 3)])
@pytest.mark.parametrize("framework", ["torch", "cupy", "jax"])
def test_queued_gpu_work_is_waited_for_and_hides_the_loading_that_overlaps_with_it(
    machine, monkeypatch, framework, loading, speedup
):
    names = types.SimpleNamespace
    device = names(synchronize=machine.synchronize)
    fakes = {
        "torch": names(cuda=names(is_initialized=lambda: True, synchronize=machine.synchronize)),
        "cupy": names(cuda=names(is_available=lambda: True, Device=lambda: device)),
        "jax": names(live_arrays=list, block_until_ready=lambda _: machine.synchronize()),
    }
    for name in [*fakes, "jax._src.xla_bridge"]:
        monkeypatch.setitem(sys.modules, name, fakes[name] if name == framework else None)
    report = zd.diagnose(machine.loader(100, loading), lambda _: machine.queue(1))
    assert (report.replay_seconds, report.speedup) == pytest.approx((100, speedup), rel=0.02)


def test_an_endless_loader_ends_at_max_steps_and_a_step_may_take_its_batch_apart():
    seen = []
    endless = ({"x": [number], "y": 0} for number in range(10**18))
    zd.diagnose(endless, lambda batch: seen.append(batch.pop("x").pop()), max_steps=5, num_cached_batches=2)
    assert seen == [0, 0, 1, 2, 3, 4, 0, 1, 0, 1, 0]


@pytest.mark.parametrize(
    "call",
    [
        lambda: zd.diagnose([], print),
        lambda: zd.diagnose([1], None),
        lambda: zd.diagnose([1], print, max_steps=0),
        lambda: zd.LoaderEvaluator([1], mode="fast"),
        lambda: zd.LoaderEvaluator([1], num_cached_batches=0),
        lambda: zd.LoaderEvaluator([1], num_cached_batches=1.5),
    ],
)
def test_a_bad_argument_is_a_value_error(call):
    with pytest.raises(zd.Error) as caught:
        call()
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize("loader", [range(7), iter(range(7))], ids=["sized", "unsized"])
def test_replay_keeps_the_length_and_goes_round_its_batches(loader):
    evaluator = zd.LoaderEvaluator(loader, num_cached_batches=3)
    assert len(evaluator) == 7
    assert list(evaluator) == list(evaluator) == list(pickle.loads(pickle.dumps(evaluator))) == [0, 1, 2, 0, 1, 2, 0]
    assert list(zd.LoaderEvaluator([])) == [] and list(zd.LoaderEvaluator([1, 2])) == [1, 2]


def test_log_hands_on_every_batch_and_times_the_waits_apart_from_the_gpus_work(machine):
    evaluator = zd.LoaderEvaluator(machine.loader(4, 2), mode="log", synchronize=machine.synchronize)
    assert [(batch, machine.queue(5))[0] for batch in evaluator] == [0, 1, 2, 3]
    waits = {f"{kind}_wait_seconds": 2 for kind in ("median", "p99", "max")}
    assert evaluator.metrics() == {"batches": 4, "seconds": 28, "wait_seconds": 8, **waits}


def test_a_dataloader_with_workers_keeps_its_attributes_and_jax_is_not_started():
    code = """
        import jax, torch, zarrdirect as zd
        loader = torch.utils.data.DataLoader(range(10), batch_size=4, num_workers=1)
        evaluator = zd.LoaderEvaluator(loader, num_cached_batches=2)
        assert (len(evaluator), evaluator.batch_size, evaluator.dataset) == (3, 4, range(10))
        assert [batch[0] for batch in evaluator] == [0, 4, 0] and not hasattr(evaluator, "nothing")
        assert zd.diagnose(loader, torch.sum).steps == 3
        assert not jax._src.xla_bridge.backends_are_initialized()
        assert zd.diagnose([jax.numpy.ones(3)] * 2, jax.numpy.sum).steps == 2
    """
    run_python(code)


@pytest.mark.parametrize(
    ("work", "stage", "words"),
    [
        ({"decode_seconds": 30, "assemble_seconds": 8, "read_seconds": 500}, "decode", "more cores"),
        ({"decode_seconds": 8, "assemble_seconds": 30, "read_seconds": 500}, "assembly", "more cores"),
        ({"decode_seconds": 8, "read_seconds": 500}, "storage", "faster storage"),
        ({"gpu_decode_seconds": 25, "read_seconds": 500}, "GPU decode", "more streams"),
        ({"decode_seconds": 2, "read_seconds": 1}, "overhead", "larger batches"),
        ({"decode_seconds": 39, "bytes_decoded": 16}, "decode", "16.0 bytes for each"),
    ],
)
def test_the_stage_at_fault_is_the_one_that_filled_the_epoch(work, stage, words):
    idle = dict.fromkeys(["decode_seconds", "assemble_seconds", "read_seconds", "gpu_decode_seconds"], 0)
    found, remedy = _diagnose._fault({**idle, "bytes_decoded": 1, "bytes_delivered": 1, **work}, threads=4, seconds=10)
    assert found == stage and words in remedy


def test_only_our_own_loader_has_a_stage_at_fault_and_only_when_it_holds_training_back(machine, store, monkeypatch):
    loader = zd.Loader(store, batch_size=8, device="cpu", framework="numpy")
    assert zd.diagnose(loader, lambda _: machine.spend(1)).stage is None

    # Each batch seems to take 1000 s, of which the loader's real work explains next to nothing.
    batches = zd.Loader.__iter__
    monkeypatch.setattr(zd.Loader, "__iter__", lambda self: (machine.spend(1000) or batch for batch in batches(self)))
    for given in (loader, zd.LoaderEvaluator(loader, mode="log")):
        report = zd.diagnose(given, lambda _: machine.spend(1))
        assert (report.verdict, report.stage, report.steps) == ("bottleneck", "overhead", 8)
        assert report.remedy in str(report)


def spans(path):
    """A trace's spans by name, after checking that those of each track nest, as Perfetto needs."""
    events = json.loads(path.read_text())["traceEvents"]
    named = {event["tid"] for event in events if event["name"] == "thread_name"}
    open_until, by_name = {}, {}
    for span in (event for event in events if event["ph"] == "X"):
        start, end = round(1000 * span["ts"]), round(1000 * span["ts"]) + round(1000 * span["dur"])
        around = [other for other in open_until.get(span["tid"], []) if other > start]
        assert span["tid"] in named and all(end <= other for other in around), span
        open_until[span["tid"]] = [*around, end]
        by_name.setdefault(span["name"], []).append(span)
    return by_name


@pytest.fixture
def store(tmp_path):
    return write(tmp_path / "a.zarr", values((64, 32, 32)), chunks=(1, 16, 32))


@pytest.mark.parametrize("io", ["auto", "pread"])
def test_a_trace_holds_exactly_the_work_within_its_block(store, tmp_path, io):
    array = zd.open(store, device="cpu", io=io)
    array.read()
    before = array.stats()
    with zd.trace(tmp_path / "trace.json"):
        array.read(dtype="float64")
    work = {name: array.stats()[name] - before[name] for name in ("bytes_read", "bytes_decoded", "decode_seconds")}
    array.read()
    found = spans(tmp_path / "trace.json")
    counts = {name: len(each) for name, each in found.items()}
    assert counts == {"request": 1, "read": 128, "decode": 128, "assemble": 128}
    assert sum(span["args"]["bytes"] for span in found["read"]) == work["bytes_read"]
    assert sum(span["args"]["bytes"] for span in found["decode"]) == work["bytes_decoded"]
    assert sum(span["dur"] for span in found["decode"]) == pytest.approx(1e6 * work["decode_seconds"])


def test_a_large_cached_zstd_chunk_is_read_a_block_at_a_time(tmp_path):
    data = np.random.default_rng(0).integers(0, 3000, 1 << 20).astype("f4")
    path = write(tmp_path / "a", data, chunks=data.shape)
    skip_unless_read_without_waiting(path / "c/0")
    array = zd.open(path, device="cpu", io="auto")
    with zd.trace(tmp_path / "trace.json"):
        assert array.read().numpy().tobytes() == data.tobytes()
    sizes = [span["args"]["bytes"] for span in spans(tmp_path / "trace.json")["read"]]
    assert len(sizes) > 32 and max(sizes) < 128 << 10


def test_one_trace_is_taken_at_a_time_and_is_written_after_an_error(store, tmp_path):
    with pytest.raises(FileNotFoundError, match="cannot write a trace"), zd.trace(tmp_path / "none/trace.json"):
        pass
    with pytest.raises(zd.Error, match="one at a time"), zd.trace(tmp_path / "outer.json"):
        zd.open(store, device="cpu").read()
        with zd.trace(tmp_path / "inner.json"):
            pass
    assert "decode" in spans(tmp_path / "outer.json") and not (tmp_path / "inner.json").exists()


def test_the_command_and_diagnose_write_traces(store, tmp_path):
    assert run_command("read", store, "--device=cpu", "--trace", tmp_path / "read.json").returncode == 0
    assert len(spans(tmp_path / "read.json")["decode"]) == 128
    array = zd.open(store, device="cpu")
    zd.diagnose((array[step] for step in range(5)), lambda batch: batch.numpy().sum(), trace=tmp_path / "loop.json")
    found = spans(tmp_path / "loop.json")
    assert (len(found["train step"]), len(found["request"])) == (10, 5)
    with zd.Loader(store, batch_size=8, device="cpu", framework="numpy") as loader:
        zd.diagnose(loader, lambda batch: batch.sum(), trace=tmp_path / "loader.json")
    found = spans(tmp_path / "loader.json")
    assert len(found["request"]) >= 8 and len(found["decode"]) >= 128 and len(found["train step"]) == 16
