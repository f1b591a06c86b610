"""Cuts trees into shards, joins them, and copies them to devices."""

import itertools
from typing import Any

import numpy as np

from towercore import _checks
from towercore._kernels.arrays.convert import as_array
from towercore._kernels.arrays.sparse import IndexedSlices
from towercore._kernels.arrays.trees import Structure, flatten
from towercore._kernels.ops.copy import copy
from towercore._kernels.ops.partition import partition, unpartition
from towercore._kernels.runtime.threads import Placement
from towercore.distribute._mismatch import ValuesMismatch
from towercore.errors import InvalidArgumentError


def _axes(axis: Any, structure: Structure) -> list[Any]:
    if not isinstance(axis, tuple | list | dict):
        return [_checks.integer(axis, "axis")] * structure.num_leaves
    return structure.flatten(axis, "axis", lenient=True)


def split(
    tree: Any,
    axis: Any,
    num_shards: int,
    first: int,
    placements: list[Placement | None],
    same_length: bool = True,
) -> list[Any]:
    """Balanced shards from number `first` on, one for each placement."""
    leaves, structure = flatten(tree)
    columns: list[list[Any]] = []
    model: tuple[str, int] | None = None
    for index, (leaf, along) in enumerate(zip(leaves, _axes(axis, structure), strict=True)):
        if leaf is None:
            columns.append([None] * num_shards)
            continue
        name = structure.name("tree", index)
        array = _outline(leaf) if isinstance(leaf, IndexedSlices) else as_array(leaf, name)
        try:
            parts = partition(array, num_shards, along, "balanced", False, None, None)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{name}: {error}") from None
        columns.append(_cut(leaf, along, parts) if isinstance(leaf, IndexedSlices) else parts)
        model = model or (name, array.shape[along])
        if same_length and array.shape[along] != model[1]:
            raise InvalidArgumentError(
                f"{name}: expected length {model[1]} along its axis, like {model[0]}, "
                f"got {array.shape[along]}"
            )
    return [
        structure.rebuild([_copy_leaf(column[shard], placement) for column in columns])
        for shard, placement in enumerate(placements, first)
    ]


def join(trees: list[Any], axis: Any, label: str = "tower") -> Any:
    """The inverse of `split`, for the trees of all towers."""
    leaves, structure = flatten(trees[0])
    rows = [leaves] + [
        structure.flatten(tree, f"{label} {tower}", ValuesMismatch)
        for tower, tree in enumerate(trees[1:], 1)
    ]
    joined: list[Any] = []
    for index, along in enumerate(_axes(axis, structure)):
        parts = [row[index] for row in rows]
        if all(part is None for part in parts):
            joined.append(None)
            continue
        path = structure.name("", index).replace("{", "{{").replace("}", "}}")
        joined.append(_join_leaf(parts, along, label + " {}" + path))
    return structure.rebuild(joined)


def _join_leaf(parts: list[Any], axis: Any, name: str) -> Any:
    """Sparse if all parts are. `name` has a field for a part's number."""
    if all(isinstance(part, IndexedSlices) for part in parts):
        return _join_sparse(parts, axis, name)
    parts = [part.to_dense() if isinstance(part, IndexedSlices) else part for part in parts]
    try:
        return unpartition(parts, axis, None, None, None, None, name)
    except InvalidArgumentError as error:
        message = str(error)
    unpartition(parts[:1], axis, None, None, None, None, name)  # raises if one alone is at fault
    raise ValuesMismatch(message)


def _outline(leaf: IndexedSlices) -> Any:
    """An array of the dense shape, which takes no memory."""
    return np.broadcast_to(np.zeros((), leaf.values.dtype), leaf.dense_shape)


def _cut(leaf: IndexedSlices, axis: int, outlines: list[Any]) -> list[IndexedSlices]:
    leaf._check()
    axis %= len(leaf.dense_shape)
    bounds = itertools.accumulate((outline.shape[axis] for outline in outlines), initial=0)
    rows, parts = leaf.indices.astype(np.int64), []
    for (start, end), outline in zip(itertools.pairwise(bounds), outlines, strict=True):
        if axis == 0:
            own = (start <= rows) & (rows < end)
            parts.append(IndexedSlices._of(rows[own] - start, leaf.values[own], outline.shape))
        else:
            values = leaf.values[(*[slice(None)] * axis, slice(start, end))]
            parts.append(IndexedSlices._of(rows, values, outline.shape))
    return parts


def _join_sparse(parts: list[IndexedSlices], axis: Any, name: str) -> IndexedSlices:
    shape, axis = list(parts[0].dense_shape), _checks.integer(axis, "axis")
    if not -len(shape) <= axis < len(shape):
        raise InvalidArgumentError(
            f"{name.format(0)}: axis {axis} is out of range for {len(shape)} dimensions"
        )
    axis %= len(shape)
    for number, part in enumerate(parts):
        part._check()
        expected = (*shape[:axis], *part.dense_shape[axis : axis + 1], *shape[axis + 1 :])
        if len(part.dense_shape) != len(shape) or part.dense_shape != expected:
            raise ValuesMismatch(
                f"{name.format(number)}: expected shape {tuple(shape)} but for axis {axis}, "
                f"got {part.dense_shape}"
            )
    bounds = list(itertools.accumulate((part.dense_shape[axis] for part in parts), initial=0))
    shape[axis] = bounds[-1]
    rows, blocks = [], []
    for (start, end), part in zip(itertools.pairwise(bounds), parts, strict=True):
        rows.append(part.indices.astype(np.int64) + (0 if axis else start))
        block = part.values
        if axis:  # a row that is listed twice adds up, so each part brings zeros for the others
            block = np.zeros((len(block), *shape[1:]), block.dtype)
            block[(*[slice(None)] * axis, slice(start, end))] = part.values
        blocks.append(block)
    return IndexedSlices._of(np.concatenate(rows), _join_leaf(blocks, 0, name), tuple(shape))


def replicate(tree: Any, placements: list[Placement | None]) -> list[Any]:
    """A copy of the tree for each placement."""
    leaves, structure = flatten(tree)
    for index, leaf in enumerate(leaves):
        if leaf is not None and not isinstance(leaf, IndexedSlices):
            leaves[index] = as_array(leaf, structure.name("tree", index))
    return [
        structure.rebuild([_copy_leaf(leaf, placement) for leaf in leaves])
        for placement in placements
    ]


def _copy_leaf(leaf: Any, placement: Placement | None) -> Any:
    if isinstance(leaf, IndexedSlices):
        indices, values = copy(leaf.indices, placement), copy(leaf.values, placement)
        return IndexedSlices._of(indices, values, leaf.dense_shape)
    return None if leaf is None else copy(leaf, placement)
