"""A Keras layer's configuration, in the forms that Keras 2 and Keras 3 save."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from towercore import _checks
from towercore._quoting import quoted
from towercore.errors import InvalidArgumentError
from towercore.nn._parameters import Regularizer
from towercore.nn.interchange._assembly import Array, choice

# These say how Keras makes the first weights, how it runs, or which results it hands back.
_IGNORED = frozenset(
    {
        "batch_size",
        "bias_initializer",
        "enable_caching_device",
        "implementation",
        "input_length",
        "kernel_initializer",
        "name",
        "recurrent_initializer",
        "return_state",
        "seed",
        "unit_forget_bias",
        "unroll",
        "use_cudnn",
    }
)
# The parameters that the options of each prefix, such as bias_regularizer, apply to.
_PARAMETERS = {
    "kernel": ["kernel"],
    "recurrent": ["recurrent_kernel"],
    "bias": ["bias", "recurrent_bias"],
}
# Keras's regularizers, with their default factors.
_PENALTIES = {"l1": {"l1": 0.01}, "l2": {"l2": 0.01}, "l1l2": {"l1": 0.0, "l2": 0.0}}


@dataclass(frozen=True)
class Penalty:
    """Keras's L1L2 regularizer. It is a class so that a model with one can be pickled."""

    l1: float = 0.0
    l2: float = 0.0

    def __call__(self, w: Array) -> tuple[float, Array]:
        loss = self.l1 * np.abs(w).sum() + self.l2 * np.square(w).sum()
        return float(loss), self.l1 * np.sign(w) + 2 * self.l2 * w


class Config:
    """A layer's configuration, of which every key must be read or known not to matter.

    `unmatched` gathers the options that were read and that training here cannot follow.
    """

    def __init__(self, layer_type: str, config: Mapping[str, Any]) -> None:
        self.label = f"from_keras: {layer_type}"
        self.unread = dict(config)
        self.unmatched: list[str] = []
        self.cell_dtypes: set[str | None] = set()

    def take(self, key: str, *allowed: Any, remedy: str = "") -> Any:
        """The key's value, which is one of `allowed`, and the first of them by default."""
        return choice(self.unread.pop(key, allowed[0]), f"{self.label}: {key}", allowed, remedy)

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.take(key, default, not default))

    def activation(self, key: str, *allowed: str) -> str:
        saved = self.unread.get(key)
        if isinstance(saved, Mapping) and saved.get("class_name") == "function":
            self.unread[key] = saved.get("config")
        return str(self.take(key, *allowed, remedy="Another needs an RNNCell of your own"))

    def dtype(self) -> str | None:
        policy = self.unread.pop("dtype", None)
        if isinstance(policy, Mapping) and isinstance(policy.get("config"), Mapping):
            policy = policy["config"].get("name", policy)
        if policy is None:
            return None
        if isinstance(policy, np.dtype | type):
            policy = np.dtype(policy).name
        remedy = "Set dtype to 'float32' in the configuration, to compute in that"
        return str(choice(policy, f"{self.label}: dtype", ["float32", "float64"], remedy))

    def saved_layer(
        self, layer: object, key: str, types: Iterable[str]
    ) -> tuple[str, Mapping[str, Any]]:
        """The type and the configuration of a layer or a cell that was saved under `key`."""
        if not (isinstance(layer, Mapping) and isinstance(layer.get("config"), Mapping)):
            raise InvalidArgumentError(
                f"{self.label}: expected {key} as get_config() gives it, got {quoted(layer)}"
            )
        return choice(layer.get("class_name"), f"{self.label}: {key}", types), layer["config"]

    def check_input_shape(self, features: int) -> None:
        """A model's first layer records its input's shape, of which only the features bind."""
        for key in ("batch_input_shape", "batch_shape", "input_shape", "input_dim"):
            shape = size = self.unread.pop(key, None)
            if isinstance(shape, Mapping):  # JSON has no tuples, so Keras marks them.
                shape = shape.get("items", shape.get("config"))
            if isinstance(shape, list | tuple) and shape:
                size = shape[-1]
            if size is not None and size != features:
                raise InvalidArgumentError(
                    f"{self.label}: {key} is {quoted(shape)}, but the kernel takes "
                    f"{features} features"
                )

    def note_dropout(self) -> None:
        """Keras drops the same values at every step, which a DropoutWrapper does not."""
        for key in ("dropout", "recurrent_dropout"):
            rate = self.unread.pop(key, None)
            if rate and _checks.rate(rate, f"{self.label}: {key}"):
                self.unmatched.append(f"{key}={rate}")

    def note(self, key: str) -> None:
        """Read an option that acts only in Keras's training."""
        if self.unread.pop(key, None):
            self.unmatched.append(key)

    def regularizers(self, trainable: bool) -> dict[str, Regularizer]:
        """The regularizers by parameter. Neither they nor constraints act on frozen weights."""
        found: dict[str, Regularizer] = {}
        for prefix, names in _PARAMETERS.items():
            regularizer, constraint = f"{prefix}_regularizer", f"{prefix}_constraint"
            if not trainable:
                self.unread.pop(regularizer, None)
                self.unread.pop(constraint, None)
            elif (penalty := self._penalty(regularizer)) is not None:
                found |= dict.fromkeys(names, penalty)
                del self.unread[regularizer]
            self.note(regularizer)
            self.note(constraint)
        return found

    def _penalty(self, key: str) -> Penalty | None:
        """The regularizer under `key`, if it is one of Keras's L1, L2 and L1L2."""
        saved = self.unread.get(key)
        saved = saved if isinstance(saved, Mapping) else {"class_name": saved}
        name, given = saved.get("class_name"), saved.get("config", {})
        defaults = _PENALTIES.get(name.lower()) if isinstance(name, str) else None
        if defaults is None or not isinstance(given, Mapping) or given.keys() - defaults.keys():
            return None
        factors = {**defaults, **given}
        return Penalty(
            **{k: _checks.rate(factors[k], f"{self.label}: {key}: {k}") for k in factors}
        )

    def refuse_the_rest(self) -> None:
        for key in self.unread:
            if key not in _IGNORED:
                remedy = ". Pass the layer's own options, as **layer.get_config()"
                raise InvalidArgumentError(
                    f"{self.label}: unknown option "
                    f"{quoted(key)}{remedy * ('config' in self.unread)}"
                )
