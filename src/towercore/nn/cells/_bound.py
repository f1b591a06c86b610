"""Cells that are bound to their parameters and to an input shape."""

from abc import ABC, abstractmethod
from typing import Any

from towercore._kernels.arrays.memory import empty
from towercore.devices._device import Device
from towercore.errors import InvalidArgumentError
from towercore.nn.cells import _inputs
from towercore.nn.cells._sweep import (
    Array,
    Course,
    ForwardSweep,
    Gradients,
    Shape,
    complete,
    new_tuple,
)


class BoundCell(ABC):
    """One step of a cell, with its parameters at hand: what `RNNCell.create_cell` returns.

    Attributes
    ----------
    output_shape : tuple of int
        The shape of one row's output.
    state_shape : tree of shapes
        The shapes of one row's state, such as ``(4,)`` or ``{"sum": (4,), "count": ()}``.

    Examples
    --------
    >>> bound = tc.nn.GRUCell("gru", 4).create_cell(tc.nn.Mode.TRAINING, (3,))
    >>> output, state, saved = bound.step(np.ones((2, 3), np.float32), None)
    >>> dx, d_state, grads = bound.step_backward(saved, np.ones_like(output), None)
    >>> bound.output_shape, dx.shape, grads["gru/kernel"].shape
    ((4,), (2, 3), (3, 12))
    """

    output_shape: Shape
    state_shape: Any

    @abstractmethod
    def step(self, x: Array, state: Any) -> tuple[Array, Any, Any]:
        """Return ``(output, state, saved)`` for a batch, without writing to the arguments.

        `saved` is anything that `step_backward` will need. Rows must not depend on each other:
        with ragged sequences, a step gets only the rows that have not ended.
        """

    def step_backward(
        self, saved: Any, d_output: Array, d_state: Any
    ) -> tuple[Array, Any, Gradients]:
        """Return ``(dx, d_state, grads)``, with `grads` under the names of the parameters."""
        raise InvalidArgumentError(
            f"{type(self).__name__} has no step_backward, so it has no backward pass"
        )


class SweepingCell(BoundCell):
    """A bound cell that runs whole sequences. Its step is a sequence of length one."""

    _label: str
    _input_shape: Shape
    _devices: tuple[Device | None, ...] = (None,)  # those that its cells run on, each once
    _device: Device | None = None  # the one that all of it runs on, if there is one

    def _run_on(self, devices: list[Device | None]) -> None:
        self._devices = tuple(dict.fromkeys(devices))
        self._device = devices[0] if len(self._devices) == 1 else None

    @abstractmethod
    def _begin(self, course: Course, state: Any) -> ForwardSweep:
        """Check the state, of which None stands for zeros, and draw any random numbers."""

    def _step(self, x: Array, state: Any, keep: bool) -> tuple[Array, Any, Any]:
        batch, dtype, device = len(x), x.dtype, self._device
        course = new_tuple(Course, (1, batch, dtype, keep, None, None, ()))
        sweep = self._begin(course, state)
        placement = None if device is None else device._placement
        output = empty((batch, *self.output_shape), dtype, placement)
        return output, complete(sweep, x[None], output[None], device), (self, course, sweep)

    def step(self, x: Array, state: Any) -> tuple[Array, Any, Any]:
        x = _inputs.real_input(x, lambda: self._label, ("batch",))
        _inputs.shaped(x, (len(x), *self._input_shape), self._label, "an input")
        return self._step(x, state, keep=True)

    def step_backward(
        self, saved: Any, d_output: Array, d_state: Any
    ) -> tuple[Array, Any, Gradients]:
        _, course, forward = saved
        shape = (course.batch, *self.output_shape)
        d_output = _inputs.gradient(d_output, shape, course.dtype, self._label, "d_output")
        sweep = forward.reverse(d_state, True)
        placement = None if self._device is None else self._device._placement
        dx = empty((course.batch, *self._input_shape), course.dtype, placement)
        d_state, grads = complete(sweep, d_output[None], dx[None], self._device)
        return dx, d_state, grads
