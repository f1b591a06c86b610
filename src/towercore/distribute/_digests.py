"""Digests of users' values, which are equal in every process for equal values.

Ranks compare them to find values that should be the same on all and are not. A digest covers a
leaf of up to 4 KiB whole and a sample of a larger one, so its cost is bounded.
"""

import contextlib
import dataclasses
import enum
import functools
import zlib
from collections.abc import Set
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.arrays import Structure, as_array, container_kind, flatten
from towercore.errors import InvalidArgumentError
from towercore.foreign.bare import LAZY_FAMILIES, family_of
from towercore.foreign.meaning import meaning_of

Path = tuple[Any, ...]
"""The keys, positions and names of fields that lead to a part of a tree."""

_WHOLE_BYTES = 4096  # A larger array or string is sampled.
_WHOLE_ITEMS = 512  # A longer container is sampled. Another library's array gives about this many.
_RUNS = 64  # the number of runs of consecutive items in a sample
_MAX_DEPTH = 4  # how deep to look into the values within a leaf, such as the items of a set


def checksum(array: NDArray[Any]) -> int:
    """A hash of all of an array's values, which does not depend on its strides or byte order."""
    dtype = array.dtype
    if dtype.names is not None:  # The bytes between fields may hold anything.
        return hash(tuple([checksum(array[name]) for name in dtype.names]))
    if dtype.char in "gG":  # So may the padding of a long double.
        array = array.astype(complex)
    elif not dtype.isnative:
        array = array.astype(dtype.newbyteorder("="))
    return (
        zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        if dtype.itemsize
        else 0
    )


@functools.lru_cache(64)
def _sample(size: int, run_length: int) -> NDArray[np.intp]:
    """The positions to sample among `size` items, in runs of `run_length`.

    The runs start at multiples of the golden ratio, so that no period in the data lines up with
    them.
    """
    starts = np.sort(np.arange(_RUNS - 1) * 0.6180339887498949 % 1) * (size - run_length)
    starts = np.append(starts.astype(np.intp), size - run_length)
    positions: NDArray[np.intp] = np.add.outer(starts, np.arange(run_length))
    return positions.ravel()


def _of_array(array: NDArray[Any], depth: int) -> int:
    shape, has_objects = array.shape, array.dtype.hasobject
    if array.nbytes > _WHOLE_BYTES and array.size > _RUNS:
        run_length = 1 if has_objects else max(1, _WHOLE_BYTES // _RUNS // array.itemsize)
        flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
        array = flat[_sample(array.size, run_length)]
    return hash(
        (shape, _of_items(array.ravel().tolist(), depth) if has_objects else checksum(array))
    )


def _of_text(text: str | bytes) -> int:
    part = text[:: len(text) // _WHOLE_BYTES + 1] if len(text) > _WHOLE_BYTES else text
    data = part if isinstance(part, bytes) else part.encode(errors="surrogatepass")
    return hash((len(text), zlib.crc32(data)))


def _of_items(items: Any, depth: int) -> int:
    count = len(items)
    if count > _WHOLE_ITEMS >> 2 * depth:  # Inner containers are sampled sooner.
        items = [items[i] for i in _sample(count, 1)[:: 1 << depth].tolist()]
    return hash((count, *[digest(item, depth + 1) for item in items]))


def _of_foreign(value: Any, depth: int) -> int:
    """The digest of another library's array, which is sampled before it is converted.

    A lazy array is not read, and only its shape counts.
    """
    family, shape = family_of(value), tuple(value.shape)
    if family == "scipy sparse":
        return hash((shape, digest(value.sum())))
    is_lazy = family in LAZY_FAMILIES or (family == "xarray" and value.chunks)
    if is_lazy or (family is None and not hasattr(value, "__dlpack__")):
        return hash(shape)
    if np.prod(shape) > _WHOLE_BYTES:  # An item has at least one byte, so this is too large.
        most = _WHOLE_ITEMS ** (1 / sum(length > 1 for length in shape))
        steps = tuple(slice(None, None, int(length / most) + 1) for length in shape)
        value = getattr(value, "iloc", value)[steps if len(steps) > 1 else steps[0]]
    meaning = meaning_of(value)
    if isinstance(value, np.ma.MaskedArray):
        array = np.asarray(value.filled())
    elif family in ("frame", "series", "pandas array"):
        array = value.to_numpy()
    else:
        array = as_array(value.detach() if hasattr(value, "detach") else value, "the value")
    return hash(
        (shape, _of_array(array, depth), _of_text(meaning.digest_text() if meaning else ""))
    )


def _of_object(value: Any, depth: int) -> int:
    if hasattr(value, "shape") and not isinstance(value, type):
        return _of_foreign(value, depth)
    container = container_kind(value)
    if container in ("list", "tuple", "named"):
        return _of_items(value, depth)
    if isinstance(value, Set):
        return hash(sum([digest(item, depth + 1) for item in value]))
    if container == "mapping":
        return _of_items(flatten(value, False, lambda node: node is not value)[0], depth)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.compare]
        return _of_items([getattr(value, name) for name in names], depth)
    kind: Any = type(value)
    if kind.__eq__ is object.__eq__:  # It equals only itself, so only its class can be compared.
        return _of_text(value.name if isinstance(value, enum.Enum) else kind.__name__)
    _, *state = value.__reduce_ex__(2)
    return _of_items([list(part) if hasattr(part, "__next__") else part for part in state], depth)


def digest(value: Any, depth: int = 0) -> int:
    """The digest of one leaf. If the value cannot be read, only the name of its class counts."""
    if type(value) is np.ndarray:
        return _of_array(value, depth)
    if isinstance(value, str | bytes):
        return _of_text(value)
    if value is None or depth > _MAX_DEPTH:
        return 0
    with contextlib.suppress(Exception):
        is_number = isinstance(value, Number) and not isinstance(value, np.timedelta64)
        if is_number:
            # Python's hash is the same for equal numbers, but also for -1 and -2.
            return hash((hash(value), bool(value == -1))) if value == value else 1
        if isinstance(value, np.generic):
            return _of_array(np.asarray(value), depth)
        return _of_object(value, depth)
    return _of_text(type(value).__name__)


def _is_one_leaf(container: Any) -> bool:
    return isinstance(container, list | tuple | dict) and not 0 < len(container) <= _WHOLE_ITEMS


def of_parts(tree: Any) -> dict[Path, int]:
    """The digest of each leaf and container in a tree, by path. A large container is one leaf."""
    try:
        leaves, structure = flatten(tree, True, _is_one_leaf)
    except InvalidArgumentError:  # It holds itself, or is too large to be a tree.
        return {(): digest(tree)}
    return combine(structure, list(map(digest, leaves)))


def combine(structure: Structure, of_leaves: list[int]) -> dict[Path, int]:
    """The digest of each leaf and container, by path, from the digests of the leaves' values.

    A container's digest is a sum over its leaves, so the order of its keys does not count.
    """
    digests: dict[Path, int] = {(): 0}
    for index, own in enumerate(of_leaves):
        path = structure.keys(index)
        own = hash((own, *[key if type(key) is int else digest(key) for key in path]))
        for length in range(len(path) + 1):
            # The sum starts from the depth, or a container of one item would have its digest.
            digests[path[:length]] = (digests.get(path[:length], length) + own) % (1 << 63)
    return digests
