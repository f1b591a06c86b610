"""Keeps a bound cell in the scope that it was made in: its path, its device and its trace."""

from typing import Any

from towercore.devices._scope import current
from towercore.nn._frames import Scope, current_frame
from towercore.nn._layer import Layer
from towercore.nn.cells._bound import SweepingCell
from towercore.nn.cells._sweep import Array, ForwardSweep, Gradients, Plan, Sweep


class ScopedCell(SweepingCell):
    """Made inside `layer`'s scope. Its gradients' paths begin with the layer's name."""

    def __init__(self, layer: Layer, cell: SweepingCell) -> None:
        self._layer, self._cell, self._frame = layer, cell, current_frame.get()
        self._label, self._input_shape = layer._label(), cell._input_shape
        self.output_shape, self.state_shape = cell.output_shape, cell.state_shape
        self._devices = cell._devices
        here = current()
        if here is not None:
            self._devices = tuple(dict.fromkeys(here if d is None else d for d in cell._devices))

    def _scope(self, label: str | None) -> Scope:
        device = self._device
        return Scope(self._frame, None if device is None or device == current() else device, label)

    def _begin(self, plan: Plan, state: Any) -> ForwardSweep:
        return _Forward(self, self._cell._begin(plan, state))


class _Forward(ForwardSweep):
    def __init__(self, cell: ScopedCell, sweep: ForwardSweep) -> None:
        self._cell, self._sweep = cell, sweep

    def run(self, start: int, source: Array, target: Array) -> None:
        with self._cell._scope(self._cell._label):
            self._sweep.run(start, source, target)

    def finish(self) -> Any:
        return self._sweep.finish()

    def reverse(self, d_state: Any) -> Sweep:
        return _Backward(self._cell, self._sweep.reverse(d_state))


class _Backward(Sweep):
    def __init__(self, cell: ScopedCell, sweep: Sweep) -> None:
        self._cell, self._sweep, self._label = cell, sweep, f"{cell._label} (backward)"

    def run(self, start: int, source: Array, target: Array) -> None:
        with self._cell._scope(self._label):
            self._sweep.run(start, source, target)

    def finish(self) -> tuple[Any, Gradients]:
        with self._cell._scope(self._label):
            d_state, grads = self._sweep.finish()
        return d_state, self._cell._layer._prefix(grads)
