"""Decides whether arrays whose address ranges meet really share an element."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Exact answers can take exponential time. Past these bounds, the arrays count as overlapping.
_MAX_PAIRS = 100_000
_MAX_WORK_PER_PAIR = 10_000


class Use(NamedTuple):
    """One array that a call reads or writes.

    Identical views with the same `group` may coincide, as in a reduction in place. A `group` of -1
    allows nothing. `position` is the caller's number for the array.
    """

    array: NDArray[Any]
    written: bool
    group: int
    position: int


def find_conflict(uses: Sequence[Use]) -> tuple[Use, Use] | None:
    """A written array and another that shares memory with it, if there are any."""
    distinct: dict[object, Use] = {}
    for use in uses:
        view = (use.array.ctypes.data, use.array.shape, use.array.strides, use.array.dtype)
        key = (use.group, view) if use.group >= 0 else use.position
        if key not in distinct or use.written:
            distinct[key] = use
    pairs = (
        (written, other)
        for cluster in _clusters(list(distinct.values()), 0)
        for written in cluster
        if written.written
        for other in cluster
        if other is not written
    )
    for count, (written, other) in enumerate(pairs):
        if count >= _MAX_PAIRS or _share(written.array, other.array):
            return written, other
    return None


def _share(a: NDArray[Any], b: NDArray[Any]) -> bool:
    try:
        return np.shares_memory(a, b, max_work=_MAX_WORK_PER_PAIR)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _extent(array: NDArray[Any], period: int) -> tuple[int, int]:
    """The range of addresses, leaving out steps that are multiples of a nonzero `period`."""
    reaches = [
        (length - 1) * stride
        for length, stride in zip(array.shape, array.strides, strict=True)
        if not period or stride % period
    ]
    low = array.ctypes.data + sum(reach for reach in reaches if reach < 0)
    return low, low + sum(map(abs, reaches)) + array.itemsize


def _clusters(uses: list[Use], period: int) -> Iterator[list[Use]]:
    """Split the arrays into clusters, so that arrays in different ones cannot share memory.

    Columns of one matrix have ranges that meet, but not modulo its row stride. So each cluster
    is split again, with the next smaller stride as the period.
    """
    extents = [_extent(use.array, period) for use in uses]
    if period:
        origin = min(low for low, _ in extents)
        starts = [(low - origin) % period for low, _ in extents]
        extents = [(at, at + high - low) for at, (low, high) in zip(starts, extents, strict=True)]
        if any(high > period for _, high in extents):
            yield uses
            return
    order = sorted(range(len(uses)), key=extents.__getitem__)
    reach = list(itertools.accumulate((extents[i][1] for i in order), max))
    cuts = [n for n in range(1, len(order)) if extents[order[n]][0] >= reach[n - 1]]
    for begin, end in itertools.pairwise([0, *cuts, len(order)]):
        cluster = [uses[i] for i in order[begin:end]]
        if len(cluster) < 2:
            continue
        array = cluster[0].array
        strides = [abs(s) for n, s in zip(array.shape, array.strides, strict=True) if n > 1]
        smaller = max((s for s in strides if not period or s < period), default=0)
        if smaller:
            yield from _clusters(cluster, smaller)
        else:
            yield cluster
