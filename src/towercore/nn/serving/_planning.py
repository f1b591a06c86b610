"""Turns a model into the program of a stream."""

from collections.abc import Mapping
from contextvars import Context, copy_context
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from towercore._kernels import program as kernels
from towercore._kernels.arrays import as_array, flatten, map_leaves
from towercore.devices._scope import current
from towercore.errors import InvalidArgumentError
from towercore.nn import _inputs
from towercore.nn._fields import Fields, joined
from towercore.nn._inputs import Array
from towercore.nn._layer import Layer
from towercore.nn._parameters import is_serving
from towercore.nn._sequential import Sequential
from towercore.nn._tuples import RNNTuple
from towercore.nn.cells import RNN, RNNCell
from towercore.nn.program._builder import is_replaced
from towercore.nn.program._operations import Course
from towercore.nn.program._program import Program
from towercore.nn.program._stream_builder import CALL_METHODS, StreamBuilder
from towercore.nn.program._sweep import Sweep, begin_users_cells
from towercore.nn.serving._saved import SavedModel
from towercore.nn.serving._states import States


def as_layer(model: object, caller: str) -> Layer:
    """Refuse anything but a Layer."""
    if not isinstance(model, Layer):
        raise InvalidArgumentError(
            f"{caller}: expected a Layer, got {type(model).__name__}; load_onnx makes one "
            "from a file, and from_torch, from_keras and from_onnx from another framework's weights"
        )
    return model


def is_batch_first(model: Layer) -> bool:
    """Whether the model's RNNs take the batch first.

    It refuses a model whose steps, one after another, would not give what a whole sequence does.
    """
    layouts = set() if isinstance(model, RNNCell) else {rnn.batch_first for rnn in _carried(model)}
    if len(layouts) > 1:
        raise InvalidArgumentError("Stream: the model's RNNs differ in batch_first")
    return True in layouts


def _carried(layer: Layer) -> list[RNN | SavedModel]:
    """The RNNs whose state goes in and out of `layer`."""
    if isinstance(layer, Sequential):
        return [rnn for member in layer.layers for rnn in _carried(member)]
    if isinstance(layer, SavedModel) or (isinstance(layer, RNN) and not layer.reverse):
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


def serving_context() -> Context:
    """A copy of the present context, in which a parameter that is missing is refused."""
    context = copy_context()
    context.run(is_serving.set, True)
    return context


def append_model(builder: StreamBuilder, model: Layer) -> Any:
    """Append all of a stream's model, and return its output."""
    if not isinstance(model, RNNCell):
        return builder.add(model, builder.input)
    builder.stamp.add(model, CALL_METHODS)
    if is_replaced(model, *CALL_METHODS):
        return builder.call_with_state(model, partial(_call_steps, model), builder.input)
    dtype = _inputs.real_dtype(builder.input.dtype, f"{model._label()}: the input")
    return model._append_to(builder, builder.input, dtype)


def _call_steps(cell: RNNCell, sequence: Any, state: Any) -> tuple[Any, Any]:
    """Call a cell once for each step. Inputs and outputs may be trees of arrays."""
    steps, outputs = len(flatten(sequence)[0][0]), []
    if not steps:  # A step on zeros, whose state is dropped, shows the form of the output.
        zeros = map_leaves(lambda x: np.zeros(x.shape[1:], x.dtype), sequence)
        return map_leaves(lambda y: np.array([y])[:0], cell(RNNTuple(zeros, state))[0]), state
    for step in range(steps):
        output, state = cell(RNNTuple(map_leaves(itemgetter(step), sequence), state))
        leaves, structure = flatten(output)
        outputs.append([leaf if leaf is None else np.array(leaf) for leaf in leaves])
    columns = zip(*outputs, strict=True)
    return structure.rebuild([None if c[0] is None else np.stack(c) for c in columns]), state


class StreamPlan:
    """A model's program for inputs like `source`, on `device`, for as long as `stamp` holds.

    `outputs` has a value, or None, for each leaf of `structure`. Unless `num_ids` is 0, the input
    is of ids below it.
    """

    def __init__(self, builder: StreamBuilder, output: Any) -> None:
        self.outputs, self.structure = flatten(builder.outputs_of(output))
        builder.forget_examples()
        self.program = Program(builder, [value for value in self.outputs if value is not None])
        self.source, self.num_ids = builder.source, builder.num_ids
        self.stamp, self.device = builder.stamp, current()

    def bind_again(self) -> list[Any] | None:
        """As `Program.bind_again`, but a cell that asks for a new parameter is refused."""
        return serving_context().run(self.program.bind_again)

    def begin_cells(self, run: kernels.ProgramRun, cells: list[Any], steps: int, rows: int) -> None:
        begin_users_cells(run, cells, Course(steps, rows, np.dtype(self.source.dtype)), {}, None)


class Planner:
    """Makes a stream's plans, and converts unusual input, when the compiled `Server` asks."""

    def __init__(self, model: Layer, states: States) -> None:
        self.model, self.states = model, states
        self.plan: StreamPlan | None = None

    def read(self, x: Any, axes: int) -> tuple[Array, Fields | None]:
        """`x` as one native array, and for a dict the fields that lie end to end in its rows."""
        if isinstance(x, Mapping):
            return joined(x, axes, "Stream: x")
        array = as_array(x, "Stream: x")
        return array.astype(array.dtype.newbyteorder("="), copy=False), None

    def plan_for(
        self, x: Array, axes: int, fields: Fields | None, results: dict[int, Any]
    ) -> tuple[StreamPlan, list[Any]]:
        """The plan, and the users' bound cells for its first call.

        The users' layers are called to see what they return, and `results` gets that.
        """
        x, rows = as_array(x, "Stream: x"), self.states.slots.count
        if x.ndim < axes or x.shape[axes - 1] != rows:
            raise InvalidArgumentError(
                f"Stream: expected x {'by time, ' * (axes - 1)}with one row for each of {rows} "
                f"slots, got shape {x.shape}"
            )
        return serving_context().run(self._plan, x, axes, fields, results)

    def _plan(
        self, x: Array, axes: int, fields: Fields | None, results: dict[int, Any]
    ) -> tuple[StreamPlan, list[Any]]:
        course = Course(len(x) if axes == 2 else 1, x.shape[axes - 1], x.dtype)
        first_state: list[Any] = []
        # Each round runs the model as far as one more of the user's layers, to learn its result.
        while True:
            builder = StreamBuilder(
                self.model, x, axes, fields, is_batch_first(self.model), results
            )
            output, cells = append_model(builder, self.model), builder.cells
            if not builder.is_unfinished:
                break
            program = Program(builder, [])
            state = self.states.start_for(program.form, first_state)
            sweep = Sweep((program, cells, None), course, x, [], state, axes)
            sweep.results = results
            sweep.drive()
        plan = StreamPlan(builder, output)
        self.states.adopt(plan.program.form, self.plan is None, first_state)
        self.plan = plan
        return plan, cells
