"""Which models can stream, and what their state and their calls look like."""

from typing import Any

import numpy as np

from towercore._kernels.arrays.convert import as_array
from towercore._kernels.arrays.trees import map_leaves
from towercore.errors import InvalidArgumentError
from towercore.nn._combinators import Compose, Concatenate, Map, Sequential, _join
from towercore.nn._dense import Linear
from towercore.nn._layer import Layer
from towercore.nn._tuples import RNNTuple
from towercore.nn.cells import RNN, RNNCell
from towercore.nn.cells._sweep import Array


def as_layer(model: object, caller: str) -> Layer:
    """Refuse anything but a Layer."""
    if not isinstance(model, Layer):
        raise InvalidArgumentError(
            f"{caller}: expected a Layer, got {type(model).__name__}; from_torch, from_keras and "
            "from_onnx make one from another framework's weights"
        )
    return model


def check_model(model: object) -> None:
    """Refuse a model whose steps, one after another, would not give what a whole sequence does."""
    model = as_layer(model, "Stream")
    if not isinstance(model, RNNCell) and len({rnn.batch_first for rnn in _carried(model)}) > 1:
        raise InvalidArgumentError("Stream: the model's RNNs differ in batch_first")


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


def zero_state(model: Layer, rows: int) -> Any:
    """The state that each sequence starts from, in the form that `initial_state` has."""
    if isinstance(model, RNNCell):
        return model.zero_state(rows)
    with model._scope():
        if isinstance(model, RNN):
            return model.cell.zero_state(rows)
        if isinstance(model, Sequential) and model._recurrent:
            return _join([zero_state(each, rows) for each in model.layers if each._recurrent])
    return None


def has_open_dtypes(model: Layer) -> bool:
    """Whether only a step can show the state's dtypes, as a user's cell may follow its input's."""
    cells = [layer for _, layer in model._walk() if isinstance(layer, RNNCell)]
    return any(cell._watched() is None or not cell.parameters() for cell in cells)


def needs_features(layer: Layer) -> bool:
    """Whether the input goes straight to a `Linear` or a built-in cell, which take vectors."""
    if isinstance(layer, RNN):
        return needs_features(layer.cell)
    if isinstance(layer, RNNCell):
        return layer._watched() is not None
    if isinstance(layer, Concatenate):
        return any(map(needs_features, layer.layers))
    if isinstance(layer, Sequential):
        return needs_features(layer.layers[0])
    if isinstance(layer, Compose):
        return needs_features(layer.first)
    return needs_features(layer.layer) if isinstance(layer, Map) else isinstance(layer, Linear)


def call_once(model: Layer, x: Array, state: Any) -> tuple[Any, Any]:
    """The output and the new state of one step, through the model's own methods."""
    if isinstance(model, RNNCell):
        output, state = model(RNNTuple(x, state))
        return output, state
    rnns = _carried(model)
    time = int(bool(rnns) and rnns[0].batch_first)
    sequence = np.expand_dims(x, time)
    output, state = model(sequence, initial_state=state) if rnns else (model(sequence), None)

    def only_step(leaf: Any) -> Array:
        array = as_array(leaf, "Stream: the model's output")
        if array.shape[:2] != sequence.shape[:2]:
            raise InvalidArgumentError(
                f"Stream: expected the model to keep the axes {sequence.shape[:2]} of time and "
                f"batch, got an output of shape {array.shape}"
            )
        return array.squeeze(time)

    return map_leaves(only_step, output), state
