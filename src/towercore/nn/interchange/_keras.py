"""The weights of Keras's SimpleRNN, GRU, LSTM, RNN and Bidirectional layers."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from towercore.errors import InvalidArgumentError
from towercore.nn._layer import Layer
from towercore.nn.cells import RNN, BidirectionalRNN
from towercore.nn.cells._conventions import KerasConventions
from towercore.nn.interchange._assembly import (
    GATES,
    Array,
    Imported,
    assemble,
    choice,
    ordered,
    weight,
)
from towercore.nn.interchange._keras_config import Config

_KINDS = {"SimpleRNN": "RNN", "GRU": "GRU", "LSTM": "LSTM", "CuDNNGRU": "GRU", "CuDNNLSTM": "LSTM"}
_CELLS = {"SimpleRNNCell": "SimpleRNN", "GRUCell": "GRU", "LSTMCell": "LSTM"}
_LAYERS = [*_KINDS, "RNN"]
_MAX_DEPTH = 100  # of stacks within stacks
_ORDER = {"RNN": "h", "GRU": "zrn", "LSTM": "ifgo"}


class _Direction(NamedTuple):
    cells: list[Imported]  # several if they are stacked
    dtype: str | None
    go_backwards: bool
    time_major: bool
    return_sequences: bool
    zero_output_for_mask: bool
    unmatched: list[str]


def _from_cudnn(matrix: Array, units: int) -> Array:
    """Each gate's block holds cuDNN's (units, inputs) matrix, reshaped and not transposed."""
    blocks = np.split(matrix, matrix.shape[1] // units, axis=1)
    return np.concatenate([block.reshape(units, -1).T for block in blocks], axis=1)


def _values(
    layer_type: str, config: Config, weights: list[Any], reset_after: bool
) -> dict[str, Array]:
    """One cell's arrays by parameter name, which are taken off the front of `weights`."""
    kind, label = _KINDS[layer_type], config.label

    def next_weight(role: str) -> Any:
        if not weights:
            raise InvalidArgumentError(f"{label}: weights has no array for the {role}")
        return weights.pop(0)

    kernel = weight(next_weight("kernel"), f"{label}: kernel", ("inputs", "gates * units"))
    recurrent = weight(
        next_weight("recurrent kernel"), f"{label}: recurrent kernel", ("units", "gates * units")
    )
    units = config.take("units", len(recurrent))
    width = len(GATES[kind]) * units
    values = {
        "kernel": weight(kernel, f"{label}: kernel", ("inputs", width)),
        "recurrent_kernel": weight(recurrent, f"{label}: recurrent kernel", (units, width)),
    }
    if layer_type.startswith("CuDNN"):
        values = {key: _from_cudnn(matrix, units) for key, matrix in values.items()}
        both = weight(next_weight("bias"), f"{label}: bias", (2 * width,))
        values["bias"], values["recurrent_bias"] = both.reshape(2, width)
    elif config.flag("use_bias", True):
        bias = next_weight("bias")
        remedies: dict[tuple[int, ...], str] = {}
        if kind != "RNN":
            remedies[2 * width,] = (
                f"A CuDNN{kind} saves such a doubled bias, and lays out its kernels differently "
                f"too. If one saved these weights, give 'CuDNN{kind}' as the layer's type"
            )
        if kind == "GRU":
            remedies[width,] = "That is the bias of a GRU with reset_after=False"
            remedies[2, width] = "That is the bias of a GRU with reset_after=True"
        if reset_after:
            both = weight(bias, f"{label}: bias (reset_after)", (2, width), remedies)
            values["bias"], values["recurrent_bias"] = both
        else:
            values["bias"] = weight(bias, f"{label}: bias", (width,), remedies)
    return {key: ordered(value, kind, _ORDER[kind]) for key, value in values.items()}


def _cell(layer_type: str, config: Config, weights: list[Any], trainable: bool) -> Imported:
    """Read the options that a layer shares with its cell, and take its arrays from `weights`."""
    kind = _KINDS[layer_type]
    options: dict[str, Any] = {"activation": config.activation("activation", "tanh", "relu")}
    if kind != "RNN":
        config.activation("recurrent_activation", "sigmoid")
    if layer_type == "CuDNNGRU":
        options["reset_after"] = config.take("reset_after", True)
    elif kind == "GRU":
        options["reset_after"] = config.flag("reset_after", True)
    if layer_type.startswith("CuDNN"):
        config.take("use_bias", True)
    values = _values(layer_type, config, weights, options.get("reset_after", False))
    config.note_dropout()
    return Imported(kind, options, values, trainable, config.regularizers(trainable))


def _cells_of(
    layer: Config, saved: object, weights: list[Any], trainable: bool, depth: int = 0
) -> list[Imported]:
    """Read an RNN layer's cell, which may be a stack. Its unmatched options go to `layer`."""
    cell_type, given = layer.saved_layer(saved, "cell", [*_CELLS, "StackedRNNCells"])
    config = Config(cell_type, given)
    trainable &= config.flag("trainable", True)
    layer.cell_dtypes.add(config.dtype())
    if cell_type in _CELLS:
        cells = [_cell(_CELLS[cell_type], config, weights, trainable)]
    else:
        stacked = config.unread.pop("cells", None)
        if not (isinstance(stacked, list | tuple) and stacked and depth < _MAX_DEPTH):
            raise InvalidArgumentError(f"{config.label}: expected cells as get_config() gives them")
        cells = [
            c for each in stacked for c in _cells_of(layer, each, weights, trainable, depth + 1)
        ]
    config.note("activity_regularizer")
    config.refuse_the_rest()
    layer.unmatched += config.unmatched
    return cells


def _direction(
    layer_type: str, given: Mapping[str, Any], weights: list[Any], trainable: bool = True
) -> _Direction:
    """Read one layer, taking its arrays off the front of `weights`."""
    config = Config(layer_type, given)
    trainable &= config.flag("trainable", True)
    if layer_type == "RNN":
        cells = _cells_of(config, config.unread.pop("cell", None), weights, trainable)
    else:
        cells = [_cell(layer_type, config, weights, trainable)]
    for lower, upper in itertools.pairwise(cells):
        outputs = len(lower.values["recurrent_kernel"])
        weight(upper.values["kernel"], f"{config.label}: a stacked kernel", (outputs, "gates"))
    config.check_input_shape(len(cells[0].values["kernel"]))
    if config.flag("stateful", False):
        raise InvalidArgumentError(
            f"{config.label}: stateful is not supported, since a layer keeps nothing from a call. "
            "Take it out, and give each call's state to the next as initial_state, or use a Stream"
        )
    config.note("activity_regularizer")
    dtype = config.dtype()
    direction = _Direction(
        cells,
        # Keras computes in the cells' dtype, whatever the layer's is.
        max(filter(None, config.cell_dtypes), default=dtype),
        config.flag("go_backwards", False),
        config.flag("time_major", False),
        config.flag("return_sequences", False),
        config.flag("zero_output_for_mask", False),
        config.unmatched,
    )
    config.refuse_the_rest()
    return direction


def _both_directions(given: Mapping[str, Any], weights: list[Any]) -> list[_Direction]:
    """Read a Bidirectional. The first direction's settings stand for the whole layer's."""
    config = Config("Bidirectional", given)
    config.take("merge_mode", "concat", remedy="Import it so, and merge the output's two halves")
    trainable, dtype = config.flag("trainable", True), config.dtype()

    def read(layer_type: str, inner: Mapping[str, Any]) -> _Direction:
        inner = {**inner, "dtype": dtype} if dtype else inner
        return _direction(layer_type, inner, weights, trainable)

    layer_type, inner = config.saved_layer(config.unread.pop("layer", None), "layer", _LAYERS)
    mirrored = {"class_name": layer_type, "config": {**inner, "go_backwards": True}}
    saved = config.unread.pop("backward_layer", mirrored)
    forward = read(layer_type, inner)
    backward = read(*config.saved_layer(saved, "backward_layer", _LAYERS))
    inputs = len(forward.cells[0].values["kernel"])
    config.check_input_shape(inputs)
    config.note("activity_regularizer")
    config.refuse_the_rest()
    if forward.go_backwards or not backward.go_backwards:
        raise InvalidArgumentError(
            f"{config.label}: expected go_backwards in backward_layer, and not in layer"
        )
    if forward.time_major != backward.time_major:
        raise InvalidArgumentError(f"{config.label}: expected one time_major in both layers")
    weight(
        backward.cells[0].values["kernel"], f"{config.label}: backward kernel", (inputs, "gates")
    )
    whole = forward._replace(
        zero_output_for_mask=forward.return_sequences,  # Keras's Bidirectional overrides it so.
        unmatched=forward.unmatched + backward.unmatched + config.unmatched,
    )
    return [whole, backward]


def _conventions(layer: _Direction) -> KerasConventions:
    refusal = (
        f"training is refused, since it would not follow Keras's "
        f"{' and '.join(dict.fromkeys(layer.unmatched))}. To train without that, take it out of "
        "the configuration and import the layer again; a DropoutWrapper adds towercore's dropout"
    )
    return KerasConventions(
        repeats_outputs=not layer.zero_output_for_mask,
        flips_outputs=layer.go_backwards and layer.return_sequences,
        training_refusal=refusal if layer.unmatched else None,
    )


def from_keras(layer_type: str, weights: Sequence[Any] = (), **config: Any) -> Layer:
    """A built recurrent layer that computes what a recurrent layer of Keras 2 or 3 does.

    Call it as ``from_keras(type(layer).__name__, layer.get_weights(), **layer.get_config())``. The
    result takes ``(batch, time, features)`` unless `time_major` is set, with any number of rows and
    steps. It always returns both the whole sequence and the final state.

    Parameters
    ----------
    layer_type : {"SimpleRNN", "GRU", "LSTM", "CuDNNGRU", "CuDNNLSTM", "RNN", "Bidirectional"}
        An ``RNN`` holds one of Keras's own cells, or a stack of them, whose state is then a tuple.
        The CuDNN layers need their own names, since they lay out their weights differently.
    weights : list of arrays
        As from ``layer.get_weights()``. They are copied, and a GRU's gates are reordered from
        z r n to r z n.
    **config
        As from ``layer.get_config()``. What is left out has Keras's default.

    Raises
    ------
    InvalidArgumentError
        For `stateful`, in place of which use a `Stream`; a `merge_mode` other than ``"concat"``; a
        half-precision `dtype`; an `activation` other than tanh or relu; or a `recurrent_activation`
        other than the sigmoid.

    Notes
    -----
    With `return_sequences`, Keras returns `output`, which for `go_backwards` comes last step first.
    Without it, Keras returns ``output[:, -1]``; for `go_backwards`, ``output[:, 0]``; and for a
    ``Bidirectional``, the first half of ``output[:, -1]`` and the second half of ``output[:, 0]``.

    A step that `mask` skips repeats the output of the step that ran before it, or is zero if its
    segment has none. It is always zero with `zero_output_for_mask`, and in a ``Bidirectional`` with
    `return_sequences`. Steps past `lengths` are zero. If you give no mask, a Keras tensor's own is
    used, also through a `Sequential`, ``>>`` or ``+``.

    L1 and L2 regularizers of the weights become those of the parameters, which an optimizer
    applies. With dropout, constraints or other regularizers, the layer refuses ``Mode.TRAINING``,
    since it would not train as in Keras: take them out of the configuration to train without them.
    With ``trainable=False``, the weights' regularizers and constraints are ignored.

    Examples
    --------
    >>> weights = [np.ones(shape, np.float32) for shape in [(5, 16), (4, 16), (16,)]]
    >>> lstm = tc.nn.from_keras("LSTM", weights, units=4, dropout=0.2)
    >>> output = lstm(np.ones((1, 3, 5), np.float32), mask=[[False, True, False]]).output
    >>> output[0, :, 0].round(2)
    array([0.  , 0.76, 0.76], dtype=float32)
    """
    if hasattr(layer_type, "get_weights") or hasattr(weights, "get_weights"):
        raise InvalidArgumentError(
            "from_keras: got a Keras layer or model itself. For a recurrent layer, call "
            "from_keras(type(layer).__name__, layer.get_weights(), **layer.get_config())"
        )
    layer_type = choice(layer_type, "from_keras: layer_type", [*_LAYERS, "Bidirectional"])
    if not isinstance(weights, list | tuple):
        raise InvalidArgumentError(
            f"from_keras: expected weights as a list of arrays, got {type(weights).__name__}"
        )
    unread = list(weights)
    if layer_type == "Bidirectional":
        directions = _both_directions(config, unread)
    else:
        directions = [_direction(layer_type, config, unread)]
    if unread:
        raise InvalidArgumentError(
            f"from_keras: expected {len(weights) - len(unread)} arrays, got {len(weights)}"
        )
    layer, cells = directions[0], [direction.cells for direction in directions]
    name = config.get("name", "rnn")
    driver = assemble(name, [cells], layer.dtype, not layer.time_major, layer.go_backwards)
    assert isinstance(driver, RNN | BidirectionalRNN)
    driver._keras_conventions = _conventions(layer)
    return driver
