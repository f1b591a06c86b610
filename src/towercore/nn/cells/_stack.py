"""The cell that stacks other cells."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from towercore._quoting import quoted
from towercore.nn.cells._cell import RNNCell, as_cell
from towercore.nn.program._builder import Builder
from towercore.nn.program._forms import TupleForm
from towercore.nn.program._operations import Value


class StackedCell(RNNCell):
    """Gives each cell's output to the next. Its state is a tuple, with one entry for each cell.

    Over a sequence, cells that are on different devices run at the same time, as a pipeline over
    chunks of time. That changes no bit of the results.

    Examples
    --------
    >>> stack = tc.nn.StackedCell("stack", [tc.nn.LSTMCell("a", 8), tc.nn.GRUCell("b", 4)])
    >>> output, (lower, upper) = tc.nn.RNN("rnn", stack)(np.ones((10, 2, 3)))
    >>> output.shape, lower.c.shape, upper.shape
    ((10, 2, 4), (2, 8), (2, 4))
    """

    _takes_dicts = True

    def __init__(self, name: str | None, cells: Iterable[RNNCell]) -> None:
        super().__init__(name)
        if not isinstance(cells, Iterable):
            raise self._error(f"cells must be a list of RNNCells, got {quoted(cells)}")
        label = self._label()
        self.cells = tuple(as_cell(cell, f"{label}: cells[{i}]") for i, cell in enumerate(cells))
        if not self.cells:
            raise self._error("expected one cell or more")

    def _append_operations(self, builder: Builder, x: Value) -> Value:
        builder.stamp.add(self, ("cells",))
        first = len(builder.forms)
        for cell in self.cells:
            x = cell._append_to(builder, x)
        expected = f"a tuple of {len(self.cells)} states"
        builder.forms[first:] = [TupleForm(self._label(), expected, builder.forms[first:])]
        return x

    def _zeros(self, batch: int, dtype: np.dtype[Any] | None) -> Any:
        return tuple([cell.zero_state(batch, dtype) for cell in self.cells])
