"""The check of a mask, which drivers and losses share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.arrays import as_array
from towercore.errors import InvalidArgumentError


def as_mask(mask: Any, shapes: list[tuple[int, ...]], label: str) -> NDArray[np.bool_]:
    """`mask` as bools, in one of the given shapes. It may be the caller's own array."""
    given = as_array(mask, label)
    if given.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise InvalidArgumentError(f"{label}: expected shape {expected}, got {given.shape}")
    if given.dtype.kind != "b" and (
        given.dtype.kind not in "iuf" or ((given != 0) & (given != 1)).any()
    ):
        raise InvalidArgumentError(f"{label}: expected bools, or only 0s and 1s")
    return given.astype(np.bool_, copy=False)
