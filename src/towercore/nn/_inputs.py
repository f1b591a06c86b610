"""Checks of the arrays, masks and states that layers and losses get.

Each error message starts with a `label`, which is usually the layer's path.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from towercore import _checks
from towercore._kernels.arrays import as_array
from towercore.errors import InvalidArgumentError
from towercore.nn._foreign_states import state_advice

Array = NDArray[Any]
Shape = tuple[int, ...]

FLOAT32 = np.dtype(np.float32)
REALS = (FLOAT32, np.dtype(np.float64))


def real_dtype(dtype: Any, label: str) -> np.dtype[Any]:
    """`dtype` as float32 or float64."""
    checked = _checks.dtype(dtype, f"{label}: dtype")
    if checked not in REALS:
        raise InvalidArgumentError(f"{label}: expected float32 or float64, got {checked}")
    return checked


def as_shape(shape: object, name: str) -> Shape:
    """A sequence of sizes, or one size, as a tuple."""
    is_sequence = isinstance(shape, (tuple, list, range)) or getattr(shape, "ndim", 0) == 1
    sizes: Any = shape if is_sequence else (shape,)
    return tuple([_checks.at_least(size, 0, name) for size in sizes])


def _dense(value: Any, label: str) -> Array:
    """`value` as an array. A ragged batch is refused, with advice on how to pad it."""
    if isinstance(value, tuple) and hasattr(value, "batch_sizes"):
        raise InvalidArgumentError(
            f"{label} is a PackedSequence. Unpack it with torch.nn.utils.rnn.pad_packed_sequence, "
            "and pass the lengths that it returns as lengths="
        )
    is_list = type(value) in (list, tuple)  # An RNNTuple is not a batch of sequences.
    shapes = {getattr(item, "shape", None) for item in value} - {None} if is_list else ()
    if len(shapes) > 1 or getattr(value, "is_nested", False) or hasattr(value, "row_splits"):
        raise InvalidArgumentError(
            f"{label} is ragged. Pad its sequences into one array, and pass lengths= or mask="
        )
    return as_array(value, label)


def real_input(value: object, name: Callable[[], str], axes: tuple[str, ...]) -> Array:
    """A float32 or float64 array with the named axes, and perhaps more. `name` gives the label."""
    x = value if type(value) is np.ndarray else _dense(value, f"{name()}: the input")
    if x.dtype not in REALS:
        x = x.astype(real_dtype(x.dtype.newbyteorder("="), f"{name()}: the input"))
    if x.ndim < len(axes):
        raise InvalidArgumentError(
            f"{name()}: expected an input of shape ({', '.join(axes)}, features), got {x.shape}"
        )
    return x


def shaped(value: object, shape: Shape, label: str, what: str) -> Array:
    """`value` as an array of exactly this shape."""
    array = value if type(value) is np.ndarray else as_array(value, f"{label}: {what}")
    if array.shape != shape:
        advice = state_advice(value) if "state" in what and array.ndim > len(shape) else ""
        raise InvalidArgumentError(
            f"{label}: expected {what} of shape {shape}, got {array.shape}{advice}"
        )
    return array


def gradient(value: object, shape: Shape, dtype: np.dtype[Any], label: str, what: str) -> Array:
    """A gradient of any real type as `dtype`. None stands for zeros."""
    if value is None:
        return np.broadcast_to(np.zeros(shape[-1:], dtype), shape)
    array = shaped(value, shape, label, what)
    if array.dtype.kind not in "fiu":
        raise InvalidArgumentError(f"{label}: expected {what} of {dtype}, got {array.dtype}")
    return array.astype(dtype, copy=False)


def as_mask(mask: Any, shapes: list[Shape], label: str) -> NDArray[np.bool_]:
    """`mask` as bools, in one of the given shapes. It may be the caller's own array."""
    given = as_array(mask, label)
    if given.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise InvalidArgumentError(f"{label}: expected shape {expected}, got {given.shape}")
    if given.dtype.kind != "b" and (
        given.dtype.kind not in "iuf" or ((given != 0) & (given != 1)).any()
    ):
        raise InvalidArgumentError(f"{label}: expected bools, or only 0s and 1s")
    return given.astype(np.bool_, copy=False)


def parts(state: Any, count: int, label: str, what: str) -> Any:
    """The `count` parts of a state that is a tuple. None stands for that many of None."""
    if state is None:
        return (None,) * count
    if not isinstance(state, (tuple, list)) or len(state) != count:
        size = f" of {len(state)}" if isinstance(state, (tuple, list)) else ""
        advice = "" if "RNNTuple" in what or "state" not in what.lower() else state_advice(state)
        raise InvalidArgumentError(
            f"{label}: expected {what}, got a {type(state).__name__}{size}{advice}"
        )
    return state
