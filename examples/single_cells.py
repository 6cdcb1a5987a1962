"""Trains a cell type classifier on the sparse count matrices of several AnnData stores."""

import tempfile

import anndata
import numpy as np
import pandas as pd
import scipy.sparse
import torch

import zarrdirect as zd

MARKERS = {"B": 0, "NK": 10, "T": 20, "monocyte": 30}
GENES = [f"gene{number}" for number in range(200)]


def write(path: str, types: list[str], rng: np.random.Generator) -> None:
    """Writes 1,000 cells of these types. Each type expresses ten marker genes."""
    labels = rng.choice(types, 1000)
    rates = np.full((len(labels), len(GENES)), 0.05)
    for row, label in zip(rates, labels, strict=True):
        row[MARKERS[label] :][:10] = 2
    counts = scipy.sparse.csr_matrix(rng.poisson(rates).astype("f4"))
    obs = pd.DataFrame({"cell_type": pd.Categorical(labels)}, index=map(str, range(len(labels))))
    anndata.AnnData(counts, obs, pd.DataFrame(index=GENES)).write_zarr(path)


with tempfile.TemporaryDirectory() as folder:
    rng = np.random.default_rng(0)
    # The stores hold different types, so each numbers them in its own way.
    write(f"{folder}/blood.zarr", ["B", "T", "monocyte"], rng)
    write(f"{folder}/spleen.zarr", ["NK", "T"], rng)

    # The rows of X arrive dense. With zd.Field("X", sparse=True) they would be a CSR tensor.
    fields = {"x": "X", "y": zd.Field("obs/cell_type", dtype="int64")}
    loader = zd.Loader(f"{folder}/*.zarr", fields, batch_size=128, shuffle=True, device="cpu")
    types = loader.categories["y"]

    torch.manual_seed(0)
    model = torch.nn.Linear(len(GENES), len(types))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for batch in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch["x"].log1p()), batch["y"]).backward()
        optimizer.step()

# Each class should rely most on one of its own marker genes.
learned = {name: 10 * (gene // 10) for name, gene in zip(types, model.weight.argmax(1).tolist(), strict=True)}
print(f"{len(loader.dataset)} cells; the markers start at {dict(sorted(learned.items()))}")
