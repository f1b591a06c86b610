"""Cells that change another cell's inputs, outputs or state."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from towercore import _checks
from towercore._kernels.arrays.memory import empty
from towercore._kernels.nn.stream import Plan
from towercore.devices._device import Device
from towercore.nn._layer import Mode
from towercore.nn.cells._bound import BoundCell, SweepingCell
from towercore.nn.cells._cell import RNNCell, as_cell
from towercore.nn.cells._reuse import Watched
from towercore.nn.cells._sweep import Array, Course, ForwardSweep, Shape, Sweep
from towercore.strategies import current_strategy


class Wrapper(RNNCell):
    """A cell with the state and the shapes of the one that it wraps."""

    def __init__(self, name: str | None, cell: RNNCell) -> None:
        super().__init__(name)
        self.cell = as_cell(cell, f"{self._label()}: cell")

    def _watch_with(self, *settings: str) -> Watched | None:
        inner = self.cell._watched()
        return inner and [(self, ("name", "cell", *settings)), *inner]

    def _home(self) -> AbstractContextManager[object]:
        return self.cell._home()

    def _zeros(self, batch: int, dtype: np.dtype[Any] | None) -> Any:
        return self.cell.zero_state(batch, dtype)


class _BoundWrapper(SweepingCell):
    def __init__(self, label: str, cell: SweepingCell) -> None:
        self._label, self._cell = label, cell
        self._input_shape, self._products = cell._input_shape, cell._products
        self._run_on(list(cell._devices))
        self.output_shape, self.state_shape = cell.output_shape, cell.state_shape


class ResidualWrapper(Wrapper):
    """Adds a cell's input to its output, which must have the same shape.

    Examples
    --------
    >>> cell = tc.nn.ResidualWrapper(None, tc.nn.GRUCell("gru", 3))
    >>> tc.nn.RNN("rnn", cell)(np.ones((5, 2, 3))).output.shape
    (5, 2, 3)
    """

    def create_cell_without_context(self, mode: Mode, input_shape: Shape) -> BoundCell:
        cell = self.cell._create(mode, input_shape)
        if cell.output_shape != input_shape:
            raise self._error(
                f"expected an input of the output's shape {cell.output_shape}, got {input_shape}"
            )
        return _BoundResidual(self._label(), cell)

    def _watch_binding(self) -> Watched | None:
        return self._watch_with()


class _BoundResidual(_BoundWrapper):
    def _add_step(self, plan: Plan, x: Array, device: Device | None) -> Array:
        return plan.add(self._cell._add_step(plan, x, device), x)

    def _begin(self, course: Course, state: Any) -> ForwardSweep:
        return _Residual(course, self._cell._begin(course, state))


class _Residual(ForwardSweep):
    """Its own transpose, so it serves for the backward sweep too."""

    def __init__(self, course: Course, sweep: Any) -> None:
        self._course, self._sweep = course, sweep

    def run(self, start: int, source: Array, target: Array) -> None:
        self._sweep.run(start, source, target)
        np.add(target, source, out=target, where=self._course.active_in(start, source))

    def finish(self) -> Any:
        return self._sweep.finish()

    def reverse(self, d_state: Any, wrt_state: bool) -> Sweep:
        return _Residual(self._course, self._sweep.reverse(d_state, wrt_state))


class DropoutWrapper(Wrapper):
    """In training, zeroes random values around a cell and scales the rest by ``1 / (1 - rate)``.

    Every step has its own masks, drawn from the current strategy's random streams.

    Parameters
    ----------
    name : str or None
    cell : RNNCell
    input_rate, output_rate : float
        The share of the input and of the output to drop, from 0 up to but not including 1.
    state_rate : float
        The same for the state, as it goes into each step. The `c` of an `LSTMState` is never
        dropped, nor a leaf that is not of floats.

    Examples
    --------
    >>> cell = tc.nn.DropoutWrapper(None, tc.nn.GRUCell("gru", 50), output_rate=0.5)
    >>> rnn, x = tc.nn.RNN("rnn", cell), np.ones((5, 2, 3))
    >>> bool(rnn(x).output.all()), bool(rnn(x, tc.nn.Mode.TRAINING).output.all())
    (True, False)
    """

    def __init__(
        self,
        name: str | None,
        cell: RNNCell,
        *,
        input_rate: float = 0.0,
        output_rate: float = 0.0,
        state_rate: float = 0.0,
    ) -> None:
        super().__init__(name, cell)
        self.input_rate = self._rate(input_rate, "input_rate")
        self.output_rate = self._rate(output_rate, "output_rate")
        self.state_rate = self._rate(state_rate, "state_rate")

    def _rate(self, value: float, name: str) -> float:
        return _checks.rate(value, f"{self._label()}: {name}", below=1)

    def create_cell_without_context(self, mode: Mode, input_shape: Shape) -> BoundCell:
        cell = self.cell._create(mode, input_shape)
        rates = (self.input_rate, self.output_rate, self.state_rate)
        if mode is not Mode.TRAINING or not any(rates):
            return cell
        return _BoundDropout(self._label(), cell, rates)

    def _watch_binding(self) -> Watched | None:
        rates = ("input_rate", "output_rate", "state_rate")
        # An array that was assigned as a rate could change unseen.
        are_numbers = all(isinstance(getattr(self, rate), (int, float)) for rate in rates)
        return self._watch_with(*rates) if are_numbers else None


def _draw(rng: "np.random.Generator", dtype: np.dtype[Any], rate: float, shape: Shape) -> Array:
    mask = empty(shape, dtype)
    rng.random(dtype=dtype, out=mask)
    np.greater_equal(mask, rate, out=mask)
    mask *= 1 / (1 - rate)
    return mask


class _BoundDropout(_BoundWrapper):
    def __init__(self, label: str, cell: SweepingCell, rates: tuple[float, float, float]) -> None:
        super().__init__(label, cell)
        self._rates = rates

    def _begin(self, course: Course, state: Any) -> ForwardSweep:
        input_rate, output_rate, state_rate = self._rates
        draw = partial(_draw, current_strategy()._generator(self._label), course.dtype)
        before, after = (
            draw(rate, (course.steps, course.batch, *shape)) if rate else None
            for rate, shape in ((input_rate, self._input_shape), (output_rate, self.output_shape))
        )
        if state_rate:
            course = course._replace(
                state_dropout=(*course.state_dropout, partial(draw, state_rate))
            )
        return _Dropout(course, self._cell._begin(course, state), before, after)


class _Dropout(ForwardSweep):
    """Multiplies before and after a sweep. Going backward, the two masks change places."""

    def __init__(
        self, course: Course, sweep: Any, before: Array | None, after: Array | None
    ) -> None:
        self._course, self._sweep, self._before, self._after = course, sweep, before, after

    def run(self, start: int, source: Array, target: Array) -> None:
        steps = slice(start, start + len(source))
        if self._before is not None:
            masked, active = (
                empty(source.shape, source.dtype),
                self._course.active_in(start, source),
            )
            source = np.multiply(source, self._before[steps], out=masked, where=active)
        self._sweep.run(start, source, target)
        if self._after is not None:
            target *= self._after[steps]

    def finish(self) -> Any:
        return self._sweep.finish()

    def reverse(self, d_state: Any, wrt_state: bool) -> Sweep:
        return _Dropout(
            self._course, self._sweep.reverse(d_state, wrt_state), self._after, self._before
        )
