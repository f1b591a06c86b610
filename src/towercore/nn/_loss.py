"""The classification loss."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.arrays.convert import as_array
from towercore._kernels.arrays.memory import empty
from towercore._kernels.nn.training import cross_entropy
from towercore._kernels.ops.copy import copy
from towercore.errors import InvalidArgumentError


def softmax_cross_entropy(
    logits: Any, labels: Any, mask: Any = None
) -> tuple[float, NDArray[Any], int]:
    """The mean cross-entropy of integer labels, in nats, with its gradient.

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
        counted = _as_mask(mask, shape).reshape(-1)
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


def _as_mask(mask: Any, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    given = as_array(mask, "mask")
    if given.shape != shape:
        raise InvalidArgumentError(f"mask: expected shape {shape}, got {given.shape}")
    if given.dtype.kind != "b" and (
        given.dtype.kind not in "iuf" or ((given != 0) & (given != 1)).any()
    ):
        raise InvalidArgumentError("mask: expected bools, or only 0s and 1s")
    return given.astype(np.bool_, copy=False)
