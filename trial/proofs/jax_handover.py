"""The hand-over to JAX."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.dlpack
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

import zarrdirect as zd
from trial.proofs import handover
from trial.proofs.handover import Consumer, RawPointer, Take
from trial.reading import ON_GPU, open_array, require_same, sample, written_values
from trial.step import Failure, Skip, Step, require

DELAY_PRODUCTS = 96
DELAY_CALLS = 4
"""On an H100 these take about 0.5 s together. Many more calls, or a loop on the device, would make the host wait."""


def require_gpu(step: Step) -> None:
    if step.is_real and jax.default_backend() != "gpu":
        raise Skip("this JAX cannot use the GPU")


@jax.jit
def _multiply_often(matrix: jax.Array) -> jax.Array:
    product = matrix
    for _ in range(DELAY_PRODUCTS):
        product = product @ matrix
    return product


@jax.jit
def _copy_after(view: jax.Array, earlier: jax.Array) -> jax.Array:
    """No value is beyond infinity, so this is `view`. But it cannot be computed before `earlier`."""
    return jnp.where(earlier[0, 0] > jnp.inf, 0, view)


class Jax(Consumer):
    def __init__(self, step: Step) -> None:
        super().__init__(step)
        require_gpu(step)
        side = 8192 if step.is_real else 8
        self._matrix = jnp.eye(side, dtype=jnp.float16)
        self._delayed = _multiply_often(self._matrix)

    def ways(self) -> Mapping[str, Take]:
        return {"DLPack": jax.dlpack.from_dlpack, "asarray": jnp.asarray}

    def view_raw(self, pointer: RawPointer) -> jax.Array:
        return jnp.asarray(pointer)

    def delay(self) -> Callable[[], bool]:
        for _ in range(DELAY_CALLS):
            self._delayed = _multiply_often(self._delayed)
        return lambda: not self._delayed.is_ready()

    def copy(self, view: jax.Array) -> Any:
        return _copy_after(view, self._delayed)

    def numpy(self, array: jax.Array) -> NDArray[np.float32]:
        # JAX keeps an array's host copy, which would hide a later change, so this downloads a new array.
        return np.asarray(self.copy(array)).astype(np.float32)


def prove(step: Step) -> None:
    consumer = Jax(step)
    handover.prove(step, consumer)
    path = sample(step, "rows")
    with step.check("out= is refused"):
        array = open_array(path, device=consumer.source)
        immutable = jnp.zeros(array.shape[1], jnp.float32)
        try:
            array.read(0, out=immutable)
        except zd.Error:
            require(not consumer.numpy(immutable).any(), "the array was written all the same")
        else:
            raise Failure("an immutable array was written")
    with step.check("host batches do not move a step to the CPU"):
        batch = next(iter(zd.Loader(path, batch_size=2, device="cpu", framework="jax")))
        require(isinstance(batch, np.ndarray) or not batch.committed, "a batch on the host is committed to the CPU")
        require(consumer.copy(batch).devices() == {jax.devices()[0]}, "the step ran on another device")


def donate(step: Step) -> None:
    """A donated batch is written in place by JAX, and then lives on as its result."""
    require_gpu(step)
    warnings.filterwarnings("ignore", "Some donated buffers were not usable")
    path = sample(step, "rows")
    values = written_values(path)
    double = jax.jit(lambda batch: batch * 2, donate_argnums=0)
    options = ON_GPU if step.is_real else {"device": "cpu"}
    with step.check("a loader's batches"), zd.Loader(path, batch_size=2, framework="jax", **options) as loader:
        doubled = [double(batch) for batch in loader]
        require_same(np.concatenate(doubled), values * 2, "twice what was written")
    # This comes last, since XLA may abort the process.
    with step.check("tensors from DLPack"):
        array = open_array(path, **options)
        doubled = [double(jax.dlpack.from_dlpack(array[row])) for row in range(len(values))]
        require_same(np.stack(doubled), values * 2, "twice what was written")
