"""The weights and configuration of Keras's SimpleRNN, GRU, LSTM and Bidirectional layers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from towercore.errors import InvalidArgumentError
from towercore.nn._layer import Layer
from towercore.nn.interchange._assembly import GATES, Imported, assemble, choice, ordered, weight

_KINDS = {"SimpleRNN": "RNN", "GRU": "GRU", "LSTM": "LSTM"}
_ORDER = {"RNN": "h", "GRU": "zrn", "LSTM": "ifgo"}

# These say how Keras makes the first weights, how it runs, or which results it hands back.
_NO_BEARING = frozenset(
    {
        "bias_initializer",
        "implementation",
        "kernel_initializer",
        "name",
        "recurrent_initializer",
        "return_sequences",
        "return_state",
        "seed",
        "unit_forget_bias",
        "unroll",
        "use_cudnn",
        "zero_output_for_mask",
    }
)
_TRAINING_ONLY = frozenset(
    {
        "activity_regularizer",
        "bias_constraint",
        "bias_regularizer",
        "dropout",
        "kernel_constraint",
        "kernel_regularizer",
        "recurrent_constraint",
        "recurrent_dropout",
        "recurrent_regularizer",
    }
)


class _Direction(NamedTuple):
    cell: Imported
    backwards: bool
    dtype: str | None


class _Config:
    """A layer's configuration, of which every key must be read or known not to matter."""

    def __init__(self, layer_type: str, config: Mapping[str, Any]) -> None:
        self.label = f"from_keras: {layer_type}"
        self.unread = dict(config)

    def take(self, key: str, *allowed: Any) -> Any:
        """The key's value, which is one of `allowed`, and the first of them by default."""
        return choice(self.unread.pop(key, allowed[0]), f"{self.label}: {key}", allowed)

    def dtype(self) -> str | None:
        policy = self.unread.pop("dtype", None)
        if isinstance(policy, Mapping) and isinstance(policy.get("config"), Mapping):
            policy = policy["config"].get("name", policy)
        if policy is None:
            return None
        if isinstance(policy, np.dtype | type):
            policy = np.dtype(policy).name
        return str(choice(policy, f"{self.label}: dtype", ["float32", "float64"]))

    def inner_layer(self, key: str) -> tuple[str, Mapping[str, Any]]:
        layer = self.unread.pop(key, None)
        if not (isinstance(layer, Mapping) and isinstance(layer.get("config"), Mapping)):
            raise InvalidArgumentError(
                f"{self.label}: expected {key} as get_config() gives it, got {layer!r}"
            )
        return choice(layer.get("class_name"), f"{self.label}: {key}", _KINDS), layer["config"]

    def refuse_the_rest(self) -> None:
        for key, value in self.unread.items():
            if key not in _NO_BEARING | _TRAINING_ONLY:
                raise InvalidArgumentError(f"{self.label}: unknown option {key!r}")
            if key in _TRAINING_ONLY and value:
                raise InvalidArgumentError(
                    f"{self.label}: {key} is not supported. It acts only in training: "
                    "take it out of the configuration to import the layer without it"
                )


def _direction(
    layer_type: str, given: Mapping[str, Any], weights: list[Any], trainable: bool = True
) -> _Direction:
    """Read one layer, taking its arrays off the front of `weights`."""
    kind, config = _KINDS[layer_type], _Config(layer_type, given)

    def next_weight(role: str, *shape: int | str) -> Any:
        if not weights:
            raise InvalidArgumentError(f"{config.label}: weights has no array for the {role}")
        return weight(weights.pop(0), f"{config.label}: {role}", shape)

    kernel = next_weight("kernel", "inputs", "gates * units")
    recurrent = next_weight("recurrent kernel", "units", "gates * units")
    units = config.take("units", len(recurrent))
    width = len(GATES[kind]) * units
    values = {
        "kernel": weight(kernel, f"{config.label}: kernel", ("inputs", width)),
        "recurrent_kernel": weight(recurrent, f"{config.label}: recurrent kernel", (units, width)),
    }
    options = {}
    if kind == "RNN":
        options["activation"] = config.take("activation", "tanh", "relu")
    else:
        config.take("activation", "tanh")
        config.take("recurrent_activation", "sigmoid")
    if kind == "GRU":
        options["reset_after"] = config.take("reset_after", True, False)
    if config.take("use_bias", True, False):
        if options.get("reset_after"):
            values["bias"], values["recurrent_bias"] = next_weight("bias (reset_after)", 2, width)
        else:
            values["bias"] = next_weight("bias", width)
    if config.take("stateful", False, True):
        raise InvalidArgumentError(
            f"{config.label}: stateful is not supported, since a layer keeps nothing from a call. "
            "Take it out, and give each call's state to the next as initial_state"
        )
    config.take("time_major", False)
    trainable &= config.take("trainable", True, False)
    backwards, dtype = config.take("go_backwards", False, True), config.dtype()
    config.refuse_the_rest()
    values = {key: ordered(value, kind, _ORDER[kind]) for key, value in values.items()}
    return _Direction(Imported(kind, options, values, trainable), backwards, dtype)


def _both_directions(given: Mapping[str, Any], weights: list[Any]) -> list[_Direction]:
    config = _Config("Bidirectional", given)
    config.take("merge_mode", "concat")
    trainable = config.take("trainable", True, False)
    layer_type, inner = config.inner_layer("layer")
    mirrored = {"class_name": layer_type, "config": {**inner, "go_backwards": True}}
    config.unread.setdefault("backward_layer", mirrored)
    forward = _direction(layer_type, inner, weights, trainable)
    backward = _direction(*config.inner_layer("backward_layer"), weights, trainable)
    dtype = config.dtype()
    config.refuse_the_rest()
    if forward.backwards or not backward.backwards:
        raise InvalidArgumentError(
            f"{config.label}: expected go_backwards in backward_layer, and not in layer"
        )
    inputs = len(forward.cell.values["kernel"])
    weight(backward.cell.values["kernel"], f"{config.label}: backward kernel", (inputs, "gates"))
    return [forward._replace(dtype=dtype or forward.dtype), backward]


def from_keras(layer_type: str, weights: Sequence[Any], **config: Any) -> Layer:
    """A built driver that computes what a Keras recurrent layer does.

    Like that layer it takes ``(batch, time, features)``. It always returns both the whole sequence
    and the final state, whatever `return_sequences` and `return_state` say.

    Parameters
    ----------
    layer_type : {"SimpleRNN", "GRU", "LSTM", "Bidirectional"}
    weights : list of arrays
        As from ``layer.get_weights()``.
    **config
        As from ``layer.get_config()``; what is left out has Keras's default. Refused are other
        activations (but relu in a SimpleRNN), other merge modes, `stateful`, dropout, regularizers,
        constraints, half-precision policies, and `go_backwards` with `return_sequences`.

    Examples
    --------
    >>> weights = [np.ones(shape, np.float32) for shape in [(5, 16), (4, 16), (16,)]]
    >>> lstm = tc.nn.from_keras("LSTM", weights, units=4)
    >>> lstm(np.ones((3, 7, 5), np.float32)).output.shape
    (3, 7, 4)
    """
    layer_type = choice(layer_type, "from_keras: layer_type", [*_KINDS, "Bidirectional"])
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
    first = directions[0]
    if first.backwards and config.get("return_sequences"):
        raise InvalidArgumentError(
            "from_keras: with go_backwards Keras returns the sequence last step first, and a "
            "driver keeps the input's order. Take return_sequences out, and use output[:, ::-1]"
        )
    cells = [direction.cell for direction in directions]
    return assemble(config.get("name", "rnn"), [cells], first.dtype, True, first.backwards)
