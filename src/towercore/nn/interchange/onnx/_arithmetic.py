"""Lowers elementwise operators, reductions, normalizations and products.

_moves.py describes the signature of an operator's function.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, Literal

import numpy as np

from towercore.nn._inputs import FLOAT32
from towercore.nn.interchange.onnx._arena import Arena, Constant, Tensor
from towercore.nn.interchange.onnx._limits import (
    MAX_MULTIPLICATIONS,
    UnsupportedError,
    checked_size,
    refuse_past,
)
from towercore.nn.interchange.onnx._moves import axis_in, integers

# A long contiguous sum is first cut to this many partial ones, which are computed as a vector.
_PARTIAL_SUMS = 16


def _unary(name: str) -> Callable[..., Any]:
    return lambda g, x: g.map(name, x)


def _binary(name: str) -> Callable[..., Any]:
    return lambda g, a, b: g.map(name, a, b)


def _variadic(name: str) -> Callable[..., Any]:
    return lambda g, first, *others: reduce(partial(g.map, name), others, first)


def power(g: Arena, x: Any, exponent: Any) -> Any:
    is_single = not isinstance(exponent, Tensor) and exponent.size == 1 and exponent.ndim <= x.ndim
    if isinstance(x, Tensor) and is_single and exponent.item() in (2, 0.5):
        return g.map("multiply", x, x) if exponent.item() == 2 else g.map("root", x)
    if not isinstance(x, Tensor) and isinstance(exponent, Tensor) and x.dtype != FLOAT32:
        raise UnsupportedError(f"values that depend on the inputs are float32, not {x.dtype}")
    return g.map("power", x, exponent)


def clip(g: Arena, x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else g.map("greater", x, low)
    return x if high is None else g.map("lesser", x, high)


def where(g: Arena, condition: Any, yes: Any, no: Any) -> Any:
    checked_size(np.broadcast_shapes(condition.shape, yes.shape, no.shape))
    if not isinstance(condition, Tensor):
        return g.move(partial(np.where, condition), yes, no)
    if yes.dtype != FLOAT32:
        raise UnsupportedError(f"values that depend on the inputs are float32, not {yes.dtype}")
    return g.map("add", g.map("where", condition, yes), g.map("unless", condition, no))


def gelu(g: Arena, x: Any, *, approximate: Literal["none", "tanh"] = "none") -> Any:
    if approximate == "tanh":
        factor = g.map("add", g.map("multiply", g.map("multiply", x, x), 0.044715), 1)
        curve = g.map("tanh", g.map("multiply", g.map("multiply", factor, x), (2 / math.pi) ** 0.5))
    else:
        curve = g.map("erf", g.map("multiply", x, 0.5**0.5))
    return g.map("multiply", g.map("multiply", x, 0.5), g.map("add", curve, 1))


def _reduced(kind: str, g: Arena, x: Any, axes: Sequence[int]) -> Any:
    """The "sum", "mean" or "max" over some axes, which are kept with a length of one."""
    axes = sorted({axis_in(axis, x.ndim) for axis in axes})
    count, is_maximum = math.prod(x.shape[axis] for axis in axes), kind == "max"
    if not isinstance(x, Tensor):
        options = {"initial": -np.inf} if is_maximum and x.dtype.kind == "f" else {}
        return getattr(np, kind)(x, tuple(axes), keepdims=True, **options).astype(x.dtype)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    addresses = x.addresses if x.addresses.min() >= 0 else g.contiguous(x.addresses)
    table = np.sort(np.moveaxis(addresses, axes, range(-len(axes), 0)).reshape(-1, count), axis=1)
    order = np.argsort(table[:, 0], kind="stable")
    table = table[order]
    if count >= 2 * _PARTIAL_SUMS and (np.diff(table, axis=1) == 1).all():
        whole = count - count % _PARTIAL_SUMS
        lanes = table[:, :whole].reshape(len(table), -1, _PARTIAL_SUMS).swapaxes(1, 2)
        partial_sums = g.fold(lanes.reshape(len(table) * _PARTIAL_SUMS, -1), is_maximum)
        table = np.hstack([partial_sums.reshape(len(table), -1), table[:, whole:]])
    results = np.empty(len(table), np.int32)
    results[order] = table[:, 0] if count == 1 else g.fold(table, is_maximum)
    total = Tensor(results.reshape(shape), x.is_bool)
    return g.map("divide", total, count) if kind == "mean" and count > 1 else total


def reduction(reduced: Callable[[Arena, Any, Any], Any]) -> Callable[..., Any]:
    """The operator for a function of the arena, a value and axes, which keeps those axes."""

    def lower(
        g: Arena,
        x: Any,
        axes_: Constant = None,
        *,
        axes: Any = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Any:
        chosen = integers(axes_, axes) or ([] if noop_with_empty_axes else range(x.ndim))
        result = reduced(g, x, tuple(chosen))
        return (
            result if keepdims else g.move(lambda a: np.asarray(a).squeeze(tuple(chosen)), result)
        )

    return lower


def softmax(g: Arena, x: Any, *, axis: int | None = None) -> Any:
    # Before opset 13 it spans the axis and all that follow.
    first = axis_in((1 if g.opset < 13 else -1) if axis is None else axis, x.ndim)
    axes = range(first, x.ndim if g.opset < 13 else first + 1)
    powers = g.map("exp", g.map("subtract", x, _reduced("max", g, x, axes)))
    return g.map("divide", powers, _reduced("sum", g, powers, axes))


def layer_normalization(
    g: Arena,
    x: Any,
    scale: Any,
    bias: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Any:
    axes = range(axis_in(axis, x.ndim), x.ndim)
    mean = _reduced("mean", g, x, axes)
    centred = g.map("subtract", x, mean)
    variance = _reduced("mean", g, g.map("multiply", centred, centred), axes)
    inverse = g.map("divide", np.float32(1), g.map("root", g.map("add", variance, epsilon)))
    y = g.map("multiply", g.map("multiply", centred, inverse), scale)
    return y if bias is None else g.map("add", y, bias), mean, inverse


def batch_normalization(
    g: Arena,
    x: Any,
    scale: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Literal[0] = 0,
) -> Any:
    if g.num_outputs > 1:
        raise UnsupportedError("it is in training mode")
    shape = (-1,) + (1,) * (x.ndim - 2)
    scale, bias, mean, variance = (
        g.move(lambda a: a.reshape(shape), each) for each in (scale, bias, mean, variance)
    )
    factor = g.map("divide", scale, g.map("root", g.map("add", variance, epsilon)))
    return g.map("add", g.map("multiply", g.map("subtract", x, mean), factor), bias)


def _swapped(g: Arena, x: Any) -> Any:
    return g.move(lambda a: a.swapaxes(-1, -2), x)


def matmul(g: Arena, a: Any, b: Any) -> Any:
    """At least one of the two factors is constant, which the caller has checked."""
    left = a if a.ndim > 1 else g.move(lambda x: x[None], a)
    right = b if b.ndim > 1 else g.move(lambda x: x[:, None], b)
    if left.shape[-1] != right.shape[-2]:
        raise ValueError(f"the shapes {a.shape} and {b.shape} do not fit")
    outer = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    size = checked_size([*outer, left.shape[-2], right.shape[-1]])
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        refuse_past(size * a.shape[-1], MAX_MULTIPLICATIONS, "terms in a product of constants")
        return np.asarray(a @ b)
    if isinstance(left, Tensor):
        result = _times_matrices(g, left, right, outer)
    else:
        result = _swapped(g, _times_matrices(g, _swapped(g, right), left.swapaxes(-1, -2), outer))
    dropped = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
    return g.move(lambda x: x.squeeze(dropped), result)


def _times_matrices(g: Arena, x: Tensor, matrices: Any, outer: tuple[int, ...]) -> Any:
    """One product for each of the matrices, with all the rows that meet it."""
    checked_size([*outer, *x.shape[-2:]])
    rows = np.broadcast_to(x.addresses, outer + x.shape[-2:])
    matrices = matrices.reshape((1,) * (rows.ndim - matrices.ndim) + matrices.shape)
    addresses = np.empty((*rows.shape[:-1], matrices.shape[-1]), np.int32)
    g.charge_parts(math.prod(matrices.shape[:-2]))
    for index in np.ndindex(matrices.shape[:-2]):
        part = tuple(
            i if n > 1 else slice(None) for i, n in zip(index, matrices.shape, strict=False)
        )
        made = g.product(rows[part].reshape(-1, x.shape[-1]), matrices[index], None)
        addresses[part] = made.reshape(addresses[part].shape)
    return g.value_at(addresses)


def gemm(
    g: Arena,
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    y = matmul(g, _swapped(g, a) if transA else a, _swapped(g, b) if transB else b)
    y = y if alpha == 1 else g.map("multiply", y, alpha)
    if c is None or beta == 0:  # As in BLAS, C is then not read, so it may hold NaN.
        return y
    return g.map("add", y, c if beta == 1 else g.map("multiply", c, beta))


OPERATORS: dict[str, Any] = {
    "Abs": _unary("abs"),
    "Add": _binary("add"),
    "BatchNormalization": batch_normalization,
    "Clip": clip,
    "Div": _binary("divide"),
    "Elu": lambda g, x, *, alpha=1.0: g.map("elu", x, alpha),
    "Erf": _unary("erf"),
    "Exp": _unary("exp"),
    "Gelu": gelu,
    "Gemm": gemm,
    "Greater": _binary("exceeds"),
    "LayerNormalization": layer_normalization,
    "LeakyRelu": lambda g, x, *, alpha=0.01: g.map("leaky_relu", x, alpha),
    "Less": lambda g, a, b: g.map("exceeds", b, a),
    "Log": _unary("log"),
    "MatMul": matmul,
    "Max": _variadic("greater"),
    "Min": _variadic("lesser"),
    "Mul": _binary("multiply"),
    "Neg": lambda g, x: g.map("multiply", x, -1),
    "PRelu": _binary("leaky_relu"),
    "Pow": power,
    "ReduceMax": reduction(partial(_reduced, "max")),
    "ReduceMean": reduction(partial(_reduced, "mean")),
    "ReduceSum": reduction(partial(_reduced, "sum")),
    "Reciprocal": lambda g, x: g.map("divide", np.ones((), x.dtype), x),
    "Relu": lambda g, x: g.map("greater", x, 0),
    "Sigmoid": _unary("sigmoid"),
    "Softmax": softmax,
    "Sqrt": _unary("root"),
    "Sub": _binary("subtract"),
    "Sum": _variadic("add"),
    "Tanh": _unary("tanh"),
    "Where": where,
}
