"""Python values, layouts and exceptions as bytes."""

import collections
import io
import pickle
import sys
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from towercore._kernels.arrays.bare import family_of
from towercore._kernels.arrays.convert import as_array
from towercore._kernels.arrays.layout import Layout, layout_of
from towercore._kernels.arrays.meaning import Labelled, meaning_of
from towercore._kernels.arrays.memory import empty
from towercore._kernels.arrays.trees import flatten, is_record
from towercore.distribute._notes import add_note, summary_of
from towercore.distribute._records import field_names, stand_in, stand_in_tuple
from towercore.errors import InvalidArgumentError, TowercoreError

_BYTE = np.dtype(np.uint8)


def _named_tuple(name: str, fields: tuple[str, ...], items: tuple[Any, ...]) -> Any:
    return stand_in_tuple(name, fields)._make(items)


def _can_pickle(value: object) -> bool:
    try:
        pickle.dumps(value)
    except (AttributeError, TypeError, pickle.PicklingError):
        return False
    return True


class _Unreadable:
    """Stands for an array that was refused, so that its reader refuses it under its own path."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise InvalidArgumentError(self._reason)


def _reduce_array(value: Any) -> tuple[Any, ...]:
    """Another library's array travels as NumPy's, with its labels and its unit."""
    try:
        array = as_array(value, "tree")
    except InvalidArgumentError as error:
        return _Unreadable, (str(error).removeprefix("tree: "),)
    meaning = meaning_of(value)
    return (np.asarray, (array,)) if meaning is None else (Labelled, (array, meaning))


class _Pickler(pickle.Pickler):
    """Also takes the parts of a tree that pickle refuses."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray and not value.flags.forc:  # which would go inside the pickle
            return np.asarray, (value.copy(),)
        if isinstance(value, np.generic | np.ndarray):
            return NotImplemented
        if kind in (Labelled, _Unreadable) or family_of(value) == "scipy sparse":
            return NotImplemented
        if is_record(value):
            if not _can_pickle(kind):
                fields = field_names(value)
                return stand_in, (kind.__name__, fields, [getattr(value, name) for name in fields])
        elif isinstance(value, tuple) and hasattr(kind, "_fields"):
            if getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is not kind:
                return _named_tuple, (kind.__name__, kind._fields, tuple(value))
        elif isinstance(value, collections.defaultdict):
            factory = value.default_factory if _can_pickle(value.default_factory) else None
            return collections.defaultdict, (factory, dict(value))
        elif isinstance(value, Mapping) and kind is not dict:  # as trees rebuild them
            ordered = isinstance(value, collections.OrderedDict)
            return collections.OrderedDict if ordered else dict, (list(value.items()),)
        elif isinstance(value, list | tuple) and kind not in (list, tuple):
            base = list if isinstance(value, list) else tuple
            return base, (base(value),)
        elif kind is memoryview or hasattr(kind, "__dlpack__") or hasattr(kind, "__array__"):
            return _reduce_array(value)
        return NotImplemented


class Parcel(NamedTuple):
    """A value on its way: a header with the pickle, and the memory of its arrays beside that."""

    header: bytes | bytearray
    bodies: list[Any]

    @classmethod
    def with_room(cls, header: bytearray) -> "Parcel":
        return cls(header, [empty((size,), _BYTE) for size in pickle.loads(header)[1]])

    def open(self) -> Any:
        return pickle.loads(pickle.loads(self.header)[0], buffers=self.bodies)


def encode(value: Any, is_tree: bool) -> Parcel:
    """Contiguous arrays are not copied. A tree may arrive in other containers than it had."""
    bodies: list[Any] = []
    stream, pickler = io.BytesIO(), _Pickler if is_tree else pickle.Pickler
    try:
        pickler(stream, 5, buffer_callback=lambda buffer: bodies.append(buffer.raw())).dump(value)
    except (AttributeError, TypeError, pickle.PicklingError) as error:
        raise InvalidArgumentError(f"the value cannot be sent to other ranks: {error}") from error
    bodies = [np.frombuffer(body, _BYTE) for body in bodies]
    return Parcel(pickle.dumps((stream.getvalue(), [body.size for body in bodies])), bodies)


def encode_layout(layout: Layout) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, 5).dump((layout.structure.rebuild([0] * layout.count), layout.forms()))
    return stream.getvalue()


def decode_layouts(data: bytes) -> list[Layout]:
    """The inverse of `encode_layout`, for any number of them end to end."""
    stream, layouts = io.BytesIO(data), []
    while stream.tell() < len(data):
        skeleton, forms = pickle.load(stream)
        layouts.append(layout_of(flatten(skeleton)[1], forms))
    return layouts


class Failure(NamedTuple):
    """An exception, in a form that every rank can read."""

    pickled: bytes
    summary: str
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        try:
            pickled = pickle.dumps(error)
        except Exception:
            pickled = b""
        trace = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        return cls(pickled, summary_of(error), trace)

    def exception(self, rank: int) -> BaseException:
        """Of the original type if possible, but no `SystemExit`, which would say nothing."""
        try:
            error = pickle.loads(self.pickled)
        except Exception:
            error = None
        if not isinstance(error, Exception | KeyboardInterrupt):
            error = TowercoreError(f"rank {rank} failed with {self.summary}")
        add_note(error, f"Raised on rank {rank}, at:\n{self.trace}")
        return error  # type: ignore[no-any-return]
