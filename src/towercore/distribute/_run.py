"""One call of for_each_tower: its towers' meetings, their failures, and the caller's wait."""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Callable
from time import monotonic, perf_counter
from types import FrameType
from typing import Any, NoReturn, TypeVar

from towercore import tracing
from towercore._kernels.collectives.meeting import RETURNED, Meeting, Released, Tower
from towercore._kernels.runtime.guard import ensure, insistent
from towercore._kernels.runtime.sync import Event
from towercore.devices._worker import POLL_SECONDS
from towercore.distribute._clock import Clock
from towercore.distribute._group import Group
from towercore.distribute._notes import add_note
from towercore.distribute._splits import Splits
from towercore.distribute._turns import Turns
from towercore.errors import TowerMismatchError, TowerTimeoutError

# How long the caller waits for towers that are busy in user code, before it leaves them behind.
_GRACE_AFTER_FAILURE_SECONDS = 5.0
_GRACE_AFTER_INTERRUPT_SECONDS = 0.3

_NOT_THE_USERS = os.path.dirname(os.path.dirname(__file__)) + os.sep, threading.__file__

_T = TypeVar("_T")


class Status:
    """What a tower's context knows of its run, which it must not keep alive."""

    __slots__ = ("has_failed", "is_abandoned", "lock")

    def __init__(self) -> None:
        self.has_failed = False
        self.is_abandoned = False  # whether the caller has gone on without some tower
        self.lock = threading.RLock()

    def unless_abandoned(self, action: Callable[..., _T], *args: Any) -> _T:
        """Touch state that outlives the run. A tower that was left behind is unwound instead."""
        with self.lock:
            if self.is_abandoned:
                raise Released
            return action(*args)


_inspection = threading.Lock()


def _current_frames() -> dict[int, FrameType]:
    """Python 3.11 deadlocks if a collection inside this call frees a `threading.local`."""
    with _inspection:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            return sys._current_frames()
        finally:
            if was_enabled:
                gc.enable()


class Run:
    """The towers meet by themselves. This words what goes wrong, and is their way to the caller."""

    def __init__(
        self,
        group: Group,
        event: Event,
        spin_seconds: float,
        max_threads: int,
        sequential: bool,
        lengths: frozenset[tuple[int, ...]],
    ) -> None:
        count = len(group.devices)
        self.group = group
        self.results: list[Any] = [None] * count
        self.differs: dict[Any, bool] = {}  # whether the ranks differ in each part of their results
        self.lengths = lengths  # of the shards of each batch among the arguments
        self.running = set(range(count))
        self.thread_ids: list[int | None] = [None] * count
        self.error: BaseException | None = None
        self.status = Status()
        self._caller = threading.get_ident()
        self._event, self._spin_seconds = event, spin_seconds
        self._options = spin_seconds, max_threads, sequential or bool(tracing._active)
        self._meeting = Meeting(group, *self._options)
        self._meetings = [self._meeting]
        self._towers = list(map(Tower, range(count)))
        self.seats = [tower.seat(self._meeting, tower.local) for tower in self._towers]
        self._turns = Turns(group) if sequential else None
        self._splits: Splits | None = None
        self._request: Callable[[], object] | None = None
        self._last_words: list[str] | None = None  # if another rank has deserted these towers
        if group.link is not None:
            group.link.attendant = self

    def run_tower(self, local: int, function: Callable[..., Any], *args: Any) -> None:
        """A tower's whole life in this run. Only a fault in ending it can raise."""
        tower, turns = self._towers[local], self._turns

        def live() -> None:
            try:
                with self.status.lock:
                    self.thread_ids[local] = threading.get_ident()
                    if local not in self.running:
                        return
                if turns is None or turns.wait(local):
                    tower.begin(self, self.seats[local], turns, tracing._active)
                    self.results[local] = function(*args)
                    self.seats[local].depart()
            except Released:
                pass
            except BaseException as error:
                self.fail(error, local)

        def end() -> None:
            tower.end()
            self.running.discard(local)
            if turns is not None:
                turns.leave(local)
            if not self.running:
                self._event.post()

        ensure(live, end)

    def split(self, group: Group, call: str, colors: list[int], option: None) -> list[Any]:
        if self._splits is None:
            self._splits = Splits(self._meeting, self._towers, self._new_meeting)
        return self._splits.split(group, call, colors)

    def _new_meeting(self, group: Group) -> Meeting:
        meeting = Meeting(group, *self._options)
        with self.status.lock:
            self._meetings.append(meeting)
            if self.error is not None:
                meeting.abort()
        return meeting

    def record(self, local: int, call: str, arrived: float, waited: float) -> None:
        name, tower = call.partition("(")[0], self.group.tower_ids[local]
        tracing._record("collective", name, arrived, perf_counter(), waited, tower)

    def commit(self, assignments: list[tuple[object, str, object]], digest: int) -> None:
        """Make all of the assignments, or none if the caller has been told of a failure."""
        with self.status.lock:
            if self.error is not None:
                raise Released
            self.group.commit(assignments, digest)

    @insistent
    def fail(self, error: BaseException, local: int | None = None) -> None:
        """Release every tower. Only the first failure counts."""
        with self.status.lock:
            if self.error is None:
                self.status.has_failed, self.error = True, error
                if local is not None:
                    add_note(error, f"Raised in {self._name(local)}.")
            for meeting in self._meetings:
                meeting.abort()
        if self._turns is not None:
            self._turns.stop()
        self._event.post()

    def refuse(self, meeting: Meeting) -> NoReturn:
        """Fail because the towers at this meeting have made different calls."""
        lines = "\n  ".join(self.describe())
        if len(set(map(meeting.call_of, range(len(meeting.group.tower_ids))))) == 1:
            lines += "\nThey look alike, but all towers must use one optimizer or function."
        self.fail(TowerMismatchError(f"the towers made different calls:\n  {lines}"))
        raise Released

    def desert(self) -> None:
        """Fail because a rank has left a group. It gives its reason when the run concludes."""
        with self.status.lock:
            if self.error is None:
                self._last_words = self.describe()
                self.fail(TowerMismatchError("a rank left while towers waited for it in a group"))

    def on_caller(self, function: Callable[[], object]) -> None:
        if self._caller == threading.get_ident():
            function()
            return
        self._request = function
        self._event.post()
        while True:
            seen = self._event.count
            if self.error is not None:
                raise Released
            if self._request is None:
                return
            self._event.wait(seen, self._spin_seconds)

    def wake(self) -> None:
        """Have the caller `attend`."""
        self._event.post()

    def attend(self) -> float:
        """What the caller does whenever it waits. Returns the seconds until it should again."""
        link, splits, pause = self.group.link, self._splits, POLL_SECONDS
        if link is not None and link.broken:
            return pause
        if self.group.has_failed_elsewhere():
            self.status.has_failed = True
        if splits is None:
            return pause
        is_over = self.error is not None or not self.running
        if splits.courier is not None:
            pause = splits.courier.serve(is_over)
        if not is_over and splits.is_deadlocked():
            lines = "\n  ".join(self.describe())
            cause = "the towers wait for each other in different groups"
            self.fail(TowerMismatchError(f"{cause}:\n  {lines}"))
        return pause

    def _pause(self, seen: int, spin_seconds: float) -> None:
        pause = self.attend()
        is_brief = pause < self._spin_seconds / 2
        self._event.wait(seen, pause if is_brief else min(pause, spin_seconds), pause)

    def _name(self, local: int) -> str:
        return f"tower {self.group.tower_ids[local]} on {self.group.devices[local].name}"

    def describe(self) -> list[str]:
        """What each tower is doing, and at which line of the user's code."""
        if self._last_words is not None:
            return list(self._last_words)
        frames = _current_frames()
        lines = []
        for local, tower in enumerate(self._towers):
            frame = frames.get(self.thread_ids[local] or 0) if local in self.running else None
            while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
                frame = frame.f_back
            site = f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
            seat = tower.position()[0] if tower.is_waiting else None
            call = None if seat is None else seat.meeting.call_of(seat.index)
            if call == RETURNED:
                lines.append(f"{self._name(local)} returned")
            else:
                doing = "is still running" if call is None else f"called {call}"
                lines.append(f"{self._name(local)} {doing}{site}")
        return lines

    def wait(self, timeout: float | None) -> None:
        """Serve the towers until they end or fail. A tower's time starts again at its meetings."""
        link, spin_seconds = self.group.link, self._spin_seconds
        clock = None if timeout is None else Clock(self._towers, timeout)
        while True:
            seen = self._event.count
            if not self.running or self.error is not None:
                return
            if self._request is not None:
                self._request()
                if clock is not None:
                    clock.restart()
                self._request, spin_seconds = None, self._spin_seconds
                self._event.post()
                continue
            if clock is not None:
                if link is not None and link.delegate:  # which times itself
                    clock.restart()
                elif clock.has_expired(self.running.copy()):
                    lines = "\n  ".join(self.describe())
                    raise TowerTimeoutError(f"the timeout of {timeout:g} s expired:\n  {lines}")
            self._pause(seen, spin_seconds)
            spin_seconds = 0

    def call_off(self, error: BaseException) -> None:
        """Fail for a cause in the caller. A tower that has not begun never will."""
        self.fail(error)
        with self.status.lock:
            self.running -= {i for i, thread in enumerate(self.thread_ids) if thread is None}

    def abandon(self) -> None:
        """Cut off the towers that are still running, since the caller is going on without them."""
        self.fail(TowerTimeoutError("the call was abandoned"))
        with self.status.lock:
            self.status.is_abandoned = True

    def conclude(self) -> None:
        """Raise the run's failure, if it has one, in this process and in the others."""
        error = self.error
        is_hurried = isinstance(error, KeyboardInterrupt | TowerTimeoutError)
        try:
            if error is None:
                self.differs = self.group.compare(RETURNED, self.results[0])
                return
            grace = _GRACE_AFTER_INTERRUPT_SECONDS if is_hurried else _GRACE_AFTER_FAILURE_SECONDS
            for local in self._linger(grace, self._busy_towers):
                add_note(error, f"Left behind, still running: {self._name(local)}.")
            if self._last_words is not None:
                self.group.agree("a collective of a group")
            with contextlib.suppress(TowerTimeoutError):
                self.group.share_failure(error)
            raise error
        finally:  # the traceback refers to this run, and a cycle would keep its arrays alive
            if error is not None:
                self.error = Released()
            del error
            self._close()

    def _busy_towers(self) -> set[int]:
        """Those that still run, except any that waits for other ranks to leave its group."""
        links = [meeting.group.link for meeting in self._meetings[1:]]
        waiting = {link.delegate for link in links if link is not None}
        return {local for local in self.running.copy() if self.thread_ids[local] not in waiting}

    def _linger(self, seconds: float, remaining: Callable[[], set[int]]) -> list[int]:
        deadline = monotonic() + seconds
        while monotonic() < deadline:
            seen = self._event.count
            if not remaining():
                break
            self._pause(seen, self._spin_seconds)
        return sorted(remaining())

    def _close(self) -> None:
        self._splits = None
        for meeting in self._meetings[1:]:
            if meeting.group.link is not None and not meeting.group.link.delegate:
                meeting.group.link.attendant = None
        for tower in self._towers:
            tower.forget()
