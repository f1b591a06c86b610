"""Cuts and joins sparse leaves, which are `IndexedSlices` and SciPy's matrices and arrays."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from towercore._kernels.arrays import IndexedSlices, copy
from towercore._kernels.runtime import Placement
from towercore.foreign.bare import family_of
from towercore.protocol.mismatch import ValuesMismatch


def is_sparse(leaf: Any) -> bool:
    return isinstance(leaf, IndexedSlices) or family_of(leaf) == "scipy sparse"


def shape_of(leaf: Any) -> tuple[int, ...]:
    return tuple(leaf.dense_shape if isinstance(leaf, IndexedSlices) else leaf.shape)


def to_dense(leaf: Any) -> Any:
    return leaf.to_dense() if isinstance(leaf, IndexedSlices) else leaf.toarray()


def copy_sparse(leaf: Any, placement: Placement | None) -> Any:
    if isinstance(leaf, IndexedSlices):
        indices, values = copy(leaf.indices, placement), copy(leaf.values, placement)
        return IndexedSlices._of(indices, values, leaf.dense_shape, leaf._unit)
    arrays: tuple[Any, ...]
    if leaf.format in ("csr", "csc"):
        arrays = tuple(copy(each, placement) for each in (leaf.data, leaf.indices, leaf.indptr))
    elif leaf.format == "coo":
        arrays = copy(leaf.data, placement), tuple(copy(each, placement) for each in leaf.coords)
    else:
        return leaf.copy()
    return type(leaf)(arrays, shape=leaf.shape)


def cut_sparse(leaf: Any, axis: int, spans: Sequence[slice]) -> list[Any]:
    """A piece for each span of `axis`, which is not negative."""
    before = (slice(None),) * axis
    if not isinstance(leaf, IndexedSlices):
        source = leaf if leaf.format == "csc" or leaf.ndim > 2 else leaf.tocsr()
        return [source[(*before, span)].asformat(_format_of(leaf)) for span in spans]
    leaf._check()
    rows, pieces = leaf.indices.astype(np.int64), []
    for span in spans:
        shape = (*leaf.dense_shape[:axis], span.stop - span.start, *leaf.dense_shape[axis + 1 :])
        if axis == 0:
            own = (span.start <= rows) & (rows < span.stop)
            pieces.append(IndexedSlices._of(rows[own] - span.start, leaf.values[own], shape))
        else:
            pieces.append(IndexedSlices._of(rows, leaf.values[(*before, span)], shape))
    return pieces


def take_rows(matrix: Any, selections: Sequence[Any]) -> list[Any]:
    """For each array of row numbers, those rows of a SciPy matrix."""
    by_row = matrix.tocsr()
    return [by_row[rows].asformat(_format_of(matrix)) for rows in selections]


def _format_of(matrix: Any) -> str:
    """The format of a matrix's pieces. A cut breaks blocks and diagonals, so those become CSR."""
    return "csr" if matrix.format in ("bsr", "dia") else str(matrix.format)


def join_sparse(parts: list[Any], axis: int, name: str) -> Any:
    """Join parts of one kind along an axis from 0 up. `name` has a ``{}`` for a part's number."""
    shapes = list(map(shape_of, parts))
    first = shapes[0]
    for number, own in enumerate(shapes):
        if len(own) != len(first) or own != (*first[:axis], own[axis], *first[axis + 1 :]):
            raise ValuesMismatch(
                f"{name.format(number)}: expected shape {first} but for axis {axis}, got {own}"
            )
    *starts, length = itertools.accumulate((own[axis] for own in shapes), initial=0)
    shape = (*first[:axis], length, *first[axis + 1 :])
    if isinstance(parts[0], IndexedSlices):
        return _join_slices(parts, axis, starts, shape, name)
    return _join_matrices(parts, axis, starts, shape, name)


def _concatenate(blocks: list[Any], name: str) -> Any:
    """Join stored values. An empty block need not have the others' dtype."""
    first = next((block for block in blocks if block.size), blocks[0])
    for number, block in enumerate(blocks):
        if block.size and not np.can_cast(block.dtype, first.dtype, "equiv"):
            raise ValuesMismatch(
                f"{name.format(number)}: expected dtype {first.dtype}, got {block.dtype}"
            )
    filled = [block if block.size else np.empty(block.shape, first.dtype) for block in blocks]
    return np.concatenate(filled, dtype=first.dtype)


def _join_slices(
    parts: list[IndexedSlices], axis: int, starts: list[int], shape: tuple[int, ...], name: str
) -> IndexedSlices:
    rows, blocks = [], []
    for start, part in zip(starts, parts, strict=True):
        part._check()
        rows.append(part.indices.astype(np.int64) + (0 if axis else start))
        block = part.values
        if axis:  # Rows with the same index add up, so each part is padded with zeros.
            block = np.zeros((len(block), *shape[1:]), block.dtype)
            span = slice(start, start + part.dense_shape[axis])
            block[(*[slice(None)] * axis, span)] = part.values
        blocks.append(block)
    return IndexedSlices._of(np.concatenate(rows), _concatenate(blocks, name), shape)


def _join_matrices(
    parts: list[Any], axis: int, starts: list[int], shape: tuple[int, ...], name: str
) -> Any:
    listed = [part.tocoo() for part in parts]
    index_dtype = np.int32 if max(shape) < 2**31 else np.int64
    coords = [[each.astype(index_dtype) for each in part.coords] for part in listed]
    for start, own in zip(starts, coords, strict=True):
        own[axis] += start
    joined = tuple(map(np.concatenate, zip(*coords, strict=True)))
    values = _concatenate([part.data for part in listed], name)
    return type(listed[0])((values, joined), shape=shape).asformat(_format_of(parts[0]))
