"""Copies of models with int8 weights."""

import copy
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.nn.matmul import MAX_INT8_DEPTH
from towercore.distribute._variable import Variable
from towercore.errors import InvalidArgumentError
from towercore.nn._int8 import MATRICES, VECTORS, Quantizable
from towercore.nn._layer import Layer
from towercore.nn._parameters import Parameter
from towercore.nn.serving._anatomy import as_layer

_Model = TypeVar("_Model", bound=Layer)


def quantize(model: _Model) -> _Model:
    """A copy of a built model, for inference, whose cells and `Linear` layers hold int8 weights.

    Each column of a matrix has a scale of its own. As the copy runs, it quantizes each row of its
    inputs and state by itself, and sums the products exactly. Biases and state are float32, and all
    other layers stay as they are. Training the copy, or saving it as a checkpoint, is refused.

    Examples
    --------
    >>> x = np.ones((5, 2, 3), np.float32)
    >>> model = tc.nn.RNN("rnn", tc.nn.GRUCell("gru", 4)).build(x)
    >>> small = tc.nn.quantize(model)
    >>> small.parameters()["rnn/gru/kernel"].dtype
    dtype('int8')
    >>> np.allclose(small(x).output, model(x).output, atol=0.02)
    True
    """
    as_layer(model, "quantize")
    try:
        small = copy.deepcopy(model)
    except TypeError as error:
        raise InvalidArgumentError(f"quantize: the model cannot be copied: {error}") from error
    layers = [(path, each) for path, each in small._walk() if isinstance(each, Quantizable)]
    if not layers:
        raise InvalidArgumentError("quantize: the model has no built-in cell and no Linear")
    for path, layer in layers:
        if not layer._is_int8:
            _convert(layer, path or layer.layer_type)
    return small


def _convert(layer: Quantizable, path: str) -> None:
    if "kernel" not in layer._parameters:
        raise InvalidArgumentError(
            f"quantize: {path} has no weights yet: call model.build(example) first"
        )
    parameters = {}
    for name, found in layer._parameters.items():
        value = found.variable.value
        if name in MATRICES:
            values = dict(
                zip((name, f"{name}_scale"), _coded(value, f"{path}/{name}"), strict=True)
            )
        elif name in VECTORS:
            values = {name: value.astype(np.float32)}
        else:  # A subclass has added it.
            values = {name: value}
        for key, array in values.items():
            label = f"{found.variable.name}{key.removeprefix(name)}"
            variable = Variable(array, name=label, trainable=False)
            parameters[key] = Parameter(variable, None, found.collections)
    layer._float_dtype = layer._parameters["kernel"].variable.dtype
    layer._parameters, layer._is_int8 = parameters, True


def _coded(matrix: NDArray[Any], path: str) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """The weights from -127 to 127, and the scale of each column."""
    if len(matrix) > MAX_INT8_DEPTH:
        raise InvalidArgumentError(
            f"quantize: {path} has {len(matrix)} rows, and int8 sums hold {MAX_INT8_DEPTH} at most"
        )
    largest, limits = np.abs(matrix).max(axis=0), np.finfo(np.float32)
    if not (largest <= limits.max).all():
        raise InvalidArgumentError(f"quantize: {path} has values that are not finite in float32")
    with np.errstate(under="ignore"):
        scales = np.maximum(largest / 127, limits.tiny).astype(np.float32)
        return np.rint(matrix / scales).astype(np.int8), scales
