"""Random stores for the loader's model test, and their contents as xarray objects."""

import itertools

import numpy as np
import xarray as xr
import zarr
from zarr.codecs import BloscCodec, TransposeCodec, ZstdCodec

SPACE = ("level", "y", "x")
START = np.datetime64("2020-01-05T04", "h")
# The arrays of the second source, where two lie side by side.
SURFACE = ("flat", "mask", "label")


def write(group, name, data, dims, rng):
    """Writes an array in a random layout. Some of its chunks hold only the fill value, and so are absent."""
    chunks = [
        rng.choice([1, 2, 3, 5, 8, 40]) if dim == "time" else rng.randint(max(1, (n + 1) // 2), n + 1)
        for dim, n in zip(dims, data.shape, strict=True)
    ]
    if group.metadata.zarr_format == 2:
        layout = {
            "order": rng.choice("CF"),
            "compressors": rng.choice([None, "auto"]),
            "attributes": {"_ARRAY_DIMENSIONS": dims},
        }
    else:
        layout = {"dimension_names": dims, "compressors": rng.choice([None, ZstdCodec(), BloscCodec(cname="lz4")])}
        if rng.random() < 0.4:
            layout["shards"] = [size * rng.randint(1, 4) for size in chunks]
        if rng.random() < 0.2:
            layout["filters"] = [TransposeCodec(order=rng.sample(range(len(dims)), len(dims)))]
    array = group.create_array(name, shape=data.shape, dtype=data.dtype, chunks=chunks, fill_value=0, **layout)
    if data.size:
        array[...] = data


def split(total, rng):
    """The lengths of up to three stores that hold `total` positions. Some may be empty."""
    cuts = sorted(rng.choice([0, 1, rng.randint(0, total), rng.randint(0, total)]) for _ in range(rng.randint(0, 2)))
    return np.diff([0, *cuts, total]).tolist()


class World:
    """Stores to join along time, or images that are a sample each and whose number stands in for time.

    `arrays` has each array as one `DataArray` over all times. `"low/a"` has pixels of twice the size.
    """

    def __init__(self, folder, rng, has_images):
        self.has_images = has_images
        steps = rng.randint(2, 6) if has_images else rng.randint(10, 60)
        self.sizes = {"time": steps, "level": rng.randint(1, 3), "y": rng.randint(2, 9), "x": rng.randint(2, 12)}
        self.extents = [
            {dim: rng.randint(2, self.sizes[dim]) if has_images else self.sizes[dim] for dim in "yx"}
            for _ in range(steps)
        ]
        self.hours = np.arange(steps)
        for _ in range(rng.randint(0, 2)):
            self.hours[rng.randrange(steps) :] += rng.choice([-3, -1, 1, 1, 5])
        self.arrays = self.random_arrays(rng)
        self.sides = rng.choice([{"": list(self.arrays)}] * 2 + [{"pl": ["a", "b", "low/a"], "sfc": SURFACE}])
        self.lengths = {side: [1] * steps if has_images else split(steps, rng) for side in self.sides}
        self.store_ends = list(itertools.accumulate(next(iter(self.lengths.values()))))
        self.episode_ends = sorted({*self.store_ends, *rng.sample(range(steps), rng.randint(0, steps // 5))} - {0})
        self.missing = set() if has_images or rng.random() < 0.7 else {rng.randrange(steps)}
        self.orders_levels_anew = rng.random() < 0.25
        self.shifts_masks = rng.random() < 0.5
        self.mask_shifts = []
        zarr_format = rng.choice([2, 3, 3])
        paths = {side: list(self.write_side(folder, side, zarr_format, rng)) for side in self.sides}
        self.source = paths.get("", paths)

    def random_arrays(self, rng):
        place = rng.choice([0, 0, 0, 1, 3])
        full = [*SPACE[:place], "time", *SPACE[place:]]
        flat = [dim for dim in full if dim != "level"]
        coords = {"level": [850, 500, 250], "y": 80 - 10.0 * np.arange(9), "x": 5.0 * np.arange(12)}
        values = np.random.default_rng(rng.getrandbits(32))
        arrays = {}
        dims_of = {"a": full, "b": full, "low/a": full, "flat": flat, "mask": ["y", "x"], "label": ["time"]}
        for name, dims in dims_of.items():
            dtype = rng.choice(["f4", "f8"] if name == "b" else ["i2", "f4", "i4", "f8"])
            data = values.integers(1, 30000, [self.sizes[dim] for dim in dims]).astype(dtype)
            if name == "b":
                data[values.random(data.shape) < 0.1] = np.nan
            if "time" in dims and rng.random() < 0.3:
                start = rng.randrange(self.sizes["time"])
                np.moveaxis(data, dims.index("time"), 0)[start : start + 9] = 0
            own = {dim: coords[dim][: self.sizes[dim]] for dim in dims if dim != "time"}
            arrays[name] = xr.DataArray(data, own, dims)
        arrays["low/a"] = arrays["low/a"].isel(y=slice(None, None, 2), x=slice(None, None, 2))
        return arrays

    def name(self, name):
        """What a loader calls an array."""
        return name if "" in self.sides else f"{'sfc' if name in SURFACE else 'pl'}/{name}"

    def write_side(self, folder, side, zarr_format, rng):
        """Writes the stores of one source, and yields their paths."""
        lengths = self.lengths[side]
        for number, end in enumerate(itertools.accumulate(lengths)):
            start = end - lengths[number]
            path = str(folder / f"{side}{number}.zarr")
            group = zarr.create_group(path, zarr_format=zarr_format)
            levels = list(range(self.sizes["level"]))
            if number and self.orders_levels_anew:
                rng.shuffle(levels)
            shift = number * self.shifts_masks
            self.mask_shifts += [shift] * lengths[number] * ("mask" in self.sides[side])
            for name in self.sides[side]:
                array = self.arrays[name] + (shift if name == "mask" else 0)
                part = {"time": start if self.has_images else slice(start, end), "level": levels}
                part |= {dim: slice(self.extent(name, start, dim)) for dim in "yx" if self.has_images}
                array = array.isel(part, missing_dims="ignore")
                write(group, name, array.values, list(array.dims), rng)
                for dim in set(array.dims) - {"time"}:
                    if (coordinate := name[: name.rfind("/") + 1] + dim) not in group:
                        write(group, coordinate, array[dim].values, [dim], rng)
            if not self.has_images:
                write(group, "time", self.hours[start:end] + 100, ["time"], rng)
                group["time"].attrs["units"] = "hours since 2020-01-01"
                ends = np.array([at - start for at in self.episode_ends if start < at <= end], "i8")
                write(group, "meta/ends", ends, ["episode"], rng)
            if side != "sfc" and (missing := {self.hours[at] for at in self.missing if start <= at < end}):
                group.attrs["missing_dates"] = [f"{START + hour}:00:00" for hour in missing]
                self.missing |= {at for at in range(start, end) if self.hours[at] in missing}
            yield path

    def extent(self, name, at, dim):
        """The length of an array along `dim`, in the image `at`."""
        return -(-self.extents[at][dim] // (2 if name == "low/a" else 1))
