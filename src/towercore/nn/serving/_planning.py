"""Turns a model of built-in layers into a plan that the kernels run by themselves."""

from typing import Any

from towercore._kernels.arrays.trees import flatten
from towercore._kernels.nn.stamp import Stamp
from towercore._kernels.nn.stream import Plan, Slots
from towercore.devices._scope import current
from towercore.nn._combinators import Compose, Concatenate, Sequential
from towercore.nn._dense import Embedding, Linear
from towercore.nn._int8 import Quantizable
from towercore.nn._layer import Layer, Mode
from towercore.nn.cells import RNN, RNNCell
from towercore.nn.cells._inputs import FLOAT32
from towercore.nn.cells._reuse import Watched
from towercore.nn.cells._sweep import Array

# The attributes that a step of each kind of layer depends on.
_SETTINGS: dict[type[Layer], tuple[str, ...]] = {
    Linear: ("_parameters", "units", "use_bias", "_activation_name"),
    Embedding: ("_parameters", "num_embeddings", "dim", "dtype"),
    RNN: ("cell", "reverse"),
    Sequential: ("layers",),
    Concatenate: ("layers",),
    Compose: ("first", "second"),
}


def _members(layer: Layer) -> Any:
    if isinstance(layer, RNN):
        return (layer.cell,)
    if isinstance(layer, Compose):
        return layer.first, layer.second
    return layer.layers if isinstance(layer, Sequential | Concatenate) else ()


def _is_inherited(layer: Layer, kind: type[Layer], *methods: str) -> bool:
    return all(
        getattr(getattr(layer, name), "__func__", None) is getattr(kind, name) for name in methods
    )


def watched_in(layer: Layer) -> Watched | None:
    """The attributes that a plan depends on, or None if a step would run a user's code."""
    if isinstance(layer, RNNCell):
        return layer._watched() if _is_inherited(layer, RNNCell, "__call__", "forward") else None
    kind = next((base for base in type(layer).__mro__ if base in _SETTINGS), None)
    if kind is None or not _is_inherited(
        layer, kind, "__call__", "forward", "forward_without_context"
    ):
        return None
    if kind is Embedding and not _is_inherited(layer, kind, "get_parameter"):
        return None
    watched: Watched = [(layer, _SETTINGS[kind])]
    watched += [(found.variable, ("_state",)) for found in layer._parameters.values()]
    members = _members(layer)
    for member in members:
        if (inner := watched_in(member)) is None:
            return None
        watched += inner
    return watched if type(members) is tuple else None  # A list could change unseen.


def can_plan(model: Layer, x: Array) -> bool:
    """Whether the layers are built in and convert no floats, and a row is a vector or one id."""
    if watched_in(model) is None:
        return False
    layers = [layer for _, layer in model._walk()]
    tables = sum(isinstance(layer, Embedding) for layer in layers)
    if (tables, x.ndim) not in ((0, 2), (1, 1)) or (tables and x.dtype.kind not in "iu"):
        return False
    return not any(
        isinstance(layer, Quantizable) and layer._is_int8 and layer._float_dtype != FLOAT32
        for layer in layers
    )


class Planned:
    """A plan, what it was made from, and the form of its outputs. The model has just run on `x`."""

    def __init__(self, model: Layer, x: Array, slots: Slots) -> None:
        # The stamp comes before the values, so a concurrent assignment only causes a new plan.
        self.stamp, self.device = Stamp(None, watched_in(model) or []), current()
        self.plan = Plan(slots)
        source = x[:0] if x.ndim == 1 else self.plan.read(x.shape[1], x.dtype)
        results, self.outputs = flatten(self._add(model, source))
        self.plan.finish(results)

    def serves(self, x: Array) -> bool:
        """Whether the plan is right for `x`, for the model as it is now, and on this device."""
        here = current()
        is_here = here is self.device or here == self.device
        return is_here and self.plan.takes(x) and self.stamp.holds(None)

    def _add(self, layer: Layer, x: Any) -> Any:
        plan = self.plan
        if isinstance(layer, RNNCell):
            cell = layer._with_bound(Mode.INFERENCE, x.shape[1:], x.dtype, False, lambda c: c)
            return cell._add_step(plan, x, self.device)
        with layer._scope():
            if isinstance(layer, Linear):
                return plan.multiply(x, layer._packed_for(x).panels)
            if isinstance(layer, Embedding):
                return plan.look_up(layer._table_value())
            if isinstance(layer, Concatenate):
                return [self._add(member, x) for member in layer.layers]
            for member in _members(layer):
                x = self._add(member, x)
            return x
