"""Cells on top of each other."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from towercore._kernels.nn.stream import Plan
from towercore._quoting import quoted
from towercore.devices._device import Device
from towercore.nn._gradients import add_gradients
from towercore.nn._layer import Mode
from towercore.nn.cells import _inputs
from towercore.nn.cells._bound import BoundCell, SweepingCell
from towercore.nn.cells._cell import RNNCell, as_cell
from towercore.nn.cells._pipeline import Chain, Link
from towercore.nn.cells._reuse import Watched
from towercore.nn.cells._sweep import Array, Course, ForwardSweep, Gradients, Shape, Sweep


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
            raise self._error(f"cells must be a list of RNNCells, got {quoted(cells)}")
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

    def _watch_binding(self) -> Watched | None:
        watched: Watched = [(self, ("name", "cells"))]
        for cell in self.cells:
            if (inner := cell._watched()) is None:
                return None
            watched += inner
        return watched if type(self.cells) is tuple else None  # A list could change unseen.

    def _zeros(self, batch: int, dtype: np.dtype[Any] | None) -> Any:
        return tuple([cell.zero_state(batch, dtype) for cell in self.cells])


class _BoundStack(SweepingCell):
    def __init__(self, label: str, cells: list[SweepingCell]) -> None:
        self._label, self._cells, self._input_shape = label, cells, cells[0]._input_shape
        self._run_on([device for cell in cells for device in cell._devices])
        self._products = sum(cell._products for cell in cells)
        self.output_shape = cells[-1].output_shape
        self.state_shape = tuple([cell.state_shape for cell in cells])
        self._links = [Link(cell._device, cell.output_shape) for cell in cells]
        self._expected = f"a tuple of {len(cells)} states"

    def _add_step(self, plan: Plan, x: Array, device: Device | None) -> Array:
        for cell in self._cells:
            x = cell._add_step(plan, x, device)
        return x

    def _begin(self, course: Course, state: Any) -> ForwardSweep:
        parts = _inputs.parts(state, len(self._cells), self._label, self._expected)
        sweeps = [cell._begin(course, parts[i]) for i, cell in enumerate(self._cells)]
        forward = _Forward(course, sweeps, self._links)
        forward.stack = self
        return forward


class _Forward(Chain[ForwardSweep]):
    stack: _BoundStack

    def finish(self) -> Any:
        return tuple(self._results)

    def reverse(self, d_state: Any, wrt_state: bool) -> Sweep:
        stack = self.stack
        parts = _inputs.parts(d_state, len(stack._cells), stack._label, stack._expected)
        sweeps = [sweep.reverse(parts[i], wrt_state) for i, sweep in enumerate(self._sweeps)]
        links = [Link(cell._device, cell._input_shape) for cell in stack._cells]
        return _Backward(self._course, sweeps[::-1], links[::-1])


class _Backward(Chain[Sweep]):
    _backward = True

    def finish(self) -> tuple[Any, Gradients]:
        results = self._results[::-1]
        grads: Gradients = {}
        for _, more in results:
            add_gradients(grads, more)
        return tuple([d_state for d_state, _ in results]), grads
