"""What the leading tower does in each collective: from all payloads to all results."""

from collections.abc import Callable
from typing import Any

from towercore import _checks
from towercore._kernels.ops.copy import copy_tree
from towercore.distribute import _shards
from towercore.distribute._group import Group
from towercore.errors import InvalidArgumentError

Update = Callable[[dict[str, Any]], tuple[Any, list[tuple[object, str, object]]]]
"""From mean gradients to a result, and the assignments that make the step."""


def _weights(weights: tuple[Any, ...]) -> list[Any] | None:
    return None if weights[0] is None else list(weights)


def all_reduce(group: Group, op: str, payloads: list[Any]) -> list[Any]:
    trees, weights, outs = zip(*payloads, strict=True)
    targets = None if outs[0] is None else list(outs)
    return list(group.reduce(list(trees), op, _weights(weights), group.placements, targets))


def reduce_scatter(group: Group, op: str, axis: Any, payloads: list[Any]) -> list[Any]:
    trees, weights = zip(*payloads, strict=True)
    total = group.reduce(list(trees), op, _weights(weights), [None])[0]
    return _shards.split(total, axis, group.size, group.tower_ids[0], group.placements, False)


def all_gather(group: Group, axis: Any, trees: list[Any]) -> list[Any]:
    return copy_tree(_shards.join(group.all_values(trees), axis), group.placements)


def broadcast(group: Group, root: int, trees: list[Any]) -> list[Any]:
    return copy_tree(group.all_values(trees)[root], group.placements)


def mean_gradients(group: Group, payloads: list[Any]) -> dict[str, Any]:
    """A path that a tower lacks counts as zeros there."""
    grads, weights = zip(*payloads, strict=True)
    if group.size == 1:
        check_lone_weight(weights[0])
        return dict(grads[0])
    paths = group.all_paths(list(dict.fromkeys(path for tree in grads for path in tree)))
    trees = [{path: tree.get(path) for path in paths} for tree in grads]
    mean: dict[str, Any] = group.reduce(trees, "mean", _weights(weights), [None])[0]
    return mean


def check_lone_weight(weight: Any) -> None:
    if weight is not None and _checks.weight(weight, "weight") == 0:
        raise InvalidArgumentError("the weights of a mean must not be all 0, got [0]")
