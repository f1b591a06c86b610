"""One call of for_each_tower: its towers' meetings, their failures, and the caller's wait."""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Callable
from time import monotonic, perf_counter
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from towercore import tracing
from towercore._kernels.runtime.guard import ensure, insistent
from towercore._kernels.runtime.sync import Event, Meeting
from towercore.devices._worker import POLL_SECONDS
from towercore.distribute._group import Group
from towercore.distribute._notes import add_note
from towercore.errors import TowerMismatchError, TowerTimeoutError

# How long the caller waits for towers that are busy in user code, before it leaves them behind.
_GRACE_AFTER_FAILURE_SECONDS = 5.0
_GRACE_AFTER_INTERRUPT_SECONDS = 0.3

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Call(NamedTuple):
    """A tower's arrival at a collective. All towers must give the same name and identity."""

    name: str
    identity: object
    payload: Any


_T = TypeVar("_T")
_RETURNED = Call("returned", None, None)


class _Released(BaseException):
    """Unwinds a tower whose run has failed. `except Exception` does not stop it."""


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
                raise _Released
            return action(*args)


_inspection = threading.Lock()


def _current_frames() -> dict[int, FrameType]:
    """Python 3.11 deadlocks if a collection inside this call frees a `threading.local`."""
    with _inspection:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return sys._current_frames()
        finally:
            if was_enabled:
                gc.enable()


class Run:
    """The last tower to reach a collective does its work, and then releases the others."""

    def __init__(
        self, group: Group, event: Event, spin_seconds: float, max_threads: int, sequential: bool
    ) -> None:
        count = len(group.devices)
        self.group = group
        self.results: list[Any] = [None] * count
        self.running = set(range(count))
        self.thread_ids: list[int | None] = [None] * count
        self.error: BaseException | None = None
        self._caller = threading.get_ident()
        self._event, self._spin_seconds, self._max_threads = event, spin_seconds, max_threads
        self._meeting = Meeting(count, spin_seconds)
        self._calls: list[Call | None] = [None] * count
        self._outcome: list[Any] | BaseException = []
        self._began = 0.0
        self._num_meetings = 0
        self._request: Callable[[], None] | None = None
        self.status = Status()
        self._turns = [threading.Semaphore(i == 0) for i in range(count)] if sequential else None

    def run_tower(self, local: int, function: Callable[..., Any], *args: Any) -> None:
        """A tower's whole life in this run. Only a fault in ending it can raise."""

        def live() -> None:
            try:
                with self.status.lock:
                    self.thread_ids[local] = threading.get_ident()
                    if local not in self.running:
                        return
                self._await_turn(local)
                self.results[local] = function(*args)
                self._calls[local] = _RETURNED
                if self._meeting.arrive(local) is None and self.error is None:
                    self._check_calls()
            except _Released:
                pass
            except BaseException as error:
                self.fail(error, local)

        def end() -> None:
            self.running.discard(local)
            self._pass_turn(local)
            if not self.running:
                self._event.post()

        ensure(live, end)

    def meet(
        self,
        local: int,
        call: Call,
        work: Callable[[list[Any]], list[Any]],
        on_caller: bool = False,
    ) -> Any:
        """Wait for all towers. `work` maps their payloads to their results, once."""
        if self.error is not None:
            raise _Released
        arrived = perf_counter() if tracing._active else 0.0
        self._calls[local] = call
        ticket = self._meeting.arrive(local)
        if ticket is None:
            self._lead(call, work, on_caller or self.group.spans_processes)
        self._pass_turn(local)
        if ticket is not None and not self._meeting.wait(local, ticket):
            raise _Released
        self._await_turn(local)
        if arrived:
            waited, tower = max(0.0, self._began - arrived), self.group.tower_ids[local]
            name = call.name.partition("(")[0]
            tracing._record("collective", name, arrived, perf_counter(), waited, tower)
        outcome = self._outcome
        if isinstance(outcome, BaseException):
            raise outcome
        result, outcome[local] = outcome[local], None
        return result

    def commit(self, assignments: list[tuple[object, str, object]]) -> None:
        """Make all of the assignments, or none if the caller has been told of a failure."""
        with self.status.lock:
            if self.error is not None:
                raise _Released
            self.group.commit(assignments)

    @insistent
    def fail(self, error: BaseException, local: int | None = None) -> None:
        """Release every tower. Only the first failure counts."""
        with self.status.lock:
            if self.error is None:
                self.status.has_failed, self.error = True, error
                if local is not None:
                    add_note(error, f"Raised in {self._name(local)}.")
        self._meeting.abort()
        for turn in self._turns or ():
            turn.release()
        self._event.post()

    def _lead(self, call: Call, work: Callable[[list[Any]], list[Any]], on_caller: bool) -> None:
        self._check_calls()
        self._began = perf_counter()
        payloads = [arrival.payload for arrival in self._calls if arrival is not None]

        def perform() -> None:
            try:
                self.group.agree(call.name, self._describe)
                self._outcome = self._meeting.lead(lambda: work(payloads), self._max_threads)
            except Exception as error:  # every tower raises it, and so may catch it
                self._outcome = error

        if on_caller and self._caller != threading.get_ident():
            self._ask_caller(perform)
        else:
            perform()
        self._calls = [None] * len(payloads)
        self._num_meetings += 1
        self._meeting.release()

    def _ask_caller(self, perform: Callable[[], None]) -> None:
        self._request = perform
        self._event.post()
        while True:
            seen = self._event.count
            if self.error is not None:
                raise _Released
            if self._request is None:
                return
            self._event.wait(seen, self._spin_seconds)

    def _check_calls(self) -> None:
        first = self._calls[0]
        assert first is not None
        for call in self._calls:
            if call is not first and (call is None or call[:2] != first[:2]):
                lines = "\n  ".join(self._describe())
                if all(other is not None and other.name == first.name for other in self._calls):
                    lines += "\nThey look alike, but all towers must use one optimizer or function."
                self.fail(TowerMismatchError(f"the towers made different calls:\n  {lines}"))
                raise _Released

    def _await_turn(self, local: int) -> None:
        if self._turns and self.error is None:
            self._turns[local].acquire()
        if self._turns and self.error is not None:
            raise _Released

    def _pass_turn(self, local: int) -> None:
        if self._turns:
            self._turns[(local + 1) % len(self._turns)].release()

    def _name(self, local: int) -> str:
        return f"tower {self.group.tower_ids[local]} on {self.group.devices[local].name}"

    def _describe(self) -> list[str]:
        """What each tower is doing, and at which line of the user's code."""
        frames = _current_frames()
        lines = []
        for local, call in enumerate(self._calls):
            frame = frames.get(self.thread_ids[local] or 0) if local in self.running else None
            while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
                frame = frame.f_back
            site = f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
            if call is _RETURNED:
                lines.append(f"{self._name(local)} returned")
            else:
                doing = "is still running" if call is None else f"called {call.name}"
                lines.append(f"{self._name(local)} {doing}{site}")
        return lines

    def wait(self, timeout: float | None) -> None:
        """Serve the towers until they end or fail. The timeout starts again at each meeting."""
        event, spin_seconds = self._event, self._spin_seconds
        num_meetings, since = 0, monotonic()
        while True:
            seen = event.count
            if not self.running or self.error is not None:
                return
            if self._request is not None:
                self._request()
                self._request, since = None, monotonic()
                event.post()
            elif event.wait(seen, spin_seconds, POLL_SECONDS):
                spin_seconds = self._spin_seconds
            elif num_meetings != self._num_meetings:
                num_meetings, since, spin_seconds = self._num_meetings, monotonic(), 0
            elif timeout is not None and monotonic() - since > timeout:
                lines = "\n  ".join(self._describe())
                raise TowerTimeoutError(f"the timeout of {timeout:g} s expired:\n  {lines}")
            else:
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
        if self.error is None:
            self.group.agree(_RETURNED.name, self._describe)
            return
        error = self.error
        impatient = isinstance(error, KeyboardInterrupt | TowerTimeoutError)
        grace = _GRACE_AFTER_INTERRUPT_SECONDS if impatient else _GRACE_AFTER_FAILURE_SECONDS
        deadline = monotonic() + grace
        while self.running and monotonic() < deadline:
            seen = self._event.count
            if self.running:
                self._event.wait(seen, self._spin_seconds, POLL_SECONDS)
        for local in sorted(self.running.copy()):
            add_note(error, f"Left behind, still running: {self._name(local)}.")
        with contextlib.suppress(TowerTimeoutError):
            self.group.share_failure(error)
        try:
            raise error
        finally:  # the traceback refers to this run, and a cycle would keep its arrays alive
            del error
            self.error, self._outcome = _Released(), _Released()
