"""Cells that change another cell's inputs, outputs or state."""

from typing import Any

import numpy as np

from towercore import _checks
from towercore._kernels import program as kernels
from towercore.nn._layer import Mode
from towercore.nn.cells._cell import RNNCell, as_cell
from towercore.nn.program._builder import Builder
from towercore.nn.program._operations import Dropout, Value


class Wrapper(RNNCell):
    """A cell with the state and the shapes of the one that it wraps."""

    def __init__(self, name: str | None, cell: RNNCell) -> None:
        super().__init__(name)
        self.cell = as_cell(cell, f"{self._label()}: cell")

    def _zeros(self, batch: int, dtype: np.dtype[Any] | None) -> Any:
        return self.cell.zero_state(batch, dtype)


class ResidualWrapper(Wrapper):
    """Adds a cell's input to its output, which must have the same shape.

    Examples
    --------
    >>> cell = tc.nn.ResidualWrapper(None, tc.nn.GRUCell("gru", 3))
    >>> tc.nn.RNN("rnn", cell)(np.ones((5, 2, 3))).output.shape
    (5, 2, 3)
    """

    def _append_operations(self, builder: Builder, x: Value) -> Value:
        builder.stamp.add(self, ("cell",))
        y = self.cell._append_to(builder, x)
        if y.shape != x.shape or y.fields:
            raise self._error(f"expected an input of the output's shape {y.shape}, got {x.shape}")
        return builder.append(kernels.ADD, (y, x), x.shape, x.dtype)


class DropoutWrapper(Wrapper):
    """In training, zeroes random values around a cell and scales the rest by ``1 / (1 - rate)``.

    Every step has its own masks, drawn from the current strategy's random streams.

    Parameters
    ----------
    name : str or None
    cell : RNNCell
    input_rate, output_rate : float
        The share of the input and of the output to drop, from 0 up to but not including 1.
    state_rate : float
        The same for the state, as it goes into each step. The `c` of an `LSTMState` is never
        dropped, nor a leaf that is not of floats.

    Examples
    --------
    >>> cell = tc.nn.DropoutWrapper(None, tc.nn.GRUCell("gru", 50), output_rate=0.5)
    >>> rnn, x = tc.nn.RNN("rnn", cell), np.ones((5, 2, 3))
    >>> bool(rnn(x).output.all()), bool(rnn(x, tc.nn.Mode.TRAINING).output.all())
    (True, False)
    """

    _takes_dicts = True

    def __init__(
        self,
        name: str | None,
        cell: RNNCell,
        *,
        input_rate: float = 0.0,
        output_rate: float = 0.0,
        state_rate: float = 0.0,
    ) -> None:
        super().__init__(name, cell)
        self.input_rate = self._rate(input_rate, "input_rate")
        self.output_rate = self._rate(output_rate, "output_rate")
        self.state_rate = self._rate(state_rate, "state_rate")

    def _rate(self, value: float, name: str) -> float:
        return _checks.rate(value, f"{self._label()}: {name}", below=1)

    def _append_operations(self, builder: Builder, x: Value) -> Value:
        builder.stamp.add(self, ("cell", "input_rate", "output_rate", "state_rate"))
        rates = (self.input_rate, self.output_rate, self.state_rate)
        if builder.mode is not Mode.TRAINING or not any(rates):
            return self.cell._append_to(builder, x)
        dropout = Dropout(self._label(), [], self.state_rate)
        builder.dropouts.append(dropout)
        own_draws: list[tuple[Value, float]] = []

        def masked(value: Value, rate: float) -> Value:
            if not rate:
                return value
            own_draws.append((mask := Value(value.shape, None), rate))
            return builder.append(kernels.MULTIPLY, (value, mask), value.shape, value.dtype)

        builder.open_dropouts.append(dropout)
        y = masked(self.cell._append_to(builder, masked(x, self.input_rate)), self.output_rate)
        builder.open_dropouts.pop()
        dropout.draws[:0] = own_draws  # The masks of the state are drawn after these two.
        return y
