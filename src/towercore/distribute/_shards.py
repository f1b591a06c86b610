"""Cuts a batch into shards, for `strategy.distribute`."""

from typing import Any

import numpy as np

from towercore import _checks
from towercore._kernels.arrays import Structure, as_array, flatten, is_batch_leaf
from towercore._kernels.runtime import Placement
from towercore.errors import InvalidArgumentError
from towercore.foreign.meaning import unit_in
from towercore.protocol.objects import (
    copy_object,
    is_array,
    pieces_of,
    refuse_uncuttable,
    spans_of,
)
from towercore.protocol.sparse_shards import is_sparse, shape_of


def axes_of(axis: Any, structure: Structure) -> list[Any]:
    """The entry of `axis` for each leaf."""
    return [axis] * structure.num_leaves if type(axis) is int else structure.spread(axis, "axis")


class Batch:
    """A tree that has been checked, and is ready to be cut.

    Each leaf's entry in `axes` is from 0 up, or is None if every shard gets the whole leaf.
    """

    __slots__ = ("axes", "leaves", "shapes", "structure", "units")

    def __init__(self, tree: Any, axis: Any) -> None:
        self.leaves, self.structure = flatten(tree, False, is_batch_leaf)
        self.axes = axes_of(axis, self.structure)
        self.shapes: list[Any] = []
        self.units: dict[int, Any] = {}
        model: tuple[str, int] | None = None
        for index, along in enumerate(self.axes):
            name = self.structure.name("tree", index)
            leaf = self.leaves[index]
            self.leaves[index], shape = _read(leaf, name, along is None)
            if self.leaves[index] is not leaf and (unit := unit_in(leaf)) is not None:
                self.units[index] = unit
            self.shapes.append(shape)
            if shape is None or along is None:
                self.axes[index] = None
                continue
            self.axes[index] = along = _checks.axis(along, len(shape), name)
            model = model or (name, shape[along])
            if shape[along] != model[1]:
                raise InvalidArgumentError(
                    f"{name}: expected length {model[1]} along its axis, like {model[0]}, "
                    f"got {shape[along]}"
                )

    def shards(
        self, num_shards: int, first: int, placements: list[Placement | None], copies: bool = True
    ) -> list[Any]:
        """Of `num_shards` balanced shards, one for each placement, from number `first` on."""
        count, columns = len(placements), []
        for index, axis in enumerate(self.axes):
            leaf = self.leaves[index]
            if axis is None:
                pieces = [leaf] * count
            else:
                spans = spans_of(self.shapes[index][axis], num_shards, first, count)
                pieces = pieces_of(leaf, axis, spans)
            columns.append(map(copy_object, pieces, placements) if copies else iter(pieces))
        return [self._tree_of(list(map(next, columns))) for _ in placements]

    def _tree_of(self, leaves: list[Any]) -> Any:
        for index, unit in self.units.items():
            leaves[index] = unit.attach(leaves[index])
        return self.structure.rebuild(leaves)

    def lengths(self, num_shards: int, first: int, count: int) -> tuple[int, ...]:
        """The lengths of `count` shards from number `first` on. It is empty if no leaf is cut."""
        for shape, axis in zip(self.shapes, self.axes, strict=True):
            if axis is not None:
                spans = spans_of(shape[axis], num_shards, first, count)
                return tuple([span.stop - span.start for span in spans])
        return ()

    def without_rows(self) -> Any:
        """The tree with a length of 0 along each axis that is cut."""
        return self._tree_of(
            [
                leaf if axis is None else pieces_of(leaf, axis, [slice(0, 0)])[0]
                for leaf, axis in zip(self.leaves, self.axes, strict=True)
            ]
        )


def _read(leaf: Any, name: str, is_whole: bool) -> tuple[Any, tuple[int, ...] | None]:
    """A leaf in a form that can be cut, and its shape. A leaf that stays whole may have none."""
    if type(leaf) is not np.ndarray:
        if not is_whole:
            refuse_uncuttable(leaf, name)
        if isinstance(leaf, list):
            return leaf, (len(leaf),)
        if is_sparse(leaf):
            return leaf, shape_of(leaf)
        if leaf is None or (is_whole and not is_array(leaf)):
            return leaf, None
    try:
        array = as_array(leaf, name)
    except InvalidArgumentError:
        if is_whole:  # What cannot be converted, such as a frame of strings, is shared as it is.
            return leaf, None
        raise
    return array, array.shape
