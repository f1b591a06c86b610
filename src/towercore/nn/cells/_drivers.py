"""Layers that run cells over sequences."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from towercore import _checks
from towercore._kernels.arrays import empty
from towercore._kernels.runtime import visit
from towercore.devices._device import Device
from towercore.errors import InvalidArgumentError
from towercore.nn import _inputs
from towercore.nn._fields import joined
from towercore.nn._gradients import add_gradients
from towercore.nn._inputs import Array, Shape
from towercore.nn._layer import Layer, Mode, Pullback
from towercore.nn._tuples import RNNTuple
from towercore.nn.cells._cell import RNNCell, as_cell
from towercore.nn.cells._conventions import (
    KerasConventions,
    Repeats,
    rearrange,
    rearranged_backward,
)
from towercore.nn.program._operations import Course, new_tuple
from towercore.nn.program._schedule import is_brief, run_together
from towercore.nn.program._stream_builder import StreamBuilder
from towercore.nn.program._sweep import BackwardSweep, Sweep


class _Driver(Layer):
    """Checks the arguments of a call over a sequence, and leaves the running to `_unroll`."""

    _recurrent = True
    _keras_conventions: KerasConventions | None = None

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
        *,
        mask: Any = None,
    ) -> RNNTuple:
        x, course = self._course(input, lengths, resets, False)
        return self._unroll_masked(input, x, mode, course, initial_state, mask)[0]

    def vjp_without_context(
        self,
        input: Any,
        mode: Mode,
        lengths: Any = None,
        initial_state: Any = None,
        resets: Any = None,
        *,
        mask: Any = None,
    ) -> tuple[RNNTuple, Pullback]:
        x, course = self._course(input, lengths, resets, True)
        result, backward = self._unroll_masked(input, x, mode, course, initial_state, mask)
        shape, label = result.output.shape, self._label()

        def pullback(
            d_output: Any, d_state: Any = None, wrt_state: bool = False
        ) -> tuple[Any, ...]:
            if isinstance(d_output, RNNTuple) and d_state is None:
                d_output, d_state = d_output
            d_output = _inputs.gradient(d_output, shape, course.dtype, label, "d_output")
            gradients = backward(self._by_time(d_output), d_state, bool(wrt_state))
            return gradients if wrt_state else gradients[:2]

        return result, pullback

    def _unroll_masked(
        self, input: Any, x: Array, mode: Mode, course: Course, state: Any, mask: Any
    ) -> tuple[RNNTuple, Pullback]:
        """As `_unroll`, with the caller's mask, and by Keras's conventions if it has them."""
        keras, masked = self._keras_conventions, course
        if keras is not None:
            if mode is Mode.TRAINING and keras.training_refusal:
                raise self._error(keras.training_refusal)
            if mask is None:
                mask = getattr(input, "_keras_mask", None)
        if mask is not None:
            shape = self._by_time(x).shape[:2]
            mask = self._by_time(_inputs.as_mask(mask, [shape], f"{self._label()}: mask"))
            if not mask.all():
                active = mask if course.active is None else mask & course.active
                masked = course._replace(active=active.copy())
        result, backward = self._unroll(x, mode, masked, state)
        repeats_outputs = keras is not None and keras.repeats_outputs and masked is not course
        flips_outputs = keras is not None and keras.flips_outputs
        if not (repeats_outputs or flips_outputs):
            return result, backward
        directions = self._output_columns(x, mode) if repeats_outputs else []
        repeats = [Repeats(course, mask, *direction) for direction in directions]
        rearrange(self._by_time(result.output), repeats, flips_outputs)
        return result, partial(rearranged_backward, backward, repeats, flips_outputs)

    def _output_columns(self, x: Array, mode: Mode) -> list[tuple[slice, bool]]:
        """Each direction's part of the output's last axis, and whether it runs in reverse."""
        raise NotImplementedError

    def _unroll(
        self, x: Array, mode: Mode, course: Course, state: Any
    ) -> tuple[RNNTuple, Pullback]:
        """Run on time-major `x`. The pullback's d_output is checked and time-major too."""
        raise NotImplementedError

    def _by_time(self, array: Array) -> Array:
        return array.swapaxes(0, 1) if self.batch_first else array

    def _result(self, source: Array, shape: Shape, device: Device | None) -> tuple[Array, Array]:
        """A new array with the steps and rows of `source`, and a time-major view of it."""
        outer = source.shape[1::-1] if self.batch_first else source.shape[:2]
        placement = None if device is None else device._placement
        result = empty(outer + shape, source.dtype, placement, True)
        return result, result.swapaxes(0, 1) if self.batch_first else result

    def _course(self, input: Any, lengths: Any, resets: Any, keep: bool) -> tuple[Array, Course]:
        """The checked input as a time-major array, and the call's sizes and masks."""
        axes = ("batch", "time") if self.batch_first else ("time", "batch")
        fields = None
        if type(input) is not np.ndarray and isinstance(input, Mapping):
            input, fields = joined(input, 2, f"{self._label()}: the input")
        given = _inputs.real_input(input, self._label, axes)
        x = given.swapaxes(0, 1) if self.batch_first else given
        steps, batch = x.shape[:2]
        active = None
        if lengths is not None:
            lengths = _inputs.shaped(lengths, (batch,), self._label(), "lengths")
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
            resets = _inputs.shaped(resets, given.shape[:2], self._label(), "resets")
            if resets.dtype.kind not in "biu" or (resets.astype(bool) != resets).any():
                raise self._error(f"expected resets of bools, got other values of {resets.dtype}")
            resets = self._by_time(resets).astype(bool, order="C")
            if active is not None:
                resets &= active
        return x, new_tuple(Course, (steps, batch, x.dtype, keep, active, resets, fields))


class RNN(_Driver):
    """Runs a cell over a sequence of shape (time, batch, features).

    ``rnn(x, mode, lengths=None, initial_state=None, resets=None, mask=None)`` returns an `RNNTuple`
    of all outputs and the final state. `x` is float32 or float64, with any strides.

    - `lengths` has an integer for each row, from 0 to the number of steps. Past it, the input is
      not read, the output and `dx` are zero, and the state stays as it is.
    - `mask` has a bool for each step and row. A false step is skipped in the same way, wherever it
      stands. With `lengths` too, a step must pass both. A driver from `from_keras` gives Keras's
      outputs at masked steps.
    - `initial_state` is the cell's `zero_state` by default. A final state can be passed back in.
    - `resets` has a bool for each step and row, which is true where a new segment starts. Each
      segment starts from `zero_state`, and no state or gradient crosses between them, in either
      direction of time. A reset on a masked step acts at the row's next step that runs, or else on
      the final state. One at or past the row's length is ignored.

    `vjp` takes the same. Its ``pullback(d_output, d_state=None, wrt_state=False)`` returns ``(dx,
    grads)``, followed by the initial state's gradient if `wrt_state` is true. None stands for a
    gradient of zeros.

    Beside its input, its output and its masks, dropout's among them, a call keeps only a bounded
    chunk of time in memory. `vjp` keeps every step.

    Parameters
    ----------
    name : str or None
    cell : RNNCell
    reverse : bool
        Run from each row's last step to its first. Outputs stay in the order of the input.
    batch_first : bool
        Inputs, outputs, `mask` and `resets` are (batch, time, ...).

    Examples
    --------
    >>> rnn = tc.nn.RNN("encoder", tc.nn.LSTMCell("lstm", 8))
    >>> (output, state), pullback = rnn.vjp(np.ones((5, 2, 3)), lengths=[5, 2])
    >>> dx, grads = pullback(np.ones_like(output))
    >>> output.shape, grads["encoder/lstm/kernel"].shape, bool(dx[2:, 1].any())
    ((5, 2, 8), (3, 32), False)
    """

    _watched_attributes = ("cell", "reverse", "batch_first")

    def __init__(
        self, name: str | None, cell: RNNCell, *, reverse: bool = False, batch_first: bool = False
    ) -> None:
        super().__init__(name, batch_first)
        self.cell = as_cell(cell, f"{self._label()}: cell")
        self.reverse = _checks.flag(reverse, f"{self._label()}: reverse")

    def _output_columns(self, x: Array, mode: Mode) -> list[tuple[slice, bool]]:
        return [(slice(None), self.reverse)]

    def _unroll(
        self, x: Array, mode: Mode, course: Course, state: Any
    ) -> tuple[RNNTuple, Pullback]:
        bound = self.cell._bound_program(mode, course.fields or x.shape[2:], course.dtype)
        program, value = bound[0], bound[0].outputs[0]
        if course.keep and value.fields:
            raise InvalidArgumentError(program.parts.without_gradients)
        output, y = self._result(x, value.shape, program.device)
        sweep = Sweep(bound, course, x, [y], state, 2, self.reverse)
        sweep.drive()
        state = sweep.final_state()
        result = new_tuple(
            RNNTuple, (value.fields.split(output) if value.fields else output, state)
        )
        return result, partial(self._sweep_back, sweep, self.cell.name)

    def _sweep_back(
        self, forward: Sweep, name: str | None, d_output: Array, d_state: Any, wrt_state: bool
    ) -> tuple[Any, ...]:
        program = forward.program
        dx, target = self._result(d_output, program.parts.source.shape, program.device)
        sweep = BackwardSweep(forward, d_output, target, d_state, wrt_state)
        sweep.drive()
        d_state, grads = sweep.all_gradients(name)
        return dx, grads, d_state

    def _append_operations(self, builder: StreamBuilder, x: Any) -> Any:
        rows = builder.rows_of(x, lambda value: _inputs.real_input(value, self._label, ()), True)
        if rows is None:
            raise builder.lost_axes(f"but {self._label()} gets no such array")
        dtype = _inputs.real_dtype(rows.dtype, f"{self._label()}: the input")
        return self.cell._append_to(builder, rows, dtype)

    def _starting_state(self, rows: int) -> Any:
        with self._scope():
            return self.cell.zero_state(rows)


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

    def _output_columns(self, x: Array, mode: Mode) -> list[tuple[slice, bool]]:
        split = self.forward_cell._bound_program(mode, x.shape[2:], x.dtype)[0].outputs[0].shape[-1]
        return [(slice(split), False), (slice(split, None), True)]

    def _unroll(
        self, x: Array, mode: Mode, course: Course, state: Any
    ) -> tuple[RNNTuple, Pullback]:
        label = self._label()
        states = _inputs.parts(state, 2, label, "a pair of states")
        layers, shape = (self.forward_cell, self.backward_cell), x.shape[2:]
        bound = [cell._bound_program(mode, course.fields or shape, course.dtype) for cell in layers]
        values = [program.outputs[0] for program, _, _ in bound]
        if any(value.fields for value in values):
            raise self._error("cannot join outputs that are dicts")
        first, second = (value.shape for value in values)
        if not first or not second or first[:-1] != second[:-1]:
            raise self._error(f"cannot join the last axes of outputs of {first} and {second}")
        split, names = first[-1], [cell.name for cell in layers]
        output, y = self._result(x, (*first[:-1], split + second[-1]), None)
        ahead = Sweep(bound[0], course, x, [y[..., :split]], states[0])
        back = Sweep(bound[1], course, x, [y[..., split:]], states[1], reverse=True)
        _drive_both(course, ahead, back)

        def backward(dy: Array, d_state: Any, wrt_state: bool) -> tuple[Any, ...]:
            d_ahead, d_back = _inputs.parts(d_state, 2, label, "a pair of states' gradients")
            (dx, first), (more, second) = (self._result(dy, shape, None) for _ in layers)
            sweeps = (
                BackwardSweep(ahead, dy[..., :split], first, d_ahead, wrt_state),
                BackwardSweep(back, dy[..., split:], second, d_back, wrt_state),
            )
            _drive_both(course, *sweeps)
            (d_ahead, grads), (d_back, more_grads) = map(BackwardSweep.all_gradients, sweeps, names)
            dx += more
            return dx, add_gradients(grads, more_grads), (d_ahead, d_back)

        return RNNTuple(output, (ahead.final_state(), back.final_state())), backward


def _drive_both(course: Course, *sweeps: Sweep | BackwardSweep) -> None:
    """Run two directions: at the same time if they are long, and are on different devices."""
    one, other = (sweep.listing.schedule for sweep in sweeps)
    placements, cost = one.placements + other.placements, one.cost_of(sweeps[0])
    if placements and is_brief(placements, cost + other.cost_of(sweeps[1]), *course[:2]):
        for sweep in sweeps:
            visit(placements, sweep.complete)
    elif one.devices and other.devices and set(one.devices) != set(other.devices):
        run_together([(one.device, sweeps[0].drive), (other.device, sweeps[1].drive)])
    else:
        for sweep in sweeps:
            sweep.drive()
