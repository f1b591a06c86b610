"""Cuts trees into shards, and joins them."""

import datetime
import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from numbers import Number
from types import NoneType
from typing import Any

import numpy as np

from towercore import _checks
from towercore._kernels.arrays.convert import as_array
from towercore._kernels.arrays.meaning import unit_in
from towercore._kernels.arrays.sparse import IndexedSlices
from towercore._kernels.arrays.trees import Structure, flatten, is_record, map_leaves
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

_COLUMN_ITEMS = (
    Number,
    np.generic,
    str,
    bytes,
    bytearray,
    os.PathLike,
    datetime.date,
    datetime.timedelta,
)
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__dlpack__")


def _is_column(node: Any) -> bool:
    """Whether it is a list of items, some of which may be None."""
    if not (isinstance(node, list) and node and isinstance(node[0], (*_COLUMN_ITEMS, NoneType))):
        return False
    kinds = set(map(type, node)) - {NoneType}
    return bool(kinds) and all(issubclass(kind, _COLUMN_ITEMS) for kind in kinds)


def _is_ambiguous(node: Any) -> bool:
    """Whether it is a list that holds lists and no array, which may be samples or columns."""
    if not isinstance(node, list) or not node or _is_array(node[0]) or _is_column(node):
        return False
    leaves = flatten(node, False, lambda inner: inner is not node and _is_list_of_items(inner))[0]
    kinds = set(map(type, leaves))
    is_plain = all(issubclass(kind, (*_COLUMN_ITEMS, NoneType, list)) for kind in kinds)
    return is_plain and any(issubclass(kind, list) for kind in kinds)


def _is_list_of_items(node: Any) -> bool:
    return isinstance(node, list) and (not node or _is_column(node))


def is_batch_leaf(container: Any) -> bool:
    """Whether a container is one leaf of a batch: a list of rows, or SciPy's DOK, a dict."""
    if isinstance(container, dict):
        return is_sparse(container)
    return _is_column(container) or _is_ambiguous(container)


def is_shard_leaf(container: Any) -> bool:
    """Like `is_batch_leaf`, for a shard, whose piece of a column may be empty or all None."""
    is_blank = isinstance(container, list) and all(item is None for item in container)
    return is_blank or is_batch_leaf(container)


def _is_filled_leaf(container: Any) -> bool:
    return is_shard_leaf(container) and not (isinstance(container, list) and not container)


def _refuse_uncuttable(leaf: Any, name: str) -> None:
    if isinstance(leaf, bytes):
        raise InvalidArgumentError(
            f"{name}: expected an array, got bytes, which are one item; put items in a list, "
            "or use np.frombuffer"
        )
    if _is_ambiguous(leaf):
        raise InvalidArgumentError(
            f"{name}: a list of lists that holds no array may be one of samples or one of columns; "
            "use a tuple for columns, and for samples np.array, or all_gather_object to join them"
        )


def axes_of(axis: Any, structure: Structure) -> list[Any]:
    """The entry of `axis` for each leaf."""
    if type(axis) is int:
        return [axis] * structure.num_leaves
    if axis is None or isinstance(axis, tuple | list | Mapping) or is_record(axis):
        return structure.spread(axis, "axis")
    return [_checks.integer(axis, "axis")] * structure.num_leaves


class Batch:
    """A tree that is ready to be cut. An axis is not negative, or is None for a leaf kept whole."""

    __slots__ = ("axes", "leaves", "shapes", "structure", "units")

    def __init__(self, tree: Any, axis: Any, same_length: bool = True) -> None:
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
        return [self._tree_of(list(map(next, columns))) for _ in placements]

    def _tree_of(self, leaves: list[Any]) -> Any:
        for index, unit in self.units.items():
            leaves[index] = unit.attach(leaves[index])
        return self.structure.rebuild(leaves)

    def lengths(self, num_shards: int, first: int, count: int) -> tuple[int, ...]:
        """Those of `count` shards from number `first` on, or none if no leaf is cut."""
        for shape, axis in zip(self.shapes, self.axes, strict=True):
            if axis is not None:
                spans = _spans(shape[axis], num_shards, first, count)
                return tuple([span.stop - span.start for span in spans])
        return ()

    def without_rows(self) -> Any:
        """The tree with nothing left along its axes."""
        return self._tree_of(
            [
                leaf if axis is None else _cut(leaf, axis, [slice(0, 0)])[0]
                for leaf, axis in zip(self.leaves, self.axes, strict=True)
            ]
        )


def _read(leaf: Any, name: str, is_whole: bool) -> tuple[Any, tuple[int, ...] | None]:
    """A leaf in the form that is cut, and its shape. One that stays whole need not be an array."""
    if type(leaf) is not np.ndarray:
        if not is_whole:
            _refuse_uncuttable(leaf, name)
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
        return map_leaves(lambda item: item, leaf) if _is_ambiguous(leaf) else list(leaf)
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
    found = [flatten(tree, False, _is_filled_leaf) for tree in trees]
    has_columns = any(isinstance(leaf, list) for leaves, _ in found for leaf in leaves)
    # An empty list is a container, unless it stands where another tower has a leaf.
    if has_columns or len({len(leaves) for leaves, _ in found}) > 1:
        found = [flatten(tree, False, is_shard_leaf) for tree in trees]
    boxed = [structure.rebuild(list(map(_Boxed, leaves))) for leaves, structure in found]
    structure = flatten(boxed[0])[1]
    rows = [
        structure.flatten(tree, f"{label} {tower}", ValuesMismatch)
        for tower, tree in enumerate(boxed)
    ]
    return [[box.leaf for box in row] for row in rows], structure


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
    return split(parts[0], None, 1, 0, [None])[0]


def _join_leaf(parts: list[Any], axis: Any, name: str) -> Any:
    """Sparse if all parts are. `name` has a field for a part's number."""
    parts = _with_empty_parts_shaped(parts, _checks.integer(axis, "axis"))
    if set(map(type, parts)) != {np.ndarray}:
        for number, part in enumerate(parts):
            _refuse_uncuttable(part, name.format(number))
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


def _with_empty_parts_shaped(parts: list[Any], axis: Any) -> list[Any]:
    """A tower with no rows may not know the shape of a row, and give ``[]`` or ``np.array([])``."""
    is_blank = [
        (isinstance(part, list) and not part) or getattr(part, "shape", None) == (0,)
        for part in parts
    ]
    model = next((part for part, blank in zip(parts, is_blank, strict=True) if not blank), None)
    if isinstance(model, list):
        return [[] if blank else part for part, blank in zip(parts, is_blank, strict=True)]
    shape = list(getattr(model, "shape", ()))
    if not any(is_blank) or is_sparse(model) or not -len(shape) <= axis < len(shape):
        return parts
    shape[axis] = 0
    return [np.empty(shape) if blank else part for part, blank in zip(parts, is_blank, strict=True)]


def _join_columns(parts: list[Any], axis: Any, name: str) -> list[Any]:
    for number, part in enumerate(parts):
        if not isinstance(part, list):
            got = "None" if part is None else f"a {type(part).__name__}"
            raise ValuesMismatch(f"{name.format(number)}: expected a list, like others, got {got}")
    _checks.axis(axis, 1, name.format(0))
    return list(itertools.chain.from_iterable(parts))
