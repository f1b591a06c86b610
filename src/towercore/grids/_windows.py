"""Reads a window for `map_overlap`: a tile of an array, and the cells around it."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.arrays import empty
from towercore.grids._geometry import Geometry, Region, shape_of
from towercore.grids._storage import Storage, check_fits_in_memory
from towercore.protocol.constants import Constant
from towercore.protocol.halo_rules import Sides

Pieces = list[tuple[NDArray[Any], Region]]
"""Views of a block, each with the region of the whole that it holds."""


class _Stretch(NamedTuple):
    """Consecutive cells along one dimension, with their places in the block and in the whole."""

    target: slice
    source: slice


class Windows:
    """Reads the windows of one array. The geometry's halo is the depth, and `boundaries` has an
    item for each of its axes."""

    def __init__(self, source: Storage, geometry: Geometry, boundaries: tuple[Any, ...]) -> None:
        self._source, self._geometry = source, geometry
        given = dict(zip(geometry.axes, boundaries, strict=True))
        self._boundaries = [given.get(d, (None, None)) for d in range(len(geometry.shape))]

    def around(self, tile: Region) -> Region:
        """A tile's window. It stops at those edges of the array that have no boundary."""
        spans = zip(
            self._geometry.with_halo(tile), self._source.shape, self._boundaries, strict=True
        )
        return tuple(
            slice(s.start if low else max(s.start, 0), s.stop if high else min(s.stop, n))
            for s, n, (low, high) in spans
        )

    def check_fits(self, tile: Region) -> None:
        """Refuse a tile whose window would be larger than memory."""
        nbytes = math.prod(shape_of(self.around(tile))) * self._source.dtype.itemsize
        check_fits_in_memory(nbytes, f"a block with depth={self._geometry.halo}")

    def read(self, window: Region, mend: Callable[[Pieces], object] | None = None) -> NDArray[Any]:
        """Copy a window to a new array. `mend` may change the pieces that have been read, before
        they are padded past the array's edges."""
        stretches = list(map(_stretches, window, self._source.shape, self._boundaries))
        block = empty([each[-1].target.stop for each in stretches], self._source.dtype)
        pieces = []
        for piece in itertools.product(*stretches):
            target, source = zip(*piece, strict=True)
            self._source.read_into(block[target], source)
            pieces.append((block[target], source))
        if mend is not None:
            mend(pieces)
        for d, (length, sides) in enumerate(zip(shape_of(window), self._boundaries, strict=True)):
            if block.shape[d] < length:
                before = 0 if sides[0] == "wrap" else max(0, -window[d].start)
                block = _padded(block, d, before, length - block.shape[d] - before, sides)
        return block


def _stretches(span: slice, length: int, sides: Sides) -> list[_Stretch]:
    """The cells to read for a span, each once. Padding them gives the rest of the span."""
    if sides[0] != "wrap" or not length:
        inside = slice(max(span.start, 0), min(span.stop, length))
        return [_Stretch(slice(0, inside.stop - inside.start), inside)]
    start, count = span.start % length, min(span.stop - span.start, length)
    first = min(count, length - start)
    stretches = [_Stretch(slice(0, first), slice(start, start + first))]
    return stretches + [_Stretch(slice(first, count), slice(0, count - first))] * (first < count)


def _padded(block: NDArray[Any], axis: int, before: int, after: int, sides: Sides) -> NDArray[Any]:
    def pad(boundary: Any, widths: tuple[int, int]) -> NDArray[Any]:
        every = [widths if d == axis else (0, 0) for d in range(block.ndim)]
        if isinstance(boundary, Constant):
            return np.pad(block, every, constant_values=boundary.item)
        padded: NDArray[Any] = np.pad(block, every, boundary)
        return padded

    low, high = sides
    if low is high or not (before and after):
        return pad(low if before else high, (before, after))
    end = np.split(pad(high, (0, after)), [block.shape[axis]], axis)[1]
    return np.concatenate([pad(low, (before, 0)), end], axis, dtype=block.dtype)
