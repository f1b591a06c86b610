"""Pickles trees and layouts for other ranks, which may lack the classes of their containers."""

import collections
import io
import pickle
import sys
from typing import Any

from towercore._kernels.arrays import Form, Layout, container_kind, flatten, layout_of
from towercore.errors import InvalidArgumentError
from towercore.foreign.bare import family_of
from towercore.foreign.records import field_names, stand_in, stand_in_tuple


def _named_tuple(name: str, fields: tuple[str, ...], items: tuple[Any, ...]) -> Any:
    return stand_in_tuple(name, fields)._make(items)


def _can_pickle(value: object) -> bool:
    try:
        pickle.dumps(value)
    except (AttributeError, TypeError, pickle.PicklingError):
        return False
    return True


class _Pickler(pickle.Pickler):
    """Replaces the containers that pickle would refuse, such as a local class's, with like ones."""

    def reducer_override(self, value: Any) -> Any:
        kind, container = type(value), container_kind(value)
        if family_of(value) == "scipy sparse":  # A DOK matrix is a dict, but must stay a matrix.
            return NotImplemented
        if container == "record":
            if not _can_pickle(kind):
                fields = field_names(value)
                return stand_in, (kind.__name__, fields, [getattr(value, name) for name in fields])
        elif container == "named":
            if getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is not kind:
                return _named_tuple, (kind.__name__, kind._fields, tuple(value))
        elif isinstance(value, collections.defaultdict):
            factory = value.default_factory if _can_pickle(value.default_factory) else None
            return collections.defaultdict, (factory, dict(value))
        elif container == "mapping" and kind is not dict:  # Trees rebuild mappings so too.
            ordered = isinstance(value, collections.OrderedDict)
            return collections.OrderedDict if ordered else dict, (list(value.items()),)
        elif container in ("list", "tuple") and kind not in (list, tuple):
            base = list if isinstance(value, list) else tuple
            return base, (base(value),)
        return NotImplemented


class _KeyPickler(_Pickler):
    """Pickles keys that are only compared. One that would not arrive equal goes as its repr."""

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented and not callable(value) and not _arrives_equal(value):
            return str, (f"{type(value).__name__} {value!r}",)
        return reduced


def _arrives_equal(value: Any) -> bool:
    is_container = container_kind(value) is not None
    return is_container or (_can_pickle(value) and pickle.loads(pickle.dumps(value)) == value)


def dumps_tree(value: Any, protocol: int, buffer_callback: Any = None) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, protocol, buffer_callback=buffer_callback).dump(value)
    return stream.getvalue()


def encode_layout(layout: Layout, needs_keys: bool) -> bytes:
    """A layout as bytes.

    If the receiver `needs_keys` to build a result, keys that cannot be pickled are refused.
    """
    stream, structure = io.BytesIO(), layout.structure
    pickler = _Pickler if needs_keys or structure.is_literal else _KeyPickler
    try:
        pickler(stream, 5).dump(structure.rebuild(list(range(layout.count))))
    except (AttributeError, TypeError, pickle.PicklingError) as error:
        raise InvalidArgumentError(f"the tree cannot be sent to other ranks: {error}") from error
    pickle.dump([form and tuple(form) for form in layout.forms()], stream, 5)
    return stream.getvalue()


def decode_layout(data: bytes) -> tuple[Layout, list[int]]:
    """The layout as this process lists it, and the position that each leaf had in the sender's."""
    stream = io.BytesIO(data)
    (numbers, structure), forms = flatten(pickle.load(stream)), pickle.load(stream)
    if len(numbers) != len(forms):
        raise InvalidArgumentError(
            "two leaves are under keys that other ranks cannot tell apart; use strings, numbers "
            "or tuples of them"
        )
    return layout_of(structure, [forms[n] and Form(*forms[n]) for n in numbers]), numbers
