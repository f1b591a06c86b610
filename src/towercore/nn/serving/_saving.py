"""Turns a stream's program into the bytes of a saved stream."""

import json
from typing import Any

import numpy as np

from towercore._kernels.arrays.trees import flatten
from towercore._kernels.program import core
from towercore.errors import InvalidArgumentError
from towercore.nn._fields import Fields
from towercore.nn._layer import Layer
from towercore.nn.program import _file
from towercore.nn.program._operations import Operation, Value
from towercore.nn.program._stream_builder import StreamBuilder
from towercore.nn.serving._planning import Planner, append_model, is_batch_first, serving_context
from towercore.nn.serving._saved import SavedModel, described


def _input_row(planner: Planner) -> tuple[Any, np.dtype[Any]]:
    """That of the latest call, or else what the model's first weights take."""
    if (plan := planner.plan) is not None:
        dtype = np.dtype(np.int64 if plan.num_ids else plan.source.dtype)
        return plan.source.fields or plan.source.shape, dtype
    rows = (layer._input_row() for _, layer in planner.model._walk())
    return next(filter(None, rows), ((1,), np.dtype(np.float32)))


def _refuse_python(builder: StreamBuilder) -> None:
    call = next((op for op in builder.operations if op.kind == core.CALL), None)
    if call is not None or not builder.starts_at_zero:
        culprit = "a zero_state" if call is None else (call.labels or ["the model"])[-1]
        raise InvalidArgumentError(
            f"Stream.save: {culprit} runs your own Python, which a file cannot hold; pickle the "
            "stream instead"
        )


def _details(op: Operation) -> bytes:
    if op.kind == core.GATHER:
        return _file.numbers(len(op.detail)) + _file.array(op.detail)
    if op.kind == core.PRODUCT:
        depth = op.inputs[0].shape[-1]
        record: bytes = op.detail.record()
        return _file.numbers(op.inputs[0].size // depth, depth) + record
    return b"" if op.detail is None else op.detail.record()


def _contents(model: Layer, shape: Any, dtype: np.dtype[Any]) -> bytes:
    fields = shape if isinstance(shape, Fields) else None
    x = np.zeros((0, *Value(shape, dtype).shape), dtype)
    builder = StreamBuilder(model, x, 1, fields, is_batch_first(model), [])
    output = append_model(builder, model)
    _refuse_python(builder)
    outputs = builder.outputs_of(output)
    positions = {builder.input: 0}

    def operand(value: Value) -> _file.Operand:
        position = positions.setdefault(value, len(positions))
        return _file.IN_LIST, value.size, np.dtype(value.dtype).itemsize, position

    records = []
    for op in builder.operations[2:]:
        inputs = [value for value in op.inputs if value is not None]
        operands = map(operand, (inputs[0], inputs[-1], op.outputs[0]))
        records.append(_file.operation(op.kind, *operands) + _details(op))
    state = builder.forms[0].outline if builder.forms else None
    trees = {"input": builder.input, "outputs": outputs, "state": state}
    description = json.dumps({key: described(tree) for key, tree in trees.items()}).encode()
    listed = [positions[value] for value in flatten(outputs)[0]]
    return _file.whole_file((builder.input.size, dtype.itemsize), records, listed, description)


def file_of(planner: Planner) -> bytes:
    """The bytes have been read back, so that no file is written that could not be loaded."""
    if isinstance(planner.model, SavedModel):
        return planner.model.contents
    contents = serving_context().run(_contents, planner.model, *_input_row(planner))
    try:
        SavedModel(contents)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"Stream.save: a file cannot hold this model: {error}") from None
    return contents
