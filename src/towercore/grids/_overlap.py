"""Runs a function on overlapping tiles of a tree of arrays."""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from towercore import _checks
from towercore._kernels.arrays import Structure, as_array, native
from towercore._kernels.exchange import parse_axes, parse_boundaries, parse_splits, parse_widths
from towercore.distribute._context import current_tower_context, is_cancelled
from towercore.distribute._group import OUTSIDE, Group
from towercore.errors import InvalidArgumentError
from towercore.foreign.bare import LAZY_FAMILIES, family_of
from towercore.foreign.meaning import Meaning, compare, meaning_of, unit_in
from towercore.foreign.units import attached
from towercore.grids._agreement import Strategy, boundary_text, common_chunks, compare_ranks
from towercore.grids._geometry import (
    Geometry,
    Region,
    cells,
    keeps_axes,
    on_axes,
    region_of,
    shape_of,
)
from towercore.grids._results import ArraySpec, Results
from towercore.grids._rims import Rims
from towercore.grids._storage import Relation, Storage, flatten_arrays
from towercore.grids._tiling import tiles_of
from towercore.grids._windows import Windows


def map_overlap(strategy: Strategy, fn: Any, x: Any, depth: Any, axis: Any, *options: Any) -> Any:
    """Run `strategy.map_overlap`. `options` are its `num_splits`, `boundary` and `out`."""
    group, call = strategy._group, f"map_overlap(...){OUTSIDE}"
    with group.guard(call):
        job = _Job(group, _checks.function(fn, "fn"), x, depth, axis, *options)
        compare_ranks(group, job.arguments)
        job.cut()
    strategy.for_each_tower(job.map_overlap)
    return job.results.whole()


class _Input:
    """One array of `x`."""

    def __init__(self, source: Storage, geometry: Geometry, boundary: Any) -> None:
        self.source, self.geometry = source, geometry
        try:
            self.boundaries = parse_boundaries(boundary, geometry.axes, source.dtype)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{source.name}: {error}") from None
        self.windows = Windows(source, geometry, self.boundaries)
        self.may_be_written = False
        self.rims: Rims | None = None

    def own(self, tile: Region) -> Region:
        """A tile of the largest input, as a region of this one."""
        return on_axes(tile, self.geometry.axes, self.source.shape)

    def read(self, number: int, tile: Region) -> Any:
        window, rims = self.windows.around(self.own(tile)), self.rims
        mend = None if rims is None else functools.partial(rims.restore, number)
        block = self.windows.read(window, mend)
        if rims is not None:
            rims.keep(number, functools.partial(cells, block, window))
        return attached(block, self.source.unit)


class _TileResult(NamedTuple):
    """What `fn` has returned for a tile, without the overlap. An absent leaf has None in both."""

    structure: Structure
    specs: list[ArraySpec | None]
    values: list[Any]


class _Job:
    """One call. Tiles are regions of the largest input, and tower i starts with tile i."""

    def __init__(
        self,
        group: Group,
        fn: Callable[[Any], Any],
        x: Any,
        depth: Any,
        axis: Any,
        num_splits: Any,
        boundary: Any,
        out: Any,
    ) -> None:
        self._group, self._fn, self._unclaimed = group, fn, itertools.count(group.size)
        self._leaves, self._structure = flatten_arrays(x)
        lock, name_of = threading.Lock(), functools.partial(self._structure.name, "x")
        given = {name_of(i): leaf for i, leaf in enumerate(self._leaves) if leaf is not None}
        sources = [Storage(leaf, name, lock) for name, leaf in (given or {"x": x}).items()]
        largest = max(sources, key=lambda source: math.prod(source.shape))
        self._axes = axes = _common_axes(axis, sources, largest)
        depths = parse_widths(depth, axes, "depth")
        self._counts = None if num_splits is None else parse_splits(num_splits, axes, group.size)
        self.arguments = f"depth={depths}, axis={axes}, num_splits={self._counts}"
        if 0 in largest.shape:  # `fn` still sees the empty array once, to give the dtype.
            self._counts, depths = (1,) * len(axes), (0,) * len(axes)
        self._inputs = [
            _Input(source, Geometry(source.shape, axes, self._counts or (), depths), boundary)
            for source in sources
        ]
        for each in self._inputs:
            source, sides = each.source, boundary_text(each.boundaries)
            self.arguments += (
                f", {source.name} of shape={source.shape}, dtype={native(source.dtype)}, {sides}"
            )
        self._largest = self._inputs[sources.index(largest)]
        self.results = Results(out, largest.shape, axes, lock)
        self.results.unit_of_x = largest.unit if len(sources) == 1 else None
        self._check_outs()
        _compare_labels(
            [*given.values(), *self.results.given], [*sources, *self.results.outs], axes
        )

    def _check_outs(self) -> None:
        for each, out in itertools.product(self._inputs, self.results.outs):
            relation = out.relation_to(each.source)
            if relation is Relation.CROSSED:
                raise InvalidArgumentError(
                    f"{out.name} overlaps {each.source.name} at other indices, whose cells other "
                    "blocks still need; give x itself, or an array that is apart from it"
                )
            each.may_be_written |= relation is not Relation.APART

    def cut(self) -> None:
        """Choose tiles that follow the chunks of `out`, or else of `x`, as stores move those."""
        group, geometry = self._group, self._largest.geometry
        sources = [each.source for each in self._inputs]
        chunks = common_chunks(group, self._chunks_in(self.results.outs))
        chunks = chunks or common_chunks(group, self._chunks_in(sources))
        if self._counts is None:
            nbytes = sum(math.prod(each.shape) * each.dtype.itemsize for each in sources)
            self._tiles = tiles_of(geometry, nbytes, chunks, group.size)
        else:
            self._tiles = geometry.interiors()
        for each in self._inputs:
            each.windows.check_fits(each.own(self._tiles[0]))
            if each.may_be_written:
                readers = (n for n in range(len(self._tiles)) if n % group.size in group.tower_ids)
                wraps = [low == "wrap" for low, _ in each.boundaries]
                each.rims = Rims(each.geometry, list(map(each.own, self._tiles)), wraps, readers)

    def _chunks_in(self, storages: list[Storage]) -> tuple[int, ...] | None:
        """The chunks of the first storage that has any, with 1 on the axes that are not cut."""
        chunks = next(filter(None, (each.chunks for each in storages)), None)
        ndim = len(self._largest.source.shape)
        return chunks and tuple(chunks[d] if d in self._axes else 1 for d in range(ndim))

    def map_overlap(self) -> None:
        """What each tower runs. Within a process, one that is ahead takes more tiles."""
        context = current_tower_context()
        assert context is not None
        seat = context._seat_for("map_overlap")
        if self._group.spans_processes:
            for first in range(0, len(self._tiles), self._group.size):
                computed = self._compute(first + context.tower_id)
                seat.meet("map_overlap(...)", self._share, first, computed)
            return
        for number in itertools.chain([context.tower_id], self._unclaimed):
            computed = self._compute(number)
            if number >= len(self._tiles) or is_cancelled():
                return
            if computed is not None:
                self._write(self._tiles[number], computed)
            seat.tower.note_progress()

    def _compute(self, number: int) -> _TileResult | None:
        """Run `fn` on a tile. Returns None if there is no such tile, or if it is empty."""
        if number >= len(self._tiles) or (number and 0 in shape_of(self._tiles[number])):
            return None
        tile = self._tiles[number]
        blocks = (each.read(number, tile) for each in self._inputs)
        tree = self._structure.rebuild([None if x is None else next(blocks) for x in self._leaves])
        leaves, structure = flatten_arrays(self._fn(tree))
        window = self._largest.windows.around(tile)
        computed = _TileResult(structure, [None] * len(leaves), [None] * len(leaves))
        for index, leaf in enumerate(leaves):
            if leaf is None and structure.path(index):
                continue
            result = as_array(leaf, name := structure.name("the result of fn", index))
            if not keeps_axes(result.shape, shape_of(window), self._axes):
                raise InvalidArgumentError(
                    f"{name} has shape {result.shape}, for a block of shape {shape_of(window)}; fn "
                    f"must keep the places and the lengths of the axes that are cut, {self._axes}"
                )
            whole = region_of(self._largest.source.shape)
            shape = shape_of(on_axes(whole, self._axes, result.shape))
            held, wanted = (on_axes(each, self._axes, shape) for each in (window, tile))
            computed.specs[index] = ArraySpec(shape, result.dtype, unit_in(leaf))
            computed.values[index] = cells(result, held, wanted)
        return computed

    def _write(self, tile: Region, computed: _TileResult) -> None:
        for index, place, spec in self.results.match(computed.structure, computed.specs):
            self.results.write(index, tile, spec, computed.values[place])

    def _share(self, group: Group, own: list[Any], first: int) -> list[None]:
        """Give every rank one round of tiles. All ranks write each tile in the same step, so they
        may share a store."""
        numbers = range(first, min(first + group.size, len(self._tiles)))
        for each, number in itertools.product(self._inputs, numbers):
            if each.rims is not None and number - first not in group.tower_ids:
                each.rims.keep(number, each.source.read)
        for computed in filter(None, own):  # so that the result has this rank's own classes
            self.results.match(computed.structure, computed.specs)
        # No rank gets past this until all have read what this round's tiles will replace.
        everyones = group.all_values([each and each[:2] for each in own], is_tree=True)
        for tower, described in enumerate(everyones):
            if described is not None:
                values = own[tower - group.first].values if tower in group.tower_ids else None
                self._broadcast(self._tiles[first + tower], tower, described, values)
        return [None] * len(own)

    def _broadcast(self, tile: Region, tower: int, described: Any, values: Any) -> None:
        """Send one tower's result to all ranks, and write it. `values` is None unless that tower is
        in this process."""
        leaves = self.results.match(*described)
        arrays = [
            self.results.room_for(index, tile, spec) if values is None else values[place]
            for index, place, spec in leaves
        ]
        routes = [(x, None, tower) if values is None else (None, x, tower) for x in arrays]
        self._group.move(routes, True)
        for (index, _, spec), array in zip(leaves, arrays, strict=True):
            self.results.write(index, tile, spec, array)


def _common_axes(axis: Any, sources: list[Storage], model: Storage) -> tuple[int, ...]:
    axes = parse_axes(axis, len(model.shape), model.name)
    for source in sources:
        if (own := parse_axes(axis, len(source.shape), source.name)) != axes:
            raise InvalidArgumentError(
                f"the axes that are cut must have the same places in all arrays, but are {axes} of "
                f"{model.name} and {own} of {source.name}"
            )
        source.check_cut_axes(model.shape, axes, model.name)
    return axes


def _compare_labels(values: list[Any], storages: list[Storage], axes: tuple[int, ...]) -> None:
    """Refuse arrays whose labels differ. If their shapes differ, only the cut axes are compared."""
    are_alike = len({each.shape for each in storages}) == 1
    is_in_place = are_alike and [each.name for each in storages] == ["x", "out"]
    meanings: list[Meaning | None] = []
    for value in values:
        meaning = (None if family_of(value) == "dask" else meaning_of(value)) or Meaning()
        labels = meaning.axes if are_alike else tuple(meaning.axes[d] for d in axes if meaning.axes)
        # `fn` may change the unit, and a store's attribute says nothing of what it returns.
        has_unit = is_in_place and family_of(value) not in LAZY_FAMILIES
        stated = meaning.stated_unit if has_unit else None
        meanings.append(Meaning(labels, None, stated) if labels or stated else None)
    compare(meanings, lambda number: storages[number].name)
