"""Holds numba's parallel loops to the number of threads that a worker's device has.

`numba.set_num_threads` would start numba's threading layer, after which a forked child that runs a
parallel loop is killed. So the limit goes straight to each layer's compiled module, which keeps it
for each thread whether or not the layer has been started.
"""

import contextlib
import ctypes
import functools
import importlib
import sys
import threading
from collections.abc import Callable
from typing import Any

_LAYERS = ("tbbpool", "omppool", "workqueue")
_thread = threading.local()


def confine(max_threads: int) -> None:
    """Limit the calling thread for good, if numba has been imported."""
    # Importing a layer comes back here, as any extension does that a worker imports.
    if hasattr(sys.modules.get("numba"), "set_num_threads") and not hasattr(_thread, "max_threads"):
        _thread.max_threads = min(max_threads, sys.modules["numba"].config.NUMBA_NUM_THREADS)
        _apply_limit()
    elif hasattr(_thread, "has_applied"):  # The work queue may have started since.
        _apply_limit()


def _apply_limit() -> None:
    """The work queue is left alone until it has started. Each call would make it try to, and each
    try uses up one of the process's 1,024 keys for thread-local storage."""
    if not hasattr(_thread, "max_threads"):
        return
    started = None
    with contextlib.suppress(ValueError):
        started = sys.modules["numba"].threading_layer()
    for name, (get_threads, set_threads) in _layers().items():
        if (
            name != "workqueue" or name == started
        ) and not 0 < get_threads() <= _thread.max_threads:
            set_threads(_thread.max_threads)
    _thread.has_applied = True


@functools.cache
def _layers() -> dict[str, tuple[Callable[[], int], Callable[[int], None]]]:
    """The getter and the setter of each threading layer that is installed."""
    events: Any = importlib.import_module("numba.core.event")

    class Listener(events.Listener):  # type: ignore[misc]
        """A thread that compiles the first parallel loop starts a layer, and loses its limit."""

        def on_start(self, event: object) -> None:
            pass

        def on_end(self, event: object) -> None:
            _apply_limit()

    events.register("numba:compiler_lock", Listener())
    getter, setter = ctypes.CFUNCTYPE(ctypes.c_int), ctypes.CFUNCTYPE(None, ctypes.c_int)
    found = {}
    for name in _LAYERS:
        with contextlib.suppress(ImportError, AttributeError):
            layer = importlib.import_module(f"numba.np.ufunc.{name}")
            found[name] = getter(layer.get_num_threads), setter(layer.set_num_threads)
    return found  # type: ignore[return-value]
