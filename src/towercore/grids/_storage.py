"""Reads and writes regions of an array, which may be in memory or in a store.

A store is an object with a shape, a dtype and slicing, such as an h5py dataset or a Zarr array.
"""

import enum
import itertools
import math
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from towercore import _checks
from towercore._kernels.arrays import (
    Structure,
    as_array,
    copy_into,
    empty,
    flatten,
    is_batch_leaf,
    native,
    read_list,
)
from towercore._quoting import quoted
from towercore.devices._mappings import mapped_file
from towercore.devices._topology import memory_bytes
from towercore.errors import InvalidArgumentError
from towercore.foreign.aliasing import Use, find_conflict
from towercore.foreign.bare import LAZY_FAMILIES, family_of
from towercore.foreign.meaning import Meaning, compare, meaning_of, unit_in
from towercore.foreign.units import Unit
from towercore.grids._geometry import Region, cells, keeps_axes, shape_of

PIECE_BYTES = 4 << 20  # A store copies what it reads, so it is read this much at a time.
_STORES = (None, "xarray", *LAZY_FAMILIES)
_SURELY_FITS_BYTES = 64 << 20  # Under this, the size of memory is not worth looking up.


class Relation(enum.Enum):
    """Where the cells of one array lie, as seen from another."""

    APART = enum.auto()
    SAME = enum.auto()  # Each is the other's cell at the same index.
    CROSSED = enum.auto()  # Some are the other's cells at other indices.
    UNKNOWN = enum.auto()


class Storage:
    """An array in memory or a store, behind one interface.

    For a store, `array` is None, and `chunks` is the shape that it reads and writes at once.
    """

    def __init__(self, value: Any, name: str, lock: "threading.Lock | None" = None) -> None:
        self.value, self.name = value, name
        # Some libraries crash if two threads call them, and Zarr loses writes to a shared chunk.
        self.lock = lock or threading.Lock()
        self.array: NDArray[Any] | None = None
        self.chunks: tuple[int, ...] | None = None
        self.stated_unit: str | None = None  # what the attributes of an `out` say
        dtype = _dtype_of_store(value)
        if dtype is None:
            self.array = as_array(value, name).view()  # No other thread can reshape a view.
            self.shape, self.dtype, self.unit = self.array.shape, self.array.dtype, unit_in(value)
            return
        if dtype.shape:
            raise InvalidArgumentError(f"{name}: no array can have the dtype {dtype}")
        as_array(np.empty(0, dtype), name)  # It refuses a dtype that holds objects.
        self.shape = tuple(_checks.at_least(n, 0, f"a length of {name}") for n in value.shape)
        self.dtype, self.chunks = dtype, _shape_in(value, "chunks") or (1,) * len(self.shape)
        # Only a slice shows what a store gives: netCDF unpacks integers, and Dask may hold units.
        with self.lock:
            example = value[(slice(0, 0),) * len(self.shape)]
        self.unit = unit_in(example)
        if isinstance(getattr(example, "dtype", None), np.dtype) and dtype.kind in "iuf":
            self.dtype = example.dtype if example.dtype.kind == "f" else dtype

    @classmethod
    def for_out(cls, out: Any, name: str, lock: "threading.Lock | None" = None) -> Self:
        """Wrap an array that will be written, and refuse one that cannot be."""
        given = out
        if _dtype_of_store(out) is None or family_of(out) == "xarray":
            leaves = read_list([out], [name].__getitem__)
            leaves.check_writable([name].__getitem__)
            out = leaves.array(0)
        elif not hasattr(out, "__setitem__"):
            raise InvalidArgumentError(f"{name}: a {type(out).__name__} cannot be assigned to")
        self = cls(out, name, lock)
        self.unit = self.unit if out is given else unit_in(given)
        self.stated_unit = (meaning_of(given) or Meaning()).stated_unit
        self.chunks = self.chunks and (_shape_in(out, "shards") or self.chunks)
        return self

    def check_cut_axes(self, model: tuple[int, ...], axes: tuple[int, ...], name: str) -> None:
        """Refuse lengths on these axes that differ from `model`, the shape of the array `name`."""
        if not keeps_axes(self.shape, model, axes):
            raise InvalidArgumentError(
                f"{self.name}: expected shape {model}, like {name}, or one that differs only on "
                f"other axes than {axes}; got {self.shape}"
            )

    def is_handle_of(self, other: "Storage") -> bool:
        """Whether both are the same object, or open the same Zarr array or HDF5 dataset."""
        return _identity(self.value) == _identity(other.value)

    def read(self, region: Region) -> NDArray[Any]:
        """The values of a region, which may be a view of the array."""
        if self.array is not None:
            return self.array[region]
        if 0 in shape_of(region):
            return empty(shape_of(region), self.dtype)
        with self.lock:
            piece = as_array(self.value[region], f"a slice of {self.name}")
        if piece.shape != shape_of(region) or native(piece.dtype) != native(self.dtype):
            raise InvalidArgumentError(
                f"a slice of {self.name}: expected shape {shape_of(region)} and dtype "
                f"{self.dtype}, got {piece.shape} and {piece.dtype}"
            )
        return piece

    def read_into(self, target: NDArray[Any], region: Region) -> None:
        for piece in pieces(region, self.dtype, self.chunks):
            copy_into(cells(target, region, piece), self.read(piece))

    def room_for(self, region: Region) -> NDArray[Any]:
        """Memory to receive a region's values, which must then be given to `write`."""
        return empty(shape_of(region), self.dtype) if self.array is None else self.array[region]

    def write(self, region: Region, values: NDArray[Any]) -> None:
        if self.array is not None:
            copy_into(self.array[region], values)  # It skips values that are already in place.
        elif values.size:
            with self.lock:
                _check_packs(values, self.value)
                self.value[region] = values

    def relation_to(self, source: "Storage") -> "Relation":
        """Whether this array shares cells with another, as far as that can be seen."""
        if 0 in self.shape or 0 in source.shape:
            return Relation.APART
        if self.array is None:
            return (
                Relation.CROSSED
                if _is_computed_from(source.value, self.value)
                else Relation.UNKNOWN
            )
        if source.array is not None:
            return _relation(self.array, source.array)
        # A store may be a mere wrapper of an array, as an xarray is, and its slices are then views.
        # Its first cell and the last along each axis fix where all of its cells are.
        for far in range(-1, len(source.shape)):
            ends = [(n - 1) * (axis == far) for axis, n in enumerate(source.shape)]
            cell = source.read(region := tuple(slice(end, end + 1) for end in ends))
            is_alike = self.shape == source.shape
            is_own = is_alike and _relation(self.array[region], cell) is Relation.SAME
            if not is_own and _relation(self.array, cell) is not Relation.APART:
                return Relation.CROSSED
        return Relation.UNKNOWN

    def check_unit(self, unit: Unit | None, name: str) -> None:
        """Refuse values of another unit than this array has, or says in its attributes."""
        if self.unit is not None:
            compare([Meaning(unit=unit), Meaning(unit=self.unit)], [name, self.name].__getitem__)
        elif unit is not None and self.stated_unit and unit.differs_from(self.stated_unit):
            raise InvalidArgumentError(
                f"{self.name} has the attribute units={quoted(self.stated_unit)}, but {name} has "
                f"the unit {quoted(unit.text)}; convert it first, as with .to()"
            )


def flatten_arrays(tree: Any) -> tuple[list[Any], Structure]:
    """Like `flatten`, but a list or a tuple that holds only numbers, at any depth, is one array."""
    return flatten(tree, False, lambda node: type(node) in (list, tuple) and is_batch_leaf([*node]))


def pieces(
    region: Region, dtype: np.dtype[Any], chunks: tuple[int, ...] | None
) -> Iterator[Region]:
    """Cut a region between chunks, into pieces of `PIECE_BYTES` or else of one chunk."""
    lengths = shape_of(region)
    if chunks is None or 0 in lengths:
        return iter([region])
    sizes = list(chunks)
    for d in reversed(range(len(sizes))):
        nbytes = max(dtype.itemsize, 1) * math.prod(map(min, sizes, lengths))
        sizes[d] *= max(1, PIECE_BYTES // nbytes)
    spans = (
        [
            slice(max(at, span.start), min(at + size, span.stop))
            for at in range(span.start // chunk * chunk, span.stop, size)
        ]
        for span, chunk, size in zip(region, chunks, sizes, strict=True)
    )
    return itertools.product(*spans)


def check_fits_in_memory(nbytes: int, what: str) -> None:
    """Refuse a size that exceeds the machine's memory. Linux might grant the allocations, and then
    kill the process as it filled them."""
    if nbytes > _SURELY_FITS_BYTES and nbytes > memory_bytes():
        raise InvalidArgumentError(
            f"{what} would take {nbytes} bytes, and there are {memory_bytes()} bytes of memory"
        )


def _dtype_of_store(value: Any) -> np.dtype[Any] | None:
    """A store's dtype, or None if the value is no store. An xarray counts as one, since it may
    still be in its file."""
    if isinstance(value, np.ndarray | np.generic) or family_of(value) not in _STORES:
        return None
    if not hasattr(value, "__getitem__") or getattr(value, "shape", None) is None:
        return None
    try:
        return None if getattr(value, "dtype", None) is None else np.dtype(value.dtype)
    except TypeError:  # It is a tensor, whose dtype is not NumPy's.
        return None


def _check_packs(values: NDArray[Any], store: Any) -> None:
    """Refuse floats that a netCDF variable of packed integers cannot hold, since it would wrap
    them."""
    if values.dtype.kind == "f" and np.dtype(store.dtype).kind in "iu":
        scale, offset = getattr(store, "scale_factor", 1), getattr(store, "add_offset", 0)
        packed = np.rint((np.array([values.min(), values.max()], float) - offset) / scale)
        limits = np.iinfo(store.dtype)
        if not ((limits.min <= packed) & (packed <= limits.max)).all():
            raise InvalidArgumentError(
                f"out packs its values into {store.dtype}, which cannot hold those from "
                f"{values.min()} to {values.max()}; give a variable of floats"
            )


def _is_computed_from(value: Any, store: Any) -> bool:
    """Whether it is a Dask array that reads the store at other indices than its own."""
    if family_of(value) == "xarray" and value.chunks:
        value = value.data
    if family_of(value) != "dask":
        return False
    # Dask keeps each array that it was given in a layer of its own, under such a name.
    layers = value.dask.layers
    given = [layer[name] for name, layer in layers.items() if name.startswith("original-")]
    if _identity(store) not in [_identity(getattr(each, "value", each)) for each in given]:
        return False
    return not all(name.startswith("original-") or _keeps_places(layers[name]) for name in layers)


def _keeps_places(layer: Any) -> bool:
    """Whether each block of a layer of Dask's comes from the same block of its inputs."""
    own = getattr(layer, "output_indices", None)
    return own is not None and all(each in (None, own) for _, each in layer.indices)


def _identity(store: Any) -> object:
    """A value that is equal for two handles of one Zarr array or HDF5 dataset."""
    if hasattr(store, "store_path"):
        return str(store.store_path)
    return store.id if family_of(store) == "store" and hasattr(store, "id") else id(store)


def _shape_in(store: Any, attribute: str) -> tuple[int, ...] | None:
    """A store's `chunks` or `shards`, if that is a shape, which Dask's `chunks` is not. Zarr reads
    chunks, but may write larger shards."""
    value = getattr(store, attribute, None)
    is_shape = isinstance(value, tuple) and all(type(n) is int and n > 0 for n in value)
    return value if value and is_shape and len(value) == len(store.shape) else None


def _relation(first: NDArray[Any], second: NDArray[Any]) -> Relation:
    """Compare two arrays' cells. Two mappings of one file are compared by their places in it."""
    ours, theirs = mapped_file(first), mapped_file(second)
    if ours is not None and theirs is not None and ours.identity == theirs.identity:
        # The second, as it would lie in the first's mapping. Nothing reads this view.
        interface = {
            **second.__array_interface__,
            "data": (first.ctypes.data - ours.offset + theirs.offset, True),
            "typestr": f"|V{second.itemsize}",
            "descr": [("", f"|V{second.itemsize}")],
        }
        second = np.asarray(SimpleNamespace(__array_interface__=interface))
    if find_conflict([Use(first, True, -1, 0), Use(second, False, -1, 1)]) is None:
        return Relation.APART
    return Relation.SAME if _places(first) == _places(second) else Relation.CROSSED


def _places(array: NDArray[Any]) -> tuple[object, ...]:
    steps = [step * (n > 1) for n, step in zip(array.shape, array.strides, strict=True)]
    return array.ctypes.data, array.shape, array.itemsize, steps
