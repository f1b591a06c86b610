"""Arrays that all towers read, and that outlive a call."""

import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.arrays import as_array, copy
from towercore._kernels.runtime import Placement, current_node
from towercore._quoting import quoted
from towercore.devices import _scope
from towercore.devices._device import Device
from towercore.distribute._context import (
    current_group,
    current_tower_context,
    refuse_in_one_tower_of_several,
    unless_left_behind,
)
from towercore.distribute._group import LONE_GROUP
from towercore.errors import InvalidArgumentError
from towercore.foreign.meaning import refuse_unit

serials = itertools.count()
alive: "weakref.WeakValueDictionary[int, Variable]" = weakref.WeakValueDictionary()
"""All variables by serial number, so that a strategy's ranks can give new ones the same value."""
watchers: list[Callable[["Variable", int], None]] = []
"""Each is called with a variable and its next version, just before an assignment to it."""


class Birth(NamedTuple):
    """How a variable was made, which helps ranks tell apart those of one name, shape and dtype."""

    stack: int  # a hash of the calls that were running
    is_copy: bool
    is_in_tower: bool
    is_local: bool  # whether it was made under a strategy of threads while one of ranks was open


def _birth(is_copy: bool) -> Birth:
    frame: FrameType | None = sys._getframe()
    calls = []
    while frame is not None:
        calls.append(frame.f_lasti)
        frame = frame.f_back
    group = current_group()
    is_local = bool(watchers) and not (group.spans_processes or group is LONE_GROUP)
    return Birth(hash(tuple(calls)), is_copy, current_tower_context() is not None, is_local)


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    array.flags.writeable = False
    return array


def native_copy(value: Any) -> NDArray[Any]:
    refuse_unit(value, "value", "a variable")
    array = as_array(value, "value")
    return copy(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("=")))


def fitted(value: Any, like: NDArray[Any], name: str, broadcast: bool = False) -> NDArray[Any]:
    """`value` in the shape and dtype of `like`. It may be rounded, but not change kind."""
    refuse_unit(value, name, "a variable")
    array = as_array(value, name)
    if array.shape != like.shape and not (broadcast and array.ndim == 0):
        raise InvalidArgumentError(f"{name}: expected shape {like.shape}, got {array.shape}")
    if array.dtype == like.dtype:
        return array
    numeric = array.dtype.kind in "biufc"
    casting: Any = "same_kind" if numeric and like.dtype.kind not in "SU" else "safe"
    whole = array.dtype.kind in "iu" and like.dtype.kind in "iu"
    if whole or np.can_cast(array.dtype, like.dtype, casting):
        cast = array.astype(like.dtype)
        if not whole or np.array_equal(cast, array):
            return cast
    raise InvalidArgumentError(f"{name}: expected values of {like.dtype}, got {array.dtype}")


class _State(NamedTuple):
    array: NDArray[Any]
    version: int
    copies: dict[int, NDArray[Any]]  # by memory node


class Variable:
    """An array that all towers read, with a copy on each memory node that reads it.

    Under MPI a new variable gets rank 0's value before the towers next run, and all ranks must then
    make the same assignments to it.

    Parameters
    ----------
    value : array
        It is copied, and fixes the shape and the dtype. A quantity is refused.
    name : str, optional
        Error messages show it, and ranks match their variables by it.
    trainable : bool
        Whether optimizers update it.

    Examples
    --------
    >>> v = tc.Variable(np.zeros(2))
    >>> v.assign(v.value + 1)
    >>> v.value, v.version
    (array([1., 1.]), 1)
    """

    def __init__(self, value: Any, *, name: str | None = None, trainable: bool = True) -> None:
        if name is not None and not isinstance(name, str):
            raise InvalidArgumentError(f"name must be a string or None, got {quoted(name)}")
        self.name, self.trainable = name, bool(trainable)
        self._home = _scope.place_op(name or "", "Variable") or _scope.current()
        self._state = _State(frozen(native_copy(value)), 0, {})
        self._lock, self._birth = threading.Lock(), _birth(False)
        alive[next(serials)] = self
        if current_node() >= 0:
            self._state.copies[current_node()] = self._state.array

    @property
    def value(self) -> NDArray[Any]:
        """The current value, read-only. A later assignment does not change this array."""
        node = current_node()
        return self._copy_on(self._home) if node < 0 else self._copy_at(node, None)

    @property
    def version(self) -> int:
        """A number that rises with every assignment or update."""
        return self._state.version

    @property
    def shape(self) -> tuple[int, ...]:
        """The value's shape."""
        return self._state.array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The value's dtype."""
        return self._state.array.dtype

    @property
    def device(self) -> str:
        """The name of the device that it was made on, or "" if it was made on none."""
        return "" if self._home is None else self._home.name

    def assign(self, value: Any) -> None:
        """Replace the value with a copy of `value`.

        It must have the variable's shape, and is cast to its dtype. Floats may be rounded, but are
        refused for an integer variable, as are integers that do not fit. Inside one tower of
        several it raises `ContextError`; use an optimizer or `merge_call` there.
        """
        refuse_in_one_tower_of_several("Variable.assign")
        array = copy(fitted(value, self._state.array, f"the value of {self.name or 'a variable'}"))
        with self._lock:
            unless_left_behind(setattr, *self._assignment(array))

    def _assignment(self, array: NDArray[Any]) -> tuple[object, str, object]:
        """The (object, attribute, value) that makes `array` the value, for the caller to set."""
        version = self._state.version + 1
        for watcher in watchers[:]:
            watcher(self, version)
        return self, "_state", _State(frozen(array), version, {})

    def _copy_on(self, device: Device | None) -> NDArray[Any]:
        if device is None or device._placement.node < 0:
            return self._state.array
        return self._copy_at(device._placement.node, device._placement)

    def _copy_at(self, node: int, placement: Placement | None) -> NDArray[Any]:
        array, _, copies = self._state
        if node not in copies:
            copies.setdefault(node, frozen(copy(array, placement)))
        return copies[node]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.value, dtype=dtype, copy=copy)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._state.array, self.version, self.name, self.trainable

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        array, version, self.name, self.trainable = state
        self._state = _State(frozen(copy(array)), version, {})
        self._home, self._lock, self._birth = None, threading.Lock(), _birth(True)
        alive[next(serials)] = self

    def __repr__(self) -> str:
        return f"Variable(name={self.name!r}, shape={self.shape}, dtype={self.dtype})"
