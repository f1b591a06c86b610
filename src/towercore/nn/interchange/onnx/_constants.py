"""The operators that are supported only on constants, as in arithmetic on shapes and weights."""

from collections.abc import Callable
from typing import Any

import numpy as np

from towercore.nn.interchange.onnx._arena import Arena
from towercore.nn.interchange.onnx._arithmetic import reduction
from towercore.nn.interchange.onnx._limits import checked_size


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    def lower(g: Arena, *values: Any) -> Any:
        checked_size(np.broadcast_shapes(*[value.shape for value in values]))
        return function(*values)

    return lower


def cumulative_sum(g: Arena, x: Any, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Any:
    flipped = (axis.item(),) if reverse else ()
    sums = np.flip(np.flip(x, flipped).cumsum(axis.item(), x.dtype), flipped)
    return sums - x if exclusive else sums


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return reduction(lambda g, x, axes: function(x, axes, keepdims=True).astype(x.dtype))


OPERATORS: dict[str, Any] = {
    "And": _elementwise(np.logical_and),
    "Ceil": _elementwise(np.ceil),
    "Cos": _elementwise(np.cos),
    "CumSum": cumulative_sum,
    "Equal": _elementwise(np.equal),
    "Floor": _elementwise(np.floor),
    "GreaterOrEqual": _elementwise(np.greater_equal),
    "LessOrEqual": _elementwise(np.less_equal),
    "Mod": lambda g, a, b, *, fmod=0: _elementwise(np.fmod if fmod else np.mod)(g, a, b),
    "Not": _elementwise(np.logical_not),
    "Or": _elementwise(np.logical_or),
    "ReduceL2": _reduction(lambda x, *axes, **options: np.sqrt(np.sum(x * x, *axes, **options))),
    "ReduceMin": _reduction(np.min),
    "ReduceProd": _reduction(np.prod),
    "Round": _elementwise(np.round),
    "Sign": _elementwise(np.sign),
    "Sin": _elementwise(np.sin),
    "Xor": _elementwise(np.logical_xor),
}
