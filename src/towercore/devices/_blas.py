"""Holding BLAS to one thread while towers run. Its pool is shared by the whole process."""

import os
import sys
import threading
from typing import Any

_lock = threading.RLock()  # re-entrant, because a finalizer may release at any moment
_users = 0
_saved: list[tuple[Any, int]] = []
_libraries: list[Any] = []
_modules_at_scan = 0


def _loaded_libraries() -> list[Any]:
    """A scan takes milliseconds, and only an import is likely to have loaded another BLAS."""
    global _libraries, _modules_at_scan
    if len(sys.modules) != _modules_at_scan:
        from threadpoolctl import ThreadpoolController

        # An OpenBLAS built on OpenMP has no limit but the calling thread's, which is shared with
        # the kernels and would not reach the towers.
        _libraries = [
            library
            for library in ThreadpoolController().select(user_api="blas").lib_controllers
            if library.internal_api != "openblas" or library.threading_layer != "openmp"
        ]
        _modules_at_scan = len(sys.modules)
    return _libraries


def _set_threads(library: Any, threads: int) -> None:
    # Recent threadpoolctl heeds only the thread that set a limit first, but the last user to
    # leave need not be the first that came.
    hand_over = getattr(library, "clear_controlling_thread", lambda force: None)
    hand_over(force=True)
    library.set_num_threads(threads)
    hand_over(force=False)


def limit_blas() -> None:
    """Limit every BLAS to one thread, until each call has had its `release_blas`."""
    global _users
    with _lock:
        if not _users:
            for library in _loaded_libraries():
                if (threads := library.get_num_threads() or 1) > 1:
                    _saved.append((library, threads))
                    _set_threads(library, 1)
        _users += 1


def release_blas() -> None:
    global _users
    with _lock:
        _users = max(0, _users - 1)
        while _saved and not _users:
            _set_threads(*_saved.pop())


def _unlock_in_child() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)
