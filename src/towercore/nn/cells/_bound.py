"""Cells that are bound to their parameters and to an input shape."""

from abc import ABC, abstractmethod
from operator import attrgetter, is_
from typing import Any

from towercore._kernels.arrays import empty
from towercore.errors import InvalidArgumentError
from towercore.nn import _inputs
from towercore.nn._inputs import Array, Shape
from towercore.nn.program._operations import Course, Gradients, new_tuple
from towercore.nn.program._sweep import BackwardSweep, Bound, Sweep

_version = attrgetter("_state")  # which each assignment to a variable replaces


class BoundCell(ABC):
    """One step of a cell, with its parameters at hand: what `RNNCell.create_cell` returns.

    To write a cell, subclass this, set the two attributes, and write `step`. For training, also
    write `step_backward`. A driver's output has the dtype of its input, whatever `step` returns.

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


def take_step(bound: Bound, x: Array, state: Any, keep: bool) -> tuple[Any, Any, Sweep]:
    """Run one step as a sequence of length one. Returns the output, the state and the sweep."""
    program, batch, dtype = bound[0], len(x), x.dtype
    course = new_tuple(Course, (1, batch, dtype, keep, None, None, None))
    value, device = program.outputs[0], program.device
    output = empty((batch, *value.shape), dtype, None if device is None else device._placement)
    sweep = Sweep(bound, course, x, [output], state, 1)
    sweep.drive()
    state = sweep.finish()
    return output if value.fields is None else value.fields.split(output), state, sweep


def take_step_back(
    forward: Sweep, d_output: Any, d_state: Any, label: str, name: str | None
) -> tuple[Array, Any, Gradients]:
    """The backward pass of `take_step`. Returns ``(dx, d_state, grads)``."""
    program, (_, batch, dtype, *_) = forward.program, forward.course
    device = program.backward.schedule.device
    shape = (batch, *program.outputs[0].shape)
    d_output = _inputs.gradient(d_output, shape, dtype, label, "d_output")
    dx = empty((batch, *program.parts.source.shape), dtype, device and device._placement)
    sweep = BackwardSweep(forward, d_output[None], dx[None], d_state, True)
    sweep.drive()
    return dx, *sweep.all_gradients(name)


class ProgramCell(BoundCell):
    """A `BoundCell` that runs a program, with the weights as they were when it was made.

    `cells` are the users' bound cells in the program, and `name` starts the paths of its gradients.
    """

    def __init__(self, bound: Bound, label: str, name: str | None) -> None:
        program, self.cells, _ = bound
        self.program, self.label, self.name = program, label, name
        self._versions = list(map(_version, program.variables))
        self._bound = program, self.cells, program.forward.present_weights()
        self.output_shape, self.state_shape = program.outputs[0].shape, program.form.shape

    def has_present_weights(self) -> bool:
        """Whether no weight has been assigned since it was bound."""
        return all(map(is_, self._versions, map(_version, self.program.variables)))

    def check_input(self, shape: Shape, dtype: Any) -> None:
        """Refuse rows of another shape than it was bound to, or another dtype than its weights'."""
        if shape != (expected := self.program.parts.source.shape):
            raise InvalidArgumentError(
                f"{self.label}: expected an input whose rows have shape {expected}, got {shape}"
            )
        for needed, label in self.program.parts.dtypes:
            if dtype is not None and dtype != needed:
                raise InvalidArgumentError(f"{label}: expected an input of {needed}, got {dtype}")

    def step(self, x: Array, state: Any) -> tuple[Array, Any, Any]:
        x = _inputs.real_input(x, lambda: self.label, ("batch",))
        self.check_input(x.shape[1:], x.dtype)
        return take_step(self._bound, x, state, True)

    def step_backward(
        self, saved: Any, d_output: Array, d_state: Any
    ) -> tuple[Array, Any, Gradients]:
        return take_step_back(saved, d_output, d_state, self.label, self.name)
