"""Gives all CPUs back to the threads that other code starts on a pinned worker.

Linux gives a new thread its creator's affinity mask. A library that starts its pool during a
tower's call would otherwise run all its later work, from any thread, on that tower's cores.
"""

import contextlib
import os
from collections.abc import Iterable
from time import perf_counter

from towercore._kernels.runtime import sign_of_threads
from towercore.devices import _scope
from towercore.devices._machine import topology

_START_SECONDS = 25e-6  # Starting a thread and pinning it takes longer than this.


def _thread_ids() -> set[int]:
    try:
        return set(map(int, os.listdir("/proc/self/task")))
    except OSError:
        return set()


class Census:
    """Remembers the ids of the process's threads, in order to find new ones."""

    def __init__(self) -> None:
        self._sign, self._threads, self._checked_at = 0, set[int](), 0.0

    def refresh(self) -> None:
        """Update the ids, unless the last check was too recent for a thread to have started."""
        if perf_counter() - self._checked_at > _START_SECONDS:
            self.new_threads()

    def new_threads(self) -> set[int]:
        """The ids of the threads that have started since the last check."""
        sign, self._checked_at = sign_of_threads(), perf_counter()
        if sign == self._sign:
            return set()
        known, self._sign, self._threads = self._threads, sign, _thread_ids()
        return self._threads - known


def pinned_to(cpus: Iterable[int], threads: Iterable[int]) -> list[int]:
    """Those of `threads` that are pinned to exactly these CPUs, and are in no device scope."""
    mask, found = set(cpus), []
    for thread in threads:
        with contextlib.suppress(OSError):  # The thread has ended.
            if os.sched_getaffinity(thread) == mask and not _scope.is_in_scope(thread):
                found.append(thread)
    return found


def unpin(threads: Iterable[int]) -> None:
    """Give these threads all the CPUs of the process."""
    for thread in threads:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(thread, topology().cpus)
