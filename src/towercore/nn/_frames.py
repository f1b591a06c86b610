"""The scope of a layer's call: its path, its dtype, its device and its trace."""

from contextvars import ContextVar
from time import perf_counter
from typing import Any

import numpy as np

from towercore import tracing
from towercore._kernels.runtime import insistent
from towercore.devices._device import Device
from towercore.devices._scope import device, place_op

# The innermost layer that is running, its path, and the innermost dtype given to a scope.
Frame = tuple[Any, str, np.dtype[Any] | None]

current_frame: ContextVar[Frame] = ContextVar("towercore.layer", default=(None, "", None))


def join(path: str, name: str | None) -> str:
    """A path with one more name. A name of None adds nothing."""
    if not name:
        return path
    return f"{path}/{name}" if path else name


class Scope:
    """Makes `frame` current, on `place` if there is one, and traces it if it has a `label`."""

    __slots__ = ("_binding", "_outer", "_start", "frame", "label", "place")

    def __init__(self, frame: Frame, place: Device | None, label: str | None) -> None:
        self.frame, self.place, self.label = frame, place, label

    def __enter__(self) -> None:
        self._binding = None if self.place is None else device(self.place)
        self._outer, self._start = current_frame.get(), perf_counter() if tracing._active else None
        try:
            if self._binding is not None:
                self._binding.__enter__()
            current_frame.set(self.frame)
        except BaseException:
            self.__exit__()
            raise

    @insistent
    def __exit__(self, *error: Any) -> None:
        current_frame.set(self._outer)
        start, self._start = self._start, None
        if start is not None and self.label:
            tracing._record("layer", self.label, start, perf_counter())
        if self._binding is not None and self._binding._is_open():
            self._binding.__exit__()

    def backward(self) -> "Scope":
        """The scope of this call's pullback, which runs where the call did."""
        return Scope(self.frame, self.place, f"{self.label} (backward)" if self.label else None)


def scope_of(layer: Any, dtype: np.dtype[Any] | None) -> Scope:
    """The scope of a call of `layer`. If that is already running, it only changes the dtype."""
    running, path, outer_dtype = current_frame.get()
    if dtype is None:
        dtype = outer_dtype
    if running is layer:
        return Scope((layer, path, dtype), None, None)
    label = join(path, layer.name or layer.layer_type)
    if layer.name:
        path = label
    return Scope((layer, path, dtype), place_op(path, layer.layer_type), label)
