"""What a loader costs a trainer: a loop of bfloat16 matrix products, alone and beside a loader at a fixed rate."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from figures import spread

import zarrdirect as zd
from trial.reading import ON_GPU, folder, require_decoded_on_gpu, route_of
from trial.step import Step, require

BYTES_PER_SECOND = 2e9
AIM = 0.03
"""The share of the trainer's time that it may lose to the loader."""
PRODUCTS = 4
"""The number of products in one step, which then takes about 6 ms on an H100."""
BATCH_SIZE = 4
SETTLE_SECONDS = 0.03
"""In this time a loader refills its queue, which must not fall into the next contender's turn."""


@dataclasses.dataclass(frozen=True)
class Scale:
    matrix_side: int
    rounds: int
    turn_seconds: float


REAL = Scale(8192, 4, 0.6)
REHEARSAL = Scale(8, 1, 0.0)


@dataclasses.dataclass(frozen=True)
class Trainer:
    queue_step: Callable[[], Any]
    wait: Callable[[Any], Any]
    """Waits for what `queue_step` gave."""


class Feed:
    """A loader of Blosc LZ4 steps that decodes every batch anew, and does not come to the end of its epoch."""

    def __init__(self, step: Step, decode: str, framework: str, convert: Callable[[Any], Any] | None = None) -> None:
        path = folder(step, "stores") / "steps-lz4.zarr"
        indices = np.arange(10_000) % len(zd.open(path))
        options = {**ON_GPU, "decode": decode, "framework": framework if step.is_real else "dlpack"}
        self.decode = decode
        self.loader = zd.Loader(path, batch_size=BATCH_SIZE, indices=indices, shuffle_buffer=1, **options)
        self.batches = map(convert, self.loader) if convert and step.is_real else iter(self.loader)


@dataclasses.dataclass
class Turn:
    step_seconds: list[float] = dataclasses.field(default_factory=list)
    take_seconds: list[float] = dataclasses.field(default_factory=list)
    nbytes: int = 0


def _take_turn(trainer: Trainer, feed: Feed | None, seconds: float) -> Turn:
    """Batches that are due are taken while a step runs, as by a trainer that queues its work ahead."""
    turn = Turn()
    start = time.perf_counter()
    step_start = start
    while not turn.step_seconds or step_start - start < seconds:
        queued = trainer.queue_step()
        while feed and turn.nbytes <= BYTES_PER_SECOND * (step_start - start):
            asked = time.perf_counter()
            turn.nbytes += next(feed.batches).nbytes
            turn.take_seconds.append(time.perf_counter() - asked)
            if time.perf_counter() - start >= seconds:
                break
        trainer.wait(queued)
        now = time.perf_counter()
        turn.step_seconds.append(now - step_start)
        step_start = now
    time.sleep(SETTLE_SECONDS)
    return turn


def _measure(step: Step, trainer: Trainer, feeds: Mapping[str, Feed]) -> None:
    scale = REAL if step.is_real else REHEARSAL
    contenders: dict[str, Feed | None] = {"alone": None, **feeds}
    # The first round warms up the kernels, the pools and the GPU's clock.
    rounds = [
        {name: _take_turn(trainer, feed, scale.turn_seconds) for name, feed in contenders.items()}
        for _ in range(1 + scale.rounds)
    ][1:]
    with step.check("alone") as check:
        check.facts["step_milliseconds"] = spread(
            [1e3 * each for turns in rounds for each in turns["alone"].step_seconds]
        )
        check.summary = "a step takes {median:.2f} ms, and at worst {most:.2f}".format(
            **check.facts["step_milliseconds"]
        )
    for name, feed in feeds.items():
        with step.check(name) as check:
            stats = feed.loader.stats()
            require(stats["bytes_decoded"] >= stats["bytes_delivered"], "the loader gave batches that it had kept")
            if feed.decode == "gpu":
                require_decoded_on_gpu(stats)
            check.facts = _losses([turns[name] for turns in rounds], [turns["alone"] for turns in rounds])
            check.facts |= route_of(stats)
            check.summary = (
                "at {gb_per_second[median]:.2f} GB/s it loses {share_lost[median]:.1%}, or "
                "{milliseconds_lost_per_gb[median]:.1f} ms a GB; "
                "the worst step takes {step_milliseconds[most]:.1f} ms, and a batch {take_milliseconds[median]:.2f}"
            ).format(**check.facts)


def _losses(fed: list[Turn], alone: list[Turn]) -> dict[str, Any]:
    """Compares each turn with the same round's turn without a loader."""
    elapsed = np.array([sum(turn.step_seconds) for turn in fed])
    needed = [len(turn.step_seconds) * statistics.mean(own.step_seconds) for turn, own in zip(fed, alone, strict=True)]
    lost = elapsed - needed
    gigabytes = np.array([turn.nbytes for turn in fed]) / 1e9
    return {
        "gb_per_second": spread((gigabytes / elapsed).tolist()),
        "share_lost": spread((lost / elapsed).tolist()),
        "meets_aim": bool(np.median(lost / elapsed) < AIM),
        "milliseconds_lost_per_gb": spread((1e3 * lost / gigabytes).tolist()),
        "step_milliseconds": spread([1e3 * seconds for turn in fed for seconds in turn.step_seconds]),
        "take_milliseconds": spread([1e3 * seconds for turn in fed for seconds in turn.take_seconds]),
    }


def _feeds(step: Step, framework: str) -> dict[str, Feed]:
    return {f'decode="{decode}"': Feed(step, decode, framework) for decode in ("gpu", "cpu", "auto")}


def in_torch(step: Step) -> None:
    import torch

    from trial.proofs.torch_handover import Torch

    consumer = Torch(step)
    side = (REAL if step.is_real else REHEARSAL).matrix_side
    left, right, product = (torch.randn(side, side, dtype=torch.bfloat16, device=consumer.device) for _ in range(3))

    def queue_step() -> None:
        for _ in range(PRODUCTS):
            torch.mm(left, right, out=product)

    def wait(_queued: None) -> None:
        # Waiting for the whole device would count the loader's own work.
        if step.is_real:
            torch.cuda.current_stream().synchronize()

    _measure(step, Trainer(queue_step, wait), _feeds(step, "torch"))


def in_jax(step: Step) -> None:
    """The last feed leaves out the copy into memory that JAX owns, and so shows what that costs."""
    import jax
    import jax.dlpack
    import jax.numpy as jnp

    from trial.proofs.jax_handover import require_gpu

    require_gpu(step)
    side = (REAL if step.is_real else REHEARSAL).matrix_side
    # The scale keeps the products' values of one size. Zeros or infinities would run faster.
    matrix = jnp.asarray(np.random.default_rng(0).standard_normal((side, side), np.float32) / side**0.5, jnp.bfloat16)

    @jax.jit
    def multiply(matrix: jax.Array) -> jax.Array:
        product = matrix
        for _ in range(PRODUCTS):
            product = product @ matrix
        return product

    uncopied = Feed(step, "auto", "dlpack", jax.dlpack.from_dlpack)
    feeds = {**_feeds(step, "jax"), 'decode="auto", without the copy': uncopied}
    _measure(step, Trainer(lambda: multiply(matrix), jax.block_until_ready), feeds)
