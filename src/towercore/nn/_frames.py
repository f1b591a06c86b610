"""The scope of a layer's call: its path, its dtype, its device and its trace."""

from contextvars import ContextVar
from time import perf_counter
from typing import Any

import numpy as np

from towercore import tracing
from towercore.devices._device import Device
from towercore.devices._scope import device, place_op

# The innermost layer that is running, its path, and the innermost dtype given to a scope.
Frame = tuple[Any, str, np.dtype[Any] | None]

current_frame: ContextVar[Frame] = ContextVar("towercore.layer", default=(None, "", None))


def join(path: str, name: str | None) -> str:
    if not name:
        return path
    return f"{path}/{name}" if path else name


class Scope:
    """Makes `frame` current, on `place` if there is one, and traces it if it has a `label`."""

    __slots__ = ("_binding", "_start", "_token", "frame", "label", "place")

    def __init__(self, frame: Frame, place: Device | None, label: str | None) -> None:
        self.frame, self.place, self.label = frame, place, label

    def __enter__(self) -> None:
        if self.place is not None:
            self._binding = device(self.place)
            self._binding.__enter__()
        self._start = perf_counter() if tracing._active else None
        self._token = current_frame.set(self.frame)

    def __exit__(self, *error: Any) -> None:
        current_frame.reset(self._token)
        try:
            if self._start is not None and self.label:
                tracing._record("layer", self.label, self._start, perf_counter())
        finally:
            if self.place is not None:
                self._binding.__exit__(*error)

    def backward(self) -> "Scope":
        """The scope of this call's pullback, which runs where the call did."""
        return Scope(self.frame, self.place, f"{self.label} (backward)" if self.label else None)


def scope_of(layer: Any, dtype: np.dtype[Any] | None) -> Scope:
    running, path, outer_dtype = current_frame.get()
    if dtype is None:
        dtype = outer_dtype
    if running is layer:
        return Scope((layer, path, dtype), None, None)
    label = join(path, layer.name or layer.layer_type)
    if layer.name:
        path = label
    return Scope((layer, path, dtype), place_op(path, layer.layer_type), label)
