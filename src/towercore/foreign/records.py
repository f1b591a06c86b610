"""Makes dataclasses and named tuples from their fields, in a process that may lack their class."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any


def field_names(record: Any) -> tuple[str, ...]:
    """The names of the fields of a dataclass, or of an instance of one."""
    return tuple(field.name for field in dataclasses.fields(record))


def blank_record(kind: type) -> Any:
    """An instance with no fields yet.

    Its constructor is not run, since that might convert the values again, or check their lengths.
    """
    return (BaseException if issubclass(kind, BaseException) else object).__new__(kind)


def new_record(kind: type, values: Sequence[Any]) -> Any:
    """An instance with these fields."""
    record = blank_record(kind)
    for name, value in zip(field_names(kind), values, strict=True):
        object.__setattr__(record, name, value)
    return record


def stand_in(name: str, fields: tuple[str, ...], values: Sequence[Any]) -> Any:
    """An instance of a dataclass that has the name and the fields of one that cannot be found."""
    return new_record(_stand_in_class(name, fields), values)


@functools.lru_cache(256)
def _stand_in_class(name: str, fields: tuple[str, ...]) -> type:
    return dataclasses.make_dataclass(name, fields)


@functools.cache
def stand_in_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """The one class that stands for a named tuple whose own class cannot be found."""
    return collections.namedtuple(name, fields, rename=True)
