"""A small model learns the same from a loader on the GPU as from batches that were read on the host.

No step is waited for, and the consumer starts late, so a batch that is reused too early changes a loss. In a rehearsal
the simulated GPU's batches are downloaded, and the frameworks run on the CPU.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import zarrdirect as zd
from trial.reading import ON_GPU, require_decoded_on_gpu, sample
from trial.step import Step, require

EPOCHS = 3
BATCH_SIZE = 32
LEARNING_RATE = 0.02
FEATURES = 32
HIDDEN = 64
TOLERANCE = 1e-5
"""The batches are the same bit for bit, but a framework may choose its kernels by their addresses."""

Batches: TypeAlias = Iterator[dict[str, Any]]


def in_torch(step: Step) -> None:
    import torch

    from trial.proofs.torch_handover import Torch

    consumer = Torch(step)

    def on_device(values: NDArray[Any]) -> torch.Tensor:
        return torch.tensor(values, device=consumer.device)

    def train(batches: Batches) -> NDArray[Any]:
        """Takes each batch one step early, on a side stream, as the usual prefetcher does."""
        weights = [on_device(values).requires_grad_() for values in _first_weights()]
        on_side_stream = consumer.new_stream("side")

        def prefetch() -> dict[str, Any] | None:
            with on_side_stream():
                return next(batches, None)

        losses = []
        following = prefetch()
        while following is not None:
            x, y = (consumer.record_default_stream(following[name]) for name in "xy")
            following = prefetch()
            loss = torch.mean((torch.tanh(x @ weights[0]) @ weights[1] - y) ** 2)
            gradients = torch.autograd.grad(loss, weights)
            with torch.no_grad():
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight -= LEARNING_RATE * gradient
            losses.append(loss.detach())
            if len(losses) == 2:
                consumer.delay()
        return consumer.numpy(torch.stack(losses))

    _compare(step, "torch", train, on_device)


def in_jax(step: Step) -> None:
    import jax
    import jax.numpy as jnp

    from trial.proofs.jax_handover import Jax

    consumer = Jax(step)

    def loss_of(weights: list[jax.Array], batch: dict[str, jax.Array]) -> jax.Array:
        errors = (jnp.tanh(batch["x"] @ weights[0]) @ weights[1] - batch["y"]) ** 2
        # The positions are on the host, and a step that uses them must stay on the GPU.
        return jnp.mean(jnp.where(batch["padding"], 0, errors))

    def update(weights: list[jax.Array], batch: dict[str, jax.Array]) -> tuple[list[jax.Array], jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
        return [weight - LEARNING_RATE * gradient for weight, gradient in zip(weights, gradients, strict=True)], loss

    jitted_update = jax.jit(update, donate_argnums=0)

    def train(batches: Batches) -> NDArray[Any]:
        """Takes each batch on a prefetch thread, while XLA may be capturing a graph on this one."""
        weights = [jnp.array(values) for values in _first_weights()]
        losses = []
        with ThreadPoolExecutor(1) as thread:
            following = thread.submit(next, batches, None)
            while (batch := following.result()) is not None:
                following = thread.submit(next, batches, None)
                weights, loss = jitted_update(weights, batch)
                losses.append(loss)
                if len(losses) == 2:
                    consumer.delay()
        require(all(loss.devices() == {jax.devices()[0]} for loss in losses), "a step ran on another device")
        return np.array(losses)

    _compare(step, "jax", train, jnp.array)


def _first_weights() -> list[NDArray[Any]]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) / 8 for shape in ((FEATURES, HIDDEN), (HIDDEN,))]


def _compare(
    step: Step, framework: str, train: Callable[[Batches], NDArray[Any]], convert: Callable[[NDArray[Any]], Any]
) -> None:
    """`train` gives each step's loss, and `convert` copies a NumPy array to the framework's device."""

    def new_loader(**options: Any) -> zd.Loader:
        fields = {"x": zd.Field("x", mean=100.0, std=10.0), "y": zd.Field("y")}
        return zd.Loader(sample(step, "table"), fields, batch_size=BATCH_SIZE, shuffle=True, positions=True, **options)

    def epochs(loader: zd.Loader) -> Batches:
        return (batch for _ in range(EPOCHS) for batch in loader)

    def through_host(batches: Batches) -> Batches:
        # They are copied before training starts, so no stream can take one too early.
        return iter([{name: convert(np.asarray(values)) for name, values in batch.items()} for batch in batches])

    for name, buffer in {"all": {}, "little": {"shuffle_buffer": 1}}.items():
        with step.check(f"losses, with {name} of the data in the shuffle buffer") as check:
            reference = train(through_host(epochs(new_loader(device="cpu", framework="numpy", **buffer))))
            loader = new_loader(framework=framework if step.is_real else "dlpack", **buffer, **ON_GPU)
            losses = train(epochs(loader) if step.is_real else through_host(epochs(loader)))
            require_decoded_on_gpu(loader.stats())
            require(losses.shape == reference.shape, f"it took {len(losses)} steps, and the host {len(reference)}")
            differing = np.flatnonzero(~np.isclose(losses, reference, rtol=TOLERANCE, atol=0))
            require(len(differing) == 0, f"the losses differ from those of host batches at steps {differing[:10]}")
            first, last = (float(part.mean()) for part in (losses[:4], losses[-4:]))
            require(last < first / 2, f"the model did not learn: its loss went from {first} to {last}")
            check.summary = f"{len(losses)} steps as from host batches, from {first:.3f} to {last:.3f}"
            step.left_at_exit += [loader, next(iter(loader))]
