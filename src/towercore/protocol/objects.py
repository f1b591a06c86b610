"""Cuts, joins and copies the leaves that are not dense arrays.

They are columns, sparse leaves, and values that every tower has whole. Between processes they
travel as pickles, and in a layout a sparse placeholder stands for each.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from towercore import _checks
from towercore._kernels.arrays import (
    IndexedSlices,
    Structure,
    as_array,
    copy,
    is_ambiguous,
    join_arrays,
    map_leaves,
)
from towercore._kernels.runtime import Placement
from towercore.errors import InvalidArgumentError
from towercore.foreign.meaning import unit_in
from towercore.foreign.units import attached
from towercore.protocol import sparse_shards as sparse
from towercore.protocol.equality import are_equal
from towercore.protocol.mismatch import ValuesMismatch

ITEM = np.dtype("V1")  # the dtype of a column's placeholder


def placeholder(shape: tuple[int, ...], dtype: np.dtype[Any]) -> IndexedSlices:
    """A sparse leaf with no rows, which stands for an object in a layout."""
    return IndexedSlices._of(None, np.empty(0, dtype), shape)


# A column's length is left out of its layout, so that the layout stays the same.
COLUMN, EMPTY_COLUMN = placeholder((1,), ITEM), placeholder((0,), ITEM)


def placeholder_of(
    value: Any, is_joined: bool, structure: Structure, leaf: int
) -> IndexedSlices | None:
    """The placeholder for a leaf of a join, or None if a layout can describe the leaf itself."""
    if not is_joined:
        return COLUMN
    if isinstance(value, bytes | list):
        refuse_uncuttable(value, structure.name("tree", leaf))
        return COLUMN if value else EMPTY_COLUMN
    if sparse.is_sparse(value) and not isinstance(value, IndexedSlices):
        return placeholder(value.shape, value.dtype)
    return None


def refuse_uncuttable(leaf: Any, name: str) -> None:
    if isinstance(leaf, bytes):
        raise InvalidArgumentError(
            f"{name}: expected an array, got bytes, which are one item; put items in a list, "
            "or use np.frombuffer"
        )
    if is_ambiguous(leaf):
        raise InvalidArgumentError(
            f"{name}: a list of lists that holds no array may be one of samples or one of columns; "
            "use a tuple for columns, and for samples np.array, or all_gather_object to join them"
        )


def is_array(leaf: Any) -> bool:
    protocols = "__array__", "__array_interface__", "__dlpack__"
    return any(hasattr(leaf, each) for each in protocols) and not isinstance(
        leaf, np.generic | type
    )


@functools.lru_cache(64)  # A loop cuts the same length again and again.
def spans_of(length: int, num_shards: int, first: int, count: int) -> tuple[slice, ...]:
    """The slices of `count` out of `num_shards` balanced shards, from number `first` on."""
    size, extra = divmod(length, num_shards)
    bounds = [shard * size + min(shard, extra) for shard in range(first, first + count + 1)]
    return tuple(map(slice, bounds, bounds[1:]))


def pieces_of(leaf: Any, axis: int, spans: Sequence[slice]) -> list[Any]:
    if isinstance(leaf, np.ndarray):
        before = (slice(None),) * axis
        return [leaf[(*before, span)] for span in spans]
    if isinstance(leaf, list):
        return [leaf[span] for span in spans]
    return sparse.cut_sparse(leaf, axis, spans)


def cut(value: Any, axes: Any, count: int, structure: Structure, leaf: int) -> list[Any]:
    """A balanced piece for each of `count` towers. `axes` is an integer, or has each leaf's."""
    axis, name = axes if type(axes) is int else axes[leaf], structure.name("tree", leaf)
    if axis is None:
        return [value] * count
    if not (isinstance(value, list) or sparse.is_sparse(value)):
        value = as_array(value, name)
    shape = (len(value),) if isinstance(value, list) else sparse.shape_of(value)
    axis = _checks.axis(axis, len(shape), name)
    return pieces_of(value, axis, spans_of(shape[axis], count, 0, count))


def take_rows(leaf: Any, selections: Sequence[Any]) -> list[Any]:
    """For each array of row numbers, those rows of a column or of a SciPy matrix."""
    if isinstance(leaf, list):
        return [[leaf[row] for row in rows.tolist()] for rows in selections]
    return sparse.take_rows(leaf, selections)


def copy_object(leaf: Any, placement: Placement | None) -> Any:
    """A copy of a NumPy array, a column or a sparse leaf. Anything else is shared."""
    if type(leaf) is np.ndarray and not leaf.dtype.hasobject:
        return copy(leaf, placement)
    if isinstance(leaf, list):
        return map_leaves(lambda item: item, leaf) if is_ambiguous(leaf) else list(leaf)
    return sparse.copy_sparse(leaf, placement) if sparse.is_sparse(leaf) else leaf


def join(parts: Sequence[Any], axis: int | None, noun: str, structure: Structure, leaf: int) -> Any:
    """Join all towers' parts of one leaf. Sparse parts stay sparse if all are of the same kind."""
    name = noun + " {}" + structure.name("", leaf).replace("{", "{{").replace("}", "}}")
    if axis is None:
        return _one_of(parts, name)
    if any(isinstance(part, list) for part in parts):
        for number, part in enumerate(parts):
            if not isinstance(part, list):
                got = type(part).__name__
                raise ValuesMismatch(
                    f"{name.format(number)}: expected a list, like others, got a {got}"
                )
        if any(parts):
            _checks.axis(axis, 1, name.format(0))
        return list(itertools.chain.from_iterable(parts))
    if len({isinstance(part, IndexedSlices) for part in parts}) > 1:
        return join_arrays(list(map(sparse.to_dense, parts)), axis, None, None, None, name)
    ndim = len(sparse.shape_of(parts[0]))
    return sparse.join_sparse(list(parts), _checks.axis(axis, ndim, name.format(0)), name)


def _one_of(parts: Sequence[Any], name: str) -> Any:
    """One copy of a leaf that must be equal on all towers. Any array becomes a NumPy array."""
    first = parts[0]
    for number, part in enumerate(parts):
        is_column = isinstance(part, list) and isinstance(first, list)
        names = name.format(0), name.format(number)
        if not ((is_column and part == first) or are_equal(first, part, *names)):
            raise ValuesMismatch(
                f"{names[1]} differs from {names[0]}, but its axis is None; "
                "give an axis along which to join them"
            )
    try:
        return attached(copy(as_array(first, name)), unit_in(first)) if is_array(first) else first
    except InvalidArgumentError:  # What cannot be converted, such as a frame of strings, is shared.
        return first
