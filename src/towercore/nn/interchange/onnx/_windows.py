"""Lowers convolutions and pools. It puts the channels last, so that a window is contiguous."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from towercore.nn._inputs import Array
from towercore.nn.interchange.onnx._arena import ABSENT, ZERO, Arena, Constant
from towercore.nn.interchange.onnx._limits import UnsupportedError, checked_size

_AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


class _WindowAxis(NamedTuple):
    """How a window slides along one axis, which is padded `before` and `after`."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def padded(self, total: int, auto_pad: str) -> "_WindowAxis":
        half = max(0, total) // 2
        before = half if auto_pad == "SAME_UPPER" else max(0, total) - half
        return self._replace(before=before, after=max(0, total) - before)


def _refuse_disputed(is_met: Any, case: str) -> None:
    """For these, ONNX Runtime and the standard's own reference give different results."""
    if is_met:
        raise UnsupportedError(f"runtimes disagree on {case}")


def _axes(
    x: Any, kernel: Any, strides: Any, dilations: Any, pads: Any, auto_pad: str
) -> list[_WindowAxis]:
    count = x.ndim - 2
    if auto_pad != "NOTSET" and any(pads or ()):
        raise UnsupportedError("it has both pads and auto_pad")
    pads, ones = pads or [0] * 2 * count, [1] * count
    columns = x.shape[2:], kernel, strides or ones, dilations or ones, pads[:count], pads[count:]
    axes = [_WindowAxis(*values) for values in zip(*columns, strict=True)]
    if not axes or any(min(axis[:4]) < 1 or min(axis[4:]) < 0 for axis in axes):
        raise ValueError("a size, a stride or a pad is out of range")
    return axes


def _sliding(
    axes: list[_WindowAxis], auto_pad: str, ceil_mode: int = 0
) -> tuple[list[_WindowAxis], list[Array]]:
    """The axes with their final pads, and the (outputs, kernel) positions that each reads."""
    if auto_pad.startswith("SAME"):
        totals = [(-(-a.size // a.stride) - 1) * a.stride + a.reach - a.size for a in axes]
        _refuse_disputed(min(totals) < -1, "auto_pad with strides that skip items")
        axes = [axis.padded(total, auto_pad) for axis, total in zip(axes, totals, strict=True)]
    positions = []
    for a in axes:
        slack = a.size + a.before + a.after - a.reach
        count = slack // a.stride + 1
        # A window that the rounding adds must start before the padding at the end.
        if ceil_mode and slack % a.stride and count * a.stride < a.size + a.before:
            _refuse_disputed(auto_pad != "NOTSET", "ceil_mode with auto_pad")
            count += 1
        if count < 1:
            raise ValueError(f"a window of {a.reach} does not fit an input of {a.size}")
        checked_size([count, a.kernel])
        positions.append(
            np.arange(count)[:, None] * a.stride + np.arange(a.kernel) * a.dilation - a.before
        )
    return axes, positions


def _joined(axes: list[_WindowAxis], positions: list[Array]) -> Array:
    """The (outputs, taps) table of flat positions in the input, with -1 for any outside it."""
    checked_size([math.prod(each.size for each in positions)])
    table = np.zeros((1, 1), np.int64)
    for axis, each in zip(axes, positions, strict=True):
        outer, inner = table[:, None, :, None], each[None, :, None, :]
        is_inside = (outer >= 0) & (inner >= 0) & (inner < axis.size)
        table = np.where(is_inside, outer * axis.size + inner, -1).reshape(
            len(table) * len(each), -1
        )
    return table


def _channels_last(g: Arena, x: Any) -> Array:
    """The addresses as (batch, positions, channels)."""
    return g.addresses(x).reshape(*x.shape[:2], math.prod(x.shape[2:])).swapaxes(1, 2)


def _channels_first(g: Arena, addresses: Array, batch: int, positions: Sequence[Array]) -> Any:
    return g.value_at(np.moveaxis(addresses.reshape(batch, *map(len, positions), -1), -1, 1))


def _taken(items: Array, table: Array, outside: int) -> Array:
    """The windows of (batch, positions, channels) addresses: (batch, outputs, taps, channels)."""
    checked_size([len(items), *table.shape, items.shape[2]])
    return np.where(table[:, :, None] < 0, np.int32(outside), items[:, table])


def _each_channel(
    g: Arena, items: Array, table: Array, is_maximum: bool, weights: Array | None = None
) -> Array:
    """Fold each window of each channel. `weights` is (channels of the result, taps)."""
    used, repeats = (
        np.unique(table[table >= 0]),
        1 if weights is None else len(weights) // items.shape[2],
    )
    checked_size([len(items), len(used), items.shape[2] * repeats])
    source = np.full((*items.shape[:2], items.shape[2] * repeats), ZERO, np.int32)
    source[:, used] = g.contiguous(items[:, used].repeat(repeats, axis=2))
    windows = _taken(source, table, ABSENT).swapaxes(2, 3)
    factors = (
        None
        if weights is None
        else np.broadcast_to(weights, windows.shape).reshape(-1, table.shape[1])
    )
    return g.fold(windows.reshape(-1, table.shape[1]), is_maximum, factors)


def _products(g: Arena, windows: Array, weights: Array, bias: Array | None, shift: int) -> Array:
    """`windows` is (rows, taps, groups, inputs), `weights` (groups, taps, inputs, outputs), and the
    result (rows, groups * outputs)."""
    groups, _, inputs, outputs = weights.shape
    g.charge_parts(groups)
    # Each group has its own product. In a shared one, zeros would spread an infinity as NaN.
    results = []
    for group, matrix in enumerate(weights.reshape(groups, -1, outputs)):
        rows = windows[:, :, group].reshape(len(windows), -1)
        part = None if bias is None else bias[group * outputs : (group + 1) * outputs]
        results.append(g.product(rows, matrix, part, shift * inputs))
    return np.hstack(results)


def _with_bias(g: Arena, y: Any, bias: Any) -> Any:
    return y if bias is None else g.map("add", y, bias.reshape(y.shape[1], *[1] * (y.ndim - 2)))


def _check_weights(weights: Array, x: Any, channels: int, group: int, kernel_shape: Any) -> None:
    fits = weights.size and weights.ndim == x.ndim and len(weights) % group == 0
    if (
        not fits
        or channels != x.shape[1]
        or tuple(kernel_shape or weights.shape[2:]) != weights.shape[2:]
    ):
        raise ValueError(f"weights of {weights.shape} do not fit an input of {x.shape}")


def conv(
    g: Arena,
    x: Any,
    weights: Constant,
    bias: Constant = None,
    *,
    auto_pad: _AutoPad = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    _check_weights(weights, x, weights.shape[1] * group, group, kernel_shape)
    axes, positions = _sliding(
        _axes(x, weights.shape[2:], strides, dilations, pads, auto_pad), auto_pad
    )
    items, table = _channels_last(g, x), _joined(axes, positions)
    taps, inputs = table.shape[1], weights.shape[1]
    if inputs == 1 < group:
        made = _each_channel(g, items, table, False, weights.reshape(-1, taps))
        return _with_bias(g, _channels_first(g, made, len(items), positions), bias)
    windows = _taken(items, table, ZERO).reshape(-1, taps, group, inputs)
    by_group = weights.reshape(group, -1, inputs, taps).transpose(0, 3, 2, 1)
    bias = None if bias is None else bias.reshape(len(weights))
    made = _products(g, windows, by_group, bias, max(axes, key=lambda a: a.size).stride)
    return _channels_first(g, made, len(items), positions)


def conv_transpose(
    g: Arena,
    x: Any,
    weights: Constant,
    bias: Constant = None,
    *,
    auto_pad: _AutoPad = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    _check_weights(weights, x, weights.shape[0], group, kernel_shape)
    axes, positions = _axes(x, weights.shape[2:], strides, dilations, pads, auto_pad), []
    for index, a in enumerate(axes):
        full = (a.size - 1) * a.stride + a.reach + (output_padding[index] if output_padding else 0)
        count = full - a.before - a.after
        if output_shape or auto_pad.startswith("SAME"):
            count = output_shape[index - len(axes)] if output_shape else a.size * a.stride
            _refuse_disputed(
                count > full and not output_shape, "auto_pad with strides that skip items"
            )
            a = a.padded(full - count, auto_pad)
        checked_size([count - 1, a.kernel])
        reached = np.arange(count)[:, None] + a.before - np.arange(a.kernel) * a.dilation
        positions.append(np.where(reached % a.stride == 0, reached // a.stride, -1))
    items, table = _channels_last(g, x), _joined(axes, positions)
    (batch, size, channels), taps = items.shape, table.shape[1]
    if channels == group > 1:
        made = _each_channel(g, items, table, False, weights.reshape(-1, taps))
        return _with_bias(g, _channels_first(g, made, batch, positions), bias)
    # Each input gives a whole window, and each output is the sum of those that reach it.
    by_group = weights.reshape(group, channels // group, -1, taps).swapaxes(2, 3)
    windows = items.reshape(batch * size, 1, group, -1)
    parts = _products(g, windows, by_group.reshape(group, 1, channels // group, -1), None, 0)
    parts = (
        parts.reshape(batch, size, group, taps, -1).swapaxes(2, 3).reshape(batch, size * taps, -1)
    )
    table = -np.sort(-np.where(table < 0, -1, table * taps + np.arange(taps)), axis=1)
    table = table[:, : max(1, (table >= 0).sum(axis=1).max())]
    if table.shape[1] == 1:
        made = _taken(parts, table, ZERO)
    else:
        parts = parts if parts.min() >= 0 else g.contiguous(parts)
        made = g.fold(
            _taken(parts, table, ABSENT).swapaxes(2, 3).reshape(-1, table.shape[1]), False
        )
    return _with_bias(g, _channels_first(g, made, batch, positions), bias)


def _pooled(
    g: Arena, x: Any, axes: list[_WindowAxis], auto_pad: str, ceil_mode: int, is_maximum: bool
) -> tuple[Any, list[_WindowAxis], list[Array]]:
    """Each window's maximum or sum, and what `_sliding` gives."""
    is_dilated = any(axis.reach > axis.kernel for axis in axes)
    _refuse_disputed(is_dilated and auto_pad.startswith("SAME"), "auto_pad with dilations")
    axes, positions = _sliding(axes, auto_pad, ceil_mode)
    table = _joined(axes, positions)
    _refuse_disputed((table < 0).all(axis=1).any(), "a window that has only padding")
    made = _each_channel(g, _channels_last(g, x), table, is_maximum)
    return _channels_first(g, made, x.shape[0], positions), axes, positions


def max_pool(
    g: Arena,
    x: Any,
    *,
    kernel_shape: Any,
    auto_pad: _AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = None,
    pads: Any = None,
    storage_order: int = 0,
    strides: Any = None,
) -> Any:
    axes = _axes(x, kernel_shape, strides, dilations, pads, auto_pad)
    return _pooled(g, x, axes, auto_pad, ceil_mode, True)[0]


def average_pool(
    g: Arena,
    x: Any,
    *,
    kernel_shape: Any,
    auto_pad: _AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    axes = _axes(x, kernel_shape, strides, dilations, pads, auto_pad)
    sums, axes, positions = _pooled(g, x, axes, auto_pad, ceil_mode, False)
    counts = np.ones(())
    for a, each in zip(axes, positions, strict=True):
        low, high = (-a.before, a.size + a.after) if count_include_pad else (0, a.size)
        is_disputed = count_include_pad and a.dilation > 1 and each.max() >= high
        _refuse_disputed(is_disputed, "count_include_pad with ceil_mode and dilations")
        counts = np.multiply.outer(counts, ((each >= low) & (each < high)).sum(axis=1))
    return g.map("divide", sums, counts)


OPERATORS: dict[str, Any] = {
    "AveragePool": average_pool,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": max_pool,
}
