"""One step of a built-in cell, straight to the kernel: the inner loop of a stream.

Nothing here raises. Arguments that are not plain arrays of the right shape and dtype give None,
and the caller takes the general way, which converts them or says what is wrong.
"""

from typing import Any

import numpy as np

from towercore._kernels.arrays.memory import empty
from towercore.nn._tuples import LSTMState
from towercore.nn.cells._sweep import Array
from towercore.nn.cells._weights import Weights

Step = tuple[Array, Any]

# Makes a named tuple without the Python frame of its constructor.
new_tuple = tuple.__new__


def _own(state: Any, x: Array, width: int, padded_width: int) -> Array | None:
    """A padded copy of a part of the state, for the kernel to update."""
    if state is None:
        return np.zeros((len(x), padded_width), x.dtype)
    if type(state) is not np.ndarray or state.shape != (len(x), width) or state.dtype != x.dtype:
        return None
    if width == padded_width:
        return state.copy()
    padded = np.zeros((len(x), padded_width), x.dtype)
    padded[:, :width] = state
    return padded


def quick_step(weights: Weights, x: Array, state: Any) -> Step | None:
    """The output and the new state."""
    shape, dtype = x.shape, weights.dtype
    if len(shape) != 2 or shape[1] != weights.inputs or x.dtype != dtype:
        return None
    kind, _, units, outputs, _, _, _ = weights.equations
    c = None
    if kind == "lstm":
        if state is not None:
            if not isinstance(state, tuple) or len(state) != 2:
                return None
            state, c = state
        c = _own(c, x, units, weights.padded_units)
        if c is None:
            return None
    h = _own(state, x, outputs, weights.padded_outputs)
    if h is None:
        return None
    if x.strides[1] != dtype.itemsize or not x.flags.aligned:
        x = x.copy()
    kernel = weights.cell()
    output = empty((1, shape[0], outputs), dtype)
    records = empty((1, shape[0], kernel.record_size), dtype)
    kernel.forward(x[None], output, h, c, records, None, None, None)
    if outputs != weights.padded_outputs:
        h = h[:, :outputs].copy()
    if c is None:
        return output[0], h
    if units != weights.padded_units:
        c = c[:, :units].copy()
    return output[0], new_tuple(LSTMState, (h, c))
