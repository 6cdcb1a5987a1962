"""A loader gives the rows and the labels that anndata and SciPy give."""

import pickle
import shutil

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr

import zarrdirect as zd

GENES = [f"G{number}" for number in range(40)]


def cells(rows, seed, kinds=("B", "T"), genes=GENES, dtype="f4"):
    random = np.random.default_rng(seed)
    counts = random.integers(1, 9, (rows, len(genes))) * (random.random((rows, len(genes))) < 0.2)
    counts[::7] = 0
    kind = pd.Categorical.from_codes(random.integers(-1, len(kinds), rows), kinds)
    obs = pd.DataFrame({"kind": kind}, [f"{seed}-{row}" for row in range(rows)])
    matrix = sp.csr_matrix(counts.astype(dtype))
    return anndata.AnnData(matrix, obs, pd.DataFrame(index=genes), layers={"double": matrix * 2})


def saved(path, data, /, chunk=16, index_type=None, **arrays):
    """Writes cells with small chunks, which end within rows. The `arrays` replace those of the matrix."""
    data.write_zarr(path)
    shutil.rmtree(path / "X")
    root = zarr.open_group(path, mode="r+", use_consolidated=False)
    attributes = {"encoding-type": f"{data.X.format}_matrix", "encoding-version": "0.1.0", "shape": data.shape}
    group = root.create_group("X", attributes=attributes)
    for name in ("data", "indices", "indptr"):
        values = np.asarray(arrays.get(name, getattr(data.X, name)))
        group.create_array(
            name, data=values.astype(index_type) if index_type and name != "data" else values, chunks=(chunk,)
        )
    zarr.consolidate_metadata(path)
    return path


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Three stores with their own categories, and all of their cells."""
    folder = tmp_path_factory.mktemp("cells")
    parts = [cells(90, 0), cells(1, 1, ["T"]), cells(60, 2, ["NK", "T", "B"])]
    index_types = ["i4", "u1", "i8"]
    paths = [saved(folder / f"{n}.zarr", part, index_type=index_types[n]) for n, part in enumerate(parts)]
    return paths, anndata.concat(parts)


def as_dense(value):
    """A field of `framework="dlpack"` as a NumPy array."""
    if not isinstance(value, tuple):
        return value.numpy()
    matrix = sp.csr_matrix(tuple(part.numpy() for part in value[:3]), value.shape)
    matrix.check_format()
    assert matrix.has_canonical_format
    return matrix.toarray()


def epoch(source, fields, **options):
    """Each field of one epoch as a NumPy array, and the loader."""
    loader = zd.Loader(source, fields, **{"batch_size": 32, "positions": True, "framework": "dlpack", **options})
    batches = list(loader)
    return {name: np.concatenate([as_dense(batch[name]) for batch in batches]) for name in [*fields, "index"]}, loader


@pytest.mark.parametrize(
    "order",
    [
        {},
        {"shuffle": True},
        {"shuffle": "chunks", "shuffle_buffer": 4000},
        {"shuffle": "uniform", "shuffle_buffer": 1},
        {"shuffle": True, "rank": 1, "world_size": 3, "pad": False},
        {"samples_per_epoch": 200, "indices": [150, 90, 3]},
    ],
    ids=str,
)
def test_rows_are_anndatas_dense_or_sparse_in_any_order(stores, order, options):
    paths, whole = stores
    fields = {"dense": "X", "sparse": zd.Field("X", sparse=True), "layer": "layers/double", "kind": "obs/kind"}
    found, loader = epoch(paths, fields, **order, **options)
    expected = whole[found["index"]]
    assert len(set(found["index"])) == (3 if "indices" in order else 151 // order.get("world_size", 1))
    for name, matrix in {"dense": expected.X, "sparse": expected.X, "layer": expected.layers["double"]}.items():
        np.testing.assert_array_equal(found[name], matrix.toarray(), strict=True)
    assert loader.categories == {"kind": ["B", "T", "NK"]}
    kinds = pd.Categorical.from_codes(found["kind"], loader.categories["kind"])
    assert list(kinds.astype(str)) == list(expected.obs.kind.astype(str))


def test_genes_are_selected_by_name_in_each_store(tmp_path, options):
    parts = [cells(30, 0), cells(20, 1, genes=GENES[:4:-1])]
    paths = [saved(tmp_path / f"{number}.zarr", part) for number, part in enumerate(parts)]
    genes = ["G30", "G7", "G39", "G7", "G8"]
    expected = np.concatenate([part.to_df()[genes] for part in parts])
    fields = {"dense": zd.Field("X", sel={"var": genes}), "sparse": zd.Field("X", sel={"var": genes}, sparse=True)}
    found, _ = epoch(paths, fields, **options)
    assert found["dense"].tolist() == found["sparse"].tolist() == expected.tolist()
    with pytest.raises(ValueError, match=r'1\.zarr.*only by `sel`.*list of genes.*"G39"'):
        zd.Loader(paths, "X")
    with pytest.raises(KeyError, match=r'1\.zarr.*no label "G2"'):
        zd.Loader(paths, "X", sel={"var": ["G2"]})


def test_dense_rows_take_the_options_of_any_field(stores, options):
    paths, whole = stores
    matrix = whole.X.toarray()
    stats = zd.statistics(paths, "X", dim=0, keep="var")
    np.testing.assert_allclose(stats.std["X"], matrix.astype("f8").std(0))
    assert list(stats.mean["X"].coords["var"]) == GENES
    fields = {
        "scaled": zd.Field("X", select={1: slice(None, None, -3)}, mean=stats.mean, std=stats.std),
        "stacked": zd.Field(["X", "layers/double"], offsets=[1, -1], dtype="uint8"),
        "one": zd.Field("X", sel={"var": "G3"}, dtype="float16"),
    }
    found, _ = epoch(paths, fields, shuffle=True, **options)
    index = found["index"]
    scaled = (matrix - stats.mean["X"].astype("f4")) / stats.std["X"].astype("f4")
    np.testing.assert_array_equal(found["scaled"], scaled[index, ::-3])
    window = matrix[index[:, None] + [1, -1]].astype("u1")
    np.testing.assert_array_equal(found["stacked"], np.stack([window, 2 * window], 2), strict=True)
    np.testing.assert_array_equal(found["one"], matrix[index, 3].astype("f2"), strict=True)


@pytest.mark.parametrize("dtype", ["?", "i2", "f4", "f8", "c16"])
def test_repeated_and_unsorted_columns_are_read_as_scipy_reads_them(tmp_path, dtype, options):
    random = np.random.default_rng(0)
    indptr = np.r_[0, random.integers(0, 70, 9).cumsum()]
    arrays = {"data": random.integers(1, 99, indptr[-1]).astype(dtype), "indices": random.integers(0, 40, indptr[-1])}
    path = saved(tmp_path / "cells.zarr", cells(9, 0), indptr=indptr, **arrays)
    found, _ = epoch(path / "X", {"dense": zd.Field(), "sparse": zd.Field(sparse=True)}, **options)
    expected = sp.csr_matrix((*arrays.values(), indptr), (9, 40)).toarray()
    np.testing.assert_array_equal(found["dense"], expected, strict=True)
    np.testing.assert_array_equal(found["sparse"], expected, strict=True)


@pytest.mark.parametrize(
    ("name", "position", "value", "words"),
    [
        ("indices", 5, 40, "X/indices.*not among the matrix's 40 columns"),
        ("indices", 5, -1, "not among"),
        ("indices", 5, 2**32 + 1, "not among"),
        ("indptr", 4, 0, "X/indptr.*must rise"),
        ("indptr", -1, 10**6, "X/indptr.*runs from 0 to 1000000"),
        ("indptr", 0, -3, "X/indptr.*runs from -3"),
    ],
)
def test_damaged_indices_are_an_error(tmp_path, name, position, value, words, options):
    data = cells(20, 0)
    damaged = getattr(data.X, name).astype("i8")
    damaged[position] = value
    path = saved(tmp_path / "cells.zarr", data, **{name: damaged})
    with pytest.raises(zd.CorruptError, match=words):
        epoch(path, {"x": "X"}, **options)


def test_a_damaged_row_fails_no_batch_of_other_tiles(tmp_path):
    data = cells(200, 0)
    indices = data.X.indices.copy()
    indices[-1] = 99
    batches = iter(
        zd.Loader(saved(tmp_path / "cells.zarr", data, indices=indices), "X", batch_size=50, framework="numpy")
    )
    assert np.concatenate([next(batches) for _ in range(3)]).tolist() == data.X[:150].toarray().tolist()
    with pytest.raises(zd.CorruptError):
        next(batches)


def test_a_matrix_without_entries_and_a_store_without_cells(tmp_path, options):
    empty = cells(5, 0)
    empty.X = sp.csr_matrix((5, 40), dtype="f4")
    paths = [saved(tmp_path / "none.zarr", cells(0, 0)), saved(tmp_path / "empty.zarr", empty)]
    found, _ = epoch(paths, {"dense": "X", "sparse": zd.Field("X", sparse=True)}, **options)
    assert found["dense"].tolist() == found["sparse"].tolist() == [[0] * 40] * 5


def test_what_cannot_be_read_by_rows_is_refused_by_name(stores, tmp_path):
    by_columns = cells(9, 0)
    by_columns.X = by_columns.X.tocsc()
    path = stores[0][0]
    for source, field, arguments, words in [
        (saved(tmp_path / "csc.zarr", by_columns), "X", {}, r"CSC matrix.*tocsr"),
        (path, "X", {"dim": 1}, "by its rows"),
        (path, "X", {"crop": {1: 5}}, "by its rows"),
        (path, zd.Field("X", sparse=True, mean=1), {}, "sparse=True cannot go with"),
        (path, zd.Field("X", sparse=True, offsets=[0, 1]), {}, "sparse=True cannot go with"),
        (path, zd.Field("obs/kind", sparse=True), {}, "no CSR matrix"),
    ]:
        with pytest.raises(ValueError, match=words):
            zd.Loader(source, field, **arguments)


def test_chunks_are_decoded_about_once_and_only_stored_values_are_uploaded(tmp_path, options):
    data = cells(1500, 0, genes=[f"G{number}" for number in range(100)])
    path = saved(tmp_path / "cells.zarr", data, chunk=128)
    loader = zd.Loader(path, "X", batch_size=50, shuffle=True, shuffle_buffer=120_000, framework="dlpack", **options)
    assert sum(batch.shape[0] for batch in loader) == 1500
    stats = loader.stats()
    stored = 8 * data.X.nnz
    assert stored <= stats["bytes_decoded"] < 1.5 * stored
    assert stats["bytes_uploaded"] < 1.5 * stored


def test_a_resumed_copy_gives_the_batches_that_would_have_come(stores):
    arguments = {"batch_size": 16, "shuffle": "chunks", "shuffle_buffer": 4000, "framework": "numpy"}
    loader = zd.Loader(stores[0], zd.Field("X", sparse=True), **arguments)
    batches = iter(loader)
    assert sp.isspmatrix_csr(next(batches))
    resumed = pickle.loads(pickle.dumps(loader))
    assert (sp.vstack(list(resumed)) != sp.vstack(list(batches))).nnz == 0


def test_each_framework_gets_its_own_csr_type(stores):
    import torch
    from jax.experimental.sparse import BCSR

    paths, whole = stores
    expected = whole.X[:8].toarray().tolist()
    fields = {"x": zd.Field("X", sparse=True), "obs": {"kind": "obs/kind"}}
    loader = zd.Loader(paths, fields, batch_size=8, dtype="bfloat16", framework="torch", device="cpu")
    batch = next(iter(loader))
    assert (batch["x"].layout, batch["x"].dtype, batch["obs"]["kind"].dtype) == (
        torch.sparse_csr,
        torch.bfloat16,
        torch.int8,
    )
    assert batch["x"].to_dense().tolist() == expected
    assert list(loader.categories) == ["obs/kind"]
    matrix = next(iter(zd.Loader(paths, fields, batch_size=8, framework="jax", device="cpu")))["x"]
    assert isinstance(matrix, BCSR) and matrix.todense().tolist() == expected
    assert [row.tolist() for row in zd.torch.Dataset(paths, "X").__getitems__(range(8))] == expected
    assert zd.torch.Dataset(paths, "obs/kind").categories == loader.categories
    with pytest.raises(ValueError, match="sparse=True"):
        zd.torch.Dataset(paths, fields)


def test_stores_whose_values_have_different_types_are_read_in_the_common_one(tmp_path, options):
    parts = [cells(9, 1, dtype="f4"), cells(7, 2, dtype="i4")]
    paths = [saved(tmp_path / f"{number}.zarr", part) for number, part in enumerate(parts)]
    expected = np.concatenate([part.X.toarray() for part in parts])
    loader = zd.Loader(paths, "X", batch_size=16, decode_cf=True, framework="dlpack", **options)
    assert np.array_equal(next(iter(loader)).numpy(), expected)
    assert np.isclose(zd.statistics(paths, ["X"], dim=0, decode_cf=True).mean["X"], expected.mean())
