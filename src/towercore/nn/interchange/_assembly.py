"""What the importers share: checking arrays, ordering gates, and making a driver of them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from towercore._kernels.arrays import as_array
from towercore._quoting import quoted
from towercore.errors import InvalidArgumentError
from towercore.nn._inputs import real_dtype
from towercore.nn._layer import Layer
from towercore.nn._parameters import Regularizer
from towercore.nn._sequential import Sequential
from towercore.nn.cells import RNN, BasicRNNCell, BidirectionalRNN, GRUCell, LSTMCell, StackedCell

Array = NDArray[Any]

# towercore's order of gates, which is PyTorch's too.
GATES = {"RNN": "h", "GRU": "rzn", "LSTM": "ifgo"}


class Imported(NamedTuple):
    """One cell: the options that its weights do not show, and the weights by parameter name."""

    kind: str
    options: dict[str, Any]
    values: dict[str, Array]
    trainable: bool = True
    regularizers: Mapping[str, Regularizer] = {}


def weight(
    value: object,
    label: str,
    shape: Sequence[int | str],
    remedies: Mapping[tuple[int, ...], str] | None = None,
) -> Array:
    """`value` as an array of floats. A word in `shape` stands for any size but 0.

    `remedies` has what the error should add for some wrong shapes.
    """
    if hasattr(value, "raw_data"):
        raise InvalidArgumentError(
            f"{label} is an ONNX TensorProto. Convert it with onnx.numpy_helper.to_array"
        )
    if getattr(value, "is_quantized", False):
        raise InvalidArgumentError(f"{label} is a quantized tensor. Pass tensor.dequantize()")
    array = as_array(value, label)
    if array.dtype.name not in ("float16", "bfloat16", "float32", "float64"):
        remedy = ". Quantized weights need their scales: dequantize them first"
        raise InvalidArgumentError(
            f"{label}: expected floats of 16 to 64 bits, got {array.dtype}"
            + remedy * (array.itemsize == 1)
        )
    if array.ndim != len(shape) or not all(
        size > 0 if isinstance(wanted, str) else size == wanted
        for size, wanted in zip(array.shape, shape, strict=True)
    ):
        expected = ", ".join(map(str, shape)) + "," * (len(shape) == 1)
        raise _refusal(label, f"shape ({expected})", array.shape, (remedies or {}).get(array.shape))
    return array


def choice(value: Any, label: str, allowed: Iterable[Any], remedy: str = "") -> Any:
    """The one of `allowed` that equals `value`."""
    allowed = list(allowed)
    if isinstance(value, str | int | np.integer | np.bool_) and value in allowed:
        return allowed[allowed.index(value)]
    raise _refusal(label, " or ".join(map(repr, allowed)), value, remedy)


def _refusal(label: str, expected: str, value: object, remedy: str | None) -> InvalidArgumentError:
    message = f"{label}: expected {expected}, got {quoted(value)}"
    return InvalidArgumentError(f"{message}. {remedy}" if remedy else message)


def ordered(array: Array, kind: str, their_order: str) -> Array:
    """Put the gates along the last axis in towercore's order."""
    gates = dict(zip(their_order, np.split(array, len(their_order), axis=-1), strict=True))
    return np.concatenate([gates[gate] for gate in GATES[kind]], axis=-1)


def _cell(name: str, imported: Imported, dtype: np.dtype[Any]) -> Any:
    kind, values = imported.kind, imported.values
    options = {"use_bias": "bias" in values, "recurrent_bias": "recurrent_bias" in values}
    shown: dict[str, Any] = {}
    if "peepholes" in values:
        shown["peepholes"] = True
    if "projection" in values:
        shown["projection"] = values["projection"].shape[1]
    cell_type = {"RNN": BasicRNNCell, "GRU": GRUCell, "LSTM": LSTMCell}[kind]
    units = values["kernel"].shape[1] // len(GATES[kind])
    return cell_type(name, units, dtype=dtype, **options, **shown, **imported.options)


def _fill(cell: Layer, name: str, imported: Imported, dtype: np.dtype[Any]) -> None:
    value = np.ascontiguousarray(imported.values[name], dtype)
    regularizer = imported.regularizers.get(name)
    cell._variable(name, dtype, value.shape, lambda *_: value, regularizer, imported.trainable)


def assemble(
    name: str | None,
    layers: Sequence[Sequence[Imported | list[Imported]]],
    dtype: DTypeLike | None,
    batch_first: bool,
    reverse: bool = False,
) -> Layer:
    """The built driver for ``layers[depth][direction]``, each a cell or a list of stacked ones."""
    stacks = [[each if isinstance(each, list) else [each] for each in layer] for layer in layers]
    flat = [imported for layer in stacks for stack in layer for imported in stack]
    if dtype is None:
        doubles = any(value.itemsize == 8 for each in flat for value in each.values.values())
        dtype = np.float64 if doubles else np.float32
    real = real_dtype(dtype, "dtype")
    made: list[Layer] = []

    def stacked(stack: list[Imported], depth: int, direction: int) -> Any:
        own = [
            _cell(f"l{level}{'_reverse' * direction}", imported, real)
            for level, imported in enumerate(stack, depth)
        ]
        made.extend(own)
        return own[0] if len(own) == 1 else StackedCell(None, own)

    cells = [
        [stacked(stack, depth, direction) for direction, stack in enumerate(layer)]
        for depth, layer in enumerate(stacks)
    ]
    driver: Layer
    if len(cells[0]) == 1:
        cell = cells[0][0] if len(cells) == 1 else StackedCell(None, [only for (only,) in cells])
        driver = RNN(name, cell, reverse=reverse, batch_first=batch_first)
    elif len(cells) == 1:
        driver = BidirectionalRNN(name, *cells[0], batch_first=batch_first)
    else:
        pairs = [BidirectionalRNN(None, *pair, batch_first=batch_first) for pair in cells]
        driver = Sequential(name, pairs)
    with driver._scope():
        for cell, imported in zip(made, flat, strict=True):
            for key in imported.values:
                _fill(cell, key, imported, real)
    return driver
