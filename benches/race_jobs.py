"""The jobs of the race: what is read, how zarrdirect and a peer each read it, and how the output is checked."""

import collections
import dataclasses
import functools
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import tensorstore as ts
import zarr
from numpy.typing import NDArray
from stores import VARIABLES, YEARS

import zarrdirect as zd

CORES = len(os.sched_getaffinity(0))
POOL = ThreadPoolExecutor(CORES)
MEAN, STD = (np.array(column, "f4") for column in zip(*VARIABLES.values(), strict=True))

Batch: TypeAlias = list[Any]
"""The selections of one batch: all positions along the first axis, or all tuples of slices."""
Draw: TypeAlias = Callable[[np.random.Generator, Sequence[int]], Batch]
Run: TypeAlias = Callable[[], Iterator[Any]]
"""One contender's turn at a job. It opens the stores, and gives each batch."""


@dataclasses.dataclass(frozen=True)
class Reader:
    """How a peer opens an array, reads one selection, and reads a batch as one stacked array."""

    open: Callable[[Path], Any]
    read: Callable[[Any, Any], Any]
    gather: Callable[[Any, Batch], Any]
    arrays: ModuleType = np
    """NumPy or CuPy, whichever the peer gives."""
    empty: Callable[..., Any] = np.empty
    """Allocates a batch, given its shape and type."""


def open_tensorstore(path: Path) -> Any:
    driver = "zarr3" if (path / "zarr.json").exists() else "zarr"
    return ts.open({"driver": driver, "kvstore": f"file://{path.resolve()}/"}, read=True).result()


def stack_tensorstore(array: Any, batch: Batch) -> Any:
    """A view of a batch, which has not been read yet."""
    return array[batch] if isinstance(batch[0], int) else ts.stack([array[s].translate_to[0] for s in batch])


def gather_tensorstore(array: Any, batch: Batch) -> Any:
    return stack_tensorstore(array, batch).read().result()


def zarr_reader(open_array: Callable[[Path], Any], arrays: ModuleType = np) -> Reader:
    """A peer that reads through zarr-python's interface."""

    def gather(array: Any, batch: Batch) -> Any:
        if isinstance(batch[0], int):
            return array.oindex[np.array(batch)]
        return arrays.stack(list(POOL.map(array.__getitem__, batch)))

    return Reader(open_array, operator.getitem, gather, arrays, arrays.empty)


TENSORSTORE = Reader(open_tensorstore, lambda array, selection: array[selection].read().result(), gather_tensorstore)
ZARR_PYTHON = zarr_reader(lambda path: zarr.open_array(path, mode="r"))


class Job(ABC):
    @abstractmethod
    def by_peer(self, reader: Reader) -> Iterator[Any]:
        """The batches, as a user of that peer would read them."""

    @abstractmethod
    def by_zarrdirect(self, device: str, **options: Any) -> tuple[zd.Array | zd.Loader, Iterator[Any]]:
        """The handle whose `stats` count the work, and the batches. On the CPU they are NumPy's arrays."""

    @abstractmethod
    def is_right(self, batches: Iterable[NDArray[Any]]) -> bool:
        """Whether these are the job's batches."""


class Reads(Job):
    """Reads `count` batches of selections, each batch as one stacked tensor."""

    def __init__(
        self, store: str, draw: Draw, count: int, root: Path, rng: np.random.Generator, reference: Reader = TENSORSTORE
    ) -> None:
        self.path = root / store
        self.values = reference.read(reference.open(self.path), ...)
        self.batches = [draw(rng, self.values.shape) for _ in range(count)]
        self._open = functools.partial(zd.open, self.path)
        self._open_once = functools.cache(self._open)

    def by_peer(self, reader: Reader) -> Iterator[Any]:
        array = reader.open(self.path)
        return (reader.gather(array, batch) for batch in self.batches)

    def by_zarrdirect(self, device: str, **options: Any) -> tuple[zd.Array, Iterator[Any]]:
        if device == "cpu":
            array: Any = self._open(device=device, **options)
            return array, map(np.from_dlpack, self._read_all(array))
        # A handle learns from its reads which decoder is fastest, so it is kept from turn to turn.
        array = self._open_once(device=device, **options)
        return array, self._read_all(array)

    def _read_all(self, array: zd.Array) -> Iterator[zd.Tensor]:
        return map(array.read_batch, self.batches)

    def is_right(self, batches: Iterable[NDArray[Any]]) -> bool:
        expected = (np.stack([self.values[selection] for selection in batch]) for batch in self.batches)
        return all(np.array_equal(*pair) for pair in zip(batches, expected, strict=True))


class Steps(Reads):
    """Reads whole chunks, so that a bare codec can decode the same streams."""

    def __init__(self, store: str, batch_size: int, root: Path, rng: np.random.Generator) -> None:
        super().__init__(store, picks(batch_size), 36 // batch_size, root, rng)
        self.is_blosc = (self.path / ".zarray").exists()

    def frames(self) -> dict[int, bytes]:
        """The stored chunk of each step that is read: Blosc LZ4 in the v2 store, and Zstd in the v3 one."""
        key = "{}.0.0.0" if self.is_blosc else "c/{}/0/0/0"
        return {step: (self.path / key.format(step)).read_bytes() for batch in self.batches for step in batch}


class PrefetchedSteps(Steps):
    """zarrdirect has further batches under way while it waits for one."""

    AHEAD = 3

    def _read_all(self, array: zd.Array) -> Iterator[zd.Tensor]:
        under_way: collections.deque[zd.Future] = collections.deque()
        for batch in self.batches:
            under_way.append(array.submit(batch))
            if len(under_way) > self.AHEAD:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()


class Epoch(Job):
    """A shuffled epoch of a loader. Contenders may give the samples in any order."""

    tolerance = 0.0

    def __init__(self, source: Any, fields: Any, order: NDArray[Any], batch_size: int, **options: Any) -> None:
        self.order = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
        self._loader = functools.partial(zd.Loader, source, fields, batch_size=batch_size, shuffle=True, **options)
        self._expected = fingerprints(self.by_peer(TENSORSTORE))

    def by_zarrdirect(self, device: str, **options: Any) -> tuple[zd.Loader, Iterator[Any]]:
        loader = self._loader(device=device, framework="numpy" if device == "cpu" else "dlpack", **options)
        return loader, (batch["x"] for batch in loader)

    def is_right(self, batches: Iterable[NDArray[Any]]) -> bool:
        found = fingerprints(batches)
        slack = self.tolerance * np.abs(self._expected).max()
        return found.shape == self._expected.shape and np.allclose(found, self._expected, rtol=1e-9, atol=slack)


def fingerprints(batches: Iterable[NDArray[Any]]) -> NDArray[Any]:
    """A weighted sum of each sample, sorted."""
    flattened = (np.asarray(batch).reshape(len(batch), -1) for batch in batches)
    return np.sort(np.concatenate([flat @ np.linspace(1, 2, flat.shape[1]) for flat in flattened]))


class Weather(Epoch):
    """Over yearly stores: three variables stacked and standardised."""

    tolerance = 1e-4

    def __init__(self, root: Path, rng: np.random.Generator) -> None:
        self.paths = [root / f"weather/{year}.zarr" for year in YEARS]
        fields = {"x": zd.Field(list(VARIABLES), mean=MEAN, std=STD)}
        super().__init__(self.paths, fields, rng.permutation(36), 2, dim="time")

    def by_peer(self, reader: Reader) -> Iterator[Any]:
        years = [[reader.open(path / name) for name in VARIABLES] for path in self.paths]

        def fill(out: Any, steps: list[int], cell: tuple[int, ...]) -> None:
            year, step = divmod(steps[cell[0]], 12)
            channel = cell[1]
            reader.arrays.subtract(reader.read(years[year][channel], step), MEAN[channel], out=out[cell])
            out[cell] /= STD[channel]

        for batch in self.order:
            out = reader.empty((len(batch), len(VARIABLES), *years[0][0].shape[1:]), "f4")
            list(POOL.map(functools.partial(fill, out, batch.tolist()), np.ndindex(out.shape[:2])))
            yield out


class Patches(Epoch):
    """Along the last axis: two int64 variables stacked as float32. A peer first reads them whole."""

    NAMES = ("fnf", "precipitation")

    def __init__(self, root: Path, rng: np.random.Generator) -> None:
        self.path = root / "patches.zarr"
        order = rng.permutation(open_tensorstore(self.path / self.NAMES[0]).shape[-1])
        super().__init__(self.path, {"x": list(self.NAMES)}, order, 32, dim="global_id", dtype="float32")

    def by_peer(self, reader: Reader) -> Iterator[Any]:
        variables = [reader.read(reader.open(self.path / name), ...) for name in self.NAMES]
        stacked = reader.arrays.stack([reader.arrays.moveaxis(variable, -1, 0) for variable in variables], 1)
        samples = reader.arrays.ascontiguousarray(stacked, "f4")
        return (samples[batch] for batch in self.order)


class Table(Epoch):
    """Of 4 kB samples with labels, in batches of 128. A peer first reads them whole."""

    def __init__(self, root: Path, rng: np.random.Generator) -> None:
        self.path = root / "table.zarr"
        super().__init__(self.path, ["x", "y"], rng.permutation(open_tensorstore(self.path / "y").shape[0]), 128)

    def by_peer(self, reader: Reader) -> Iterator[Any]:
        x, y = (reader.read(reader.open(self.path / name), ...) for name in "xy")
        return ((x[batch], y[batch])[0] for batch in self.order)


def picks(count: int) -> Draw:
    """Draws distinct positions along the first axis: `count`, or at most half of them."""
    return lambda rng, shape: [int(i) for i in rng.choice(shape[0], min(count, shape[0] // 2), replace=False)]


def boxes(count: int, size: Sequence[int]) -> Draw:
    """Draws `count` boxes: of `size`, or at most half of each dimension."""

    def draw(rng: np.random.Generator, shape: Sequence[int]) -> Batch:
        lengths = [min(length, whole // 2) for length, whole in zip(size, shape, strict=True)]
        starts = rng.integers(0, np.subtract(shape, lengths) + 1, (count, len(size))).tolist()
        return [tuple(slice(a, a + n) for a, n in zip(start, lengths, strict=True)) for start in starts]

    return draw


READS: dict[str, Callable[[Path, np.random.Generator], Job]] = {
    "steps-lz4": functools.partial(Steps, "steps-lz4.zarr", 4),
    "steps-zstd": functools.partial(Steps, "steps-zstd.zarr", 4),
    "crops": functools.partial(Reads, "steps-lz4.zarr", boxes(16, (1, 2, 128, 128)), 4),
    "volume": functools.partial(Reads, "volume.zarr", boxes(8, (64, 128, 128)), 8),
    "rows": functools.partial(Reads, "rows.zarr", picks(512), 8),
}
EPOCHS: dict[str, Callable[[Path, np.random.Generator], Job]] = {
    "train-weather": Weather,
    "train-patches": Patches,
    "train-table": Table,
}
GPU_READS: dict[str, Callable[[Path, np.random.Generator], Job]] = {
    "steps-raw": functools.partial(Reads, "steps-raw.zarr", picks(4), 9),
    "steps-zstd-prefetched": functools.partial(PrefetchedSteps, "steps-zstd.zarr", 4),
    "steps-zstd-18": functools.partial(Steps, "steps-zstd.zarr", 18),
    "steps-zstd-18-prefetched": functools.partial(PrefetchedSteps, "steps-zstd.zarr", 18),
    "steps-lz4-18": functools.partial(Steps, "steps-lz4.zarr", 18),
    # tensorstore has no shuffle filter.
    "steps-zlib": functools.partial(Reads, "steps-zlib.zarr", picks(8), 2, reference=ZARR_PYTHON),
}
"""These show a GPU's transport and decoders, and are no part of the race to the CPU."""
JOBS = READS | EPOCHS | GPU_READS


def evict(root: Path) -> None:
    """Drops every file under `root` from the page cache."""
    for path in root.rglob("*"):
        if path.is_file():
            descriptor = os.open(path, os.O_RDONLY)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(descriptor)
