"""Implements `strategy.fetch`, which takes one copy of values that are the same on all towers."""

from typing import Any

from towercore._kernels.arrays import Search, flatten, map_leaves
from towercore.distribute._metrics import TowerLocalVariable
from towercore.distribute._origins import UNKNOWN
from towercore.distribute._values import Mirrored, PerDevice
from towercore.distribute._variable import Variable
from towercore.errors import InvalidArgumentError
from towercore.protocol.equality import are_equal

_REMEDY = "use reduce, gather or .values"
_search = Search(PerDevice, Variable, TowerLocalVariable)


def fetch(tree: Any, spans_processes: bool) -> Any:
    """The tree with one value for each variable and `PerDevice`, or itself if it has none."""
    if _search.run(tree) is None:
        return tree
    return map_leaves(lambda leaf: _one_copy(leaf, spans_processes), tree)


def _one_copy(value: Any, spans_processes: bool) -> Any:
    if isinstance(value, Variable | TowerLocalVariable):
        return value.value
    if not isinstance(value, PerDevice):
        return value
    if not isinstance(value, Mirrored):
        _compare_towers(value)
        origin = value._origin or (UNKNOWN if spans_processes else None)
        if origin is not None and (reason := origin.difference_between_ranks()):
            raise InvalidArgumentError(f"expected a mirrored value, but {reason}; {_REMEDY}")
    return fetch(value.values[0], spans_processes)


def _compare_towers(value: PerDevice[Any]) -> None:
    first = value.values[0]
    if all(tree is first for tree in value.values):
        return
    leaves, structure = flatten(first, True)
    for tower, tree in zip(value.tower_ids[1:], value.values[1:], strict=True):
        for index, leaf in enumerate(structure.flatten(tree, f"tower {tower}")):
            name = structure.name(f"tower {tower}", index)
            if not are_equal(leaves[index], leaf, "the first tower's", name):
                raise InvalidArgumentError(
                    f"expected a mirrored value, but {name} differs from the first "
                    f"tower's; {_REMEDY}"
                )
