"""What the importers share: checking arrays, ordering gates, and making a driver of them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from towercore._kernels.arrays.convert import as_array
from towercore.errors import InvalidArgumentError
from towercore.nn._combinators import Sequential
from towercore.nn._layer import Layer
from towercore.nn.cells import RNN, BasicRNNCell, BidirectionalRNN, GRUCell, LSTMCell, StackedCell
from towercore.nn.cells._inputs import real_dtype

Array = NDArray[Any]

# towercore's order of gates, which is PyTorch's too.
GATES = {"RNN": "h", "GRU": "rzn", "LSTM": "ifgo"}


class Imported(NamedTuple):
    """One cell: the options that its weights do not show, and the weights by parameter name."""

    kind: str
    options: dict[str, Any]
    values: dict[str, Array]
    trainable: bool = True


def weight(value: object, label: str, shape: Sequence[int | str]) -> Array:
    """`value` as an array of floats. A word in `shape` stands for any size but 0."""
    array = as_array(value, label)
    if array.dtype.name not in ("float16", "bfloat16", "float32", "float64"):
        raise InvalidArgumentError(f"{label}: expected floats of 16 to 64 bits, got {array.dtype}")
    if array.ndim != len(shape) or not all(
        size > 0 if isinstance(wanted, str) else size == wanted
        for size, wanted in zip(array.shape, shape, strict=True)
    ):
        expected = ", ".join(map(str, shape)) + "," * (len(shape) == 1)
        raise InvalidArgumentError(f"{label}: expected shape ({expected}), got {array.shape}")
    return array


def choice(value: Any, label: str, allowed: Iterable[Any]) -> Any:
    """The one of `allowed` that equals `value`."""
    allowed = list(allowed)
    if isinstance(value, str | int | np.integer | np.bool_) and value in allowed:
        return allowed[allowed.index(value)]
    raise InvalidArgumentError(
        f"{label}: expected {' or '.join(map(repr, allowed))}, got {value!r}"
    )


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


def _fill(cell: Layer, name: str, value: Array, dtype: np.dtype[Any], trainable: bool) -> None:
    contiguous = np.ascontiguousarray(value, dtype)
    cell._variable(name, dtype, value.shape, lambda *_: contiguous, trainable=trainable)


def assemble(
    name: str | None,
    layers: Sequence[Sequence[Imported]],
    dtype: DTypeLike | None,
    batch_first: bool,
    reverse: bool = False,
) -> Layer:
    """The built driver for ``layers[depth][direction]``."""
    flat = [imported for layer in layers for imported in layer]
    if dtype is None:
        doubles = any(value.itemsize == 8 for each in flat for value in each.values.values())
        dtype = np.float64 if doubles else np.float32
    real = real_dtype(dtype, "dtype")
    cells = [
        [
            _cell(f"l{depth}{'_reverse' * direction}", imported, real)
            for direction, imported in enumerate(layer)
        ]
        for depth, layer in enumerate(layers)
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
        for cell, imported in zip((cell for row in cells for cell in row), flat, strict=True):
            for key, value in imported.values.items():
                _fill(cell, key, value, real, imported.trainable)
    return driver
