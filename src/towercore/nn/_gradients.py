"""Sums of gradients, which may be dense, sparse or None."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from towercore._kernels.arrays import IndexedSlices, flatten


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
    if a is None or b is None:
        return b if a is None else a
    leaves, structure = flatten(a)
    return structure.rebuild(
        list(map(add_leaves, leaves, structure.flatten(b, label, lenient=True)))
    )


def add_gradients(total: dict[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `more` into `total` and return it. Repeats are summed, and no array is written."""
    for path, gradient in more.items():
        total[path] = add_leaves(total.get(path), gradient)
    return total
