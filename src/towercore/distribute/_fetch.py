"""Takes one copy of values that are the same on all towers."""

from typing import Any

from towercore._kernels.arrays.trees import flatten, is_record, map_leaves
from towercore.distribute._equality import are_equal
from towercore.distribute._values import Mirrored, PerDevice
from towercore.distribute._variables import TowerLocalVariable, Variable
from towercore.errors import InvalidArgumentError


def fetch(tree: Any) -> Any:
    """The tree with one copy of each variable and `PerDevice`. A dataclass is left as it is."""
    return map_leaves(_one_copy, tree, is_record)


def _one_copy(value: Any) -> Any:
    if isinstance(value, Variable | TowerLocalVariable):
        return value.value
    if not isinstance(value, PerDevice):
        return value
    first = value.values[0]
    leaves, structure = flatten(first, True, is_record)
    others = () if isinstance(value, Mirrored) else value.values[1:]
    for tower, tree in zip(value.tower_ids[1:], others, strict=False):
        for index, leaf in enumerate(structure.flatten(tree, f"tower {tower}")):
            name = structure.name(f"tower {tower}", index)
            if not are_equal(leaves[index], leaf, "the first tower's", name):
                raise InvalidArgumentError(
                    f"expected a mirrored value, but {name} differs from the first tower's; "
                    "use reduce, gather or .values"
                )
    holds_variable = any(isinstance(leaf, Variable | TowerLocalVariable) for leaf in leaves)
    return fetch(first) if holds_variable else first
