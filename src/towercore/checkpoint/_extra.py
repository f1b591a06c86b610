"""Encodes a checkpoint's `extra` as JSON that refers to tensors, and decodes it.

Decoding imports no module that the file names, and runs none of the user's code. The package's
docstring describes the format.
"""

import contextlib
import dataclasses
import enum
import inspect
import math
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.arrays import IndexedSlices, as_array, container_kind, digest_of, flatten
from towercore._quoting import quoted, shortened
from towercore.checkpoint._file import InPieces
from towercore.distribute import _digests
from towercore.distribute._group import Group
from towercore.errors import InvalidArgumentError
from towercore.foreign.meaning import Meaning, meaning_of
from towercore.foreign.records import field_names, new_record, stand_in, stand_in_tuple
from towercore.grids._sharded import ShardedArray
from towercore.protocol.mismatch import ValuesMismatch

_Plain = int | float | complex | str | bytes | None


@contextlib.contextmanager
def guarding(group: Group, extra: Any) -> Iterator[None]:
    """Guard a save in the groups, other than `group`, that hold sharded arrays of `extra`.

    Their ranks take part in the save, and so must learn of a failure on any one of them.
    """
    found: list[Any] = [leaf for leaf in flatten(extra, True)[0] if isinstance(leaf, ShardedArray)]
    groups = {leaf._strategy._group.link: leaf._strategy._group for leaf in found}
    with contextlib.ExitStack() as guards:
        for other in (other for link, other in groups.items() if link is not group.link):
            guards.enter_context(other.guard("checkpoint.save"))
        yield


def encode_alike(group: Group, extra: Any, tensors: dict[str, Any]) -> Any:
    """Encode `extra`, and add its arrays to `tensors`.

    Only one rank writes it, so it is refused if it differs between the ranks.
    """
    leaves, structure = flatten(extra, True)
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, ShardedArray):
            leaf._compare(f", as {structure.name('extra', index)}")
    encoder = _Encoder(group)
    encoded = encoder.encode(extra, "extra")
    sums = [_checksum(leaf, group) for leaf in leaves] if group.spans_processes else []
    if group.link is not None:
        named = {f"extra{structure.path(index)}": own for index, own in enumerate(sums)}
        digest = _digests.combine(structure, sums)[()]
        if not group.agree(digest):
            first, *others = group.all_values([named])
            odd = (name for own in others for name, _ in sorted(first.items() ^ own.items()))
            raise ValuesMismatch(
                f"{shortened(next(odd, 'extra'))} differs between the ranks, and only one rank's "
                "would be saved; gather it first, as with strategy.gather or tc.mpi.all_gather"
            )
    tensors.update(encoder.tensors)
    return encoded


def _checksum(leaf: Any, group: Group) -> int:
    if isinstance(leaf, ShardedArray):
        if leaf._strategy._group.link is group.link:  # The ranks hold one array together.
            return 0
        return hash((leaf.shape, *map(_digests.checksum, leaf._in_pieces(True))))
    if isinstance(leaf, _Plain):
        return digest_of(repr(leaf))
    array = as_array(leaf, "extra")
    return hash((array.shape, _digests.checksum(array)))


class _Encoder:
    """Collects the arrays of a tree, under names that are their paths."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.tensors: dict[str, NDArray[Any] | InPieces] = {}

    def encode(self, node: Any, label: str) -> Any:
        if isinstance(node, enum.Enum) and isinstance(node, _Plain):
            origin = [type(node).__module__, type(node).__qualname__]
            return {"kind": "enum", "type": origin, "items": [self.encode(node.value, label)]}
        if isinstance(node, _Plain) and not isinstance(node, np.generic):
            return _encode_plain(node)
        kind = container_kind(node)
        if kind == "mapping":
            items = [
                [self._key(key, label), self.encode(value, f"{label}[{key!r}]")]
                for key, value in node.items()
            ]
            return {"kind": "ordered" if isinstance(node, OrderedDict) else "dict", "items": items}
        if isinstance(node, IndexedSlices):
            _refuse_meaning(node, label)
            parts = [node.indices, node.values, node.dense_shape]
            return {**self.encode(parts, label), "kind": "sparse"}
        if kind in ("list", "tuple", "named"):
            items = [self.encode(value, f"{label}[{i}]") for i, value in enumerate(node)]
            if kind == "named":
                origin = [_public(type(node).__module__), type(node).__name__, node._fields]
                return {"kind": "named", "type": origin, "items": items}
            return {"kind": kind, "items": items}
        if kind == "record":
            fields = field_names(node)
            items = [self.encode(getattr(node, name), f"{label}.{name}") for name in fields]
            origin = [type(node).__module__, type(node).__qualname__, fields]
            return {"kind": "dataclass", "type": origin, "items": items}
        _refuse_meaning(node, label)
        array = self._in_pieces(node) if isinstance(node, ShardedArray) else as_array(node, label)
        while label in self.tensors:  # Distinct keys can print alike.
            label += f"#{len(self.tensors)}"
        self.tensors[label] = array
        return {"kind": "scalar" if isinstance(node, np.generic) else "array", "tensor": label}

    def _in_pieces(self, array: ShardedArray) -> InPieces:
        """Outside the array's own strategy any rank may write, so all get the pieces."""
        is_for_all = array._strategy._group.link is not self._group.link
        return InPieces(array.shape, array.dtype, array._in_pieces(is_for_all))

    def _key(self, key: Any, label: str) -> Any:
        if not _comes_back(key):
            raise InvalidArgumentError(
                f"{label}: expected keys that are strings, numbers or tuples of them, "
                f"got {quoted(key)}"
            )
        return self.encode(key, f"{label}.keys()")


def _comes_back(key: Any) -> bool:
    """Whether a key would be loaded as one that equals it, and of its own class."""
    if type(key) is tuple or container_kind(key) == "named":
        return all(map(_comes_back, key))
    is_enum = isinstance(key, enum.Enum) and isinstance(key, _Plain)
    return is_enum or isinstance(key, np.generic) or type(key) in (bool, *get_args(_Plain))


def _refuse_meaning(leaf: Any, label: str) -> None:
    """Refuse a leaf with labels or a unit, since it would come back as a bare array."""
    is_own = isinstance(leaf, ShardedArray | IndexedSlices)
    meaning = Meaning(unit=leaf._unit) if is_own else meaning_of(leaf)
    if meaning is not None and (meaning.unit is not None or meaning.has_labels):
        raise InvalidArgumentError(
            f"{label} has {'labels' if meaning.unit is None else 'a unit'}, which a checkpoint "
            "would lose; store the bare values, and beside them whatever says what they mean"
        )


def _encode_plain(value: _Plain) -> Any:
    if isinstance(value, bytes):
        return {"kind": "bytes", "text": value.hex()}
    if isinstance(value, complex):
        return {"kind": "complex", "text": repr(complex(value))}
    if isinstance(value, float) and not math.isfinite(value):  # JSON has no NaN or infinity.
        return {"kind": "float", "text": repr(float(value))}
    return value


def _public(module: str) -> str:
    """The public module for towercore's own named tuples, since private modules may move."""
    return "towercore.nn" if module.startswith("towercore.nn.") else module


def decode(node: Any, tensors: Mapping[str, NDArray[Any]]) -> Any:
    """The inverse of `_Encoder.encode`."""
    if isinstance(node, list):
        return [decode(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    kind = node["kind"]
    if kind in ("array", "scalar"):
        array = tensors[node["tensor"]]
        return array if kind == "array" else array[()]
    parsers: dict[str, Any] = {"bytes": bytes.fromhex, "complex": complex, "float": float}
    if kind in parsers:
        return parsers[kind](node["text"])
    items = decode(node["items"], tensors)
    if kind == "enum":
        return _member(_class_named(*node["type"]), *items)
    if kind == "sparse":
        return IndexedSlices(*items)
    if kind == "named":
        module, name, fields = node["type"]
        if len(items) != len(fields):
            raise ValueError(f"{name} has {len(fields)} fields and {len(items)} items")
        return tuple.__new__(_named_tuple(module, name, tuple(fields)), items)
    if kind == "dataclass":
        module, name, fields = node["type"]
        return _record(module, name, tuple(fields), items)
    containers: dict[str, Any] = {
        "list": list,
        "tuple": tuple,
        "dict": dict,
        "ordered": OrderedDict,
    }
    return containers[kind](items)


def _named_tuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    """The original class if its module is already imported, or else one with the same fields."""
    found = getattr(sys.modules.get(_public(module)), "__dict__", {}).get(name)
    is_tuple = isinstance(found, type) and issubclass(found, tuple)
    if is_tuple and getattr(found, "_fields", None) == fields:
        return found
    return stand_in_tuple(name, fields)


def _class_named(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = vars(found).get(part) if inspect.ismodule(found) or inspect.isclass(found) else None
    return found


def _member(kind: Any, value: Any) -> Any:
    """The member with this value if `kind` is an enum, and otherwise the value itself."""
    members: Any = kind.__members__.values() if isinstance(kind, enum.EnumType) else ()
    return next((member for member in members if member.value == value), value)


def _record(module: str, name: str, fields: tuple[str, ...], items: list[Any]) -> Any:
    """A dataclass of the original class if that is imported and safe to fill, or a stand-in."""
    found = _class_named(module, name)
    is_dataclass = isinstance(found, type) and dataclasses.is_dataclass(found)
    if is_dataclass and field_names(found) == fields and not _runs_setters(found, fields):
        return new_record(found, items)
    return stand_in(name.rpartition(".")[2], fields, items)


def _runs_setters(kind: type, fields: tuple[str, ...]) -> bool:
    attributes = (inspect.getattr_static(kind, name, None) for name in fields)
    return any(
        inspect.isdatadescriptor(a) and not inspect.ismemberdescriptor(a) for a in attributes
    )
