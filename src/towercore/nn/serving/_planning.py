"""Turns a model into the program of a stream."""

from typing import Any

import numpy as np

from towercore._kernels.arrays.trees import flatten
from towercore._kernels.program import core
from towercore.devices._scope import current, has_device_function
from towercore.errors import InvalidArgumentError
from towercore.nn import _inputs
from towercore.nn._combinators import Sequential
from towercore.nn._inputs import Array
from towercore.nn._layer import Layer
from towercore.nn._tuples import RNNTuple
from towercore.nn.cells import RNN, RNNCell
from towercore.nn.program._operations import Course
from towercore.nn.program._program import Program
from towercore.nn.program._stream_builder import StreamBuilder
from towercore.nn.program._sweep import Sweep, begin_users_cells
from towercore.nn.serving._states import States

_CELL_METHODS = ("__call__", "forward", "forward_without_context")


def as_layer(model: object, caller: str) -> Layer:
    """Refuse anything but a Layer."""
    if not isinstance(model, Layer):
        raise InvalidArgumentError(
            f"{caller}: expected a Layer, got {type(model).__name__}; from_torch, from_keras and "
            "from_onnx make one from another framework's weights"
        )
    return model


def is_batch_first(model: Layer) -> bool:
    """Refuse a model whose steps, one after another, would not give what a whole sequence does."""
    layouts = set() if isinstance(model, RNNCell) else {rnn.batch_first for rnn in _carried(model)}
    if len(layouts) > 1:
        raise InvalidArgumentError("Stream: the model's RNNs differ in batch_first")
    return True in layouts


def _carried(layer: Layer) -> list[RNN]:
    """The RNNs whose state goes in and out of `layer`."""
    if isinstance(layer, Sequential):
        return [rnn for member in layer.layers for rnn in _carried(member)]
    if isinstance(layer, RNN) and not layer.reverse:
        return [layer]
    if layer._recurrent:
        raise InvalidArgumentError(
            f"Stream: {layer!r} runs backward in time, so it needs whole sequences"
        )
    for _, inner in layer._walk():
        if isinstance(inner, RNNCell) or inner._recurrent:
            raise InvalidArgumentError(
                f"Stream: the state of {inner!r} would not be carried from step to step: put each "
                "cell in an RNN, and each RNN straight into a Sequential, not inside >>, +, map "
                "or a layer of your own"
            )
    return []


def _append_model(builder: StreamBuilder, model: Layer) -> Any:
    if not isinstance(model, RNNCell):
        return builder.add(model, builder.input)
    builder.stamp.add(model, _CELL_METHODS)
    if all(
        getattr(getattr(model, name), "__func__", None) is getattr(RNNCell, name)
        for name in _CELL_METHODS
    ):
        dtype = _inputs.real_dtype(builder.input.dtype, f"{model._label()}: the input")
        return model._append_to(builder, builder.input, dtype)

    def call_steps(sequence: Array, state: Any) -> tuple[Any, Any]:
        outputs = []
        for x in sequence:
            output, state = model(RNNTuple(x, state))
            outputs.append(output)
        return np.array(outputs), state

    return builder.call_with_state(model, call_steps, builder.input)


class Plan:
    """A model's program, for inputs like `x` on this device, and the run that each call uses.

    The users' layers are called to see what they return, and `results` gets that. `cells` has the
    users' bound cells for the first call.
    """

    def __init__(
        self, model: Layer, x: Array, axes: int, states: States, results: list[Any]
    ) -> None:
        self.device, batch_first = current(), is_batch_first(model)
        by_time = x if axes == 2 else x[None]
        while True:
            builder = StreamBuilder(model, x, axes, batch_first, results)
            output, self.cells = _append_model(builder, model), builder.cells
            if not builder.is_unfinished:
                break
            program, course = Program(builder, []), Course(len(by_time), by_time.shape[1], x.dtype)
            sweep = Sweep(program, self.cells, course, by_time, [], states.start_for(program.form))
            sweep.run.results = results
            sweep.drive()
        values, structure = flatten(builder.outputs_of(output))
        builder.forget_examples()
        self.program = Program(builder, [value for value in values if value is not None])
        self.stamp, self._slots = builder.stamp, states.slots
        self._arguments = builder.source, values, structure, builder.num_ids
        self._run = self._new_run()

    def _new_run(self) -> core.StreamRun:
        return core.StreamRun(self.program.forward.listing, self._slots, *self._arguments)

    def cells_for(self, model: Layer, x: Array, axes: int) -> list[Any] | None:
        """The users' cells for a call on `x`, or None if that needs another plan."""
        here = current()
        if not (here is self.device or here == self.device) or has_device_function():
            return None
        if not (self._run.takes(x, axes) and self.stamp.holds(model)):
            return None
        return self.program.bind_again() if self.program.parts.bindings else []

    def advance(
        self, x: Array, axes: int, out: Any, tables: list[Any], cells: list[Any], results: list[Any]
    ) -> Any:
        run, steps, rows = self._run, len(x) if axes == 2 else 1, self._slots.count
        try:
            out, run.results = run.open(x, axes, out, tables), results
            if cells:
                course = Course(steps, rows, x.dtype)
                begin_users_cells(self.program, cells, run, course, {}, [None] * len(tables))
            self.program.forward.drive(run, steps, rows)
            run.close()
        except BaseException:
            self._run = self._new_run()  # A stage that was left behind may still use the old one.
            raise
        return out
