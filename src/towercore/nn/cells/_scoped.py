"""Keeps a bound cell in the scope that it was made in: its path, its device and its trace."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from towercore import tracing
from towercore._kernels.nn.stream import Plan
from towercore.devices._device import Device
from towercore.devices._scope import current
from towercore.nn._frames import Scope, current_frame, join
from towercore.nn.cells._bound import SweepingCell
from towercore.nn.cells._resets import Restarting
from towercore.nn.cells._stepwise import StepwiseCell
from towercore.nn.cells._sweep import STAY, Array, Course, ForwardSweep, Gradients, Sweep


class ScopedCell(SweepingCell):
    """Made inside a layer's scope. `name` leads its gradients' paths, and a trace shows `label`.

    `zero_state` is the layer's method of that name, if a subclass has overridden it.
    """

    def __init__(
        self,
        cell: SweepingCell,
        label: str,
        name: str | None,
        is_traced: bool,
        zero_state: Callable[[int, Any], Any] | None,
    ) -> None:
        self._cell, self._label, self._name, self._is_traced = cell, label, name, is_traced
        self._zero_state = zero_state
        self._input_shape, self._products = cell._input_shape, cell._products
        self.output_shape, self.state_shape = cell.output_shape, cell.state_shape
        here = current()
        self._run_on([here if device is None else device for device in cell._devices])
        # Only a user's step reads the frame. Other cells are kept by their layer, and a reference
        # back to it would leave its weights to the garbage collector.
        self._is_users = isinstance(cell, StepwiseCell)
        self._frame = current_frame.get() if self._is_users else (None, "", None)

    def _scope(self, suffix: str = "") -> AbstractContextManager[None]:
        if self._is_users or tracing._active:
            return Scope(self._frame, None, self._label + suffix if self._is_traced else None)
        return STAY

    def _add_step(self, plan: Plan, x: Array, device: Device | None) -> Array:
        return self._cell._add_step(plan, x, self._device)

    def _begin(self, course: Course, state: Any) -> ForwardSweep:
        has_resets = course.resets is not None and course.resets.any()
        zero = None
        if self._zero_state is not None and (state is None or has_resets):
            zero = self._zero_state(course.batch, course.dtype)
            state = zero if state is None else state
        if zero is not None and has_resets:
            sweep: ForwardSweep = Restarting(self._cell, course, state, zero)
        else:
            sweep = self._cell._begin(course, state)
        return _Forward(self, sweep) if course.keep or self._is_users or tracing._active else sweep


class _Forward(ForwardSweep):
    def __init__(self, cell: ScopedCell, sweep: ForwardSweep) -> None:
        self._cell, self._sweep = cell, sweep

    def run(self, start: int, source: Array, target: Array) -> None:
        with self._cell._scope():
            self._sweep.run(start, source, target)

    def finish(self) -> Any:
        return self._sweep.finish()

    def reverse(self, d_state: Any, wrt_state: bool) -> Sweep:
        return _Backward(self._cell, self._sweep.reverse(d_state, wrt_state))


class _Backward(Sweep):
    def __init__(self, cell: ScopedCell, sweep: Sweep) -> None:
        self._cell, self._sweep = cell, sweep

    def run(self, start: int, source: Array, target: Array) -> None:
        with self._cell._scope(" (backward)"):
            self._sweep.run(start, source, target)

    def finish(self) -> tuple[Any, Gradients]:
        with self._cell._scope(" (backward)"):
            d_state, grads = self._sweep.finish()
        name = self._cell._name or ""
        return d_state, {join(name, path): gradient for path, gradient in grads.items()}
