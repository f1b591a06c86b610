"""Builds the error messages for towers and ranks that fail, disagree or time out."""

import gc
import os
import pickle
import sys
import threading
import traceback
from types import FrameType
from typing import Any, NamedTuple

from towercore import errors
from towercore.errors import TowercoreError, TowerMismatchError, TowerTimeoutError
from towercore.protocol.mismatch import ValuesMismatch
from towercore.protocol.notes import add_note, summary_of

RETURNED = "returned"  # the call that a tower, or a rank, makes when its function has returned
END = "the end of for_each_tower"  # what messages say that a rank is in then

_NOT_THE_USERS = os.path.dirname(errors.__file__) + os.sep, threading.__file__
_inspection = threading.Lock()


class Ballot(NamedTuple):
    """What one rank brought to an agreement."""

    has_failed: bool
    call: int
    digest: int
    batches: int  # a digest of the global batches that the ranks compare, or 0 for none
    tag: int  # Only ranks with the same tag have digests of the same batches.


class Failure(NamedTuple):
    """An exception, in a form that every rank can read."""

    pickled: bytes
    summary: str
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        try:
            pickled = pickle.dumps(error)
        except Exception:
            pickled = b""
        trace = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        return cls(pickled, summary_of(error), trace)

    def exception(self, rank: int) -> BaseException:
        """The exception for another rank to raise, which has the original's type if possible.

        A `SystemExit` becomes a `TowercoreError`, since it would end that rank with no message.
        """
        try:
            error = pickle.loads(self.pickled)
        except Exception:
            error = None
        if not isinstance(error, Exception | KeyboardInterrupt):
            error = TowercoreError(f"rank {rank} failed with {self.summary}")
        add_note(error, f"Raised on rank {rank}, at:\n{self.trace}")
        return error  # type: ignore[no-any-return]


def are_apart(ballots: list[Ballot]) -> bool:
    """Whether the ranks are in different calls."""
    return len({ballot.call for ballot in ballots}) > 1


def _differ_in_batches(ballots: list[Ballot]) -> bool:
    return not are_apart(ballots) and not any(ballot.has_failed for ballot in ballots)


def report_of(link: Any, ballots: list[Ballot], error: BaseException | None) -> Any:
    """What a rank tells the others, once the ballots of an agreement have disagreed."""
    if error is not None:
        return Failure.of(error)
    if _differ_in_batches(ballots):
        outlines = link.compared if ballots[link.rank].batches else []
        return [phrase for outline in outlines for phrase in outline.describe()]
    lines = [] if link.attendant is None else describe(link.attendant)
    is_named = link.call == END or any(link.call in line or " from C" in line for line in lines)
    return lines if is_named else [*lines, f"called {link.call}"]


def cause_in(link: Any, ballots: list[Ballot], reports: list[Any]) -> BaseException:
    """The exception for a rank that has not failed itself, from all ranks' reports."""
    numbered = list(zip(link.numbers, reports, strict=True))
    for rank, report in numbered:
        if isinstance(report, Failure):
            return report.exception(rank)
    if not _differ_in_batches(ballots):
        listed = [f"rank {rank}: {line}" for rank, own in numbered for line in own]
        return TowerMismatchError("\n  ".join(["the ranks made different calls:", *listed]))
    first, model = next((rank, each) for rank, each in enumerate(ballots) if each.batches)
    odd = next(
        r for r, x in enumerate(ballots) if x.tag == model.tag and x.batches != model.batches
    )
    unequal = (pair for pair in zip(reports[first], reports[odd], strict=False) if len({*pair}) > 1)
    ours, theirs = next(unequal, ("one kind of container", "another"))
    return ValuesMismatch(
        f"the ranks gave distribute different batches: rank {first} has {ours}, where rank {odd} "
        f"has {theirs}; give all ranks the same global batch, with one seed for any shuffle, or "
        "pass per_rank=True if each has its own"
    )


def _awaited(link: Any) -> str:
    """Names the ranks that have not arrived. Only those of this host can be seen."""
    if absent := link.absent():
        return f"rank{'s' * (len(absent) > 1)} {', '.join(map(str, absent))}"
    return "the ranks of other hosts" if link.num_hosts > 1 else "the other ranks"


def timed_out(link: Any) -> TowerTimeoutError:
    return TowerTimeoutError(
        f"the timeout of {link.timeout:g} s expired while rank {link.numbers[link.rank]} waited "
        f"for {_awaited(link)} in {link.call}"
    )


def _current_frames() -> dict[int, FrameType]:
    """Each thread's current frame.

    Garbage collection is off meanwhile, because Python 3.11 deadlocks if it frees a
    `threading.local` inside this call.
    """
    with _inspection:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            return sys._current_frames()
        finally:
            if was_enabled:
                gc.enable()


def name_of(run: Any, local: int) -> str:
    return f"tower {run.group.tower_ids[local]} on {run.group.devices[local].name}"


def describe(run: Any) -> list[str]:
    """What each tower is doing, and at which line of the user's code."""
    if run.last_words is not None:
        return list(run.last_words)
    frames, lines = _current_frames(), []
    for tower in run.towers:
        frame = frames.get(tower.thread) if tower.is_running else None
        while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            frame = frame.f_back
        site = f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
        seat = tower.position()[0] if tower.is_waiting else None
        call = None if seat is None else seat.meeting.call_of(seat.index)
        doing = "is still running" if call is None else f"called {call}"
        if awaited := tower.awaited:
            doing, site = "is in a fill", f"{site}, and waits for tower {awaited[0]}"
        link = seat and seat.meeting.group.link
        if link and link.delegate == tower.thread and link.absent():
            site += f", and waits for {_awaited(link)}"
        lines.append(f"{name_of(run, tower.local)} {call if call == RETURNED else doing + site}")
    return lines


def listing(run: Any, cause: str) -> str:
    return "\n  ".join([f"{cause}:", *describe(run)])


def deadlocked(run: Any) -> TowerMismatchError:
    is_in_fill = any(tower.awaited for tower in run.towers)
    where = "calls" if is_in_fill else "groups"
    return TowerMismatchError(listing(run, f"the towers wait for each other in different {where}"))


def different_fills(run: Any, local: int, other: int) -> TowerMismatchError:
    cause = (
        f"towers {run.group.tower_ids[local]} and {other} made different calls to each other; they "
        "must call the same method of the same plan, with values in the same units"
    )
    return TowerMismatchError(listing(run, cause))


def different_calls(run: Any, calls: list[str]) -> TowerMismatchError:
    text = listing(run, "the towers made different calls")
    if len(set(calls)) == 1:
        text += "\nThey look alike, but all towers must use one optimizer or function."
    return TowerMismatchError(text)
