"""Runs a user's cell inside a program, one step at a time, on the rows that are not skipped."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from towercore._kernels import program as kernels
from towercore.errors import InvalidArgumentError
from towercore.nn import _inputs
from towercore.nn._frames import Scope, current_frame
from towercore.nn._gradients import add_gradients
from towercore.nn._inputs import Array
from towercore.nn.cells._bound import BoundCell
from towercore.nn.program._forms import Tree
from towercore.nn.program._operations import Course, Gradients, Operation, Value
from towercore.nn.program._schedule import stop_if_cancelled

Rows = slice | Array
_ALL = slice(None)


def _take(leaves: list[Any], rows: Rows) -> list[Any]:
    return [None if leaf is None else leaf[rows] for leaf in leaves]


def _put(leaves: list[Any], rows: Rows, parts: list[Any]) -> list[Any]:
    """New leaves with `rows` replaced. The old ones may be among what a step has saved."""
    if rows is _ALL:
        return parts
    merged = [
        None if leaf is None else leaf.astype(np.result_type(leaf, part))
        for leaf, part in zip(leaves, parts, strict=True)
    ]
    for leaf, part in zip(merged, parts, strict=True):
        if leaf is not None:
            leaf[rows] = part
    return merged


def _copies(leaves: list[Any]) -> list[Any]:
    return [None if leaf is None else leaf.copy() for leaf in leaves]


class UsersCell:
    """A user's bound cell, and the frame that it was bound in, which its steps run in too."""

    def __init__(self, label: str, cell: BoundCell) -> None:
        for name in ("output_shape", "state_shape", "step"):
            if not hasattr(cell, name):
                raise InvalidArgumentError(
                    f"{label}: expected create_cell_without_context to return a BoundCell, "
                    f"got a {type(cell).__name__} with no {name}"
                )
        self.label, self.cell, self.frame = label, cell, current_frame.get()
        self.output_shape = _inputs.as_shape(cell.output_shape, f"{label}: a size in output_shape")

    @cached_property
    def form(self) -> Tree:
        return Tree.of_shapes(self.label, self.cell.state_shape, self.frame[2])

    def begin(
        self,
        op: Operation,
        course: Course,
        state: list[Any],
        masks: Mapping[Value, Array],
        starts: list[Any],
    ) -> "_Forward":
        course = course._replace(dtype=op.inputs[0].dtype or course.dtype)
        return _Forward(self, op, course, state, [masks.get(m) for m in op.inputs[1:]], starts)


class _Stepper:
    """Takes a user's cell through each chunk, and keeps its leaves of the run's state current."""

    direction = 1  # of time

    def __init__(self, users: UsersCell, op: Operation, course: Course, state: list[Any]) -> None:
        self.users, self.op, self.course, self.form = users, op, course, users.form
        self.state = state[op.leaves] = _copies(self._filled(state[op.leaves], course.batch))

    def __call__(self, run: kernels.ProgramRun, start: int) -> None:
        source, target = run.view(self.op.inputs[0], start), run.view(self.op.outputs[0], start)
        with Scope(self.users.frame, None, None):
            for index in range(len(source))[:: self.direction]:
                stop_if_cancelled()
                rows, count = self._rows(start + index)
                if rows is not _ALL:
                    target[index] = 0
                if count:
                    # The input is copied, since the step may keep it and its buffer is reused.
                    target[index, rows] = self.step(start + index, source[index, rows].copy(), rows)
        stop_if_cancelled()
        run.state[self.op.leaves] = _copies(self.state)

    def step(self, step: int, source: Array, rows: Rows) -> Array:
        raise NotImplementedError

    def _rows(self, step: int) -> tuple[Rows, int]:
        """The rows that are active at a step, and how many they are."""
        active = self.course.active
        if active is None or active[step].all():
            return _ALL, self.course.batch
        rows = np.flatnonzero(active[step])
        return rows, len(rows)

    def _filled(self, leaves: list[Any], count: int) -> list[Any]:
        """The leaves, with `count` rows of zeros for each array that is given as None."""
        return [
            np.zeros((count, *leaf.shape), self.course.dtype) if value is None and leaf else value
            for leaf, value in zip(self.form.parts, leaves, strict=True)
        ]

    def _returned(self, result: Any, method: str, count: int, what: str) -> tuple[Any, Any, Any]:
        """Check the three values that a step returned, and turn the second into its leaves."""
        if type(result) is not tuple or len(result) != 3:
            expected = f"three values from {method}"
            result = _inputs.parts(() if result is None else result, 3, self.users.label, expected)
        course = self.course if count == self.course.batch else self.course._replace(batch=count)
        return (
            result[0],
            self._filled(self.form.leaves(result[1], course, what=what), count),
            result[2],
        )


class _Forward(_Stepper):
    def __init__(
        self,
        users: UsersCell,
        op: Operation,
        course: Course,
        state: list[Any],
        masks: list[Any],
        starts: list[Any],
    ) -> None:
        super().__init__(users, op, course, state)
        self._masks, self._starts = masks, starts
        self.saved: dict[int, Any] = {}

    def masked(self, leaves: list[Any], step: int, rows: Rows, starts: list[Any]) -> list[Any]:
        """Apply a step's resets and dropout to rows of the state, or of its gradient."""
        resets = self.course.resets
        if resets is not None and (reset := resets[step, rows]).any():
            leaves = _copies(leaves)
            for leaf, start in zip(leaves, starts, strict=True):
                if leaf is not None:
                    leaf[reset] = 0 if start is None else start[rows][reset]
        return [
            leaf if mask is None else leaf * mask[step, rows]
            for leaf, mask in zip(leaves, self._masks, strict=True)
        ]

    def step(self, step: int, source: Array, rows: Rows) -> Array:
        users, count = self.users, len(source)
        leaves = self.masked(_take(self.state, rows), step, rows, self._starts)
        result = users.cell.step(source, self.form.structure.rebuild(leaves))
        output, leaves, saved = self._returned(result, "step", count, "the new state")
        self.state = _put(self.state, rows, leaves)
        if self.course.keep:
            self.saved[step] = saved
        return _inputs.shaped(output, (count, *users.output_shape), users.label, "an output")

    def reverse(self, op: Operation, d_state: list[Any]) -> "_Backward":
        return _Backward(self, op, d_state)


class _Backward(_Stepper):
    direction = -1

    def __init__(self, forward: _Forward, op: Operation, d_state: list[Any]) -> None:
        super().__init__(forward.users, op, forward.course, d_state)
        self._forward = forward
        self.grads: Gradients = {}

    def step(self, step: int, source: Array, rows: Rows) -> Array:
        forward, users, count = self._forward, self.users, len(source)
        d_state = self.form.structure.rebuild(_take(self.state, rows))
        result = users.cell.step_backward(forward.saved[step], source, d_state)
        dx, leaves, grads = self._returned(result, "step_backward", count, "d_state")
        if not isinstance(grads, Mapping):
            raise InvalidArgumentError(
                f"{users.label}: expected a dict of gradients from step_backward, "
                f"empty if there are no parameters, got a {type(grads).__name__}"
            )
        leaves = forward.masked(leaves, step, rows, [None] * len(leaves))
        self.state = _put(self.state, rows, leaves)
        add_gradients(self.grads, grads)
        shape = (count, *self.op.outputs[0].shape)
        return _inputs.gradient(dx, shape, self.course.dtype, users.label, "dx")
