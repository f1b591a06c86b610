"""Checks of scalar arguments.

Each function returns the value in its built-in type, or raises an `InvalidArgumentError` that says
what it must be. `name` is what the message calls the argument, and may begin with a layer's path.
"""

import math
import operator
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from towercore._quoting import quoted
from towercore.errors import InvalidArgumentError

_MAX_DTYPE_DEPTH = 16  # of the containers that describe nested records

_Function = TypeVar("_Function", bound=Callable[..., Any] | None)


def _refusal(name: str, rule: str, value: object) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} must be {rule}, got {quoted(value)}")


def integer(value: Any, name: str) -> int:
    """An integer that fits in an index. A bool is refused."""
    try:
        if isinstance(value, (bool, np.bool_)):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise _refusal(name, "an integer", value) from None
    if not -sys.maxsize - 1 <= number <= sys.maxsize:
        raise InvalidArgumentError(f"{name} is too large")
    return number


def seed(value: Any, name: str) -> int:
    """A non-negative integer, which may be as large as the entropy of a `SeedSequence`."""
    if type(value) is not int or value < 0:
        return at_least(value, 0, name)
    if value.bit_length() > 8192:  # It has to be printed, and Python limits the digits.
        raise InvalidArgumentError(f"{name} is too large: the limit is 2**8192")
    return value


def at_least(value: object, least: int, name: str) -> int:
    """An integer with a lower bound."""
    number = integer(value, name)
    if number < least:
        raise _refusal(name, f"at least {least}", number)
    return number


def between(value: object, least: int, most: int, name: str) -> int:
    """An integer with two bounds, both of which it may equal."""
    number = integer(value, name)
    if not least <= number <= most:
        raise _refusal(name, f"from {least} to {most}", number)
    return number


def axis(value: object, ndim: int, name: str) -> int:
    """An axis of the leaf `name`, counted from the front."""
    number = value if type(value) is int else integer(value, f"{name}: axis")
    if not -ndim <= number < ndim:
        raise InvalidArgumentError(
            f"{name}: axis {number} is out of range for an array of {ndim} dimensions"
        )
    return number % ndim


def flag(value: object, name: str) -> bool:
    """True or False, and nothing that merely converts to one."""
    if not isinstance(value, (bool, np.bool_)):
        raise _refusal(name, "True or False", value)
    return bool(value)


def _real(value: Any) -> float:
    """The one real number that `value` holds, as a 0-d tensor does, or else NaN."""
    if type(value) not in (int, float) and (
        isinstance(value, (str, bytes, bytearray, memoryview, complex, np.complexfloating))
        or getattr(value, "ndim", 0) != 0
        or bool(np.any(getattr(value, "mask", False)))
    ):
        return math.nan
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def number(value: object, name: str) -> float:
    """Anything that holds one finite real number."""
    given = _real(value)
    if not math.isfinite(given):
        raise _refusal(name, "a finite real number", value)
    return given


def rate(value: object, name: str, *, positive: bool = False, below: float = math.inf) -> float:
    """A number that is at least 0, or above 0 if `positive`, and under `below`. Not a bool."""
    given = math.nan if isinstance(value, (bool, np.bool_)) else _real(value)
    if not ((given > 0 if positive else given >= 0) and given < below):
        raise _refusal(name, f"a number in {'(' if positive else '['}0, {below})", value)
    return given


def timeout(value: object) -> float | None:
    """Seconds, or None for no limit."""
    if value is None or _real(value) == math.inf:
        return None
    seconds = number(value, "timeout")
    if seconds <= 0:
        raise InvalidArgumentError(f"timeout must be more than 0 seconds, got {seconds:g}")
    return seconds


def one_of(value: object, words: Sequence[str], name: str) -> str:
    """One of two or more words."""
    if isinstance(value, str) and value in words:
        return words[words.index(value)]
    *others, last = map(repr, words)
    raise _refusal(name, f"{', '.join(others)} or {last}", value)


def _may_be_dtype(value: object, depth: int = 0) -> bool:
    """Whether `value` has the form of a dtype. NumPy's error would print any other in full."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return depth < _MAX_DTYPE_DEPTH and all(_may_be_dtype(item, depth + 1) for item in items)
    is_typed = isinstance(getattr(value, "dtype", None), np.dtype) and np.ndim(value) == 0  # type: ignore[arg-type]
    return is_typed or isinstance(value, np.dtype | type | str | bytes | int | None)


def dtype(value: Any, name: str) -> np.dtype[Any]:
    """Anything that NumPy takes for a dtype of fixed size."""
    try:
        if not _may_be_dtype(value):
            raise TypeError
        result: np.dtype[Any] = np.dtype(value)
    except (TypeError, ValueError):
        raise _refusal(name, "a dtype", value) from None
    if result.hasobject:
        raise _refusal(name, "a dtype of fixed size", result)
    return result


def text(value: object, name: str, *, optional: bool = False) -> None:
    """A string that is not empty, or None if it is `optional`."""
    if not (isinstance(value, str) and value) and not (optional and value is None):
        raise _refusal(name, f"a non-empty string{' or None' * optional}", value)


def file_name(value: Any, name: str) -> str:
    """A path that does not end in a separator."""
    path = os.fsdecode(value) if isinstance(value, str | bytes | os.PathLike) else ""
    if not os.path.basename(path) or "\0" in path:
        raise _refusal(name, "a file's name", value)
    return path


def function(value: _Function, name: str, *, optional: bool = False) -> _Function:
    """Anything that can be called, or None if it is `optional`."""
    if not callable(value) and not (optional and value is None):
        raise _refusal(name, "a function", value)
    return value
