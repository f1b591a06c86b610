"""Turns the Python numbers of a reduction into NumPy's, so that it comes out as in Python.

Which type a Python number has can depend on the data, as the sum of no floats is the integer 0. And
Python's integers never wrap.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from towercore._quoting import quoted
from towercore.errors import InvalidArgumentError

SMALL_INTEGER = 1 << 32
"""A sum of a million integers under this is exact in int64 and in float64."""

_INTEGER_DTYPES = (np.dtype(np.int64), np.dtype(np.uint64))


def is_number(value: object) -> bool:
    """Whether `value` is a Python number. NumPy's float64 subclasses float, but does not count."""
    return isinstance(value, int | float | complex) and not isinstance(value, np.generic)


def settled(op: str, column: Sequence[Any], weights: Sequence[float] | None) -> list[Any]:
    """The values to reduce in place of one leaf of each input.

    An item of `column` is a Python number, the dtype of an array, or None. Each number becomes a
    NumPy scalar, or None if it adds nothing, and each dtype the one that its array must have.
    """
    weights = weights if weights and any(weights) else [1.0] * len(column)
    counted = [(x, w) for x, w in zip(column, weights, strict=True) if w and x is not None]
    dtypes = [x for x, _ in counted if isinstance(x, np.dtype)]
    numbers = [(x, w) for x, w in counted if is_number(x)]
    if dtypes:
        return _beside_arrays(op, column, weights, dtypes)
    if not numbers:
        return [np.array(x)[()] if is_number(x) else x for x in column]
    values = [x for x, _ in numbers]
    is_whole = all(isinstance(x, int) and (op == "mean" or w.is_integer()) for x, w in numbers)
    if not is_whole:
        dtype = np.dtype(complex if any(isinstance(x, complex) for x in values) else float)
    elif all(isinstance(x, bool) for x in values) and op != "sum":
        dtype = np.dtype(bool)
    else:
        dtype, values = _of_integers(op, values, [w for _, w in numbers])
    scalars = iter([np.array(x, dtype)[()] for x in values])
    return [
        (next(scalars) if w else None) if is_number(x) else x
        for x, w in zip(column, weights, strict=True)
    ]


def _beside_arrays(
    op: str, column: Sequence[Any], weights: Sequence[float], dtypes: list[np.dtype[Any]]
) -> list[Any]:
    """Give numbers the arrays' dtype, as NumPy does. An integer 0 in a sum becomes None."""
    adds = op in ("sum", "mean")
    kept = [None if adds and type(x) is int and x == 0 else x for x in column]
    numbers: list[Any] = [x for x, w in zip(kept, weights, strict=True) if w and is_number(x)]
    try:
        dtype = np.result_type(dtypes[0], *numbers)
        with np.errstate(over="raise"):
            scalars = iter([np.array(x, dtype)[()] for x in numbers])
    except (ArithmeticError, TypeError):
        raise InvalidArgumentError(
            f"{quoted(max(numbers, key=lambda x: abs(x)))} does not fit the others' "
            f"dtype, {dtypes[0]}"
        ) from None

    def replaced(x: Any, weight: float) -> Any:
        if is_number(x):
            return next(scalars) if weight else np.zeros((), dtype)[()]
        return dtype if x is not None and x == dtypes[0] else x

    return list(map(replaced, kept, weights))


def _of_integers(
    op: str, values: list[int], weights: list[float]
) -> tuple[np.dtype[Any], list[Any]]:
    """A dtype, and values whose reduction in it is that of these integers."""
    if op == "mean":
        if max(map(abs, values)) < SMALL_INTEGER:
            return np.dtype(float), values
        from fractions import Fraction  # It is slow to import, and rarely needed.

        # Large terms would be rounded before they cancel, so the first input takes their exact sum.
        exact = sum(x * Fraction(w) for x, w in zip(values, weights, strict=True))
        return np.dtype(float), [float(exact / Fraction(weights[0]))] + [0] * (len(values) - 1)
    if op == "sum":
        result = sum(x * int(w) for x, w in zip(values, weights, strict=True))
    elif op == "prod":
        # A product of many large factors would take long to compute, and cannot fit.
        is_huge = all(values) and sum(x.bit_length() - 1 for x in values) > 64
        result = 1 << 64 if is_huge else math.prod(values) if all(values) else 0
    else:
        result = (min if op == "min" else max)(values)
    for dtype in _INTEGER_DTYPES:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        if low <= result <= high:
            if op in ("min", "max"):
                return dtype, [min(max(x, low), high) for x in values]
            # Arithmetic that wraps is exact whenever its result fits.
            return dtype, [(x - low) % (1 << 64) + low for x in values]
    raise InvalidArgumentError(
        f"the {op} of these Python integers does not fit in 64 bits; convert them to float, or "
        "gather them and use Python's own arithmetic"
    )
