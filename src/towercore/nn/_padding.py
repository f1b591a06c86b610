"""Keeps what lies in the padding of a batch from spoiling the layers in front of an RNN.

Those layers compute every step, and their gradient at a skipped step is zero. That does no harm
unless a value there is NaN or infinite, or is no valid id, so only such values are replaced.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.arrays import as_array, flatten
from towercore.errors import InvalidArgumentError

if TYPE_CHECKING:
    from towercore.nn._layer import Layer


def with_usable_padding(model: "Layer", input: Any, lengths: Any, mask: Any) -> Any:
    """`input`, or a copy of it with zeros for the unusable values of the steps that are skipped."""
    if lengths is None and mask is None:
        return input
    if (x := _array_or_none(input)) is not None:
        return input if (usable := _usable(model, x, lengths, mask)) is x else usable
    leaves, structure = flatten(input)
    if len(leaves) == 1 and leaves[0] is input:
        return input
    replaced = [with_usable_padding(model, leaf, lengths, mask) for leaf in leaves]
    is_same = all(new is old for new, old in zip(replaced, leaves, strict=True))
    return input if is_same else structure.rebuild(replaced)


def _array_or_none(value: Any) -> NDArray[Any] | None:
    """`value` as one array, or None if it is no array, or is a tuple or a list of arrays."""
    if value is None or isinstance(value, tuple):
        return None
    if isinstance(value, list) and any(hasattr(item, "shape") for item in value[:1]):
        return None
    try:
        return as_array(value, "input")
    except InvalidArgumentError:
        return None


def _usable(model: "Layer", x: NDArray[Any], lengths: Any, mask: Any) -> NDArray[Any]:
    if x.ndim < 2 or x.dtype.kind not in "fiu":
        return x
    if x.dtype.kind == "f":
        is_usable = np.isfinite(x)
    else:
        sizes = [size for _, layer in model._walk() if (size := layer._num_ids())]
        if not sizes:
            return x
        is_usable = (x >= 0) & (x < min(sizes))
    if is_usable.all():
        return x
    runs = _steps_that_run(model, x.shape[:2], lengths, mask)
    return np.where(is_usable | runs.reshape(runs.shape + (1,) * (x.ndim - 2)), x, 0)


def _steps_that_run(
    model: "Layer", shape: tuple[int, ...], lengths: Any, mask: Any
) -> NDArray[np.bool_]:
    """A bool for each step and row. The RNN will refuse lengths or a mask that do not fit."""
    runs = np.ones(shape, bool)
    lengths, mask = (None if v is None else as_array(v, "lengths or mask") for v in (lengths, mask))
    if mask is not None and mask.shape == shape:
        runs &= mask.astype(bool)
    layouts = (layer.batch_first for _, layer in model._walk() if hasattr(layer, "batch_first"))
    by_time = runs.T if next(layouts, False) else runs
    if lengths is not None and lengths.shape == by_time.shape[1:] and lengths.dtype.kind in "iu":
        by_time &= np.arange(len(by_time))[:, None] < lengths
    return runs


def without_unused_rows(d_input: Any, d_output: Any) -> Any:
    """`d_input`, with zeros for what is not finite in the rows where `d_output` is zero.

    A user's derivative may be infinite at padding, and 0 times that is NaN.
    """
    if type(d_input) is not np.ndarray or type(d_output) is not np.ndarray or d_input.ndim < 2:
        return d_input
    if d_input.dtype.kind != "f" or d_input.shape[:-1] != d_output.shape[:-1]:
        return d_input
    if (is_finite := np.isfinite(d_input)).all():
        return d_input
    return np.where(is_finite | d_output.any(axis=-1, keepdims=True), d_input, 0)
