"""Layers that run cells over sequences."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from towercore import _checks
from towercore._kernels.arrays.convert import as_array
from towercore._kernels.arrays.memory import empty
from towercore.nn._frames import is_watched
from towercore.nn._gradients import add_gradients
from towercore.nn._layer import Layer, Mode, Pullback
from towercore.nn._tuples import RNNTuple
from towercore.nn.cells import _inputs
from towercore.nn.cells._bound import SweepingCell
from towercore.nn.cells._cell import RNNCell, as_cell
from towercore.nn.cells._stages import run_together
from towercore.nn.cells._sweep import Array, Plan, Shape, Sweep, on_device


def _reversed(plan: Plan) -> Plan:
    """The plan for running back in time, where the state is reset on reaching a segment's end."""
    active, resets = plan.active, plan.resets
    if resets is not None:
        starts = resets if active is None else resets & active
        resets = np.zeros_like(starts, order="C")
        resets[1:] = starts[:0:-1]
    return plan._replace(active=None if active is None else active[::-1].copy(), resets=resets)


def _complete(sweep: Sweep, source: Array, target: Array) -> Any:
    sweep.run(0, source, target)
    return sweep.finish()


class _Driver(Layer):
    _recurrent = True

    def __init__(self, name: str | None, batch_first: bool) -> None:
        super().__init__(name)
        self.batch_first = _checks.flag(batch_first, f"{self._label()}: batch_first")

    def forward_without_context(
        self,
        input: Any,
        mode: Mode,
        lengths: Any = None,
        initial_state: Any = None,
        resets: Any = None,
    ) -> RNNTuple:
        if lengths is None and resets is None and type(input) is np.ndarray:
            result = self._single_step(input, mode, initial_state)
            if result is not None:
                return result
        x, plan = self._plan(input, lengths, resets, keep=False)
        return self._unroll(x, mode, plan, initial_state)[0]

    def vjp_without_context(
        self,
        input: Any,
        mode: Mode,
        lengths: Any = None,
        initial_state: Any = None,
        resets: Any = None,
    ) -> tuple[RNNTuple, Pullback]:
        x, plan = self._plan(input, lengths, resets, keep=True)
        result, backward = self._unroll(x, mode, plan, initial_state)
        shape, label = result.output.shape, self._label()

        def pullback(
            d_output: Any, d_state: Any = None, wrt_state: bool = False
        ) -> tuple[Any, ...]:
            if isinstance(d_output, RNNTuple) and d_state is None:
                d_output, d_state = d_output
            d_output = _inputs.gradient(d_output, shape, plan.dtype, label, "d_output")
            gradients = backward(self._by_time(d_output), d_state)
            return gradients if wrt_state else gradients[:2]

        return result, pullback

    def _unroll(self, x: Array, mode: Mode, plan: Plan, state: Any) -> tuple[RNNTuple, Pullback]:
        """Run on time-major `x`. The pullback takes a checked, time-major gradient and d_state."""
        raise NotImplementedError

    def _single_step(self, x: Array, mode: Mode, state: Any) -> RNNTuple | None:
        """The result for a sequence of one step, if the cell has a quick way to it."""
        return None

    def _by_time(self, array: Array) -> Array:
        return array.swapaxes(0, 1) if self.batch_first else array

    def _result(self, plan: Plan, shape: Shape) -> Array:
        """A new array in the caller's layout."""
        outer = (plan.batch, plan.steps) if self.batch_first else (plan.steps, plan.batch)
        return empty(outer + shape, plan.dtype, aligned=True)

    def _plan(self, input: Any, lengths: Any, resets: Any, keep: bool) -> tuple[Array, Plan]:
        label = self._label()
        axes = ("batch", "time") if self.batch_first else ("time", "batch")
        given = _inputs.real_input(input, label, axes)
        x = self._by_time(given)
        steps, batch = x.shape[:2]
        active = None
        if lengths is not None:
            lengths = _inputs.shaped(self._listed(lengths, "lengths"), (batch,), label, "lengths")
            if batch and lengths.dtype.kind not in "iu":
                raise self._error(f"expected lengths of integers, got {lengths.dtype}")
            wrong = np.flatnonzero((lengths < 0) | (lengths > steps))
            if len(wrong):
                raise self._error(
                    f"expected lengths from 0 to {steps}, got {lengths[wrong[0]]} in row {wrong[0]}"
                )
            if (lengths < steps).any():
                active = np.arange(steps)[:, None] < lengths
        if resets is not None:
            resets = _inputs.shaped(
                self._listed(resets, "resets"), given.shape[:2], label, "resets"
            )
            if resets.dtype.kind not in "biu" or (resets.astype(bool) != resets).any():
                raise self._error(f"expected resets of bools, got other values of {resets.dtype}")
            resets = self._by_time(resets).astype(bool, order="C")
        return x, Plan(steps, batch, x.dtype, keep, active, resets)

    def _listed(self, value: Any, name: str) -> Array:
        if not isinstance(value, (list, tuple, range)):
            return as_array(value, f"{self._label()}: {name}")
        try:
            return np.array(value)
        except ValueError as error:
            raise self._error(f"{name} is not an array: {error}") from None


class RNN(_Driver):
    """Runs a cell over a sequence of shape (time, batch, features).

    ``rnn(x, mode, lengths=None, initial_state=None, resets=None)`` returns an `RNNTuple` of all
    outputs and the final state. `vjp` takes the same, and ``pullback(d_output, d_state=None,
    wrt_state=False)`` returns ``(dx, grads)``, followed by the initial state's gradient on request.

    `lengths` has an integer for each row. Past it, the input is not read, the output is zero and
    the state stays as it is. `resets` has a bool for each step and row, which is true where a new
    segment starts: no state and no gradient crosses into it, in either direction of time.

    Parameters
    ----------
    name : str or None
    cell : RNNCell
    reverse : bool
        Run from each row's last step to its first. Outputs stay in the order of the input.
    batch_first : bool
        Inputs, outputs and `resets` are (batch, time, ...).

    Examples
    --------
    >>> rnn = tc.nn.RNN("encoder", tc.nn.LSTMCell("lstm", 8))
    >>> (output, state), pullback = rnn.vjp(np.ones((5, 2, 3)), lengths=[5, 2])
    >>> dx, grads = pullback(np.ones_like(output))
    >>> output.shape, grads["encoder/lstm/kernel"].shape, bool(dx[2:, 1].any())
    ((5, 2, 8), (3, 32), False)
    """

    def __init__(
        self, name: str | None, cell: RNNCell, *, reverse: bool = False, batch_first: bool = False
    ) -> None:
        super().__init__(name, batch_first)
        self.cell = as_cell(cell, f"{self._label()}: cell")
        self.reverse = _checks.flag(reverse, f"{self._label()}: reverse")

    def _single_step(self, x: Array, mode: Mode, state: Any) -> RNNTuple | None:
        if x.ndim != 3 or x.shape[self.batch_first] != 1:
            return None
        if not self.cell._has_quick_step(mode) or is_watched():
            return None
        step = self.cell._quick_step(x[:, 0] if self.batch_first else x[0], state)
        if step is None:
            return None
        return RNNTuple(step[0][:, None] if self.batch_first else step[0][None], step[1])

    def _unroll(self, x: Array, mode: Mode, plan: Plan, state: Any) -> tuple[RNNTuple, Pullback]:
        order = slice(None, None, -1 if self.reverse else 1)
        with self.cell._home():
            cell = self.cell._create(mode, x.shape[2:], plan.dtype)
            sweep = cell._begin(_reversed(plan) if self.reverse else plan, state)
            output = self._result(plan, cell.output_shape)
            state = _complete(sweep, x[order], self._by_time(output)[order])

        def backward(d_output: Array, d_state: Any) -> tuple[Any, ...]:
            with on_device(cell._device):
                dx = self._result(plan, cell._input_shape)
                target = self._by_time(dx)[order]
                d_state, grads = _complete(sweep.reverse(d_state), d_output[order], target)
            return dx, grads, d_state

        return RNNTuple(output, state), backward


class BidirectionalRNN(_Driver):
    """Runs one cell forward in time and another backward, and joins their outputs' last axes.

    It is called like an `RNN`, and its state is the pair of theirs. Cells that are on different
    devices run at the same time.

    Parameters
    ----------
    name : str or None
    forward_cell, backward_cell : RNNCell
    batch_first : bool

    Examples
    --------
    >>> rnn = tc.nn.BidirectionalRNN("both", tc.nn.GRUCell("ahead", 4), tc.nn.GRUCell("back", 2))
    >>> output, (ahead, back) = rnn(np.ones((5, 2, 3)))
    >>> output.shape, bool((back == output[0, :, 4:]).all())
    ((5, 2, 6), True)
    """

    def __init__(
        self,
        name: str | None,
        forward_cell: RNNCell,
        backward_cell: RNNCell,
        *,
        batch_first: bool = False,
    ) -> None:
        super().__init__(name, batch_first)
        self.forward_cell = as_cell(forward_cell, f"{self._label()}: forward_cell")
        self.backward_cell = as_cell(backward_cell, f"{self._label()}: backward_cell")

    def _unroll(self, x: Array, mode: Mode, plan: Plan, state: Any) -> tuple[RNNTuple, Pullback]:
        label = self._label()
        states = _inputs.parts(state, 2, label, "a pair of states")
        cells = (
            self.forward_cell._create(mode, x.shape[2:], plan.dtype),
            self.backward_cell._create(mode, x.shape[2:], plan.dtype),
        )
        first, second = (cell.output_shape for cell in cells)
        if not first or not second or first[:-1] != second[:-1]:
            raise self._error(f"cannot join the last axes of outputs of {first} and {second}")
        ahead, back = cells[0]._begin(plan, states[0]), cells[1]._begin(_reversed(plan), states[1])
        split = first[-1]
        output = self._result(plan, (*first[:-1], split + second[-1]))
        y = self._by_time(output)
        states = _run_both(
            cells,
            partial(_complete, ahead, x, y[..., :split]),
            partial(_complete, back, x[::-1], y[::-1, ..., split:]),
        )

        def backward(dy: Array, d_state: Any) -> tuple[Any, ...]:
            d_ahead, d_back = _inputs.parts(d_state, 2, label, "a pair of states' gradients")
            dx, more = (self._result(plan, cells[0]._input_shape) for _ in cells)
            targets = self._by_time(dx), self._by_time(more)[::-1]
            (d_ahead, grads), (d_back, more_grads) = _run_both(
                cells,
                partial(_complete, ahead.reverse(d_ahead), dy[..., :split], targets[0]),
                partial(_complete, back.reverse(d_back), dy[::-1, ..., split:], targets[1]),
            )
            dx += more
            return dx, add_gradients(grads, more_grads), (d_ahead, d_back)

        return RNNTuple(output, tuple(states)), backward


def _run_both(
    cells: tuple[SweepingCell, SweepingCell], *directions: Callable[[], Any]
) -> list[Any]:
    first, second = (set(cell._devices) - {None} for cell in cells)
    if first and second and first != second:
        stages = [(cell._device, run) for cell, run in zip(cells, directions, strict=True)]
        return run_together(stages)
    return [run() for run in directions]
