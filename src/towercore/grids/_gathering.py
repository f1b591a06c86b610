"""Lets `strategy.gather` take trees that hold sharded arrays."""

from collections.abc import Callable
from typing import Any

from towercore._kernels.arrays import Search, flatten
from towercore._kernels.exchange import parse_axes
from towercore._quoting import quoted
from towercore.distribute._group import OUTSIDE, Group
from towercore.distribute._shards import axes_of
from towercore.errors import InvalidArgumentError
from towercore.grids._sharded import ShardedArray

_search = Search(ShardedArray)


def holds_sharded_array(value: Any) -> bool:
    return isinstance(value, ShardedArray) or _search.run(value) is not None


def gather_each(group: Group, tree: Any, axis: Any, gather: Callable[[Any, Any], Any]) -> Any:
    """Gather each leaf of a tree. A sharded array gathers itself, and `gather` takes the others.
    `axis` is `...` if the user gave none."""
    with group.guard(f"gather(...){OUTSIDE}"):
        leaves, structure = flatten(tree)
        is_for_all = axis is ... or isinstance(tree, ShardedArray)
        axes = [axis] * len(leaves) if is_for_all else axes_of(axis, structure)
        for index, (leaf, along) in enumerate(zip(leaves, axes, strict=True)):
            if isinstance(leaf, ShardedArray) and along is not ... and along is not None:
                name = structure.name("value", index)
                if set(parse_axes(along, len(leaf.shape), name)) != set(leaf.axis):
                    raise InvalidArgumentError(
                        f"{name} is sharded along the axes {leaf.axis}, and so needs no axis; "
                        f"got {quoted(along)}"
                    )
    return structure.rebuild(
        [_gather_leaf(leaf, along, gather) for leaf, along in zip(leaves, axes, strict=True)]
    )


def _gather_leaf(leaf: Any, axis: Any, gather: Callable[[Any, Any], Any]) -> Any:
    if isinstance(leaf, ShardedArray):
        return leaf.gather()
    return None if leaf is None else gather(leaf, axis)
