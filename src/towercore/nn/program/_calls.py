"""The operations that call a user's layer in a stream, and that take its result as arrays.

A run's `results` has a pair of an output and a state for each such call so far. If the list is not
empty at the start, those calls have already been made for this step, and are not made again.
"""

from collections.abc import Callable
from contextvars import copy_context
from typing import Any, NamedTuple

from towercore._kernels.arrays.trees import flatten
from towercore._kernels.program import core
from towercore.nn._frames import current_frame
from towercore.nn._inputs import FLOAT32
from towercore.nn.program._forms import Form
from towercore.nn.program._operations import Course, Value


class ReshapedError(Exception):
    """A user's layer has returned something of another form than the program was built for."""


class Result:
    """What a call returns, which need be no array unless a built-in layer reads it."""

    def __init__(self, number: int) -> None:
        self.number = number


class Carrying(NamedTuple):
    """The state of a layer that is called, and its place among the leaves."""

    form: Form
    leaves: slice


class Call:
    """Calls ``function(x, state)`` in the current layer's frame. `x` is a tree of values."""

    def __init__(
        self,
        function: Callable[[Any, Any], tuple[Any, Any]],
        x: Any,
        number: int,
        batch_first: bool,
        carrying: Carrying | None,
    ) -> None:
        self._function, self._number, self._frame = function, number, current_frame.get()
        self.arguments, self._structure = flatten(x)
        self._time, self._carrying = int(batch_first), carrying
        self._state = flatten(carrying and carrying.form.outline)[1]

    def __call__(self, run: core.Run, start: int) -> None:
        results, carrying = run.results, self._carrying
        if len(results) == self._number:
            arguments = [
                results[each.number][0]
                if type(each) is Result
                else run.view(each, 0).swapaxes(0, self._time).copy()
                for each in self.arguments
            ]
            state = carrying and self._state.rebuild(run.state[carrying.leaves])
            results.append(
                copy_context().run(self._call, self._structure.rebuild(arguments), state)
            )
        if carrying:
            course = Course(1, run.batch, FLOAT32)
            run.state[carrying.leaves] = carrying.form.leaves(results[self._number][1], course)

    def _call(self, x: Any, state: Any) -> tuple[Any, Any]:
        current_frame.set(self._frame)
        return self._function(x, state)


class Take:
    """Copies the arrays that `split` finds in a result to values."""

    def __init__(
        self,
        result: Result,
        split: Callable[[Any], list[Any]],
        values: list[Any],
        batch_first: bool,
    ) -> None:
        self._number, self._split, self._time = result.number, split, int(batch_first)
        self._values: list[Value | None] = values

    def __call__(self, run: core.Run, start: int) -> None:
        arrays = self._split(run.results[self._number][0])
        for array, value in zip(arrays, self._values, strict=True):
            if value is None or array is None:
                if value is not array:
                    raise ReshapedError
                continue
            target = run.view(value, 0).swapaxes(0, self._time)
            if array.shape != target.shape or array.dtype.newbyteorder("=") != target.dtype:
                raise ReshapedError
            target[...] = array
