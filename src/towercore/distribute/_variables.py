"""State that outlives a call: mirrored on every tower, or local to each."""

import itertools
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.arrays.convert import as_array
from towercore._kernels.ops.copy import copy
from towercore._kernels.ops.reduce import Reduction
from towercore._kernels.runtime.threads import Placement, current_node
from towercore._quoting import quoted
from towercore.devices import _scope
from towercore.devices._device import Device
from towercore.distribute._context import (
    current_strategy,
    current_tower_context,
    refuse_in_one_tower_of_several,
    unless_left_behind,
)
from towercore.errors import InvalidArgumentError

serials = itertools.count()
alive: "weakref.WeakValueDictionary[int, Variable]" = weakref.WeakValueDictionary()
"""By serial number, so that a strategy over several processes can make new ones start equal."""


def _frozen(array: NDArray[Any]) -> NDArray[Any]:
    array.flags.writeable = False
    return array


def _native_copy(value: Any) -> NDArray[Any]:
    array = as_array(value, "value")
    return copy(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("=")))


def _fitted(value: Any, like: NDArray[Any], name: str, broadcast: bool = False) -> NDArray[Any]:
    """`value` in the shape and dtype of `like`. It may be rounded, but not change kind."""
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

    Parameters
    ----------
    value : array
        It is copied, and fixes the shape and the dtype.
    name : str, optional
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
        self._state = _State(_frozen(_native_copy(value)), 0, {})
        self._lock = threading.Lock()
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
        """Rises with every change."""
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
        """The device that it was made on; "" for none."""
        return "" if self._home is None else self._home.name

    def assign(self, value: Any) -> None:
        """Replace the value with a copy of `value`. Refused inside one tower of several."""
        refuse_in_one_tower_of_several("Variable.assign")
        array = copy(_fitted(value, self._state.array, f"the value of {self.name or 'a variable'}"))
        with self._lock:
            unless_left_behind(setattr, *self._assignment(array))

    def _assignment(self, array: NDArray[Any]) -> tuple[object, str, object]:
        return self, "_state", _State(_frozen(array), self._state.version + 1, {})

    def _copy_on(self, device: Device | None) -> NDArray[Any]:
        if device is None or device._placement.node < 0:
            return self._state.array
        return self._copy_at(device._placement.node, device._placement)

    def _copy_at(self, node: int, placement: Placement | None) -> NDArray[Any]:
        array, _, copies = self._state
        if node not in copies:
            copies.setdefault(node, _frozen(copy(array, placement)))
        return copies[node]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.value, dtype=dtype, copy=copy)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._state.array, self.version, self.name, self.trainable

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        array, version, self.name, self.trainable = state
        self._state = _State(_frozen(copy(array)), version, {})
        self._home, self._lock = None, threading.Lock()
        alive[next(serials)] = self

    def __repr__(self) -> str:
        return f"Variable(name={self.name!r}, shape={self.shape}, dtype={self.dtype})"


class TowerLocalVariable:
    """A value of which each tower has its own, such as a metric.

    Inside a tower, every method acts on that tower's value. Outside, `value` is their reduction.

    Parameters
    ----------
    value : array
        What each tower starts from.
    op : {"sum", "mean", "min", "max", "prod"}

    Examples
    --------
    >>> rows = tc.TowerLocalVariable(0)
    >>> with tc.MirroredStrategy(2) as strategy:
    ...     _ = strategy.for_each_tower(rows.assign_add, tc.PerDevice([3, 2]))
    >>> int(rows.value)
    5
    """

    def __init__(self, value: Any, op: str = "sum") -> None:
        self._initial = _frozen(_native_copy(value))
        Reduction(op, None, 1).run([self._initial], [None])  # refuses what `value` would
        self._op = op
        self._values: dict[int, NDArray[Any]] = {}  # by local id
        self._num_towers = 1  # of the largest strategy that has written

    @property
    def op(self) -> str:
        """How the towers' values combine."""
        return self._op

    def _local_ids(self) -> range:
        context = current_tower_context()
        if context is not None:
            return range(context.local_id, context.local_id + 1)
        return range(max(self._num_towers, len(current_strategy().devices)))

    def _get(self, local: int) -> NDArray[Any]:
        return self._values.get(local, self._initial)

    def _set(self, local: int, array: NDArray[Any]) -> None:
        unless_left_behind(self._values.__setitem__, local, _frozen(array))
        self._num_towers = max(self._num_towers, len(current_strategy().devices))

    @property
    def value(self) -> NDArray[Any]:
        """This tower's value, or outside a tower, the reduction of all."""
        values = [self._get(local) for local in self._local_ids()]
        if current_tower_context() is not None:
            return values[0]
        group = current_strategy()._group
        if group.spans_processes and len(values) == len(group.devices):
            total = group.reduce(values, self._op, None)
        else:
            (total,) = Reduction(self._op, None, len(values)).run(values, [None])
        return _frozen(total)

    def assign(self, value: Any) -> None:
        """Replace this tower's value, or outside a tower, every tower's."""
        array = copy(_fitted(value, self._initial, "value"))
        for local in self._local_ids():
            self._set(local, array)

    def assign_add(self, delta: Any) -> None:
        """Add an array or a number to this tower's value, or outside a tower, to the result."""
        array = _fitted(delta, self._initial, "delta", broadcast=True)
        local_ids = self._local_ids()
        if current_tower_context() is None and self._op == "sum":
            local_ids = range(current_strategy()._group.tower_ids[0] == 0)
        elif current_tower_context() is None and self._op == "prod" and len(local_ids) > 1:
            raise InvalidArgumentError("a product over towers can be added to only inside a tower")
        for local in local_ids:
            self._set(local, np.asarray(np.add(self._get(local), array)))

    def reset(self) -> None:
        """Go back to the starting value."""
        if current_tower_context() is None:
            self._values, self._num_towers = {}, 1
        else:
            unless_left_behind(self._values.pop, self._local_ids()[0], None)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.value, dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        initial = self._initial
        return f"TowerLocalVariable(shape={initial.shape}, dtype={initial.dtype}, op={self._op!r})"
