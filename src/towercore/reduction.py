"""Elementwise reductions over several trees of arrays."""

from collections.abc import Sequence
from typing import Any

from towercore._kernels.arrays import IndexedSlices, all_reduce_trees, reduce_trees

__all__ = ["IndexedSlices", "all_reduce", "reduce"]


def reduce(trees: Sequence[Any], op: str = "sum", *, weights: Any = None, out: Any = None) -> Any:
    """Combine trees of one structure, leaf by leaf and element by element.

    Inputs are combined pairwise in a fixed order, ``((0+1)+(2+3))+4``, so the bits of the result do
    not depend on the number of threads, the packer or the instruction set. NaN propagates, but
    which NaN results when two meet is not fixed.

    Parameters
    ----------
    trees : list of trees
        From 1 to 65,536 inputs, whose corresponding leaves have one shape and dtype.
    op : {"sum", "mean", "min", "max", "prod"}
        Complex numbers have no min or max, and NumPy's bools have no sum.
    weights : list of numbers, optional
        One finite number for each input, for a sum or a mean. The sum is ``sum(w * x)``, and the
        mean divides that by ``sum(w)``, which must not be 0. An input of weight 0 is not read, so
        it may hold NaN or have any dtype. A sum of NumPy's integers takes only whole weights.
    out : tree of arrays, optional
        Where to write the result. To reduce in place, a leaf of it may be the very same view as an
        input of that leaf. One array in two leaves, as with tied weights, is refused.

    Returns
    -------
    tree
        It has the inputs' dtypes, so NumPy's integers wrap, but a mean of integers or bools is
        float64. float16 and bfloat16 accumulate in float32, and are rounded once.

    Notes
    -----
    A leaf that is ``None`` in every input stays ``None``. Otherwise ``None`` counts as zeros in a
    sum or a mean, other operations refuse it, and `out` needs an array in its place.

    `IndexedSlices` stay sparse, with sorted and distinct rows, unless another input is dense there.
    One that is in `out` is given new `indices` and `values`.

    Python's numbers reduce as in Python. Integers never wrap, and a result that does not fit in 64
    bits is refused. Beside floats they count as floats. The integer 0, which is the ``sum`` of
    nothing, can be added to any array.

    Examples
    --------
    >>> tc.reduce([{"g": np.zeros(2)}, {"g": np.ones(2)}], "mean", weights=[1, 3])
    {'g': array([0.75, 0.75])}
    """
    return reduce_trees(trees, op, weights, out)


def all_reduce(
    trees: Sequence[Any], op: str = "sum", *, weights: Any = None, out: Any = None
) -> list[Any]:
    """Like `reduce`, but return a list with a copy of the result for each input.

    `out` is a list with one tree for each input. ``out=trees`` reduces in place.

    Examples
    --------
    >>> arrays = [np.array([1, 2]), np.array([10, 20])]
    >>> tc.all_reduce(arrays, out=arrays)
    [array([11, 22]), array([11, 22])]
    """
    return all_reduce_trees(trees, op, weights, out)
