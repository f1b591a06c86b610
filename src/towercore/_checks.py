"""Checks of scalar arguments. Each returns the value in its built-in type, or says what it must be.

`name` is what the message calls the argument, and may begin with a layer's path.
"""

import math
import operator
import os
import sys
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from towercore.errors import InvalidArgumentError

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _refusal(name: str, rule: str, value: object) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} must be {rule}, got {value!r}")


def integer(value: Any, name: str) -> int:
    """An integer that is no bool, and fits in an index."""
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
    """An integer from 0, which may be as large as the entropy of a `SeedSequence`."""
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


def extent(value: object, least: int, name: str) -> int:
    """The length of one of a cell's dimensions."""
    number = integer(value, name)
    if number < least:
        raise _refusal(name, f"{least} or more", number)
    return number


def position(value: object, count: int, name: str) -> int:
    """The number of one of `count` towers or ranks."""
    number = integer(value, name)
    if not 0 <= number < count:
        raise _refusal(name, f"in [0, {count - 1}]", number)
    return number


def count(value: object, most: int, name: str) -> int:
    """How many of something there are to be, up to a limit."""
    number = integer(value, name)
    if not 1 <= number <= most:
        raise _refusal(name, f"from 1 to {most}", number)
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


def bit(value: object, name: str) -> bool:
    """A flag for which 1 and 0 also serve."""
    return flag(bool(value) if value in (0, 1) else value, name)


def number(value: object, name: str) -> float:
    """A finite constant of a layer."""
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise _refusal(name, "a finite number", value)
    return float(value)


def rate(value: object, name: str, *, positive: bool = False, below: float = math.inf) -> float:
    """A number from 0, or above 0 if `positive`, up to but not including `below`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        given = float(value)
        if (given > 0 if positive else given >= 0) and given < below:
            return given
    raise _refusal(name, f"a number in {'(' if positive else '['}0, {below})", value)


def weight(value: Any, name: str) -> float:
    """Anything that holds one finite real number, such as a bool or a 0-d tensor."""
    try:
        if type(value) not in (int, float) and (
            isinstance(value, (str, bytes, complex, np.complexfloating)) or np.ndim(value)
        ):
            raise TypeError
        given = float(value)
    except (TypeError, ValueError, OverflowError):
        given = math.nan
    if not math.isfinite(given):
        raise _refusal(name, "a finite real number", value)
    return given


def timeout(value: object) -> float | None:
    """Seconds, or None for no limit."""
    if value is None or value == math.inf:
        return None
    seconds = weight(value, "timeout")
    if seconds <= 0:
        raise InvalidArgumentError(f"timeout must be more than 0 seconds, got {value}")
    return seconds


def one_of(value: object, words: Sequence[str], name: str) -> str:
    """One of two or more words."""
    if isinstance(value, str) and value in words:
        return words[words.index(value)]
    quoted = list(map(repr, words))
    if len(words) > 3:
        raise _refusal(name, f"one of {', '.join(quoted)}", value)
    raise _refusal(name, f"{', '.join(quoted[:-1])} or {quoted[-1]}", value)


def text(value: object, name: str, *, optional: bool = False) -> None:
    """A string that is not empty, or None if it is `optional`."""
    if not (isinstance(value, str) and value) and not (optional and value is None):
        raise _refusal(name, f"a non-empty string{' or None' * optional}", value)


def file_name(value: Any, name: str) -> str:
    """A path that does not end in a separator."""
    if not isinstance(value, str | bytes | os.PathLike) or not os.path.basename(value):
        raise _refusal(name, "a file's name", value)
    return os.fsdecode(value)


def callback(value: object, name: str, rule: str = "a function") -> None:
    """An option that is None or can be called."""
    if value is not None and not callable(value):
        raise _refusal(name, rule, value)


def function(value: _Function, name: str) -> _Function:
    """Anything that can be called."""
    if not callable(value):
        raise InvalidArgumentError(f"{name}: expected a function, got a {type(value).__name__}")
    return value
