"""Sums of gradients, which may be dense, sparse or None."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from towercore._kernels.arrays.sparse import IndexedSlices
from towercore._kernels.arrays.trees import flatten, is_record


def add_leaves(a: Any, b: Any) -> Any:
    if a is None or b is None:
        return b if a is None else a
    if isinstance(a, IndexedSlices) and isinstance(b, IndexedSlices):
        return IndexedSlices._of(
            np.concatenate([a.indices, b.indices], dtype=np.int64),
            np.concatenate([a.values, b.values]),
            a.dense_shape,
        )
    a, b = (leaf.to_dense() if isinstance(leaf, IndexedSlices) else leaf for leaf in (a, b))
    return a + b


def add_trees(a: Any, b: Any, label: str) -> Any:
    """A dataclass is added field by field, unless it has an addition of its own."""
    if a is None or b is None:
        return b if a is None else a
    if is_record(a) and (hasattr(a, "__add__") or hasattr(b, "__radd__")):
        return a + b
    leaves, structure = flatten(a, False, lambda node: node is not a and is_record(node))
    others = structure.flatten(b, label, lenient=True)
    for index, (ours, theirs) in enumerate(zip(leaves, others, strict=True)):
        if is_record(ours):
            leaves[index] = add_trees(ours, theirs, structure.name(label, index))
        else:
            leaves[index] = add_leaves(ours, theirs)
    return structure.rebuild(leaves)


def add_gradients(total: dict[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `more` into `total` and return it. Repeats are summed, and no array is written."""
    for path, gradient in more.items():
        total[path] = add_leaves(total.get(path), gradient)
    return total
