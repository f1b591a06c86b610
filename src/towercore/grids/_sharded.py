"""An array whose blocks are held by the towers."""

from __future__ import annotations

import copy
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.arrays import as_array, empty, native
from towercore._kernels.exchange import (
    block_slices,
    fill_outside_towers,
    parse_axes,
    parse_boundaries,
    parse_splits,
    parse_widths,
)
from towercore.distribute._context import refuse_in_tower
from towercore.distribute._group import OUTSIDE
from towercore.distribute._origins import UNKNOWN, Origin
from towercore.distribute._values import PerDevice, unwrap
from towercore.errors import ContextError, InvalidArgumentError
from towercore.foreign.meaning import Meaning, compare, unit_in
from towercore.foreign.units import Unit, attached
from towercore.foreign.widening import widened, widest
from towercore.grids._agreement import Strategy, boundary_text, common_chunks, compare_ranks
from towercore.grids._geometry import (
    Geometry,
    Region,
    cells,
    intersection,
    keeps_axes,
    least_surface,
    on_axes,
    region_of,
    shape_of,
)
from towercore.grids._shared_files import Writer, shared_place, shares_of
from towercore.grids._storage import Relation, Storage, check_fits_in_memory, pieces
from towercore.protocol.constants import Constant
from towercore.protocol.halo_rules import check_room, lack_of_room
from towercore.protocol.mismatch import ValuesMismatch

_Route = tuple[NDArray[Any] | None, NDArray[Any] | None, int]
"""A target, a source and a tower, as `Group.move` takes them."""


class ShardedArray(PerDevice[NDArray[Any]]):
    """A `PerDevice` of blocks that knows the whole array. `strategy.shard` makes one.

    Each value is a tower's block with its halos. `shard` and `reshard` make each block
    C-contiguous, in its tower's memory. The blocks of a quantity are quantities.

    Its methods are called outside the towers, and under MPI by all ranks together. The ranks
    compare their arguments before any cell moves.

    A checkpoint stores a `ShardedArray` in its `extra` piece by piece. `load` returns the whole
    array, which any strategy can shard anew, so every rank that loads needs memory for it. For a
    larger array, `store` it in a file and `shard` from that. Under MPI a pickle holds only its
    rank's blocks, so outside that job it has `values` and `slices` but cannot be gathered.

    Examples
    --------
    >>> with tc.MirroredStrategy(2) as strategy:
    ...     u = strategy.shard(np.arange(5), halo=1, boundary="wrap")
    ...     squares = u.with_values(strategy.for_each_tower(np.square, u))
    >>> u.values
    (array([4, 0, 1, 2, 3]), array([2, 3, 4, 0]))
    >>> squares.gather()
    array([ 0,  1,  4,  9, 16])
    """

    __slots__ = ("_blocks", "_dtype", "_geometry", "_interiors", "_strategy", "_unit")

    _blocks: tuple[NDArray[Any], ...]  # the values without their unit
    _unit: Unit | None
    _dtype: np.dtype[Any]
    _geometry: Geometry
    _interiors: list[Region]  # those of all towers, in any process
    _strategy: Strategy

    def __init__(self) -> None:
        raise ContextError("a ShardedArray is made by a strategy, with strategy.shard(x)")

    def __getstate__(self) -> Any:
        in_dict, in_slots = super().__getstate__()
        return in_dict, {k: v for k, v in in_slots.items() if k not in ("_blocks", "_unit")}

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self._hold([as_array(value, "a block") for value in self._values], unit_in(self._values[0]))

    def _hold(self, blocks: list[NDArray[Any]], unit: Unit | None) -> None:
        self._blocks, self._unit = tuple(blocks), unit
        self._values = tuple([attached(block, unit) for block in blocks])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole array."""
        return self._geometry.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the whole array."""
        return self._dtype

    @property
    def axis(self) -> tuple[int, ...]:
        """The axes of the grid, counted from the front."""
        return self._geometry.axes

    @property
    def num_splits(self) -> tuple[int, ...]:
        """The number of blocks along each axis of the grid."""
        return self._geometry.num_splits

    @property
    def halo(self) -> tuple[int, ...]:
        """The width of the halos along each axis of the grid."""
        return self._geometry.halo

    @property
    def slices(self) -> tuple[tuple[slice, ...], ...]:
        """The place of each of this process's blocks in the whole array, without its halos.

        Each is a slice for every dimension. A tower's own is ``u.slices[ctx.local_id]``.
        """
        return tuple(self._interiors[tower] for tower in self._tower_ids)

    def gather(self, out: Any = None) -> Any:
        """Return the whole array, without halos, on every rank.

        ``strategy.gather(u)`` does the same, also for a `u` inside a tree.

        Parameters
        ----------
        out : array or store, optional
            Receives the array, and is returned. It has this shape and dtype, and must not overlap a
            block. A store, such as an h5py dataset or a Zarr array, is written in pieces of about 4
            MiB, or of one chunk if that is larger, and a process holds one piece at a time.

        Notes
        -----
        Under MPI every rank writes all of its `out`. Ranks may share a memmap or a Zarr array,
        since they write the same pieces in step, but `store` does that with less work. HDF5 lets
        only one process write to a file.
        """
        refuse_in_tower("gather")
        group, call = self._strategy._group, f"ShardedArray.gather(...){OUTSIDE}"
        with group.guard(call):
            whole = empty(self.shape, self._dtype) if out is None else out
            storage = self._checked_out(whole)
            self._compare()
            chunks = common_chunks(group, storage.chunks)
            for piece in pieces(region_of(self.shape), self._dtype, chunks):
                target = storage.room_for(piece)
                group.move(self._routes_to_all(piece, target), True)
                storage.write(piece, target)
        return attached(whole, self._unit) if out is None else out

    def store(self, out: Any) -> None:
        """Write the whole array, without halos, to a file that all ranks share.

        Each cell is written once, and no rank holds more than a piece of about 4 MiB for each of
        its towers. All of it has been written when this returns on any rank.

        Parameters
        ----------
        out : array or store
            A memmap or a Zarr array of this shape and dtype, which every rank has opened. One that
            the ranks do not share raises `InvalidArgumentError`. In one process, any array will do.

        Notes
        -----
        Each chunk, or each shard of a sharded Zarr array, is written by the rank that holds its
        first cell. Between hosts the first rank writes all of a memmap, since hosts that wrote to
        one page would undo each other's work. With Zarr, all hosts write.

        Examples
        --------
        >>> import tempfile
        >>> with tc.MirroredStrategy(2) as strategy, tempfile.TemporaryFile() as file:
        ...     strategy.shard(np.arange(5), halo=1).store(np.memmap(file, int, "w+", shape=5))
        ...     np.memmap(file, int, "r").tolist()
        [0, 1, 2, 3, 4]
        """
        refuse_in_tower("store")
        group = self._strategy._group
        with group.guard(f"ShardedArray.store(...){OUTSIDE}"):
            storage = self._checked_out(out)
            self._compare(f", out={shared_place(storage, group)}")
            nothing = region_of((0,) * len(self.shape))
            shares, writer = shares_of(storage, self._interiors, group), Writer(storage, group)
            for regions in itertools.zip_longest(*shares, fillvalue=nothing):
                own = [tower for tower in self._tower_ids if tower < len(regions)]
                targets = {tower: storage.room_for(regions[tower]) for tower in own}
                group.move(self._routes_to(regions, targets))
                for tower in own:
                    writer.write(regions[tower], targets.pop(tower))
            writer.finish()

    def reshard(
        self, axis: Any, *, num_splits: Any = None, halo: Any = 0, boundary: Any = None
    ) -> ShardedArray:
        """Return a copy in another grid, as `strategy.shard` of the whole would give.

        The arguments are those of `shard`. Each cell goes straight from its old block to its new
        one, so a process needs memory only for its old blocks and its new ones.

        Examples
        --------
        >>> with tc.MirroredStrategy(2) as strategy:
        ...     strategy.shard(np.arange(4).reshape(2, 2), axis=0).reshard(1).values[0].tolist()
        [[0], [2]]
        """
        refuse_in_tower("reshard")
        group, call = self._strategy._group, f"reshard(...){OUTSIDE}"
        with group.guard(call):
            new, boundaries = _allocate(
                self._strategy,
                self.shape,
                self._dtype,
                self._unit,
                axis,
                num_splits,
                halo,
                boundary,
            )
            targets = dict(zip(group.tower_ids, new._interior_views(), strict=True))
            self._compare(f", to {new._geometry}, {boundary_text(boundaries)}")
            group.move(self._routes_to(new._interiors, targets))
            if any(new.halo):
                new._fill_halos(boundaries)
        return new

    def with_values(self, result: Any) -> ShardedArray:
        """Return the towers' results as a `ShardedArray` in the same grid, without copying them.

        Parameters
        ----------
        result : PerDevice of arrays
            On the axes of the grid, each has the same lengths as its tower's block, halos included,
            and those axes keep their places. The other axes may change, be added or be dropped, and
            the dtype may change.
        """
        refuse_in_tower("with_values")
        group, call = self._strategy._group, f"with_values(...){OUTSIDE}"
        with group.guard(call):
            self._compare()
            if not isinstance(result, PerDevice):
                kind = type(result).__name__
                raise InvalidArgumentError(f"with_values expects a PerDevice, got a {kind}")
            values = dict(zip(self._tower_ids, unwrap(result, len(self._values)), strict=True))
            blocks = [as_array(value, f"tower {tower}") for tower, value in values.items()]
            pairs = zip(blocks, map(unit_in, values.values()), strict=True)
            specs = group.all_values([(block.shape, block.dtype, unit) for block, unit in pairs])
            geometry = self._geometry._replace(shape=self._shape_with([each[0] for each in specs]))
            dtype, unit = _common_dtype_and_unit(specs)
            interiors = geometry.interiors()
            shapes = [shape_of(geometry.with_halo(interiors[tower])) for tower in self._tower_ids]
            blocks = list(map(_converted, blocks, shapes, itertools.repeat(dtype)))
        return _sharded(self._strategy, geometry, interiors, dtype, blocks, unit)

    def _shape_with(self, results: list[tuple[int, ...]]) -> tuple[int, ...]:
        """The shape of the whole, if its blocks have these shapes. An empty one may have any."""
        regions = list(map(self._geometry.with_halo, self._interiors))
        first = next((tower for tower, shape in enumerate(results) if 0 not in shape), 0)
        for tower, (shape, region) in enumerate(zip(results, regions, strict=True)):
            if 0 in shape and 0 in shape_of(region) and tower != first:
                continue
            halos = f" with halos of {self.halo}" * any(self.halo)
            if not keeps_axes(shape, shape_of(region), self.axis):
                raise InvalidArgumentError(
                    f"tower {tower}: expected a block of shape {shape_of(region)}{halos}, or one "
                    f"that differs only on other axes than {self.axis}; got {shape}"
                )
            if keeps_axes(results[first], shape_of(regions[first]), self.axis) and shape != (
                expected := shape_of(on_axes(region, self.axis, results[first]))
            ):
                raise ValuesMismatch(
                    f"tower {tower}: expected a block of shape {expected}, whose other axes are "
                    f"like those of tower {first}'s; got {shape}"
                )
        return shape_of(on_axes(region_of(self.shape), self.axis, results[first]))

    def _in_pieces(self, is_for_all: bool) -> Iterator[NDArray[Any]]:
        """Yield the whole array in pieces, in C order, within a call that the caller guards. Unless
        it `is_for_all` ranks, only the first gets any."""
        group = self._strategy._group
        for piece in pieces(region_of(self.shape), self._dtype, (1,) * len(self.shape)):
            targets = (
                {0: empty(shape_of(piece), self._dtype)} if is_for_all or not group.first else {}
            )
            if is_for_all:
                group.move(self._routes_to_all(piece, targets[0]), True)
            else:
                group.move(self._routes_to([piece], targets))
            yield from targets.values()

    def _checked_out(self, out: Any) -> Storage:
        storage = Storage.for_out(out, "out")
        if storage.shape != self.shape:
            raise InvalidArgumentError(f"out: expected shape {self.shape}, got {storage.shape}")
        storage.check_unit(self._unit, "a ShardedArray")
        if native(storage.dtype) != native(self._dtype):
            raise InvalidArgumentError(f"out: expected dtype {self._dtype}, got {storage.dtype}")
        for tower, block in zip(self._tower_ids, self._blocks, strict=True):
            if storage.relation_to(Storage(block, "a block")) in (Relation.SAME, Relation.CROSSED):
                raise InvalidArgumentError(f"out overlaps the block of tower {tower}")
        return storage

    def _compare(self, further: str = "") -> None:
        """Check that the blocks are as they were made, and that all ranks have the same array.
        `further` describes other arguments that must be the same too."""
        group = self._strategy._group
        if (self._tower_ids, len(self._interiors)) != (group.tower_ids, group.size):
            raise ContextError(
                f"this ShardedArray has only the blocks of the towers {self._tower_ids} of "
                f"{len(self._interiors)}, since it was pickled by a rank of another job; "
                "gather it there"
            )
        for tower, block in zip(self._tower_ids, self._values, strict=True):
            expected = shape_of(self._geometry.with_halo(self._interiors[tower]))
            if block.shape != expected:
                halos = f", with halos of {self.halo} on the axes {self.axis}" * any(self.halo)
                raise InvalidArgumentError(
                    f"tower {tower}: expected a block of shape {expected}{halos}, got {block.shape}"
                )
        if any(native(block.dtype) != native(self._dtype) for block in self._values):
            raise InvalidArgumentError(f"a block no longer has the dtype {self._dtype}")
        unit = "" if self._unit is None else f", unit={self._unit.text}"
        compare_ranks(group, f"{self._geometry}, dtype={native(self._dtype)}{unit}{further}")

    def _view(self, tower: int, region: Region) -> NDArray[Any] | None:
        """A view of some cells of one tower's block, or None if that is in another process."""
        local = tower - self._tower_ids[0]
        if not 0 <= local < len(self._values):
            return None
        return cells(self._blocks[local], self._geometry.with_halo(self._interiors[tower]), region)

    def _interior_views(self) -> list[Any]:
        return [self._view(tower, self._interiors[tower]) for tower in self._tower_ids]

    def _routes_to(
        self, regions: Sequence[Region], targets: dict[int, NDArray[Any]]
    ) -> Iterator[_Route]:
        """The routes that give tower i `regions[i]`. `targets` has the arrays that receive them in
        this process."""
        here = set(self._tower_ids)
        for sender, interior in enumerate(self._interiors):
            for to in range(len(regions)) if sender in here else targets:
                if common := intersection(interior, regions[to]):
                    target = cells(targets[to], regions[to], common) if to in targets else None
                    yield target, self._view(sender, common), to if target is None else sender

    def _routes_to_all(self, region: Region, target: NDArray[Any]) -> Iterator[_Route]:
        """The routes that copy a region to every rank's `target`."""
        for sender, interior in enumerate(self._interiors):
            if common := intersection(interior, region):
                source = self._view(sender, common)
                yield cells(target, region, common), source, sender
                if source is not None and self._strategy._group.spans_processes:
                    yield None, source, sender

    def _fill_halos(self, boundaries: tuple[Any, ...]) -> None:
        zero = Constant.zero(self._dtype)
        filled = [{"low": low or zero, "high": high or zero} for low, high in boundaries]
        options = self.halo, self.axis, self.num_splits, filled
        fill_outside_towers(self._strategy._group, self._blocks, *options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError("its blocks are held by the towers; use .gather() for the whole array")

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedArray:
        """The copy is on the same strategy."""
        blocks = copy.deepcopy(list(self._blocks), memo)
        return _sharded(
            self._strategy, self._geometry, self._interiors, self._dtype, blocks, self._unit
        )

    def __repr__(self) -> str:
        devices = dict(zip(self._tower_ids, (each.name for each in self._devices), strict=True))
        return f"ShardedArray({self._geometry}, dtype={self._dtype}, devices={devices})"


def shard(
    strategy: Strategy, x: Any, axis: Any, num_splits: Any, halo: Any, boundary: Any
) -> ShardedArray:
    group, call = strategy._group, f"shard(...){OUTSIDE}"
    with group.guard(call):
        source = Storage(x, "x")
        new, boundaries = _allocate(
            strategy, source.shape, source.dtype, source.unit, axis, num_splits, halo, boundary
        )
        new._compare(f", {boundary_text(boundaries)}")
        for view, region in zip(new._interior_views(), new.slices, strict=True):
            source.read_into(view, region)
        new._fill_halos(boundaries)  # Its agreement also tells the other ranks of a failed read.
    return new


def _sharded(
    strategy: Strategy,
    geometry: Geometry,
    interiors: list[Region],
    dtype: np.dtype[Any],
    blocks: list[NDArray[Any]],
    unit: Unit | None,
) -> ShardedArray:
    group = strategy._group
    sizes = tuple(math.prod(shape_of(interiors[tower])) for tower in group.tower_ids)
    origin = (UNKNOWN if group.spans_processes else Origin())._replace(lengths=frozenset([sizes]))
    self = ShardedArray._of(blocks, group.devices, group.tower_ids, origin)
    self._strategy, self._geometry, self._interiors = strategy, geometry, interiors
    self._dtype = dtype
    self._hold(blocks, unit)
    return self


def _allocate(
    strategy: Strategy,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    unit: Unit | None,
    axis: Any,
    num_splits: Any,
    halo: Any,
    boundary: Any,
) -> tuple[ShardedArray, tuple[Any, ...]]:
    """Check a user's grid, and return its uninitialised blocks and each axis's boundary."""
    group, axes = strategy._group, parse_axes(axis, len(shape), "x")
    widths, boundaries = parse_widths(halo, axes, "halo"), parse_boundaries(boundary, axes, dtype)

    def lengths(k: int, count: int) -> list[int]:
        return [shape_of(part)[0] for part in block_slices((shape[axes[k]],), (0,), (count,))]

    def is_cramped(k: int, count: int) -> bool:
        return lack_of_room(lengths(k, count), widths[k], boundaries[k]) is not None

    if num_splits is None and len(axes) > 1:
        num_splits = least_surface(shape, axes, group.size, is_cramped)
    geometry = Geometry(shape, axes, parse_splits(num_splits, axes, group.size), widths)
    for k, count in enumerate(geometry.num_splits):
        if widths[k]:
            check_room(lengths(k, count), widths[k], boundaries[k], axes[k], "halo")
    interiors = geometry.interiors()
    shapes = [shape_of(geometry.with_halo(interiors[tower])) for tower in group.tower_ids]
    check_fits_in_memory(sum(map(math.prod, shapes)) * dtype.itemsize, "this process's blocks")
    if max(map(max, shapes)) > sys.maxsize // 2:
        raise InvalidArgumentError(f"halo={widths} is too large")
    blocks = list(map(empty, shapes, [dtype] * len(shapes), group.placements))
    return _sharded(strategy, geometry, interiors, dtype, blocks, unit), boundaries


def _common_dtype_and_unit(
    blocks: list[tuple[tuple[int, ...], np.dtype[Any], Unit | None]],
) -> tuple[np.dtype[Any], Unit | None]:
    """The dtype and unit of the whole, from each block's shape, dtype and unit. Empty blocks do not
    count."""
    filled = [tower for tower, (shape, *_) in enumerate(blocks) if 0 not in shape] or [0]
    common = blocks[filled[0]][1]
    for tower in filled:
        dtype = blocks[tower][1]
        if native(dtype) != native(common):
            if (wider := widest([native(common), native(dtype)])) is None:
                raise ValuesMismatch(
                    f"tower {tower}: expected dtype {common}, like tower {filled[0]}'s, got {dtype}"
                )
            common = wider
    units: list[Meaning | None] = [Meaning(unit=blocks[tower][2]) for tower in filled]
    return common, compare(units, lambda number: f"tower {filled[number]}")


def _converted(block: NDArray[Any], shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    if not block.size:
        return empty(shape, dtype)
    return block if native(block.dtype) == native(dtype) else widened(block, dtype, "a block")
