"""Elementwise reductions over several trees of arrays."""

from collections.abc import Sequence
from typing import Any

from towercore._kernels.arrays import IndexedSlices, all_reduce_trees, reduce_trees

__all__ = ["IndexedSlices", "all_reduce", "reduce"]


def reduce(trees: Sequence[Any], op: str = "sum", *, weights: Any = None, out: Any = None) -> Any:
    """Combine trees of one structure, leaf by leaf and element by element.

    Inputs are combined pairwise in a fixed order, ``((0+1)+(2+3))+4``, so the bits of the result do
    not depend on the number of threads or the instruction set.

    Parameters
    ----------
    trees : list of trees
        Matching leaves have one shape and dtype. In a sum or a mean, ``None`` counts as zeros and
        `IndexedSlices` stay sparse.
    op : {"sum", "mean", "min", "max", "prod"}
    weights : list of numbers, optional
        One for each input, for a sum or a mean. An input of weight 0 is not read, and may have
        any dtype.
    out : tree of arrays, optional
        Where to write the result. It may be one of the inputs.

    Returns
    -------
    tree
        In the inputs' dtypes, except that a mean of integers or bools is float64.

    Examples
    --------
    >>> tc.reduce([{"g": np.zeros(2)}, {"g": np.ones(2)}], "mean", weights=[1, 3])
    {'g': array([0.75, 0.75])}
    """
    return reduce_trees(trees, op, weights, out)


def all_reduce(
    trees: Sequence[Any], op: str = "sum", *, weights: Any = None, out: Any = None
) -> list[Any]:
    """Like `reduce`, with a copy of the result for each input.

    `out` is a list with one tree for each input. ``out=trees`` reduces in place.

    Examples
    --------
    >>> arrays = [np.array([1, 2]), np.array([10, 20])]
    >>> tc.all_reduce(arrays, out=arrays)
    [array([11, 22]), array([11, 22])]
    """
    return all_reduce_trees(trees, op, weights, out)
