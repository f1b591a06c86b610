"""Cells on top of each other."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from towercore.nn._gradients import add_gradients
from towercore.nn._layer import Mode
from towercore.nn.cells import _inputs
from towercore.nn.cells._bound import BoundCell, SweepingCell
from towercore.nn.cells._cell import RNNCell, as_cell
from towercore.nn.cells._pipeline import Chain, Link
from towercore.nn.cells._quick import Step
from towercore.nn.cells._sweep import Array, ForwardSweep, Gradients, Plan, Shape, Sweep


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

    def __init__(self, name: str | None, cells: Iterable[RNNCell]) -> None:
        super().__init__(name)
        if not isinstance(cells, Iterable):
            raise self._error(f"cells must be a list of RNNCells, got {cells!r}")
        label = self._label()
        self.cells = tuple(as_cell(cell, f"{label}: cells[{i}]") for i, cell in enumerate(cells))
        if not self.cells:
            raise self._error("expected one cell or more")

    def create_cell_without_context(self, mode: Mode, input_shape: Shape) -> BoundCell:
        cells = []
        for cell in self.cells:
            cells.append(cell._create(mode, input_shape))
            input_shape = cells[-1].output_shape
        return _BoundStack(self._label(), cells)

    def _has_quick_step(self, mode: Mode) -> bool:
        return all(cell._has_quick_step(mode) for cell in self.cells)

    def _quick_step(self, x: Array, state: Any) -> Step | None:
        if state is None:
            state = (None,) * len(self.cells)
        elif not isinstance(state, (tuple, list)) or len(state) != len(self.cells):
            return None
        states = []
        for index, cell in enumerate(self.cells):
            step = cell._quick_step(x, state[index])
            if step is None:
                return None
            x = step[0]
            states.append(step[1])
        return x, tuple(states)

    def _zeros(self, batch: int, dtype: np.dtype[Any] | None) -> Any:
        return tuple([cell.zero_state(batch, dtype) for cell in self.cells])


class _BoundStack(SweepingCell):
    def __init__(self, label: str, cells: list[SweepingCell]) -> None:
        self._label, self._cells, self._input_shape = label, cells, cells[0]._input_shape
        self._devices = tuple(dict.fromkeys([d for cell in cells for d in cell._devices]))
        self.output_shape = cells[-1].output_shape
        self.state_shape = tuple([cell.state_shape for cell in cells])

    def _parts(self, state: Any) -> Any:
        count = len(self._cells)
        return _inputs.parts(state, count, self._label, f"a tuple of {count} states")

    def _begin(self, plan: Plan, state: Any) -> ForwardSweep:
        states = zip(self._cells, self._parts(state), strict=True)
        return _Forward(self, plan, [cell._begin(plan, part) for cell, part in states])


class _Forward(ForwardSweep):
    def __init__(self, stack: _BoundStack, plan: Plan, sweeps: list[ForwardSweep]) -> None:
        self._stack, self._plan, self._sweeps = stack, plan, sweeps
        pairs = zip(stack._cells, sweeps, strict=True)
        links = [Link(sweep, cell._device, cell.output_shape) for cell, sweep in pairs]
        self._chain = Chain(plan, links, backward=False)

    def run(self, start: int, source: Array, target: Array) -> None:
        self._chain.run(start, source, target)

    def finish(self) -> Any:
        return tuple(self._chain.results)

    def reverse(self, d_state: Any) -> Sweep:
        stack = self._stack
        parts = zip(stack._cells, self._sweeps, stack._parts(d_state), strict=True)
        links = [
            Link(sweep.reverse(d), cell._device, cell._input_shape) for cell, sweep, d in parts
        ]
        return _Backward(Chain(self._plan, links[::-1], backward=True))


class _Backward(Sweep):
    def __init__(self, chain: Chain) -> None:
        self._chain = chain

    def run(self, start: int, source: Array, target: Array) -> None:
        self._chain.run(start, source, target)

    def finish(self) -> tuple[Any, Gradients]:
        results = self._chain.results[::-1]
        grads: Gradients = {}
        for _, more in results:
            add_gradients(grads, more)
        return tuple([d_state for d_state, _ in results]), grads
