"""Gives all CPUs back to the threads that other code starts on a pinned worker.

Linux gives a new thread its creator's affinity mask. A library that starts its pool during a
tower's call would otherwise run all its later work, from any thread, on that tower's cores.
"""

import contextlib
import os
from collections.abc import Iterable

from towercore.devices import _scope
from towercore.devices._machine import topology

_TASKS = "/proc/self/task"


def _count() -> int:
    """The folder has a link for each thread, and asking for that is quicker than listing them."""
    try:
        return os.stat(_TASKS).st_nlink
    except OSError:
        return 0


def _list() -> list[str]:
    try:
        return os.listdir(_TASKS)
    except OSError:
        return []


class Census:
    """The threads of the process, as of the last look."""

    def __init__(self) -> None:
        self._count, self._names = 0, list[str]()

    def update(self) -> None:
        """A quick look, which misses a thread that has only taken another's place."""
        if _count() != self._count:
            self.new_threads()

    def new_threads(self) -> set[int]:
        """Those that have started since the last look."""
        known, self._names = self._names, _list()
        self._count = len(self._names) + 2  # as for any folder
        return set() if self._names == known else set(map(int, {*self._names} - {*known}))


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
