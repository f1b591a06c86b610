"""Keeps the cells of tiles that their neighbours still need, so that `out` may be `x` itself.

There is no sure way to tell whether two stores are the same one. So before any tile is written, its
rim is copied: the cells within `depth` of its faces. The copy is kept until all of the tile's
neighbours have been read.
"""

import bisect
import itertools
import threading
from collections.abc import Callable, Iterable
from typing import Any

from numpy.typing import NDArray

from towercore._kernels.arrays import copy, copy_into
from towercore.grids._geometry import Geometry, Region, cells, intersection, shape_of


class Rims:
    """The rims of one input. `readers` has the numbers of the tiles that this process will read."""

    def __init__(
        self, geometry: Geometry, tiles: list[Region], wraps: list[bool], readers: Iterable[int]
    ) -> None:
        self._geometry, self._tiles, self._wraps = geometry, tiles, wraps
        filled = [number for number, tile in enumerate(tiles) if 0 not in shape_of(tile)]
        self._numbers = {self._corner(tiles[number]): number for number in filled}
        self._starts = [sorted(set(starts)) for starts in zip(*self._numbers, strict=True)]
        self._unread = set(readers).intersection(filled)
        # For each tile: its strips with their regions, and the tiles that have yet to read them.
        self._kept: dict[int, tuple[list[tuple[Region, NDArray[Any]]], set[int]]] = {}
        self._lock = threading.Lock()

    def _corner(self, tile: Region) -> tuple[int, ...]:
        return tuple(tile[axis].start for axis in self._geometry.axes)

    def _neighbours(self, number: int) -> set[int]:
        """The tiles within `depth` of this one. Each needs cells of it, and it needs theirs."""
        tile, choices = self._tiles[number], []
        shape, axes, _, depths = self._geometry
        for axis, depth, starts, wraps in zip(axes, depths, self._starts, self._wraps, strict=True):
            near: set[int] = set()
            for shift in (-shape[axis], 0, shape[axis]) if wraps else (0,):
                low, high = tile[axis].start - depth + shift, tile[axis].stop + depth + shift
                if low < shape[axis] and high > 0:
                    first = max(bisect.bisect_right(starts, low) - 1, 0)
                    near.update(starts[first : bisect.bisect_left(starts, high)])
            choices.append(near)
        return {self._numbers[corner] for corner in itertools.product(*choices)} - {number}

    def _strips(self, tile: Region) -> Iterable[Region]:
        """Regions that cover the rim, each cell once."""
        rest = list(tile)
        for axis, depth in zip(self._geometry.axes, self._geometry.halo, strict=True):
            start, stop = rest[axis].start, rest[axis].stop
            low = min(start + depth, stop)
            high = max(stop - depth, low)
            for span in slice(start, low), slice(high, stop):
                yield (*rest[:axis], span, *rest[axis + 1 :])
            rest[axis] = slice(low, high)

    def keep(self, number: int, read: Callable[[Region], NDArray[Any]]) -> None:
        """Copy a tile's rim, which `read` gives, unless no tile here will need it."""
        tile = self._tiles[number]
        if 0 in shape_of(tile) or not (neighbours := self._neighbours(number) & self._unread):
            return
        regions = [region for region in self._strips(tile) if 0 not in shape_of(region)]
        strips = [(region, copy(read(region))) for region in regions]
        with self._lock:
            if readers := neighbours & self._unread:
                self._kept[number] = strips, readers

    def restore(self, number: int, pieces: list[tuple[NDArray[Any], Region]]) -> None:
        """Put the kept cells back into the pieces of a tile's block, which have just been read."""
        strips = []
        neighbours = self._neighbours(number)
        with self._lock:
            self._unread.discard(number)
            for neighbour in neighbours & self._kept.keys():
                own, readers = self._kept[neighbour]
                strips += own
                readers.discard(number)
                if not readers:
                    del self._kept[neighbour]
        for (array, held), (region, values) in itertools.product(pieces, strips):
            if common := intersection(held, region):
                copy_into(cells(array, held, common), cells(values, region, common))
