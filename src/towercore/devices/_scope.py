"""Device scopes: which device a thread is on, and the device functions in force there."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from towercore import _checks
from towercore._kernels.runtime import close_frame, insistent, open_frame
from towercore._quoting import quoted
from towercore.devices._device import Device, find
from towercore.devices._libraries import prepare_thread
from towercore.devices._spec import DeviceSpec, OpSpecification
from towercore.errors import ContextError, InvalidArgumentError

DeviceFunction = Callable[[OpSpecification], "str | Device | None"]

# An open scope: its device; the job, replica and task in its name; its device functions,
# outermost first; what the thread had before; and the scope object. A list, for `open_frame`.
_Frame = list[Any]


class _Scopes:
    """One thread's frames, in an object that other threads can refer to weakly."""

    def __init__(self) -> None:
        self.frames: list[_Frame] = [[None, "", (), None, None]]


_scopes_by_thread: weakref.WeakValueDictionary[int, _Scopes] = weakref.WeakValueDictionary()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.scopes = _scopes_by_thread[threading.get_native_id()] = _Scopes()
        self.frames = self.scopes.frames


_state = _ThreadState()


@lru_cache(maxsize=4096)
def _merge(name: str, outer_labels: str, outer_name: str) -> tuple[str, str]:
    """The labels and the device part of `name`, inside a scope. "" keeps the scope's device."""
    if name and "/" not in name and ":" not in name and name.upper() not in ("CPU", "NUMA", "SIM"):
        return outer_labels, name
    inner = DeviceSpec.parse(name)
    outer = DeviceSpec.parse(outer_labels + outer_name * outer_name.startswith("/"))
    if inner.device_type not in (None, outer.device_type):  # core 1 says nothing about node 1
        outer = replace(outer, device_index=None)
    spec = outer.merge(inner)
    labels = str(replace(spec, device_type=None, device_index=None))
    if inner.device_type is None and inner.device_index is None:
        return labels, ""
    return labels, str(DeviceSpec(None, None, None, spec.device_type or "CPU", spec.device_index))


def _resolve(name: object, outer: Device | None, labels: str) -> tuple[Device | None, str]:
    if isinstance(name, Device):
        return name, labels
    if not isinstance(name, (str, DeviceSpec)):
        raise InvalidArgumentError(f"expected a device name or a Device, got {quoted(name)}")
    outer_name = "" if outer is None else outer._name
    labels, local = _merge(str(name), labels, outer_name)
    # A tower's device keeps its name in that tower, whatever has taken the name since.
    return (outer if not local or local == outer_name else find(local)), labels


def _full_name(device: Device | None, labels: str) -> str:
    if device is None:
        return labels
    return labels + device._name if device._name.startswith("/") else device._name


class device:
    """A scope that binds this thread, its kernel threads and its new memory to a device.

    Everything is restored on exit. Scopes nest, and belong to the thread that enters them.
    Entering gives the `Device`, or None if no scope has named one.

    Parameters
    ----------
    name : str, Device or DeviceSpec
        What a partial name leaves open comes from the enclosing scope, so ``""`` stays put.
    device_function : callable, optional
        Is given an `OpSpecification` for each variable and layer call in the scope, and returns
        the device for it.

    Raises
    ------
    DeviceError
        On entry, if there is no such device.

    Examples
    --------
    >>> with tc.device("/cpu:0"):
    ...     tc.current_device()
    '/device:CPU:0'
    """

    __slots__ = ("_function", "_name")

    def __init__(
        self, name: str | Device | DeviceSpec = "", device_function: DeviceFunction | None = None
    ) -> None:
        _checks.function(device_function, "device_function", optional=True)
        self._name = name
        self._function = device_function

    def __enter__(self) -> Device | None:
        frames = _state.frames
        outer, labels, functions, _, _ = frames[-1]
        target, labels = _resolve(self._name, outer, labels)
        if self._function is not None:
            functions += (self._function,)
        placement = None
        if target is not None and target is not outer:
            placement = target._placement
            if target._cpus:
                prepare_thread()
        frame = [target, labels, functions, None, self]
        try:
            open_frame(frames, frame, placement)
            return target
        except BaseException:
            if frames[-1] is frame:
                close_frame(frames)
            raise

    @insistent
    def __exit__(self, *exception: object) -> Callable[[], None]:
        frames = _state.frames
        if frames[-1][4] is self:
            return partial(close_frame, frames)
        if not self._is_open():
            raise ContextError("a device scope must be left by the thread that entered it")
        return partial(self._exit_out_of_turn, frames)

    def _is_open(self) -> bool:
        return any(frame[4] is self for frame in _state.frames)

    def _exit_out_of_turn(self, frames: list[_Frame]) -> None:
        """Generators and coroutines end scopes in any order: leave the later ones and re-enter."""
        later = []
        while (scope := frames[-1][4]) is not self:
            later.append(scope)
            close_frame(frames)
        close_frame(frames)
        for scope in reversed(later):
            scope.__enter__()

    def __repr__(self) -> str:
        return f"device({self._name!r})"


def current_device() -> str:
    """The name of this thread's device; ``""`` outside any scope.

    Examples
    --------
    >>> with tc.device("/job:w"), tc.device("SIM:3"):
    ...     tc.current_device()
    '/job:w/device:SIM:3'
    """
    frame = _state.frames[-1]
    return _full_name(frame[0], frame[1])


def current() -> Device | None:
    here: Device | None = _state.frames[-1][0]
    return here


def is_in_scope(native_id: int) -> bool:
    """Whether the thread with this id has a device scope open."""
    scopes = _scopes_by_thread.get(native_id)
    return scopes is not None and len(scopes.frames) > 1


def resolve(name: str | Device | DeviceSpec) -> Device | None:
    """The device that a scope of this name would be on, if entered here."""
    frame = _state.frames[-1]
    return _resolve(name, frame[0], frame[1])[0]


def has_device_function() -> bool:
    return bool(_state.frames[-1][2])


def place_op(name: str, op_type: str) -> Device | None:
    """Where the device functions send an op, the innermost deciding last. None to stay here."""
    here, labels, functions, _, _ = _state.frames[-1]
    if not functions:
        return None
    target = here
    for function in functions:
        answer = function(OpSpecification(name, op_type, _full_name(target, labels)))
        if not isinstance(answer, str | Device | DeviceSpec | None):
            raise InvalidArgumentError(
                f"the device function returned {quoted(answer)} for {quoted(name)}: expected "
                "a device name"
            )
        if answer is not None:
            target, labels = _resolve(answer, target, labels)
    return None if target == here else target
