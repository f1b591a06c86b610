"""Runs a function on overlapping tiles of an array, and joins what it returns."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from towercore import _checks
from towercore._kernels.arrays.bare import LAZY_FAMILIES, family_of
from towercore._kernels.arrays.convert import as_array
from towercore._kernels.arrays.dtypes import native
from towercore._kernels.arrays.meaning import Meaning, compare, meaning_of, unit_in
from towercore._kernels.arrays.memory import empty
from towercore._kernels.arrays.units import Unit, attached
from towercore._kernels.arrays.widening import widened, widest
from towercore._kernels.ops.grids import parse_axes, parse_boundaries, parse_splits, parse_widths
from towercore.distribute._context import current_tower_context, is_cancelled
from towercore.distribute._group import OUTSIDE, Group
from towercore.errors import InvalidArgumentError
from towercore.grids._geometry import Geometry, Region, cells, shape_of
from towercore.grids._rims import Rims
from towercore.grids._steps import Strategy, common_chunks, compare_ranks, listed
from towercore.grids._storage import Relation, Storage
from towercore.grids._tiling import tiles_of
from towercore.grids._windows import Windows


def map_overlap(strategy: Strategy, fn: Any, x: Any, depth: Any, axis: Any, *options: Any) -> Any:
    """`options` are `num_splits`, `boundary` and `out`."""
    group, call = strategy._group, f"map_overlap(...){OUTSIDE}"
    with group.guard(call):
        job = _Job(group, _checks.function(fn, "fn"), x, depth, axis, *options)
        compare_ranks(group, job.arguments)
        job.cut()
    strategy.for_each_tower(job.map_overlap)
    return attached(job.result, job.unit)


class _Job:
    """One call. Tower i starts with tile i."""

    def __init__(
        self,
        group: Group,
        fn: Callable[[NDArray[Any]], Any],
        x: Any,
        depth: Any,
        axis: Any,
        num_splits: Any,
        boundary: Any,
        out: Any,
    ) -> None:
        source = Storage(x, "x")
        shape, axes = source.shape, parse_axes(axis, len(source.shape), "x")
        depths = parse_widths(depth, axes, "depth")
        boundaries = parse_boundaries(boundary, axes, source.dtype)
        self._counts = None if num_splits is None else parse_splits(num_splits, axes, group.size)
        self.arguments = (
            f"shape={shape}, dtype={native(source.dtype)}, depth={depths}, axis={axes}, "
            f"num_splits={self._counts}, {listed(boundaries)}"
        )
        if 0 in shape:  # `fn` still sees it, as it is, to give the dtype
            self._counts, depths = (1,) * len(axes), (0,) * len(axes)
        self._geometry = Geometry(shape, axes, self._counts or (), depths)
        self._source, self._windows = source, Windows(source, self._geometry, boundaries)
        self._output = None if out is None else Storage.for_out(out, shape, source.lock)
        self._relation = (
            Relation.APART if self._output is None else self._output.relation_to(source)
        )
        if self._relation is Relation.CROSSED:
            raise InvalidArgumentError(
                "out overlaps x at other indices, whose cells other blocks still need; "
                "give x itself, or an array that is apart from it"
            )
        compare([_comparable(x), _comparable(out)], ["x", "out"].__getitem__)
        self._wraps = [isinstance(each, str) and each == "wrap" for each in boundaries]
        self._rims: Rims | None = None
        self.unit: Unit | None = None  # of fn's results, unless they go to an `out`
        self._group, self._fn, self._shape, self._has_out = group, fn, shape, out is not None
        self._claims, self._lock = itertools.count(group.size), threading.Lock()
        self.result = out

    def cut(self) -> None:
        """A store reads and writes whole chunks, so tiles follow those of `out`, or else of `x`."""
        of_out = None if self._output is None else self._output.chunks
        chunks = common_chunks(self._group, of_out)
        chunks = chunks or common_chunks(self._group, self._source.chunks)
        if self._counts is None:
            self._tiles = tiles_of(self._geometry, self._source.dtype, chunks, self._group.size)
        else:
            self._tiles = self._geometry.interiors()
        self._windows.check_fits(self._tiles[0])
        if self._relation is not Relation.APART:
            group, numbers = self._group, range(len(self._tiles))
            readers = (number for number in numbers if number % group.size in group.tower_ids)
            self._rims = Rims(self._geometry, self._tiles, self._wraps, readers)

    def map_overlap(self) -> None:
        """What each tower runs. Within a process, one that is ahead takes more tiles."""
        context = current_tower_context()
        assert context is not None
        seat = context._seat_for("map_overlap")
        if self._group.spans_processes:
            for first in range(0, len(self._tiles), self._group.size):
                values = self._compute(first + context.tower_id)
                seat.meet("map_overlap(...)", self._share, first, values)
            return
        for number in itertools.chain([context.tower_id], self._claims):
            values = self._compute(number)
            if number >= len(self._tiles) or is_cancelled():
                return
            if values is not None:
                self._write(self._tiles[number], *values)
            seat.tower.note_progress()

    def _compute(self, number: int) -> tuple[NDArray[Any], Unit | None] | None:
        """One tile's values and their unit, or None if there is no such tile or it is empty."""
        if number >= len(self._tiles) or (number and 0 in shape_of(self._tiles[number])):
            return None
        tile, rims = self._tiles[number], self._rims
        window = self._windows.around(tile)
        mend = None if rims is None else functools.partial(rims.restore, number)
        block = self._windows.read(window, mend)
        if rims is not None:
            rims.keep(number, functools.partial(cells, block, window))
        returned = self._fn(attached(block, self._source.unit))
        result = as_array(returned, "the result of fn")
        if result.shape != shape_of(window):
            raise InvalidArgumentError(_reshaping(shape_of(window), result.shape))
        return cells(result, window, tile), unit_in(returned)

    def _write(self, tile: Region, values: NDArray[Any], unit: Unit | None) -> None:
        with self._lock:
            output = self._output_for(values.dtype, unit)
            if native(values.dtype) != native(output.dtype):
                values = widened(values, output.dtype, "the result of fn")
            if values.dtype.kind in "SUmMV":  # A later block may widen the result, which moves it.
                return output.write(tile, values)
        return output.write(tile, values)

    def _output_for(self, dtype: np.dtype[Any], unit: Unit | None) -> Storage:
        if self._output is None:
            # Memory that has not been written might hold a time that cannot be widened.
            self.result = (np.zeros if dtype.kind in "mMV" else empty)(self._shape, dtype)
            self._output, self.unit = Storage(self.result, "the result"), unit
        output, other = self._output, "out" if self._has_out else "another block's"
        if not self._has_out:
            compare(
                [Meaning(unit=self.unit), Meaning(unit=unit)], [other, "fn's result"].__getitem__
            )
        elif unit is not None or output.unit is not None:
            # A function that strips the unit is taken to keep it.
            output.check_unit(unit or self._source.unit, "x, after fn,")
        common = widest([native(output.dtype), native(dtype)])
        if common is None or (self._has_out and common != native(output.dtype)):
            other = "out has" if self._has_out else "for another block it returned"
            raise InvalidArgumentError(f"fn returned dtype {dtype}, but {other} {output.dtype}")
        if common != native(output.dtype):
            self.result = widened(self.result, common, "the result of fn")
            self._output = Storage(self.result, "the result")
        return self._output

    def _share(self, group: Group, own: list[Any], first: int) -> list[None]:
        """Give every rank one round of tiles. All ranks write each tile in the same step, so they
        may share a store."""
        for number in range(first, min(first + group.size, len(self._tiles))):
            if self._rims is not None and number - first not in group.tower_ids:
                self._rims.keep(number, self._source.read)
        # No rank gets past this until all have read what this round's tiles will replace.
        forms = group.all_values([v and (v[0].dtype, v[1]) for v in own])
        for tower, form in enumerate(forms):
            if form is not None:
                values = own[tower - group.first][0] if tower in group.tower_ids else None
                self._broadcast(self._tiles[first + tower], values, tower, *form)
        return [None] * len(own)

    def _broadcast(
        self,
        tile: Region,
        values: Any,
        tower: int,
        dtype: np.dtype[Any],
        unit: Unit | None,
    ) -> None:
        output = self._output_for(dtype, unit)
        target = None
        if values is None:
            fits = native(dtype) == native(output.dtype)
            target = output.room_for(tile) if fits else empty(shape_of(tile), dtype)
        self._group.move([(target, values, tower)], True)
        self._write(tile, values if target is None else target, unit)


def _comparable(value: Any) -> Meaning | None:
    """`fn` may change the unit, and a store's attribute says nothing of what it returns."""
    meaning = None if family_of(value) == "dask" else meaning_of(value)
    is_store = family_of(value) in LAZY_FAMILIES
    return meaning and Meaning(meaning.axes, None, None if is_store else meaning.stated_unit)


def _reshaping(given: tuple[int, ...], returned: tuple[int, ...]) -> str:
    text = f"fn must keep a block's shape, but returned {returned} for {given}"
    if len(given) != len(returned):
        return text
    axis = next(d for d, length in enumerate(given) if length != returned[d])
    return f"{text}, which differs on axis {axis}"
