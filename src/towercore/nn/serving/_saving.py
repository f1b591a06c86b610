"""Turns a stream's program into the bytes of a saved stream."""

import json
from typing import Any, NoReturn

import numpy as np

from towercore._kernels import program as kernels
from towercore._kernels.arrays import flatten
from towercore.errors import InvalidArgumentError
from towercore.nn._fields import Fields
from towercore.nn._layer import Layer
from towercore.nn.cells import RNNCell
from towercore.nn.program import _file
from towercore.nn.program._builder import is_built_in
from towercore.nn.program._operations import Operation, Value
from towercore.nn.program._stream_builder import StreamBuilder
from towercore.nn.serving._planning import Planner, append_model, is_batch_first, serving_context
from towercore.nn.serving._saved import SavedModel, described


def _refuse_python(culprit: str) -> NoReturn:
    raise InvalidArgumentError(
        f"Stream.save: {culprit} runs your own Python, which a file cannot hold; pickle the stream "
        "instead"
    )


def _first_row(model: Layer) -> tuple[Any, np.dtype[Any]]:
    """The shape and the dtype of a row, as the model's first weights tell them."""
    rows = (layer._input_row() for _, layer in model._walk())
    return next(filter(None, rows), ((1,), np.dtype(np.float32)))


def _built_for(model: Layer, shape: Any, dtype: np.dtype[Any]) -> tuple[StreamBuilder, Any]:
    """A builder that has the model's operations for such rows, and the model's output."""
    fields = shape if isinstance(shape, Fields) else None
    x = np.zeros((0, *Value(shape, dtype).shape), dtype)
    builder = StreamBuilder(model, x, 1, fields, is_batch_first(model), {})
    return builder, serving_context().run(append_model, builder, model)


def _built(planner: Planner) -> tuple[StreamBuilder, Any]:
    """As `_built_for`, with the rows of the latest call, or else those that the weights take."""
    if (plan := planner.plan) is not None:
        dtype = np.dtype(np.int64 if plan.num_ids else plan.source.dtype)
        return _built_for(planner.model, plan.source.fields or plan.source.shape, dtype)
    try:
        return _built_for(planner.model, *_first_row(planner.model))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(
            "Stream.save: the model's weights do not tell its input, so build it and take a step "
            f"first ({error})"
        ) from None


def _details(op: Operation) -> bytes:
    if op.kind == kernels.GATHER:
        return _file.numbers(len(op.detail)) + _file.array(op.detail)
    if op.kind == kernels.PRODUCT:
        depth = op.inputs[0].shape[-1]
        weights: bytes = op.detail.encode()
        return _file.numbers(op.inputs[0].size // depth, depth) + weights
    return b"" if op.detail is None else op.detail.encode()


def _contents(builder: StreamBuilder, output: Any) -> bytes:
    if call := next((op for op in builder.operations if op.kind == kernels.CALL), None):
        _refuse_python((call.labels or ["the model"])[-1])
    if not builder.starts_at_zero:
        _refuse_python("a zero_state")
    outputs = builder.outputs_of(output)
    positions = {builder.input: 0}

    def operand(value: Value) -> _file.Operand:
        position = positions.setdefault(value, len(positions))
        return _file.IN_LIST, value.size, np.dtype(value.dtype).itemsize, position

    operations = []
    for op in builder.operations[2:]:
        inputs = [value for value in op.inputs if value is not None]
        operands = map(operand, (inputs[0], inputs[-1], op.outputs[0]))
        operations.append(_file.operation(op.kind, *operands) + _details(op))
    state = builder.forms[0].outline if builder.forms else None
    trees = {"input": builder.input, "outputs": outputs, "state": state}
    description = json.dumps({key: described(tree) for key, tree in trees.items()}).encode()
    listed = [positions[value] for value in flatten(outputs)[0]]
    return _file.whole_file(operand(builder.input)[1:3], operations, listed, description)


def file_of(planner: Planner) -> bytes:
    """The bytes of a stream's file. They are read back here, so a saved file can be loaded."""
    if isinstance(planner.model, SavedModel):
        return planner.model.contents
    # A user's cell would be bound while the program is built, to an input that may be a guess.
    for _, layer in planner.model._walk():
        if isinstance(layer, RNNCell) and not is_built_in(layer, "create_cell_without_context"):
            _refuse_python(layer._label())
    contents = _contents(*_built(planner))
    try:
        SavedModel(contents)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"Stream.save: a file cannot hold this model: {error}") from None
    return contents
