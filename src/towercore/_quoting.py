"""Shows a user's value in an error message, quickly and briefly however large the value is."""

import dataclasses
import enum
import itertools
import os
import types
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Set
from numbers import Number

import numpy as np

_MAX_CHARACTERS = 200
_MAX_ITEMS = 8
_MAX_DEPTH = 3
_MAX_BITS = 256
# The reprs of these types are short. That of any other object might print all that it holds.
_PRINTABLE = (
    Number,
    np.generic,
    np.dtype,
    enum.Enum,
    os.PathLike,
    range,
    type,
    types.BuiltinFunctionType,
    types.EllipsisType,
    types.FunctionType,
    types.NoneType,
)


def quoted(value: object) -> str:
    """The repr of a small value, the start of a large one, or else the name of its class."""
    return shortened(_text(value, _MAX_DEPTH))


def shortened(text: str) -> str:
    """The text, or its start if it is too long for a message."""
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}..."


def _text(value: object, depth: int) -> str:
    name = type(value).__name__
    if isinstance(value, str | bytes | bytearray):
        return repr(value[: _MAX_CHARACTERS + 1])
    if isinstance(value, int) and value.bit_length() > _MAX_BITS:
        return f"an integer of {value.bit_length()} bits"
    if isinstance(value, np.ndarray | np.void):
        if value.size <= _MAX_ITEMS and value.dtype.kind in "biufcmM" and type(value) is np.ndarray:
            return repr(value)
        return f"an array of shape {value.shape} and dtype {value.dtype}"
    if isinstance(value, _PRINTABLE):
        return repr(value)
    if isinstance(value, Mapping):
        items = (f"{_text(key, depth - 1)}: {_text(value[key], depth - 1)}" for key in value)
        return f"{{{_listed(value, items, depth)}}}"
    if isinstance(value, list | tuple | deque | Set):
        listed = _listed(value, (_text(item, depth - 1) for item in value), depth)
        if isinstance(value, tuple):
            return f"({listed}{',' * (len(value) == 1)})"
        return f"{{{listed}}}" if isinstance(value, Set) else f"[{listed}]"
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value)]
        items = (f"{field}={_text(getattr(value, field, None), depth - 1)}" for field in fields)
        return f"{name}({_listed(fields, items, depth)})"
    return f"a {name}"


def _listed(container: Collection[object], items: Iterator[str], depth: int) -> str:
    shown = list(itertools.islice(items, _MAX_ITEMS if depth else 0))
    return ", ".join(shown + ["..."] * (len(container) > len(shown)))
