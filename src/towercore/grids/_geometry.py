"""Chooses a grid, and finds the cells of the whole array in its blocks."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from towercore._kernels.exchange import block_slices

Region = tuple[slice, ...]
"""A box of cells in the whole array: a slice for every dimension, with a start and a stop."""


def region_of(shape: tuple[int, ...]) -> Region:
    return tuple(slice(0, length) for length in shape)


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in region)


def on_axes(region: Region, axes: tuple[int, ...], shape: tuple[int, ...]) -> Region:
    """The same cells along `axes`, and all of them along the other axes of an array of `shape`."""
    return tuple(region[d] if d in axes else slice(0, length) for d, length in enumerate(shape))


def keeps_axes(shape: tuple[int, ...], model: tuple[int, ...], axes: tuple[int, ...]) -> bool:
    """Whether `shape` has the same lengths as `model` on these axes."""
    return all(axis < len(shape) and shape[axis] == model[axis] for axis in axes)


def intersection(first: Region, second: Region) -> Region | None:
    """The cells that both regions have, or None if there are none."""
    common = tuple(
        slice(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(first, second, strict=True)
    )
    return common if all(span.start < span.stop for span in common) else None


def cells(array: NDArray[Any], held: Region, wanted: Region) -> NDArray[Any]:
    """A view of the region `wanted`, in an array that holds the larger region `held`."""
    pairs = zip(held, wanted, strict=True)
    return array[tuple(slice(b.start - a.start, b.stop - a.start) for a, b in pairs)]


class Geometry(NamedTuple):
    """How an array is sharded. `axes`, `num_splits` and `halo` have an item for each axis."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    num_splits: tuple[int, ...]
    halo: tuple[int, ...]

    def interiors(self) -> list[Region]:
        """The region of each tower's block, without its halos."""
        return block_slices(self.shape, self.axes, self.num_splits)

    def with_halo(self, interior: Region) -> Region:
        """A region and its halos, which may reach past the array's edges."""
        region = list(interior)
        for axis, width in zip(self.axes, self.halo, strict=True):
            region[axis] = slice(region[axis].start - width, region[axis].stop + width)
        return tuple(region)

    def __str__(self) -> str:
        return (
            f"shape={self.shape}, axis={self.axes}, num_splits={self.num_splits}, halo={self.halo}"
        )


def least_surface(
    shape: tuple[int, ...],
    axes: tuple[int, ...],
    num_blocks: int,
    is_cramped: Callable[[int, int], bool] = lambda k, count: False,
) -> tuple[int, ...]:
    """The grid whose cuts have the least area. Of equal ones, it cuts earlier dimensions more.

    It avoids giving `axes[k]` a count of blocks for which `is_cramped(k, count)`, if it can.
    """
    volume = math.prod(max(length, 1) for length in shape)
    order = sorted(range(len(axes)), key=axes.__getitem__)

    @functools.cache
    def best(done: int, blocks: int) -> tuple[int, int, tuple[int, ...]]:
        """The best way to cut the remaining axes into `blocks`: how many of them are cramped, the
        area of the cuts, and the counts, negated so that the largest first count wins a tie."""
        if done == len(axes):
            return 0, 0, ()
        k, options = order[done], []
        for count in _divisors(blocks) if done + 1 < len(axes) else [blocks]:
            cramped, area, counts = best(done + 1, blocks // count)
            area += (count - 1) * (volume // max(shape[axes[k]], 1))
            options.append((cramped + is_cramped(k, count), area, (-count, *counts)))
        return min(options)

    counts = best(0, num_blocks)[2]
    return tuple(-counts[order.index(k)] for k in range(len(axes)))


def _divisors(number: int) -> set[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return {*small, *(number // each for each in small)}
