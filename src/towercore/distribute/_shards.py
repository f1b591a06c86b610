"""Cuts trees into shards, joins them, and copies them to devices."""

from typing import Any

from towercore._kernels.arrays import as_array, as_integer, copy
from towercore._kernels.partition import partition, unpartition
from towercore._kernels.sparse import IndexedSlices
from towercore._kernels.threads import Placement
from towercore._kernels.trees import Structure, flatten
from towercore.errors import InvalidArgumentError, _TowerValuesError


def _axes(axis: Any, structure: Structure) -> list[Any]:
    if not isinstance(axis, tuple | list | dict):
        return [as_integer(axis, "axis")] * structure.num_leaves
    return structure.flatten(axis, "axis", lenient=True)


def split(
    tree: Any,
    axis: Any,
    num_shards: int,
    first: int,
    placements: list[Placement | None],
    same_length: bool = True,
) -> list[Any]:
    """Balanced shards from number `first` on, one for each placement."""
    leaves, structure = flatten(tree)
    columns: list[list[Any]] = []
    model: tuple[str, int] | None = None
    for index, (leaf, along) in enumerate(zip(leaves, _axes(axis, structure), strict=True)):
        if leaf is None:
            columns.append([None] * num_shards)
            continue
        name = structure.name("tree", index)
        array = as_array(leaf, name)
        try:
            columns.append(partition(array, num_shards, along, "balanced", False, None, None))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{name}: {error}") from None
        model = model or (name, array.shape[along])
        if same_length and array.shape[along] != model[1]:
            raise InvalidArgumentError(
                f"{name}: expected length {model[1]} along its axis, like {model[0]}, "
                f"got {array.shape[along]}"
            )
    return [
        structure.rebuild([_copy_leaf(column[shard], placement) for column in columns])
        for shard, placement in enumerate(placements, first)
    ]


def join(trees: list[Any], axis: Any, label: str = "tower") -> Any:
    """The inverse of `split`, for the trees of all towers."""
    leaves, structure = flatten(trees[0])
    rows = [leaves] + [
        structure.flatten(tree, f"{label} {tower}", _TowerValuesError)
        for tower, tree in enumerate(trees[1:], 1)
    ]
    joined: list[Any] = []
    for index, along in enumerate(_axes(axis, structure)):
        parts = [row[index] for row in rows]
        if all(part is None for part in parts):
            joined.append(None)
            continue
        path = structure.name("", index).replace("{", "{{").replace("}", "}}")
        joined.append(unpartition(parts, along, None, None, None, None, label + " {}" + path))
    return structure.rebuild(joined)


def replicate(tree: Any, placements: list[Placement | None]) -> list[Any]:
    """A copy of the tree for each placement."""
    leaves, structure = flatten(tree)
    for index, leaf in enumerate(leaves):
        if leaf is not None and not isinstance(leaf, IndexedSlices):
            leaves[index] = as_array(leaf, structure.name("tree", index))
    return [
        structure.rebuild([_copy_leaf(leaf, placement) for leaf in leaves])
        for placement in placements
    ]


def _copy_leaf(leaf: Any, placement: Placement | None) -> Any:
    if isinstance(leaf, IndexedSlices):
        indices, values = copy(leaf.indices, placement), copy(leaf.values, placement)
        return IndexedSlices._of(indices, values, leaf.dense_shape)
    return None if leaf is None else copy(leaf, placement)
