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

_START_SECONDS = 25e-6  # less than it takes to start a thread and to pin it


def _list() -> set[int]:
    try:
        return set(map(int, os.listdir("/proc/self/task")))
    except OSError:
        return set()


class Census:
    """The threads of the process, as of the last look."""

    def __init__(self) -> None:
        self._sign, self._threads, self._looked = 0, set[int](), 0.0

    def refresh(self) -> None:
        """Look again, unless there has been no time since the last look to start a thread."""
        if perf_counter() - self._looked > _START_SECONDS:
            self.new_threads()

    def new_threads(self) -> set[int]:
        """Those that have started since the last look."""
        sign, self._looked = sign_of_threads(), perf_counter()
        if sign == self._sign:
            return set()
        known, self._sign, self._threads = self._threads, sign, _list()
        return self._threads - known


def pinned_to(cpus: Iterable[int], threads: Iterable[int]) -> list[int]:
    """The threads that have just these CPUs, and no device scope that gave them those."""
    mask, found = set(cpus), []
    for thread in threads:
        with contextlib.suppress(OSError):  # It has ended.
            if os.sched_getaffinity(thread) == mask and not _scope.is_in_scope(thread):
                found.append(thread)
    return found


def unpin(threads: Iterable[int]) -> None:
    for thread in threads:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(thread, topology().cpus)
