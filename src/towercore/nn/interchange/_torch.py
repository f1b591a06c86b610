"""The state dicts of PyTorch's RNN, GRU and LSTM."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from towercore._quoting import quoted
from towercore.errors import InvalidArgumentError
from towercore.nn._layer import Layer
from towercore.nn._quantizable import is_quantized
from towercore.nn._sequential import Sequential
from towercore.nn.cells import (
    RNN,
    BasicRNNCell,
    BidirectionalRNN,
    DeviceWrapper,
    DropoutWrapper,
    GRUCell,
    LSTMCell,
    StackedCell,
)
from towercore.nn.interchange._assembly import GATES, Array, Imported, assemble, choice, weight
from towercore.nn.interchange._torch_forms import FIRST_WEIGHT, effective_weights, refuse_quantized

# In the order of a state dict. PyTorch's matrices are the transposes of towercore's.
_NAMES = {
    "weight_ih": "kernel",
    "weight_hh": "recurrent_kernel",
    "bias_ih": "bias",
    "bias_hh": "recurrent_bias",
    "weight_hr": "projection",
}


def _suffix(depth: int, direction: int) -> str:
    return f"_l{depth}{'_reverse' * direction}"


def _under(state_dict: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The entries under `prefix`, which must be those of one recurrent module."""
    if hasattr(state_dict, "state_dict"):
        raise InvalidArgumentError(
            f"from_torch: got the {type(state_dict).__name__} itself. Pass module.state_dict(), "
            "with the module's batch_first, and a plain RNN's nonlinearity"
        )
    if not isinstance(state_dict, Mapping) or not all(isinstance(key, str) for key in state_dict):
        raise InvalidArgumentError(
            f"from_torch: expected a mapping of names to arrays, got {type(state_dict).__name__}"
        )
    if not isinstance(prefix, str):
        raise InvalidArgumentError(f"from_torch: prefix must be a string, got {quoted(prefix)}")
    entries = {key[len(prefix) :]: state_dict[key] for key in state_dict if key.startswith(prefix)}
    label = f"from_torch: {prefix}"
    if prefix.rpartition("module.")[1:] == ("module.", ""):
        # A weight-dropping wrapper may hold the raw weights itself, beside its `module`.
        outer = prefix.removesuffix("module.")
        for key in state_dict:
            if key.startswith(f"{outer}weight_") and key.endswith("_raw"):
                entries[key[len(outer) :]] = state_dict[key]
    prefixes = [match[1] for match in map(FIRST_WEIGHT.fullmatch, state_dict) if match]
    if prefix in prefixes or not any(found.startswith(prefix) for found in prefixes):
        refuse_quantized(entries, label)
    entries = effective_weights(entries, label)
    if "weight_ih" in entries:  # An RNNCell, GRUCell or LSTMCell.
        return {key + "_l0" * (key in _NAMES): value for key, value in entries.items()}
    if "weight_ih_l0" not in entries:
        hints = [
            *(
                f"; there is a recurrent module under prefix={quoted(p)}"
                for p in prefixes
                if p != prefix
            ),
            *(
                f"; if this is a whole checkpoint, pass its [{quoted(prefix + key)}]"
                for key, value in entries.items()
                if isinstance(value, Mapping) and any(map(FIRST_WEIGHT.fullmatch, map(str, value)))
            ),
            "",
        ]
        raise InvalidArgumentError(f"{label}weight_ih_l0 is missing{hints[0]}")
    return entries


def _first_layer(entries: dict[str, Any], label: str) -> tuple[str, dict[str, tuple[int, ...]]]:
    """The kind of cell, and the shapes that the first layer's arrays should have."""
    if "weight_hh_l0" not in entries:
        raise InvalidArgumentError(f"{label}weight_hh_l0 is missing")
    recurrent = weight(
        entries["weight_hh_l0"], f"{label}weight_hh_l0", ("gates * hidden", "hidden")
    )
    width, outputs = recurrent.shape
    kernel = weight(entries["weight_ih_l0"], f"{label}weight_ih_l0", (width, "inputs"))
    shapes = {"weight_ih": kernel.shape, "weight_hh": recurrent.shape}
    if "bias_ih_l0" in entries or "bias_hh_l0" in entries:
        shapes |= {"bias_ih": (width,), "bias_hh": (width,)}
    if "weight_hr_l0" in entries and width % 4 == 0:
        return "LSTM", {**shapes, "weight_hr": (outputs, width // 4)}
    for kind, gates in GATES.items():
        if width == len(gates) * outputs:
            return kind, shapes
    raise InvalidArgumentError(
        f"{label}weight_hh_l0: expected 1, 3 or 4 times as many rows as columns, "
        f"got shape {recurrent.shape}"
    )


def from_torch(
    state_dict: Mapping[str, Any],
    *,
    prefix: str = "",
    name: str | None = "rnn",
    nonlinearity: str | None = None,
    batch_first: bool = False,
    dtype: DTypeLike | None = None,
) -> Layer:
    """A built recurrent layer that computes what a PyTorch RNN, GRU or LSTM does.

    The type of cell, the depth, the directions, the biases and the projection are read from the
    names and shapes. The weights are copied. Pruned, weight-normed and weight-dropped ones become
    the plain weights that the module uses in evaluation, and the result has no dropout. Spectral
    norm and other parametrizations are refused, so remove them in PyTorch first. For a quantized
    module, import the float one and pass the result to `quantize`.

    Parameters
    ----------
    state_dict : mapping of names to arrays or CPU tensors
        Of ``torch.nn.RNN``, ``GRU`` or ``LSTM``, or of one of their ``Cell`` classes.
    prefix : str
        Read only the names that start with this, such as ``"encoder."``.
    name : str or None
        The result's name. Its parameters have paths such as ``rnn/l1_reverse/kernel``.
    nonlinearity : {"tanh", "relu"}, optional
        A plain RNN's activation, which its state dict does not hold. By default tanh.
    batch_first : bool
        As in PyTorch.
    dtype : float32 or float64, optional
        By default that of the weights, with half types widened to float32.

    Returns
    -------
    Layer
        An `RNN` or a `BidirectionalRNN`, or for a bidirectional stack, a `Sequential` of those.

    Raises
    ------
    InvalidArgumentError
        Naming an array that is missing, stray or misshapen.

    Notes
    -----
    PyTorch stacks its states in one array, and here they are nested. The state of layer ``k`` and
    direction ``d`` is ``state`` for a single layer, ``state[k]`` for a stack, ``state[d]`` for one
    bidirectional layer and ``state[k][d]`` for a bidirectional stack. In place of a
    ``PackedSequence``, pass the padded array and `lengths`.

    Both of PyTorch's biases are kept, so that training follows the same course. The gates are in
    PyTorch's order, i f g o for an LSTM and r z n for a GRU, and each matrix is the transpose of
    PyTorch's.

    Examples
    --------
    >>> weights = {"weight_ih_l0": np.ones((16, 5)), "weight_hh_l0": np.ones((16, 4))}
    >>> rnn = tc.nn.from_torch(weights)
    >>> rnn.cell.layer_type, rnn(np.ones((7, 3, 5))).output.shape
    ('LSTMCell', (7, 3, 4))
    """
    entries, label = _under(state_dict, prefix), f"from_torch: {prefix}"
    kind, shapes = _first_layer(entries, label)
    options: dict[str, Any] = {"reset_after": True} if kind == "GRU" else {}
    if nonlinearity is not None:
        if kind != "RNN":
            raise InvalidArgumentError(f"from_torch: only an RNN has a nonlinearity, not {kind}")
        options["activation"] = choice(nonlinearity, "from_torch: nonlinearity", ["tanh", "relu"])

    def take(stem: str, suffix: str) -> Array:
        key = stem + suffix
        if key not in entries:
            raise InvalidArgumentError(f"{label}{key} is missing")
        return weight(entries.pop(key), label + key, shapes[stem]).T

    directions = 2 if "weight_ih_l0_reverse" in entries else 1
    layers: list[list[Imported]] = []
    while f"weight_ih_l{len(layers)}" in entries:
        suffixes = [_suffix(len(layers), direction) for direction in range(directions)]
        pair = [{_NAMES[stem]: take(stem, suffix) for stem in shapes} for suffix in suffixes]
        layers.append([Imported(kind, options, values) for values in pair])
        width, outputs = shapes["weight_hh"]
        shapes["weight_ih"] = (width, directions * outputs)
    if entries:
        raise InvalidArgumentError(
            f"{label}{next(iter(entries))} is no part of the {len(layers)}-layer {kind} beside it"
        )
    return assemble(name, layers, dtype, batch_first)


def _refusal(layer: Layer, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"to_torch: {layer._label()}: {reason}")


def _bare_cells(cell: Any) -> list[Any]:
    if is_quantized(cell):
        raise _refusal(cell, "it is quantized. Export the float model that it was made from")
    # Exact types, since a subclass may compute something else.
    if type(cell) in (DeviceWrapper, DropoutWrapper):
        return _bare_cells(cell.cell)
    if type(cell) is StackedCell:
        return [bare for inner in cell.cells for bare in _bare_cells(inner)]
    if type(cell) not in (BasicRNNCell, GRUCell, LSTMCell):
        raise _refusal(cell, f"PyTorch has no {cell.layer_type}")
    return [cell]


def _drivers(model: Any) -> list[Any]:
    if not isinstance(model, Layer):
        raise InvalidArgumentError(f"to_torch: expected a layer, got {type(model).__name__}")
    if isinstance(model, Sequential) and _computes_as(model, Sequential):
        return [driver for inner in model.layers for driver in _drivers(inner)]
    if not (_computes_as(model, RNN) or _computes_as(model, BidirectionalRNN)):
        raise _refusal(model, f"expected an RNN or a BidirectionalRNN, got {model.layer_type}")
    return [model]


def _computes_as(layer: Layer, base: type[Layer]) -> bool:
    inherited = type(layer).forward_without_context is base.forward_without_context
    return inherited and isinstance(layer, base)


def _layers(model: Any) -> list[list[Any]]:
    """The cells, by depth and direction."""
    drivers, layers = _drivers(model), []
    for driver in drivers:
        if driver.batch_first != drivers[0].batch_first:
            raise _refusal(driver, "PyTorch needs one batch_first in all layers")
        if isinstance(driver, BidirectionalRNN):
            layers.append(_bare_cells(driver.forward_cell) + _bare_cells(driver.backward_cell))
            if len(layers[-1]) != 2:
                raise _refusal(driver, "PyTorch joins the directions after each layer of a stack")
        elif driver.reverse:
            raise _refusal(driver, "PyTorch has no reverse")
        else:
            layers += [[cell] for cell in _bare_cells(driver.cell)]
    return layers


def _exported(cell: Any, biased: bool) -> dict[str, Array]:
    for option in ("peepholes", "cell_clip", "projection_clip"):
        if getattr(cell, option, None):
            raise _refusal(cell, f"PyTorch has no {option}")
    if type(cell) is not BasicRNNCell and cell.activation != "tanh":
        raise _refusal(cell, f"PyTorch has no {cell.layer_type} with {cell.activation}")
    if not getattr(cell, "reset_after", True):
        raise _refusal(cell, "PyTorch has no reset_after=False")
    if (getattr(cell, "projection", None) or 0) >= cell.units:
        raise _refusal(cell, "PyTorch needs a projection that is smaller than units")
    values = {key: found.variable.value.T.copy() for key, found in cell._parameters.items()}
    if not values:
        raise _refusal(cell, "it has no parameters yet: call the model, or build it")
    if biased:
        for key in ("bias", "recurrent_bias"):
            values.setdefault(key, np.zeros_like(values["kernel"][:, 0]))
    if forget_bias := getattr(cell, "forget_bias", 0):
        values["bias"][cell.units : 2 * cell.units] += forget_bias
    return {stem: values[key] for stem, key in _NAMES.items() if key in values}


def _form(layer: list[Any], cell: Any) -> tuple[Any, ...]:
    activation = cell.activation if type(cell) is BasicRNNCell else None
    return len(layer), type(cell), cell.units, getattr(cell, "projection", None), activation


def to_torch(driver: Layer, *, prefix: str = "") -> dict[str, Array]:
    """A layer's weights as the state dict of a PyTorch RNN, GRU or LSTM, in new NumPy arrays.

    Device and dropout wrappers are looked through, and a `forget_bias` is added to ``bias_ih``. If
    any cell has a bias, the missing ones are zeros. Convert each array with ``torch.from_numpy``
    before ``load_state_dict``.

    Parameters
    ----------
    driver : RNN, BidirectionalRNN, or a Sequential of them
    prefix : str
        Put before each name.

    Raises
    ------
    InvalidArgumentError
        For what PyTorch's modules cannot compute: peepholes, clipping, ``reset_after=False``,
        ``reverse=True``, relu in an LSTM or a GRU, quantized, residual or custom cells, and layers
        of unequal type, size or `batch_first`.

    Examples
    --------
    >>> rnn = tc.nn.RNN("rnn", tc.nn.GRUCell("gru", 4)).build(np.ones((7, 3, 5)))
    >>> {name: array.shape for name, array in tc.nn.to_torch(rnn).items() if "ih" in name}
    {'weight_ih_l0': (12, 5), 'bias_ih_l0': (12,)}
    """
    if not isinstance(prefix, str):
        raise InvalidArgumentError(f"to_torch: prefix must be a string, got {quoted(prefix)}")
    layers = _layers(driver)
    biased = any(
        cell.use_bias or cell.recurrent_bias or getattr(cell, "forget_bias", 0)
        for layer in layers
        for cell in layer
    )
    state_dict = {}
    for depth, layer in enumerate(layers):
        for direction, cell in enumerate(layer):
            if _form(layer, cell) != _form(layers[0], layers[0][0]):
                raise _refusal(
                    cell, "PyTorch needs one type, size and number of directions in all layers"
                )
            for stem, array in _exported(cell, biased).items():
                state_dict[prefix + stem + _suffix(depth, direction)] = array
    return state_dict
