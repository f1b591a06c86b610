"""How `launch` pickles a call for the ranks, and how they pickle what goes back."""

import contextlib
import copy
import functools
import importlib
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from towercore.devices import simulated_devices
from towercore.devices._mappings import mapped_file
from towercore.errors import InvalidArgumentError, TowercoreError
from towercore.grids._sharded import ShardedArray
from towercore.protocol.notes import summary_of
from towercore.strategies._mirrored import MirroredStrategy

# A class that travels by value must come back by reference. Otherwise cloudpickle would overwrite
# the caller's methods with copies, which no longer see the caller's globals.
_sent_classes: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()
_CACHED_FUNCTION = type(functools.cache(int))


def sent_class(key: int) -> type:
    """The caller's own class of this id, for which a rank's result asks when it is unpickled."""
    return _sent_classes[key]


def _pickler(file: Any, reduce: Callable[[Any], Any], reduce_class: Callable[[type], Any]) -> Any:
    """A cloudpickler with two hooks, each of which returns None to leave an object to cloudpickle.

    `reduce` sees every value, and `reduce_class` each class that would be pickled by value.
    """
    try:
        cloudpickle: Any = importlib.import_module("cloudpickle")
    except ImportError as error:
        message = f"tc.mpi.launch needs cloudpickle: pip install 'towercore[mpi]' ({error})"
        raise TowercoreError(message) from error

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            usual = _reduce_cached(value) or reduce(value) or super().reducer_override(value)
            is_by_value = isinstance(value, type) and usual is not NotImplemented
            return (is_by_value and reduce_class(value)) or usual

    return Pickler(file, protocol=5)


def _reduce_cached(value: Any) -> Any:
    """Pickle a function under `functools.lru_cache` by value, if no import would find it."""
    if type(value) is not _CACHED_FUNCTION:
        return None
    if value.__module__ != "__main__":
        with contextlib.suppress(AttributeError, pickle.PicklingError):
            pickle.dumps(value)
            return None
    return _cached, (value.__wrapped__, value.cache_parameters())


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_mapped(value: Any) -> Any:
    """Pickle a mapped array as its place in its file, so that the ranks' writes reach the file."""
    if type(value) not in (np.ndarray, np.memmap, np.recarray):
        return None
    file = mapped_file(value)
    if file is None or not file.is_shared:
        return None
    if file.path is None:
        if value.flags.writeable:
            raise ValueError(
                "it has an array that is mapped from a file with no name, so the ranks' writes "
                "would be lost; map a named file, or pass a copy"
            )
        return None
    low, high = byte_bounds(value)
    before = value.ctypes.data - low
    span = file.path, "r+" if value.flags.writeable else "r", file.offset - before, high - low
    return _remapped, (*span, type(value), value.shape, value.dtype, before, value.strides)


def _remapped(path: str, mode: Any, offset: int, size: int, kind: Any, *form: Any) -> NDArray[Any]:
    shape, dtype, before, strides = form
    whole = np.memmap(path, np.uint8, mode, offset, size)
    array: NDArray[Any] = np.ndarray.__new__(kind, shape, dtype, whole, before, strides)
    if kind is np.memmap:  # This gives it the mapping to flush, and the file's name.
        array.__array_finalize__(whole)
    return array


def write_call(path: Path, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
    """Write three pickles with one memo: the function, its arguments, and the classes in them."""
    classes: dict[int, type] = {}
    with open(path, "wb") as file:
        writer = _pickler(file, _reduce_mapped, lambda cls: classes.update({id(cls): cls}))
        for name, value in [("fn", fn), ("args", args)]:
            with _sending(name):
                writer.dump(value)
        writer.dump(dict(classes))
    _sent_classes.update(classes)


def read_call(path: Path) -> tuple[Callable[..., Any], tuple[Any, ...], dict[int, type]]:
    """Read what `write_call` wrote. This imports the modules of what was pickled by name."""
    with open(path, "rb") as file:
        reader = pickle.Unpickler(file)
        with _sending("fn"):
            fn = reader.load()
        with _sending("args"):
            return fn, reader.load(), reader.load()


@contextlib.contextmanager
def _sending(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        message = f"{name} cannot be sent to the ranks: {summary_of(error)}"
        raise InvalidArgumentError(message) from error


def write_result(value: object, file: Any, classes: dict[int, type]) -> None:
    """Pickle a rank's result. `classes` has those that the caller sent, by their ids there."""
    keys = {id(cls): key for key, cls in classes.items()}

    def reduce_class(cls: type) -> Any:
        return id(cls) in keys and (sent_class, (keys[id(cls)],))

    _pickler(file, _reduce_sharded, reduce_class).dump(value)


def _reduce_sharded(value: Any) -> Any:
    """Give a `ShardedArray`'s blocks a strategy of threads, since the caller is in no MPI job."""
    if not isinstance(value, ShardedArray):
        return None
    blocks = copy.copy(value)
    blocks._strategy = MirroredStrategy(simulated_devices(len(value.values)))
    return blocks.__reduce_ex__(5)


class _MpiRefusal:
    """A finder that keeps one thread from importing the module that starts MPI."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, *where: object) -> None:
        if name == "mpi4py.MPI" and threading.get_ident() == self._thread:
            raise ValueError("it would start MPI in the caller; return plain values in its place")


@contextlib.contextmanager
def without_starting_mpi() -> Iterator[None]:
    """Encloses unpickling, since an `MPIStrategy` or a communicator would start MPI."""
    refusal: Any = _MpiRefusal()
    sys.meta_path.insert(0, refusal)
    try:
        yield
    finally:
        sys.meta_path.remove(refusal)
