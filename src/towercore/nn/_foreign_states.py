"""What to tell a caller whose state has the form that another framework gives it."""

from typing import Any

_STACKED = (
    ". PyTorch and ONNX stack the states of all layers and directions in one array. Here "
    "initial_state is nested by layer, then by direction, and each cell has its h[i], or for an "
    "LSTM (h[i], c[i])"
)
_LISTED = (
    ". Keras lists all the states in a row. Here a cell's state is h, or (h, c) for an LSTM, and "
    "initial_state has a pair of those for two directions"
)


def state_advice(state: Any) -> str:
    """Advice to append to the error that refuses `state`, or "" if its form is not recognized."""
    first = state[0] if isinstance(state, (tuple, list)) and state else state
    axes = getattr(first, "ndim", 0)
    return _STACKED if axes == 3 else _LISTED if axes == 2 and isinstance(state, list) else ""
