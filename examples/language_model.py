"""Trains a bigram language model on a JAX mesh, from token windows of two corpora that are mixed by weight.

For PyTorch's tensor-parallel ranks, see docs/trainers.md.
"""

import tempfile

import jax
import numpy as np
import zarr
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import zarrdirect as zd

VOCABULARY = 32
CONTEXT = 16

# Without GPUs, four CPU devices stand in for them.
jax.config.update("jax_num_cpu_devices", 4)
mesh = Mesh(np.reshape(jax.devices(), (-1, min(2, jax.device_count()))), ("data", "model"))


@jax.jit
def step(table: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    def loss(table: jax.Array) -> jax.Array:
        scores = jax.nn.log_softmax(table[tokens[:, :-1]])
        return -jax.numpy.take_along_axis(scores, tokens[:, 1:, None], 2).mean()

    value, gradient = jax.value_and_grad(loss)(table)
    return table - 50 * gradient, value


with tempfile.TemporaryDirectory() as folder:
    # Each corpus counts through its own half of the vocabulary. The web has ten times as much text as the books.
    corpora = [f"{folder}/web.zarr", f"{folder}/books.zarr"]
    for path, length, first in zip(corpora, [100_000, 10_000], [0, 16], strict=True):
        zarr.create_array(path, data=(first + np.arange(length) % 16).astype("u2"), chunks=(4096,))

    loader = zd.Loader(
        corpora,
        zd.Field(offsets=range(CONTEXT + 1), dtype="int32"),
        source_weights=[0.6, 0.4],
        samples_per_epoch=1600,
        shuffle=True,
        batch_size=8 * mesh.shape["data"],
        sharding=NamedSharding(mesh, PartitionSpec("data")),
    )

    table = jax.device_put(np.zeros((VOCABULARY, VOCABULARY), "f4"), NamedSharding(mesh, PartitionSpec(None, "model")))
    from_books = []
    for tokens in loader:
        table, loss = step(table, tokens)
        from_books.append(float((tokens >= 16).mean()))

print(f"{np.mean(from_books):.0%} of the windows came from the books; the loss is {loss:.1f}")
