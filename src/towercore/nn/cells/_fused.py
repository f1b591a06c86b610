"""A built-in cell once it is bound. Its sweeps run in the kernels, with no Python for each step."""

from typing import Any

import numpy as np

from towercore._kernels.nn.recurrent import Forward, Weights
from towercore.errors import InvalidArgumentError
from towercore.nn.cells import _inputs
from towercore.nn.cells._bound import SweepingCell
from towercore.nn.cells._stages import steps_between_checks, stop_if_cancelled
from towercore.nn.cells._sweep import Array, Course, ForwardSweep, Shape


class FusedCell(SweepingCell):
    """A built-in cell, bound to one version of its weights. Its sweeps call it back for checks."""

    _steps_between_checks = staticmethod(steps_between_checks)
    _stop_if_cancelled = staticmethod(stop_if_cancelled)

    def __init__(self, label: str, weights: Weights, input_shape: Shape, state_shape: Any) -> None:
        self._label, self._weights, self._input_shape = label, weights, input_shape
        self.output_shape, self.state_shape = getattr(state_shape, "h", state_shape), state_shape

    def _begin(self, course: Course, state: Any) -> ForwardSweep:
        steps, batch, dtype, keep, active, resets, state_dropout = course
        if dtype != self._weights.dtype:
            raise InvalidArgumentError(
                f"{self._label}: expected an input of {self._weights.dtype}, got {dtype}"
            )
        h_mask = course.state_mask(self.output_shape) if state_dropout else None
        return Forward(self, self._weights, steps, batch, keep, active, resets, h_mask, state)

    def _pair(self, state: Any) -> Any:
        return _inputs.parts(state, 2, self._label, "an LSTMState(h, c)")

    def _converted(self, part: Any, shape: Shape, name: str, is_gradient: bool) -> Array:
        """Return h or c, or its gradient, as a contiguous array of the weights' dtype."""
        label, dtype = self._label, self._weights.dtype
        if is_gradient:
            return np.array(_inputs.gradient(part, shape, dtype, label, f"d_{name}"), order="C")
        array = _inputs.shaped(part, shape, label, f"a state {name}")
        # The zero state of a cell that has seen no input may be of the other float type.
        if array.dtype.type is not dtype.type and (array.dtype.kind != "f" or array.any()):
            raise InvalidArgumentError(
                f"{label}: expected a state {name} of {dtype}, got {array.dtype}"
            )
        return np.array(array, dtype, order="C")
