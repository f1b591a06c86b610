"""Device scopes: which device a thread is on, and the device functions in force there."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from towercore import _checks
from towercore._kernels.runtime import close_frame, insistent, open_frame
from towercore._process import prepare_thread
from towercore._quoting import quoted
from towercore.devices._device import Device, find
from towercore.devices._spec import DeviceSpec, OpSpecification
from towercore.errors import ContextError, InvalidArgumentError

DeviceFunction = Callable[[OpSpecification], "str | Device | None"]

# A frame describes an open scope. It is a list, so that `open_frame` can fill in item 3.
#   0. The device, or None.
#   1. The labels, which are the job, replica and task in its name.
#   2. The device functions, outermost first.
#   3. The thread's previous binding, or None if the scope did not change it.
#   4. The `device` object.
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
    """The labels and the device that `name` means inside a scope. The scope's own device is ""."""
    if name and "/" not in name and ":" not in name and name.upper() not in ("CPU", "NUMA", "SIM"):
        return outer_labels, name
    inner = DeviceSpec.parse(name)
    outer = DeviceSpec.parse(outer_labels + outer_name * outer_name.startswith("/"))
    # An index is not inherited by another type of device: core 1 says nothing about node 1.
    if inner.device_type not in (None, outer.device_type):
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
    # Inside a scope, its device's name means that device, even if another has since taken the name.
    return (outer if not local or local == outer_name else find(local)), labels


def _full_name(device: Device | None, labels: str) -> str:
    if device is None:
        return labels
    return labels + device._name if device._name.startswith("/") else device._name


class device:
    """A scope that binds this thread, its kernel threads and its new memory to a device.

    Entering gives the `Device`, or None if no scope has named one. Scopes nest, and any exit
    restores the thread's CPUs, memory policy and NumPy allocator.

    A scope belongs to a thread, not to a coroutine. Linux gives a new thread or process the CPUs
    and memory policy of the one that starts it, so start your own pools outside any scope. A scope
    limits no other library, so a large ``@`` in it also runs on other cores.

    NumPy's new arrays of 4 KiB or more go on the device's node. Smaller ones come from the ordinary
    heap and may lie anywhere. Existing arrays never move.

    Parameters
    ----------
    name : str, Device or DeviceSpec
        What a partial name leaves open comes from the enclosing scope, so ``""`` keeps its device.
        An index that is still open means the first device of that type.
    device_function : callable, optional
        It is given an `OpSpecification` for each variable and layer call in the scope, and returns
        a device for it, or None for no change. Nested functions apply from the outside in, and
        each sees the previous one's answer.

    Raises
    ------
    DeviceError
        On entry, if there is no such device. The message lists those that exist.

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
        """Close a scope that is not the innermost, as generators and coroutines may.

        The scopes inside it are closed too, and then entered again.
        """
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
    """The name of this thread's device, or ``""`` outside any scope.

    Examples
    --------
    >>> with tc.device("/job:w"), tc.device("SIM:3"):
    ...     tc.current_device()
    '/job:w/device:SIM:3'
    """
    frame = _state.frames[-1]
    return _full_name(frame[0], frame[1])


def current() -> Device | None:
    """The device of this thread's innermost scope."""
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
    """The device that the device functions choose for an op, or None if it is the current one."""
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
