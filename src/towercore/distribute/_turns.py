"""Runs one tower at a time, for ``sequential=True``."""

import threading
from collections.abc import Iterable

from towercore._kernels.runtime import Event
from towercore.distribute._group import Group


class Turns:
    """Decides which tower may run.

    A tower keeps the turn until it has to wait for others. The next one that can go on then gets
    it. `local` is a tower's position in this process.
    """

    def __init__(self, group: Group) -> None:
        self._first = group.first
        self._can_run = [True] * len(group.devices)
        self._holder: int | None = 0
        self._has_stopped = False
        self._lock, self._event = threading.RLock(), Event()

    def wait(self, local: int) -> bool:
        """Wait for this tower's turn. Returns False if the run has failed."""
        while True:
            seen = self._event.count
            if self._has_stopped or self._holder == local:
                return not self._has_stopped
            self._event.wait(seen, 0)

    def leave(self, local: int) -> None:
        """Give up the turn, because the tower is about to wait for others, or has ended."""
        self._pass_on(local, [local], False)

    def admit(self, local: int, group: Group) -> None:
        """Let the towers of `group` have turns again, now that this one has led their meeting."""
        self._pass_on(local, [tower - self._first for tower in group.tower_ids], True)

    def pass_on(self, local: int) -> None:
        """Let the others have a turn, while this tower waits for a partner's message."""
        self._pass_on(local, [], True)

    def stop(self) -> None:
        self._has_stopped = True
        self._event.post()

    def _pass_on(self, local: int, changed: Iterable[int], can_run: bool) -> None:
        with self._lock:
            for each in changed:
                self._can_run[each] = can_run
            if self._holder in (local, None):
                order = [*range(local + 1, len(self._can_run)), *range(local + 1)]
                self._holder = next((each for each in order if self._can_run[each]), None)
        self._event.post()
