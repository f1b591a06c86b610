"""Cuts trees into shards, and joins them."""

import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from towercore import _checks
from towercore._kernels.arrays.convert import as_array
from towercore._kernels.arrays.sparse import IndexedSlices
from towercore._kernels.arrays.trees import Structure, flatten, is_record
from towercore._kernels.ops.copy import copy
from towercore._kernels.ops.partition import join_arrays
from towercore._kernels.runtime.threads import Placement
from towercore.distribute._equality import are_equal
from towercore.distribute._mismatch import ValuesMismatch
from towercore.distribute._sparse_shards import (
    copy_sparse,
    cut_sparse,
    is_sparse,
    join_sparse,
    shape_of,
    to_dense,
)
from towercore.errors import InvalidArgumentError

_COLUMN_ITEMS = (Number, np.bool_, str, os.PathLike)
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__dlpack__")


def _is_column(node: Any) -> bool:
    if not (isinstance(node, list) and node and isinstance(node[0], _COLUMN_ITEMS)):
        return False
    return all(issubclass(kind, _COLUMN_ITEMS) for kind in set(map(type, node)))


def is_batch_leaf(container: Any) -> bool:
    """Whether a container is one leaf of a batch: a column, or SciPy's DOK, which is a dict."""
    return is_sparse(container) if isinstance(container, dict) else _is_column(container)


def is_shard_leaf(container: Any) -> bool:
    """Like `is_batch_leaf`, for a shard, whose piece of a column may be an empty list."""
    return (isinstance(container, list) and not container) or is_batch_leaf(container)


def axes_of(axis: Any, structure: Structure) -> list[Any]:
    """The entry of `axis` for each leaf."""
    if type(axis) is int:
        return [axis] * structure.num_leaves
    if axis is None or isinstance(axis, tuple | list | Mapping) or is_record(axis):
        return structure.spread(axis, "axis")
    return [_checks.integer(axis, "axis")] * structure.num_leaves


class Batch:
    """A tree that is ready to be cut. An axis is not negative, or is None for a leaf kept whole."""

    __slots__ = ("axes", "leaves", "shapes", "structure")

    def __init__(self, tree: Any, axis: Any, same_length: bool = True) -> None:
        self.leaves, self.structure = flatten(tree, False, is_batch_leaf)
        self.axes = axes_of(axis, self.structure)
        self.shapes: list[Any] = []
        model: tuple[str, int] | None = None
        for index, along in enumerate(self.axes):
            name = self.structure.name("tree", index)
            self.leaves[index], shape = _read(self.leaves[index], name, along is None)
            self.shapes.append(shape)
            if shape is None or along is None:
                self.axes[index] = None
                continue
            self.axes[index] = along = _checks.axis(along, len(shape), name)
            model = model or (name, shape[along])
            if same_length and shape[along] != model[1]:
                raise InvalidArgumentError(
                    f"{name}: expected length {model[1]} along its axis, like {model[0]}, "
                    f"got {shape[along]}"
                )

    def shards(
        self, num_shards: int, first: int, placements: list[Placement | None], copies: bool = True
    ) -> list[Any]:
        """Balanced shards from number `first` on, one for each placement."""
        count, columns = len(placements), []
        for index, axis in enumerate(self.axes):
            leaf = self.leaves[index]
            if axis is None:
                pieces = [leaf] * count
            else:
                spans = _spans(self.shapes[index][axis], num_shards, first, count)
                pieces = _cut(leaf, axis, spans)
            columns.append(map(copy_batch_leaf, pieces, placements) if copies else iter(pieces))
        return [self.structure.rebuild(list(map(next, columns))) for _ in placements]

    def without_rows(self) -> Any:
        """The tree with nothing left along its axes."""
        return self.structure.rebuild(
            [
                leaf if axis is None else _cut(leaf, axis, [slice(0, 0)])[0]
                for leaf, axis in zip(self.leaves, self.axes, strict=True)
            ]
        )


def _read(leaf: Any, name: str, is_whole: bool) -> tuple[Any, tuple[int, ...] | None]:
    """A leaf in the form that is cut, and its shape. One that stays whole need not be an array."""
    if type(leaf) is not np.ndarray:
        if isinstance(leaf, list):
            return leaf, (len(leaf),)
        if is_sparse(leaf):
            return leaf, shape_of(leaf)
        if leaf is None or (is_whole and not _is_array(leaf)):
            return leaf, None
    try:
        array = as_array(leaf, name)
    except InvalidArgumentError:
        if is_whole:  # such as a frame of strings, which is shared as it is
            return leaf, None
        raise
    return array, array.shape


def _is_array(leaf: Any) -> bool:
    has_protocol = any(hasattr(leaf, protocol) for protocol in _ARRAY_PROTOCOLS)
    return has_protocol and not isinstance(leaf, np.generic | type)


@functools.lru_cache(64)  # a loop cuts one length again and again
def _spans(length: int, num_shards: int, first: int, count: int) -> tuple[slice, ...]:
    size, extra = divmod(length, num_shards)
    bounds = [shard * size + min(shard, extra) for shard in range(first, first + count + 1)]
    return tuple(map(slice, bounds, bounds[1:]))


def _cut(leaf: Any, axis: int, spans: Sequence[slice]) -> list[Any]:
    if isinstance(leaf, np.ndarray):
        before = (slice(None),) * axis
        return [leaf[(*before, span)] for span in spans]
    if isinstance(leaf, list):
        return [leaf[span] for span in spans]
    return cut_sparse(leaf, axis, spans)


def copy_batch_leaf(leaf: Any, placement: Placement | None) -> Any:
    """A copy of a NumPy array, a column or a sparse leaf. Anything else is shared."""
    if type(leaf) is np.ndarray and not leaf.dtype.hasobject:
        return copy(leaf, placement)
    if isinstance(leaf, list):
        return list(leaf)
    return copy_sparse(leaf, placement) if is_sparse(leaf) else leaf


def split(
    tree: Any,
    axis: Any,
    num_shards: int,
    first: int,
    placements: list[Placement | None],
    same_length: bool = True,
) -> list[Any]:
    """Copies of balanced shards from number `first` on, one for each placement."""
    return Batch(tree, axis, same_length).shards(num_shards, first, placements)


class _Boxed:
    """Hides a container that is one leaf from a `Structure`, which would open it."""

    def __init__(self, leaf: Any) -> None:
        self.leaf = leaf


def _rows_of(trees: list[Any], label: str) -> tuple[list[list[Any]], Structure]:
    """The leaves of each tree, and the structure that all must have."""
    leaves, structure = flatten(trees[0], False, is_shard_leaf)
    has_boxes = any(issubclass(kind, (list, dict)) for kind in set(map(type, leaves)))
    if has_boxes:
        found = (leaf for tree in trees for leaf in flatten(tree, False, is_batch_leaf)[0])
        has_columns = any(isinstance(leaf, list) for leaf in found)
        boxed = []
        for tree in trees:
            own, shape = flatten(tree, False, is_shard_leaf if has_columns else is_batch_leaf)
            boxed.append(shape.rebuild(list(map(_Boxed, own))))
        trees = boxed
        leaves, structure = flatten(trees[0])
    rows = [leaves] + [
        structure.flatten(tree, f"{label} {tower}", ValuesMismatch)
        for tower, tree in enumerate(trees[1:], 1)
    ]
    return [[box.leaf for box in row] for row in rows] if has_boxes else rows, structure


def join(trees: list[Any], axis: Any, label: str = "tower") -> Any:
    """The inverse of `split`, for the trees of all towers."""
    rows, structure = _rows_of(trees, label)
    joined: list[Any] = []
    for index, along in enumerate(axes_of(axis, structure)):
        parts = [row[index] for row in rows]
        if all(part is None for part in parts):
            joined.append(None)
            continue
        name = label + " {}" + structure.name("", index).replace("{", "{{").replace("}", "}}")
        joined.append(_one_of(parts, name) if along is None else _join_leaf(parts, along, name))
    return structure.rebuild(joined)


def _one_of(parts: list[Any], name: str) -> Any:
    """The leaf that every tower has whole."""
    for number, part in enumerate(parts):
        is_column = isinstance(part, list) and isinstance(parts[0], list)
        names = name.format(0), name.format(number)
        if not ((is_column and part == parts[0]) or are_equal(parts[0], part, *names)):
            raise ValuesMismatch(
                f"{names[1]} differs from {names[0]}, but its axis is None; "
                "give an axis along which to join them"
            )
    return copy_batch_leaf(_read(parts[0], name.format(0), True)[0], None)


def _join_leaf(parts: list[Any], axis: Any, name: str) -> Any:
    """Sparse if all parts are. `name` has a field for a part's number."""
    if set(map(type, parts)) != {np.ndarray}:
        if any(isinstance(part, list) for part in parts):
            return _join_columns(parts, axis, name)
        kinds = {(is_sparse(part), isinstance(part, IndexedSlices)) for part in parts}
        if len(kinds) == 1 and is_sparse(parts[0]):
            ndim = len(shape_of(parts[0]))
            return join_sparse(parts, _checks.axis(axis, ndim, name.format(0)), name)
        parts = [to_dense(part) if is_sparse(part) else part for part in parts]
    try:
        return join_arrays(list(parts), axis, None, None, None, None, name)
    except InvalidArgumentError as error:
        message = str(error)
    join_arrays(parts[:1], axis, None, None, None, None, name)  # raises if one alone is at fault
    raise ValuesMismatch(message)


def _join_columns(parts: list[Any], axis: Any, name: str) -> list[Any]:
    for number, part in enumerate(parts):
        if not isinstance(part, list):
            got = "None" if part is None else f"a {type(part).__name__}"
            raise ValuesMismatch(f"{name.format(number)}: expected a list, like others, got {got}")
    _checks.axis(axis, 1, name.format(0))
    return list(itertools.chain.from_iterable(parts))
