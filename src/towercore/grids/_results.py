"""Joins what the function of `map_overlap` returns for each tile, in new arrays or in `out`."""

import itertools
import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.arrays import Structure, empty, native
from towercore.errors import InvalidArgumentError
from towercore.foreign.meaning import Meaning, compare
from towercore.foreign.units import Unit, attached
from towercore.foreign.widening import widened, widest
from towercore.grids._geometry import Region, on_axes, shape_of
from towercore.grids._storage import Relation, Storage, check_fits_in_memory, flatten_arrays


class ArraySpec(NamedTuple):
    """The shape, dtype and unit of an array of the whole result, as one tile implies them."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    unit: Unit | None


class _ResultArray:
    """One array of the result. Unless the user gave it in `out`, it is made for its first tile."""

    def __init__(self, name: str, out: Storage | None, unit_of_x: Unit | None) -> None:
        self.name, self.storage, self._is_out = name, out, out is not None
        self._unit_of_x = unit_of_x
        self.unit: Unit | None = None

    def storage_for(self, spec: ArraySpec) -> Storage:
        """Refuse a tile that does not fit the others, or widen the array so that it does."""
        shape, dtype, unit = spec
        if self.storage is None:
            check_fits_in_memory(int(np.prod(shape, dtype=float)) * dtype.itemsize, self.name)
            # Uninitialized memory might hold a datetime that overflows when its unit is widened.
            whole = (np.zeros if dtype.kind in "mMV" else empty)(shape, dtype)
            self.storage, self.unit = Storage(whole, "the result"), unit
        storage, other = self.storage, "out has" if self._is_out else "for another block it gave"
        if shape != storage.shape:
            raise InvalidArgumentError(
                f"{self.name} gives the whole the shape {shape}, but {other} {storage.shape}"
            )
        if not self._is_out:
            units: list[Meaning | None] = [Meaning(unit=self.unit), Meaning(unit=unit)]
            compare(units, ["another block's", self.name].__getitem__)
        elif unit is not None or storage.unit is not None:
            # A function that strips the unit is taken to keep it.
            storage.check_unit(unit or self._unit_of_x, "x, after fn,")
        common = widest([native(storage.dtype), native(dtype)])
        if common is None or (self._is_out and common != native(storage.dtype)):
            raise InvalidArgumentError(
                f"{self.name} has dtype {dtype}, but {other} {storage.dtype}"
            )
        if common != native(storage.dtype):
            self.storage = Storage(widened(storage.value, common, self.name), "the result")
        return self.storage

    def whole(self) -> Any:
        return self.storage and attached(self.storage.value, self.unit)


class Results:
    """The whole result, which any thread may write tiles to.

    `shape` is that of an input, and `axes` are those that are cut. `lock` is for calling stores.
    """

    def __init__(
        self, out: Any, shape: tuple[int, ...], axes: tuple[int, ...], lock: "threading.Lock"
    ) -> None:
        self._out, self._axes, self._lock = out, axes, threading.Lock()
        self.structure: Structure | None = None
        self._arrays: list[_ResultArray | None] = []
        self.unit_of_x: Unit | None = None
        self.given: list[Any] = []  # the arrays of `out`, as the user gave them
        self.outs: list[Storage] = []
        if out is None:
            return
        values, self.structure = flatten_arrays(out)
        self._out_of_leaf = [
            None if value is None else Storage.for_out(value, self.structure.name("out", i), lock)
            for i, value in enumerate(values)
        ]
        self.given = [value for value in values if value is not None]
        self.outs = [each for each in self._out_of_leaf if each is not None]
        for each in self.outs:
            each.check_cut_axes(shape, axes, "x")
        for first, second in itertools.combinations(self.outs, 2):
            is_apart = first.relation_to(second) in (Relation.APART, Relation.UNKNOWN)
            if not is_apart or first.is_handle_of(second):
                raise InvalidArgumentError(f"{first.name} overlaps {second.name}")

    def match(
        self, structure: Structure, specs: list[ArraySpec | None]
    ) -> list[tuple[int, int, ArraySpec]]:
        """Match a tile's leaves with those of the whole, whose keys may be in another order.

        For each array it returns its index in the whole, its index in the tile, and its spec.
        """
        numbers = structure.rebuild(list(range(len(specs))))
        with self._lock:
            self.structure = model = self.structure or structure
            places = model.flatten(numbers, "the result of fn", lenient=True)
            if not self._arrays:
                self._arrays = [self._new_array(model, i, specs[at]) for i, at in enumerate(places)]
        for index, (array, place) in enumerate(zip(self._arrays, places, strict=True)):
            if (array is None) != (specs[place] is None):
                wanted, got = ("None", "an array") if array is None else ("an array", "None")
                name = model.name("the result of fn", index)
                raise InvalidArgumentError(f"{name}: expected {wanted}, got {got}")
        return [(i, place, spec) for i, place in enumerate(places) if (spec := specs[place])]

    def _new_array(self, structure: Structure, index: int, item: Any) -> _ResultArray | None:
        out = None if self._out is None else self._out_of_leaf[index]
        if (item if self._out is None else out) is None:
            return None
        return _ResultArray(structure.name("the result of fn", index), out, self.unit_of_x)

    def room_for(self, index: int, tile: Region, spec: ArraySpec) -> NDArray[Any]:
        """Memory to receive one array of a tile's result, which must then be given to `write`."""
        with self._lock:
            storage = self._array(index).storage_for(spec)
        region = on_axes(tile, self._axes, spec.shape)
        if native(spec.dtype) == native(storage.dtype):
            return storage.room_for(region)
        return empty(shape_of(region), spec.dtype)

    def write(self, index: int, tile: Region, spec: ArraySpec, values: NDArray[Any]) -> None:
        array, region = self._array(index), on_axes(tile, self._axes, spec.shape)
        with self._lock:
            storage = array.storage_for(spec)
            if native(values.dtype) != native(storage.dtype):
                values = widened(values, storage.dtype, array.name)
            if values.dtype.kind in "SUmMV":  # A later block may widen the result, which moves it.
                return storage.write(region, values)
        return storage.write(region, values)

    def _array(self, index: int) -> _ResultArray:
        array = self._arrays[index]
        assert array is not None
        return array

    def whole(self) -> Any:
        if self._out is not None or self.structure is None:
            return self._out
        return self.structure.rebuild([each and each.whole() for each in self._arrays])
