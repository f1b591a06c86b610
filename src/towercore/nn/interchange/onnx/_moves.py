"""The operators that only move or name values.

Each takes the arena, the node's inputs, and its attributes as keywords. Where an attribute became
an input in a later opset, the input's name ends in an underscore. The signature states what is
supported: an input may be marked `Constant`, and an attribute's values may be a `Literal`.
"""

import math
from typing import Any, Literal

import numpy as np

from towercore.nn._inputs import FLOAT32, Array
from towercore.nn.interchange.onnx._arena import Arena, Constant, Tensor
from towercore.nn.interchange.onnx._limits import UnsupportedError, checked_size
from towercore.nn.interchange.onnx._reading import dtype_of


def integers(array: Constant, default: Any = None) -> Any:
    """An input as a list, or `default` if it is absent."""
    if array is None:
        return default
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"expected integers, got {array.dtype}")
    return array.ravel().tolist()


def axis_in(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ValueError(f"there is no axis {axis} among {ndim}")
    return axis % ndim


def branch(g: Arena, condition: Constant, *, then_branch: Any, else_branch: Any) -> Any:
    """The graph that takes the node's place."""
    return then_branch if condition.item() else else_branch


def dropout(
    g: Arena,
    x: Any,
    ratio_: Constant = None,
    training: Constant = None,
    *,
    ratio: float = 0,
    seed: int = 0,
) -> Any:
    if training and (ratio_ is None or ratio_):
        raise UnsupportedError("it is in training mode")
    return x, np.ones(x.shape, bool)


def _as_type(x: Any, dtype: np.dtype[Any]) -> Any:
    if not isinstance(x, Tensor):
        return x.astype(dtype)
    if dtype not in (FLOAT32, x.dtype):
        raise UnsupportedError(f"values that depend on the inputs are float32, not {dtype}")
    return Tensor(x.addresses, dtype != FLOAT32)


def cast(g: Arena, x: Any, *, to: int, saturate: int = 1) -> Any:
    return _as_type(x, dtype_of(to))


def cast_like(g: Arena, x: Any, like: Any, *, saturate: int = 1) -> Any:
    return _as_type(x, like.dtype)


def shape_of(g: Arena, x: Any, *, start: int = 0, end: int | None = None) -> Any:
    return np.array(x.shape[start:end], np.int64)


def constant(
    g: Arena,
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Any:
    given: list[Any] = [(value, None), (value_float, FLOAT32), (value_floats, FLOAT32)]
    given += [(value_int, np.dtype(np.int64)), (value_ints, np.dtype(np.int64))]
    (only,) = [np.asarray(each, dtype) for each, dtype in given if each is not None]
    return only


def constant_of_shape(g: Arena, shape: Constant, *, value: Any = None) -> Any:
    checked_size(sizes := integers(shape))
    return np.full(sizes, np.float32(0) if value is None else value.reshape(()))


def range_of(g: Arena, start: Constant, limit: Constant, delta: Constant) -> Any:
    first, end, step = (each.item() for each in (start, limit, delta))
    count = checked_size([max(0, math.ceil((end - first) / step))])
    return (first + np.arange(count) * step).astype(start.dtype)


def reshape(g: Arena, x: Any, shape: Constant, *, allowzero: int = 0) -> Any:
    sizes = [size or (0 if allowzero else x.shape[i]) for i, size in enumerate(integers(shape))]
    if min(sizes, default=0) < -1:
        raise ValueError(f"the shape {sizes} has a negative size")
    return g.move(lambda a: a.reshape(sizes), x)


def flatten(g: Arena, x: Any, *, axis: int = 1) -> Any:
    axis = axis if axis == x.ndim else axis_in(axis, x.ndim)
    return g.move(lambda a: a.reshape(math.prod(a.shape[:axis]), math.prod(a.shape[axis:])), x)


def squeeze(g: Arena, x: Any, axes_: Constant = None, *, axes: Any = None) -> Any:
    chosen = integers(axes_, axes)
    return g.move(lambda a: a.squeeze(tuple(chosen) if chosen else None), x)


def unsqueeze(g: Arena, x: Any, axes_: Constant = None, *, axes: Any = None) -> Any:
    return g.move(lambda a: np.expand_dims(a, tuple(integers(axes_, axes))), x)


def transpose(g: Arena, x: Any, *, perm: Any = None) -> Any:
    return g.move(lambda a: a.transpose(perm), x)


def slice_of(
    g: Arena,
    x: Any,
    starts: Constant,
    ends: Constant,
    axes: Constant = None,
    steps: Constant = None,
) -> Any:
    starts, index = integers(starts), [slice(None)] * x.ndim
    bounds = starts, integers(ends), integers(steps, [1] * len(starts))
    for axis, start, end, step in zip(integers(axes, range(len(starts))), *bounds, strict=True):
        axis = axis_in(axis, x.ndim)
        # Going backward from before the first item, ONNX starts at that item and Python is empty.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return g.move(lambda a: a[tuple(index)], x)


def _cut(g: Arena, x: Any, sizes: list[int], axis: int) -> list[Any]:
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"the sizes {sizes} do not add up to {x.shape[axis]}")
    parts: list[Any] = g.move(lambda a: np.split(a, np.cumsum(sizes[:-1], dtype=int), axis), x)
    return parts


def split(
    g: Arena,
    x: Any,
    split_: Constant = None,
    *,
    axis: int = 0,
    split: Any = None,
    num_outputs: int = 0,
) -> Any:
    total, count = x.shape[axis_in(axis, x.ndim)], g.num_outputs
    sizes = integers(split_, split)
    if not sizes:
        if num_outputs not in (0, count) or (total % count and not num_outputs):
            raise ValueError(f"{total} cannot be split into {count} outputs")
        size = -(-total // count)
        sizes = [size] * (count - 1) + [total - size * (count - 1)]
    return tuple(_cut(g, x, sizes, axis))


def concat(g: Arena, *parts: Any, axis: int) -> Any:
    checked_size([sum(part.size for part in parts)])
    return g.move(lambda *arrays: np.concatenate(arrays, axis), *parts)


def pad(
    g: Arena,
    x: Any,
    pads: Constant,
    value: Any = None,
    axes: Constant = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Any:
    amounts, widths = integers(pads), [(0, 0)] * x.ndim
    chosen, half = integers(axes, range(x.ndim)), len(amounts) // 2
    for axis, *pair in zip(chosen, amounts[:half], amounts[half:], strict=True):
        widths[axis_in(axis, x.ndim)] = (pair[0], pair[1])
    checked_size([size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)])
    kept = tuple(slice(max(0, -low), min(0, high) or None) for low, high in widths)
    # A negative pad that is longer than the axis also cuts into the pad at the other end.
    added = [
        (max(0, low + min(0, size + high)), max(0, high + min(0, size + low)))
        for size, (low, high) in zip(x.shape, widths, strict=True)
    ]

    def padded(array: Array, fill: Array) -> Array:
        options = {"constant_values": fill.reshape(())} if mode == "constant" else {}
        return np.pad(array[kept], added, mode, **options) if added else array  # type: ignore[call-overload]

    return g.move(padded, x, np.zeros((), x.dtype) if value is None or not value.size else value)


def gather(g: Arena, x: Any, indices: Constant, *, axis: int = 0) -> Any:
    axis = axis_in(axis, x.ndim)
    checked_size([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])
    return g.move(lambda a: np.asarray(a.take(indices, axis)), x)


def _along(indices: Array, axis: int) -> tuple[Array, ...]:
    """The index of the items that GatherElements reads, and that ScatterElements writes."""
    index: list[Any] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return tuple(index)


def gather_elements(g: Arena, x: Any, indices: Constant, *, axis: int = 0) -> Any:
    return g.move(lambda a: a[_along(indices, axis)], x)


def gather_nd(g: Arena, x: Any, indices: Constant, *, batch_dims: int = 0) -> Any:
    outer, depth = indices.shape[:-1], indices.shape[-1]
    checked_size([*outer, *x.shape[batch_dims + depth :]])
    index = (*np.indices(outer, sparse=True)[:batch_dims], *np.moveaxis(indices, -1, 0))
    return g.move(lambda a: np.asarray(a[index]), x)


def _scatter(g: Arena, x: Any, index: tuple[Array, ...], updates: Any) -> Any:
    def scattered(array: Array, values: Array) -> Array:
        array = array.copy()
        array[index] = values
        return array

    return g.move(scattered, x, updates)


def scatter_nd(
    g: Arena, x: Any, indices: Constant, updates: Any, *, reduction: Literal["none"] = "none"
) -> Any:
    index = tuple(np.moveaxis(indices, -1, 0))
    return _scatter(g, x, index, updates)


def scatter_elements(
    g: Arena,
    x: Any,
    indices: Constant,
    updates: Any,
    *,
    axis: int = 0,
    reduction: Literal["none"] = "none",
) -> Any:
    return _scatter(g, x, _along(indices, axis), updates)


def expand(g: Arena, x: Any, shape: Constant) -> Any:
    checked_size(sizes := integers(shape))
    checked_size(sizes := np.broadcast_shapes(x.shape, sizes))
    return g.move(lambda a: np.broadcast_to(a, sizes), x)


def tile(g: Arena, x: Any, repeats: Constant) -> Any:
    counts = integers(repeats)
    checked_size([size * count for size, count in zip(x.shape, counts, strict=True)])
    return g.move(lambda a: np.tile(a, counts), x)


def trilu(g: Arena, x: Any, k: Constant = None, *, upper: int = 1) -> Any:
    (diagonal,) = integers(k, [0])
    rows, columns = np.indices(x.shape[-2:], sparse=True)
    kept = columns - rows >= diagonal if upper else columns - rows <= diagonal
    return g.move(lambda a, zero: np.where(kept, a, zero), x, np.zeros((), x.dtype))


def depth_to_space(g: Arena, x: Any, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    (n, c, h, w), b = x.shape, blocksize
    shape, order = {
        "DCR": ((n, b, b, c // b**2, h, w), (0, 3, 4, 1, 5, 2)),
        "CRD": ((n, c // b**2, b, b, h, w), (0, 1, 4, 2, 5, 3)),
    }[mode]
    return g.move(lambda a: a.reshape(shape).transpose(order).reshape(n, -1, h * b, w * b), x)


def space_to_depth(g: Arena, x: Any, *, blocksize: int) -> Any:
    (n, c, h, w), b = x.shape, blocksize
    shape, order = (n, c, h // b, b, w // b, b), (0, 3, 5, 1, 2, 4)
    return g.move(lambda a: a.reshape(shape).transpose(order).reshape(n, -1, h // b, w // b), x)


def split_to_sequence(
    g: Arena, x: Any, split: Constant = None, *, axis: int = 0, keepdims: int = 1
) -> Any:
    total, sizes = x.shape[axis_in(axis, x.ndim)], integers(split, [1])
    is_listed = split is not None and split.ndim
    g.charge_parts(len(sizes) if is_listed else total // max(1, *sizes))
    if not is_listed:
        sizes = [min(*sizes, total - start) for start in range(0, total, *sizes)]
    parts = _cut(g, x, sizes, axis)
    return parts if keepdims or split is not None else [squeeze(g, p, axes=[axis]) for p in parts]


def sequence_at(g: Arena, parts: list[Any], position: Constant) -> Any:
    return parts[integers(position)[0]]


def concat_from_sequence(g: Arena, parts: list[Any], *, axis: int, new_axis: int = 0) -> Any:
    g.charge_parts(len(parts))
    return concat(g, *[unsqueeze(g, p, axes=[axis]) if new_axis else p for p in parts], axis=axis)


OPERATORS: dict[str, Any] = {
    "Cast": cast,
    "CastLike": cast_like,
    "Concat": concat,
    "ConcatFromSequence": concat_from_sequence,
    "Constant": constant,
    "ConstantOfShape": constant_of_shape,
    "DepthToSpace": depth_to_space,
    "Dropout": dropout,
    "Expand": expand,
    "Flatten": flatten,
    "Gather": gather,
    "GatherElements": gather_elements,
    "GatherND": gather_nd,
    "Identity": lambda g, x: x,
    "If": branch,
    "Pad": pad,
    "Range": range_of,
    "Reshape": reshape,
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
    "SequenceAt": sequence_at,
    "SequenceConstruct": lambda g, *parts: list(parts),
    "Shape": shape_of,
    "Size": lambda g, x: np.array(x.size, np.int64),
    "Slice": slice_of,
    "SpaceToDepth": space_to_depth,
    "Split": split,
    "SplitToSequence": split_to_sequence,
    "Squeeze": squeeze,
    "Tile": tile,
    "Transpose": transpose,
    "Trilu": trilu,
    "Unsqueeze": unsqueeze,
}
