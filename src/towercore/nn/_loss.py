"""The losses, each with its gradient."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.arrays import as_array, copy, empty
from towercore._kernels.program import cross_entropy
from towercore.errors import InvalidArgumentError
from towercore.foreign.meaning import compare, meaning_of
from towercore.nn._inputs import as_mask


def softmax_cross_entropy(
    logits: Any, labels: Any, mask: Any = None
) -> tuple[float, NDArray[Any], int]:
    """The mean cross-entropy of integer labels, in nats, with its gradient.

    `mask` only leaves terms out. For an RNN to skip those steps too, also give the model a mask.

    Parameters
    ----------
    logits : array of float32 or float64, shape (..., classes)
    labels : array of integers, shape (...)
    mask : array of bools, or of 0s and 1s, shape (...), optional
        The positions that count. Logits and labels elsewhere may hold anything.

    Returns
    -------
    loss : float
        The mean over the positions that count, or 0 if there are none.
    d_logits : array like `logits`
    count : int
        How many positions count: the `weight` for an optimizer or a mean over towers.

    Examples
    --------
    >>> loss, d_logits, count = tc.nn.softmax_cross_entropy(np.zeros((1, 2)), [1])
    >>> round(loss, 3), d_logits, count
    (0.693, array([[ 0.5, -0.5]]), 1)
    """
    scores, targets = as_array(logits, "logits"), as_array(labels, "labels")
    dtype = scores.dtype.newbyteorder("=")
    if dtype not in (np.float32, np.float64) or not scores.ndim or not scores.shape[-1]:
        raise InvalidArgumentError(
            "logits: expected float32 or float64 of shape (..., classes), "
            f"got shape {scores.shape} and dtype {scores.dtype}"
        )
    shape, classes = scores.shape[:-1], scores.shape[-1]
    if targets.shape != shape or (targets.dtype.kind not in "iu" and targets.size):
        raise InvalidArgumentError(
            f"labels: expected integers of shape {shape}, "
            f"got shape {targets.shape} and dtype {targets.dtype}"
        )
    ids = targets.astype(np.int64, order="C").reshape(-1)
    outside = ids.view(np.uint64) >= classes
    count = ids.size
    if mask is not None:
        counted = as_mask(mask, [shape], "mask").reshape(-1)
        outside &= counted
        ids[~counted] = -1
        count = int(np.count_nonzero(counted))
    if outside.any():
        raise InvalidArgumentError(
            f"labels: expected classes in [0, {classes}), got {targets.reshape(-1)[outside][0]}"
        )

    gradient = empty(scores.shape, dtype)
    if not count:
        gradient.fill(0)
        return 0.0, gradient, 0
    if not (scores.flags.c_contiguous and scores.flags.aligned and scores.dtype.isnative):
        scores = copy(scores).astype(dtype, copy=False)
    losses = empty(ids.shape, np.dtype(np.float64))
    cross_entropy(scores, ids, 1 / count, losses, gradient)
    return float(losses.sum()) / count, gradient, count


def mean_squared_error(
    prediction: Any, target: Any, mask: Any = None
) -> tuple[float, NDArray[Any], int]:
    """The mean of ``(prediction - target) ** 2``, with its gradient.

    Parameters
    ----------
    prediction : array of float32 or float64
    target : array of real numbers
        Of the same shape. It is not broadcast.
    mask : array of bools, or of 0s and 1s, optional
        The values that count, with the shape of `prediction` or of its leading axes, such as
        (time, batch). Predictions and targets elsewhere may hold anything.

    Returns
    -------
    loss : float
        The mean over the values that count, or 0 if there are none.
    d_prediction : array like `prediction`
    count : int
        How many values count: the `weight` for an optimizer or a mean over towers.

    Examples
    --------
    >>> tc.nn.mean_squared_error([[1.0, 3.0], [5.0, 7.0]], np.zeros((2, 2)), mask=[True, False])
    (5.0, array([[1., 3.],
           [0., 0.]]), 2)
    """
    values, targets = as_array(prediction, "prediction"), as_array(target, "target")
    if None not in (meanings := [meaning_of(prediction), meaning_of(target)]):
        compare(meanings, ("prediction", "target").__getitem__)
    shape, dtype = values.shape, values.dtype.newbyteorder("=")
    if dtype not in (np.float32, np.float64):
        raise InvalidArgumentError(f"prediction: expected float32 or float64, got {values.dtype}")
    if targets.shape != shape or not np.can_cast(targets.dtype, np.float64, "same_kind"):
        raise InvalidArgumentError(
            f"target: expected real numbers of shape {shape}, "
            f"got shape {targets.shape} and dtype {targets.dtype}"
        )
    gradient, count = empty(shape, dtype), values.size
    counted: NDArray[np.bool_] | bool = True
    if mask is not None:
        leading = [shape[:axes] for axes in range(len(shape) - 1, 0, -1)]
        given = as_mask(mask, [shape, *leading], "mask")
        counted = given.reshape(given.shape + (1,) * (len(shape) - given.ndim))
        count = int(np.count_nonzero(given)) * math.prod(shape[given.ndim :])
        gradient.fill(0)
    if not count:
        return 0.0, gradient, 0
    with np.errstate(all="ignore"):  # A loss that is not finite shows in the result.
        errors = np.subtract(values, targets, out=gradient, where=counted).reshape(-1)
        total = float(np.einsum("i,i", errors, errors, dtype=np.float64))
        gradient *= 2 / count
    return total / count, gradient, count
