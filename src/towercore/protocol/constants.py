"""Turns the number that a user gives as a boundary into one item of an array's dtype."""

import functools
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.arrays import digest_of, native
from towercore._quoting import quoted
from towercore.errors import InvalidArgumentError


class Constant:
    """A boundary that is a number.

    `item` is an array with no dimensions, in native byte order. Equal items have the same `digest`
    in every process.
    """

    __slots__ = ("digest", "item", "text")

    def __init__(self, item: NDArray[Any], text: str) -> None:
        self.item, self.text, self.digest = item, text, digest_of(text)

    @classmethod
    def zero(cls, dtype: np.dtype[Any]) -> "Constant":
        return cls(np.zeros((), native(dtype)), "zeros")

    def __str__(self) -> str:
        return self.text


def constant_of(value: Any, dtype: np.dtype[Any], words: tuple[str, ...]) -> Constant:
    """Check a number, and convert it. `words` are the named boundaries, for the error message."""
    if type(value) is Constant:
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if not isinstance(value, Number | np.generic) or isinstance(value, np.flexible):
        choices = ", ".join(map(repr, words))
        raise InvalidArgumentError(
            f"boundary must be None, {choices} or a number, got {quoted(value)}"
        )
    if isinstance(value, int) and value.bit_length() > 1024:  # which Python may refuse to print
        raise InvalidArgumentError("boundary is too large")
    convert = _converted if isinstance(value, int | float) else _converted.__wrapped__
    return convert(value, repr(value), dtype)


@functools.lru_cache(64, typed=True)  # A loop gives the same boundary in every call.
def _converted(value: Any, text: str, dtype: np.dtype[Any]) -> Constant:
    """`text` is in the cache's key to tell apart numbers that are equal, such as 0.0 and -0.0."""
    item = np.zeros((), native(dtype))
    try:
        if _store(value, item):
            return Constant(item, str(item[()]))
    except (ArithmeticError, TypeError, ValueError):
        pass
    raise InvalidArgumentError(f"boundary: an array of dtype {dtype} cannot hold {text}")


def _store(value: Any, item: NDArray[Any]) -> bool:
    """Write the number to `item`. Returns False if that changed it by more than rounding."""
    if item.dtype.names is not None:
        return all(_store(value, item[name]) for name in item.dtype.names)
    if np.iscomplexobj(value) and item.dtype.kind != "c":
        return value.imag == 0 and _store(value.real, item)
    with np.errstate(all="ignore"):
        item[...] = value
    if item.dtype.kind in "SU":
        return bool((item.astype(str) == str(value)).all())
    if item.dtype.kind in "mM":
        is_time = isinstance(value, np.datetime64 | np.timedelta64)
        kept = item.astype(value.dtype if is_time else np.int64)
        return bool(((kept == value) | (value != value)).all())
    if np.full(1, 0.5).astype(item.dtype)[0] != 0.5:  # integers, also those of other libraries
        return all(int(each) == value for each in item.flat)
    if not abs(value) < np.inf:
        return bool((np.isnan(item) == (value != value)).all() and not np.isfinite(item).any())
    # The narrowest floats saturate, and have one bit of fraction.
    return all(abs(complex(each) - complex(value)) <= max(abs(value) / 4, 1) for each in item.flat)
