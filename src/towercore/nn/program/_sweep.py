"""Sweeps: one call of a program over a sequence, forward or backward."""

from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from towercore._kernels import program as kernels
from towercore._kernels.arrays import empty
from towercore.nn._frames import join
from towercore.nn._gradients import add_gradients
from towercore.nn._inputs import Array
from towercore.nn.program._operations import Course, Gradients, Value
from towercore.nn.program._program import Program
from towercore.nn.program._resets import directed
from towercore.strategies import current_strategy

# A program, the users' bound cells in it, and the packed weights to use, or None for the latest.
Bound = tuple[Program, list[Any], list[Any] | None]


def begin_users_cells(
    run: kernels.ProgramRun,
    cells: list[Any],
    course: Course,
    masks: Mapping[Value, Array],
    starts: list[Any] | None,
) -> dict[int, Any]:
    """Give the run a stepper for each of the users' bound cells, by its operation's position."""
    listing, starts = run.listing, starts or [None] * len(run.state)
    run.calls, remaining = {}, iter(cells)
    for position, op in enumerate(listing.operations):
        if op.kind == kernels.CALL and op.detail is None:
            stepper = next(remaining).begin(op, course, run.state, masks, starts[op.leaves])
            may_repeat = position < listing.last_layer_call
            run.calls[position] = partial(_step_once, stepper, position) if may_repeat else stepper
    return run.calls


def _step_once(stepper: Any, position: int, run: kernels.ProgramRun, start: int) -> None:
    """A stream that runs its program again in one call reuses what a user's cell gave before."""
    output, leaves = run.view(stepper.op.outputs[0], start), stepper.op.leaves
    if position in run.results:
        output[...], run.state[leaves] = run.results[position]
    else:
        stepper(run, start)
        run.results[position] = output.copy(), run.state[leaves]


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


class Sweep(kernels.ProgramRun):
    """The forward pass of one call.

    It is made on the calling thread, which checks the state and draws any random numbers. `drive`
    may then be called on another. The first `axes` axes of `x` and of the `targets` are time and
    batch, or for a single step only the batch.
    """

    reverse = False
    ended_rows: Array | None = None  # the rows whose final state is to be reset
    masks: Mapping[Value, Array] = MappingProxyType({})
    steppers: Mapping[int, Any] = MappingProxyType({})
    _starts: list[Any] | None = None

    def __init__(
        self,
        bound: Bound,
        course: Course,
        x: Array,
        targets: list[Array],
        state: Any,
        axes: int = 2,
        reverse: bool = False,
    ) -> None:
        if reverse or course.resets is not None:
            self.reverse, (course, self.ended_rows) = reverse, directed(course, reverse)
            if reverse:
                x, targets = x[::-1], [y[::-1] for y in targets]
        program, cells, weights = bound
        self.begin(program, course, x, targets, axes, state, weights)
        if course.resets is not None and (course.resets.any() or self.ended_rows is not None):
            self._starts = self.first_state if state is None else program.form.leaves(None, course)
            self.restart_from(self._starts)
        if program.parts.dropouts:
            self.masks = _draw_masks(program, course, self.first_state)
            for value, mask in self.masks.items():
                self.give(value, mask)
        if cells:
            self.steppers = begin_users_cells(self, cells, course, self.masks, self._starts)

    def final_state(self) -> Any:
        if self.ended_rows is not None:
            for leaf, start in zip(self.state, self._starts or (), strict=True):
                if leaf is not None:
                    leaf[self.ended_rows] = 0 if start is None else start[self.ended_rows]
        return self.finish()


class BackwardSweep(kernels.ProgramRun):
    """The backward pass of one call, which fills `dx`. It can be repeated on one `forward`."""

    def __init__(self, forward: Sweep, dy: Array, dx: Array, d_state: Any, wrt_state: bool) -> None:
        program, course, listing = forward.program, forward.course, forward.program.backward
        if forward.reverse:
            dy, dx = dy[::-1], dx[::-1]
        if (rows := forward.ended_rows) is not None:  # No gradient passes through a final reset.
            leaves = program.form.leaves(d_state, course, True)
            leaves = [leaf if leaf is None else leaf.copy() for leaf in leaves]
            for leaf in leaves:
                if leaf is not None:
                    leaf[rows] = 0
            d_state = program.structure.rebuild(leaves)
        self.begin(program, course, dy, [dx], 2, d_state, None, forward, wrt_state)
        for value, mask in forward.masks.items():
            self.give(value, mask)
        self.calls = {
            position: forward.steppers[op.origin].reverse(op, self.state)
            for position, op in enumerate(listing.operations if forward.steppers else ())
            if op.kind == kernels.CALL
        }

    def all_gradients(self, name: str | None) -> tuple[Any, Gradients]:
        """The gradients of the initial state, and of the weights by path under `name`."""
        grads: Gradients = {}
        for position, op in reversed(list(enumerate(self.listing.operations))):
            if op.kind in (kernels.CALL, kernels.CELL_BACKWARD):
                is_users = op.kind == kernels.CALL
                own = self.calls[position].grads if is_users else self.gradients(position)
                prefix = f"{path}/" if (path := join(name or "", op.path)) else ""
                own = {prefix + key: value for key, value in own.items()}
                grads = add_gradients(grads, own) if grads else own
        return self.finish(), grads
