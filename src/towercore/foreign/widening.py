"""Finds the dtype in which arrays are joined, where theirs can depend on the rows that they have.

A string's width is that of the longest, and a parsed time's unit is that of the finest.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from towercore.errors import InvalidArgumentError


def _can_widen(a: np.dtype[Any], b: np.dtype[Any]) -> bool:
    if a.names is not None or b.names is not None:
        return a.names == b.names and all(_can_widen(a[name], b[name]) for name in a.names or ())
    if a.shape or b.shape:
        return a.shape == b.shape and _can_widen(a.base, b.base)
    return a.kind == b.kind and (a.kind in "SUmM" or a == b)


def widest(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any] | None:
    """NumPy's common dtype, or None if they differ in more than widths and units of time."""
    first, *others = dict.fromkeys(dtypes)
    if not others:
        return first
    try:
        return np.result_type(first, *others) if all(_can_widen(first, d) for d in others) else None
    except (TypeError, OverflowError):  # Months are no number of days.
        return None


def widened(array: NDArray[Any], dtype: np.dtype[Any], name: str) -> NDArray[Any]:
    """The array in a dtype that `widest` gave. A time must not overflow in a finer unit."""
    # Some versions of NumPy raise for such a time, and others let it wrap.
    with contextlib.suppress(OverflowError):
        result = array.astype(dtype, copy=False)
        if result is array or _keeps_times(array, result):
            return result
    raise InvalidArgumentError(
        f"{name} has a time of {array.dtype} that {dtype}, the others' dtype, cannot hold; "
        "give them one unit with .astype()"
    )


def _keeps_times(array: NDArray[Any], result: NDArray[Any]) -> bool:
    if array.dtype.names is not None:
        return all(_keeps_times(array[name], result[name]) for name in array.dtype.names)
    if array.dtype.kind not in "mM" or np.datetime_data(array.dtype)[0] == "generic":
        return True
    return np.array_equal(result.astype(array.dtype), array, equal_nan=True)
