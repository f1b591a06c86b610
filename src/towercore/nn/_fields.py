"""Joins a dict of arrays into one, end to end in each row, so that a program can take it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from towercore._kernels.arrays import as_array
from towercore.errors import InvalidArgumentError
from towercore.nn._inputs import Array, Shape


class Fields(tuple[tuple[str, Shape], ...]):
    """Each array's name and the shape of its row, in the order of the names."""

    __slots__ = ()

    @classmethod
    def of(cls, shapes: Mapping[str, Shape]) -> "Fields":
        return cls(sorted(shapes.items()))

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for _, shape in self)

    def split(self, rows: Array) -> dict[str, Array]:
        """A copy of each array, from the last axis of `rows`."""
        ends = np.cumsum([math.prod(shape) for _, shape in self])
        parts = zip(self, np.split(rows, ends[:-1], axis=-1), strict=True)
        return {name: part.copy().reshape(rows.shape[:-1] + shape) for (name, shape), part in parts}


def joined(named: Mapping[Any, Any], axes: int, label: str) -> tuple[Array, Fields]:
    """The arrays joined, and their `Fields`. They must agree in dtype and first `axes` axes."""
    if not named or not all(isinstance(name, str) for name in named):
        raise InvalidArgumentError(f"{label}: expected an array, or a dict of arrays by name")
    arrays = {name: as_array(named[name], f"{label}[{name!r}]") for name in sorted(named)}
    forms = {(array.shape[:axes], array.dtype.newbyteorder("=")) for array in arrays.values()}
    if len(forms) > 1 or any(array.ndim < axes for array in arrays.values()):
        found = ", ".join(f"{name} is {a.shape} of {a.dtype}" for name, a in arrays.items())
        raise InvalidArgumentError(f"{label}: expected the same rows and dtype in all, but {found}")
    rows = [a.reshape(*a.shape[:axes], math.prod(a.shape[axes:])) for a in arrays.values()]
    return np.concatenate(rows, -1), Fields.of({name: a.shape[axes:] for name, a in arrays.items()})
