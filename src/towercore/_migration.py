"""Brings the attributes that earlier releases pickled up to date.

A class whose attributes have changed calls `restore` from its `__setstate__`, with its function
from here. Each function leaves the attributes that this release pickles as they are.
"""

from collections.abc import Callable
from typing import Any

from towercore import _old_names

Attributes = dict[str, Any]


def restore(instance: object, state: Any, upgrade: Callable[[Attributes], None]) -> None:
    """Set the attributes in `state`, which `object.__getstate__` made, after `upgrade` has run."""
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    attributes = {**(in_dict or {}), **(in_slots or {})}
    upgrade(attributes)
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)


def _rename_activation(attributes: Attributes, default: str | None) -> None:
    """Release 0.1.0 had no such option. In 0.2.0, `activation` was a copy that nothing read."""
    attributes.pop("activation", None)
    attributes.setdefault("_activation_name", attributes.pop("_fused_activation", default))


def _drop_caches(attributes: Attributes) -> None:
    """Up to 0.2.0, each kind of layer had an empty cache of its own, and a flag for int8."""
    for name in ("_packed_by_node", "_bound_cells", "_is_int8"):
        attributes.pop(name, None)


def linear(attributes: Attributes) -> None:
    _drop_caches(attributes)
    _rename_activation(attributes, None)


def gated_cell(attributes: Attributes) -> None:
    _drop_caches(attributes)
    _rename_activation(attributes, "tanh")


def basic_cell(attributes: Attributes) -> None:
    _drop_caches(attributes)
    _rename_activation(attributes, attributes.get("activation"))


def sequential(attributes: Attributes) -> None:
    """Up to 0.2.0, it stored two attributes that are now computed from its layers."""
    for name in ("_num_rnns", "_recurrent"):
        attributes.pop(name, None)


def optimizer(attributes: Attributes) -> None:
    """Release 0.1.0 had fewer options. Up to 0.2.0, only the identity of the strategy was kept."""
    for name in ("weight_decay", "skip_nonfinite", "_strategy_identity", "_unscoped_step"):
        attributes.pop(name, None)
    defaults = {"_weight_decay": 0.0, "_skip_nonfinite": False, "_version": 0}
    for name, value in {**defaults, "_progress": None, "_resumes_from": None}.items():
        attributes.setdefault(name, value)


class StoredMoments:
    """Up to 0.2.0, an optimizer's moments also had their layout, and in 0.1.0 the weights."""

    def __new__(cls, variables: Any, layout: Any, updates: Any, moments: Any, *rest: Any) -> Any:
        return _old_names.find("towercore.nn._moments:Moments")(variables, updates, moments)


def per_device(attributes: Attributes) -> None:
    """Up to 0.2.0 there was no origin, but shards under MPI had an outline of their batch."""
    attributes.pop("_outline", None)
    attributes.setdefault("_origin", None)


class StoredOutline:
    """Takes the fields of an outline, which `per_device` then drops."""

    def __new__(cls, *fields: Any) -> Any:
        return None


def tower_local_variable(attributes: Attributes) -> None:
    """Up to 0.2.0, all towers always started from the initial value."""
    start = attributes["_initial"]
    for name, value in {"_starts": (start, start), "_was_set": False, "_is_partial": False}.items():
        attributes.setdefault(name, value)


def strategy_progress(seed: int, stored: tuple[int, Any] | None) -> tuple[int, Any]:
    """A strategy's step and random state, which release 0.1.0 did not store."""
    return stored or (0, {"seed": seed, "counts": [], "generators": []})
