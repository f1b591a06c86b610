"""Sweeps: one call of a program over a sequence, forward or backward."""

from typing import Any

import numpy as np

from towercore._kernels.arrays.memory import empty
from towercore._kernels.program import core
from towercore.nn._frames import join
from towercore.nn._gradients import add_gradients
from towercore.nn._inputs import Array
from towercore.nn.program._operations import Course, Gradients, Value
from towercore.nn.program._program import Program
from towercore.nn.program._resets import directed
from towercore.strategies import current_strategy


def begin_users_cells(
    program: Program,
    cells: list[Any],
    run: core.Run,
    course: Course,
    masks: dict[Value, Array],
    starts: list[Any],
) -> dict[int, Any]:
    """Give the run a stepper for each of the users' bound cells, by its operation's position."""
    operations = enumerate(program.forward.operations)
    own = [(position, op) for position, op in operations if op.kind == core.CALL and not op.detail]
    run.calls = {
        position: cell.begin(op, course, run.state, masks, starts[op.leaves])
        for (position, op), cell in zip(own, cells, strict=True)
    }
    return run.calls


def _draw_masks(program: Program, course: Course, state: list[Any]) -> dict[Value, Array]:
    """The factors of dropout. A leaf of the state that is not of floats gets none."""
    spared = {
        mask
        for op in program.forward.operations
        for mask, leaf in zip(op.inputs[1:], state[op.leaves], strict=False)
        if leaf is not None and leaf.dtype.kind != "f"
    }
    masks: dict[Value, Array] = {}
    for dropout in program.parts.dropouts:
        rng = current_strategy()._generator(dropout.label)
        for value, rate in dropout.draws:
            if value not in spared:
                mask = empty((course.steps, course.batch, *value.shape), course.dtype)
                rng.random(dtype=course.dtype, out=mask)
                np.greater_equal(mask, rate, out=mask)
                mask *= 1 / (1 - rate)
                masks[value] = masks[value] * mask if value in masks else mask
    return masks


class Sweep:
    """It is begun on the calling thread, which checks the state and draws any random numbers.

    `x` and the `targets` are (steps, batch, ...). `drive` may be called on another thread.
    """

    _ended_rows: Array | None = None  # those whose final state is to be reset
    _masks: dict[Value, Array] = {}  # noqa: RUF012
    _steppers: dict[int, Any] = {}  # noqa: RUF012

    def __init__(
        self,
        program: Program,
        cells: list[Any],
        course: Course,
        x: Array,
        targets: list[Array],
        state: Any,
        reverse: bool = False,
    ) -> None:
        if reverse or course.resets is not None:
            course, self._ended_rows = directed(course, reverse)
        if reverse:
            x, targets = x[::-1], [y[::-1] for y in targets]
        self.program, self.course, self._reverse = program, course, reverse
        self.schedule, leaves = program.forward, program.form.leaves(state, course)
        self.run = run = core.Run(program.forward.listing)
        run.begin(course, x, targets, leaves)
        self._starts: list[Any] = [None] * len(leaves)
        if course.resets is not None and (course.resets.any() or self._ended_rows is not None):
            self._starts = leaves if state is None else program.form.leaves(None, course)
            run.restart_from(self._starts)
        if program.parts.dropouts:
            self._masks = _draw_masks(program, course, leaves)
            for value, mask in self._masks.items():
                run.give(value, mask)
        if cells:
            self._steppers = begin_users_cells(
                program, cells, run, course, self._masks, self._starts
            )

    def drive(self) -> None:
        self.schedule.drive(self.run, self.course.steps, self.course.batch)

    def finish(self) -> Any:
        """The final state."""
        leaves, rows = self.run.finish(), self._ended_rows
        if rows is not None:
            for leaf, start in zip(leaves, self._starts, strict=True):
                if leaf is not None:
                    leaf[rows] = 0 if start is None else start[rows]
        return self.program.structure.rebuild(leaves)


class BackwardSweep:
    """It fills `dx`, and leaves the `forward` sweep as it is, so that another may follow."""

    def __init__(self, forward: Sweep, dy: Array, dx: Array, d_state: Any, wrt_state: bool) -> None:
        self.program, self.course = program, course = forward.program, forward.course
        if forward._reverse:
            dy, dx = dy[::-1], dx[::-1]
        self.schedule, leaves = program.backward, program.form.leaves(d_state, course, True)
        if (rows := forward._ended_rows) is not None:  # Nothing passes back through these.
            leaves = [leaf if leaf is None else leaf.copy() for leaf in leaves]
            for leaf in leaves:
                if leaf is not None:
                    leaf[rows] = 0
        self.run = run = core.Run(self.schedule.listing)
        run.begin(course, dy, [dx], leaves, forward.run, wrt_state)
        for value, mask in forward._masks.items():
            run.give(value, mask)
        run.calls = self._steppers = {
            position: forward._steppers[op.origin].reverse(op, run.state)
            for position, op in enumerate(self.schedule.operations)
            if op.kind == core.CALL
        }

    def drive(self) -> None:
        self.schedule.drive(self.run, self.course.steps, self.course.batch)

    def finish(self, name: str | None) -> tuple[Any, Gradients]:
        """The gradients of the initial state and of the weights, whose paths `name` leads."""
        grads: Gradients = {}
        for position, op in reversed(list(enumerate(self.schedule.operations))):
            if op.kind in (core.CALL, core.CELL_BACKWARD):
                is_users = op.kind == core.CALL
                own = self._steppers[position].grads if is_users else self.run.gradients(position)
                path = join(name or "", op.path)
                add_gradients(grads, {join(path, key): value for key, value in own.items()})
        return self.program.structure.rebuild(self.run.finish()), grads
