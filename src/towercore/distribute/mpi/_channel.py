"""A private copy of a communicator, on which ranks agree before they exchange anything.

Every exchange starts with the same all-gather of one small record. So whatever one rank does next,
even failing or exiting, matches whatever the others do next, and none is left waiting.
"""

import atexit
import contextlib
import functools
import os
import pickle
import struct
import sys
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any, NoReturn

import numpy as np

from towercore._kernels.arrays.layout import digest_of
from towercore._kernels.arrays.memory import empty
from towercore._kernels.runtime.guard import Changes
from towercore._kernels.runtime.sync import set_attributes
from towercore._kernels.runtime.threads import Placement, team_threads
from towercore.devices._layout import usable_cores
from towercore.devices._machine import topology
from towercore.distribute._context import refuse_in_tower
from towercore.distribute._mismatch import ValuesMismatch
from towercore.distribute._outline import Outline, difference
from towercore.distribute.mpi._library import abort, completes, is_running, library, will_abort
from towercore.distribute.mpi._messages import Failure, encode
from towercore.distribute.ranks._loads import Loads
from towercore.distribute.ranks._transport import Bytes, Record
from towercore.errors import (
    ContextError,
    InvalidArgumentError,
    TowercoreError,
    TowerMismatchError,
    TowerTimeoutError,
)

MAX_MESSAGE_BYTES = 1 << 26  # far below the 2**31 that MPI's counts can hold

_BYTE = np.dtype(np.uint8)
_RECORD = struct.Struct("<qqqdq")
_READY, _FAILED, _EXITED = range(3)
_HURRIED_SECONDS = 0.5  # how long a rank that was interrupted waits to tell the others


_call_digest = functools.lru_cache(256)(digest_of)


class _OnFailure:
    """Reports an exception on its way out, at a quarter of a generator's cost."""

    __slots__ = ("_report",)

    def __init__(self, report: Callable[[BaseException], None]) -> None:
        self._report = report

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            self._report(error)


class Channel:
    """The `Transport` of MPI messages."""

    def __init__(self, parent: Any) -> None:
        self.rank: int = parent.Get_rank()
        self.size: int = parent.Get_size()
        self.comm: Any = None
        self.scratch: Bytes = np.empty(0, _BYTE)
        self.broken: str | None = None
        self.abandoned: list[Any] = []  # requests, whose buffers MPI may still use
        self.pid = os.getpid()
        self.waited_seconds = 0.0  # in all agreements, which is where a rank waits for a late one
        self.loads = Loads(self)
        self._parent = parent
        self._lock = threading.RLock()
        self._timeout: float | None = None
        self._call = "the first call"
        self._max_threads = 1
        self._is_in_run = False
        self._reported = (
            0  # the id of an exception that all ranks have had, until the next agreement
        )
        self._outlines: list[Outline] = []
        self._ending: BaseException | None = None

    def turn(self, timeout: float | None) -> Changes:
        """Take the channel, with kernels held to this rank's share of the host's cores."""
        refuse_in_tower("an MPI collective")
        mpi = library()
        if os.getpid() != self.pid or mpi.Is_finalized():
            raise ContextError("MPI cannot be used in a forked process, or after MPI.Finalize")
        if mpi.Query_thread() < mpi.THREAD_SERIALIZED and not mpi.Is_thread_main():
            raise ContextError(
                "MPI was started with a thread level that allows only its own thread"
            )
        return Changes(functools.partial(self._take_turn, timeout))

    @property
    def reaches_others(self) -> bool:
        """Whether there are other ranks, and this thread can still send to them."""
        mpi = library()
        if self.size == 1 or self.broken or os.getpid() != self.pid or mpi.Is_finalized():
            return False
        return bool(mpi.Query_thread() >= mpi.THREAD_SERIALIZED or mpi.Is_thread_main())

    def _take_turn(self, timeout: float | None, changes: Changes) -> None:
        changes.make(self._lock.acquire, self._lock.release)
        if timeout is not None:
            changes.assign(self, "_timeout", timeout)
        if self.comm is None:
            self._open()
        if team_threads() > self._max_threads:
            changes.bind(Placement((), -1, False, self._max_threads))

    def _open(self) -> None:
        self.comm, request = self._parent.Idup()
        self.wait([request])
        self._max_threads = max(1, usable_cores() // len(self.neighbours()))

    def neighbours(self) -> list[int]:
        """The ranks that have this rank's host and affinity mask, itself included."""
        place = digest_of(repr((library().Get_processor_name(), sorted(topology().cpus))))
        records = self.agree("the sharing out of cores", place)
        return [rank for rank, record in enumerate(records) if record.digest == place]

    def run(self) -> Changes:
        """A `for_each_tower`. Once some rank has left it, the rest of it sends nothing."""

        def begin(changes: Changes) -> None:
            if not self._is_in_run:
                changes.assign(self, "_is_in_run", True)
                changes.assign(self, "_ending", None)

        return Changes(begin)

    def comparing(self, outlines: list[Outline]) -> Changes:
        """Have the first agreement in this block compare these global batches. It needs no turn."""

        def begin(changes: Changes) -> None:
            changes.make(self._lock.acquire, self._lock.release)
            changes.assign(self, "_outlines", sorted({o.digest: o for o in outlines}.values()))

        return Changes(begin)

    def transfer(self) -> _OnFailure:
        return _OnFailure(self._cut_short)

    def _cut_short(self, error: BaseException) -> None:
        if not self._is_shared(error):
            self.broken = self.broken or f"{self._call} was cut short by {type(error).__name__}"

    def _is_shared(self, error: BaseException) -> bool:
        """Whether all ranks raise it: it was reported, or is a refusal of what all have seen."""
        return id(error) == self._reported or isinstance(error, TowercoreError)

    def send(self, data: Bytes, peer: int, tag: int) -> Any:
        return self.comm.Isend([data, library().BYTE], peer, tag)

    def receive(self, data: Bytes, peer: int, tag: int) -> Any:
        return self.comm.Irecv([data, library().BYTE], peer, tag)

    def wait(self, requests: list[Any]) -> None:
        try:
            if not completes(requests, self._timeout):
                raise TowerTimeoutError(
                    f"the timeout of {self._timeout:g} s expired while rank {self.rank} waited "
                    f"for the other ranks in {self._call}"
                )
        except BaseException as error:
            self.abandoned += requests
            self.broken = f"{self._call} was cut short by {type(error).__name__}"
            raise

    def completes(self, requests: list[Any], seconds: float) -> bool:
        return completes(requests, seconds)

    def post(self, *record: float) -> tuple[Any, bytearray]:
        table, byte = bytearray(_RECORD.size * self.size), library().BYTE
        return self.comm.Iallgather([_RECORD.pack(*record), byte], [table, byte]), table

    def _check_in_step(self) -> None:
        if self._ending is not None:
            self._reported = id(self._ending)
            raise self._ending
        if self.broken:
            raise ContextError(f"the ranks are out of step for good, because {self.broken}")

    def _swap(
        self, state: int, call: str, digest: int, amount: float, batches: int = 0
    ) -> list[Record]:
        self._check_in_step()
        self._call, self._reported = call, 0
        with self.transfer():
            request, table = self.post(state, _call_digest(call), digest, amount, batches)
            start = perf_counter()
            self.wait([request])
            self.waited_seconds += perf_counter() - start
        records = list(map(Record._make, _RECORD.iter_unpack(table)))
        for rank, record in enumerate(records):
            if record.state == _EXITED:
                self.broken = f"rank {rank} exited"
                if state == _READY:
                    raise TowerMismatchError(f"{self.broken} while rank {self.rank} was in {call}")
        return records

    def agree(
        self,
        call: str,
        digest: int = 0,
        amount: float = 0,
        describe: Callable[[], list[str]] | None = None,
    ) -> list[Record]:
        outlines, self._outlines = self._outlines, []
        batches = sum(each.digest for each in outlines) % (1 << 63) if outlines else 0
        records = self._swap(_READY, call, digest, amount, batches)
        expected = (_READY, records[0].call)
        for record in records:
            if record[:2] != expected:
                with self.transfer():
                    self._disagree(records, describe() if describe else [f"called {call}"])
        ranks = [rank for rank, record in enumerate(records) if record.batches]
        for rank in ranks:
            if records[rank].batches != records[ranks[0]].batches:
                phrases = [phrase for outline in outlines for phrase in outline.describe()]
                raise ValuesMismatch(difference(self._reports(phrases), ranks[0], rank))
        return records

    def commit(self, call: str, assignments: list[tuple[object, str, object]]) -> None:
        # From the moment that the others may have this rank's record, they may have committed.
        with self.transfer():
            records = self._swap(_READY, call, 0, 0)
            if all(record[:2] == (_READY, records[0].call) for record in records):
                set_attributes(assignments)
                return
            self._disagree(records, [f"called {call}"])

    def _disagree(self, records: list[Record], lines: list[str]) -> NoReturn:
        reports = self._reports(lines)
        failed = [rank for rank, report in enumerate(reports) if isinstance(report, Failure)]
        if failed:
            error = reports[failed[0]].exception(failed[0])
        else:
            listed = [f"rank {rank}: {line}" for rank, own in enumerate(reports) for line in own]
            error = TowerMismatchError("\n  ".join(["the ranks made different calls:", *listed]))
        self._note_ending(records, error)
        raise error

    def _note_ending(self, records: list[Record], error: BaseException) -> None:
        self._reported = id(error)
        if self._is_in_run and any(record.call != records[0].call for record in records):
            self._ending = error

    def _reports(self, report: object) -> list[Any]:
        with self.transfer():
            header, bodies = encode(report)
            records = self._swap(_READY, self._call, 0, header.size)
        return self._circulate(records, report, header, bodies)

    def fail(self, error: BaseException, call: str = "the report of a failure") -> None:
        """Have the other ranks raise `error` from their next agreement, unless they have left."""
        if self.broken or self._ending is not None:
            return
        is_hurried = isinstance(error, KeyboardInterrupt | TowerTimeoutError)
        timeout = _HURRIED_SECONDS if is_hurried else None
        with contextlib.suppress(TowerTimeoutError), self.turn(timeout), self.transfer():
            records = self._swap(_FAILED, call, 0, 0)
            if not self.broken:
                self._reports(Failure.of(error))
                self._note_ending(records, error)

    def reporting(self) -> _OnFailure:
        """Steps between agreements. The other ranks get what stops this one, in their next."""
        return _OnFailure(lambda error: None if self._is_shared(error) else self.fail(error))

    def preparing(self, call: str) -> _OnFailure:
        return _OnFailure(lambda error: self.fail(error, call))

    def gather(self, call: str, value: Any) -> list[Any]:
        """Every rank's value. This rank's is the same object."""
        with self.preparing(call):
            header, bodies = encode(value if self.size > 1 else None)
        with self.transfer():
            return self._circulate(self.agree(call, 0, header.size), value, header, bodies)

    def _circulate(
        self, records: list[Record], value: Any, header: Bytes, bodies: list[Bytes]
    ) -> list[Any]:
        with self.transfer():
            headers = [np.empty(int(record.amount), _BYTE) for record in records]
            headers[self.rank] = header
            self._broadcast_each([[each] for each in headers])
            contents = [pickle.loads(each.data) for each in headers]
            received = [
                bodies if rank == self.rank else [empty((size,), _BYTE) for size in sizes]
                for rank, (_, sizes) in enumerate(contents)
            ]
            self._broadcast_each(received)
        return [
            value if rank == self.rank else pickle.loads(pickled, buffers=received[rank])
            for rank, (pickled, _) in enumerate(contents)
        ]

    def _broadcast_each(self, buffers_by_root: list[list[Bytes]]) -> None:
        byte = library().BYTE
        for root, buffers in enumerate(buffers_by_root):
            for buffer in buffers:
                for at in range(0, buffer.size, MAX_MESSAGE_BYTES):
                    self.wait([self.comm.Ibcast([buffer[at : at + MAX_MESSAGE_BYTES], byte], root)])


_channels: list[Channel] = []
_creation = threading.Lock()


def _close(comm: Any, key: int, channel: Channel) -> None:
    """MPI calls this when the user frees the communicator."""
    if not channel.broken and channel in _channels:
        _channels.remove(channel)
        channel.broken = "the communicator was freed"
        if channel.comm is not None:
            channel.comm.Free()


def _say_farewell() -> None:
    """Match the agreement of any rank that still counts on this one."""
    channels = [channel for channel in _channels if channel.pid == os.getpid()]
    _channels[:] = [channel for channel in _channels if channel not in channels]
    if not channels or not is_running() or will_abort():
        return
    for channel in channels:
        if channel.broken:
            print(f"towercore: ending the job, because {channel.broken}", file=sys.stderr)
            abort()
            return
    requests = [channel.post(_EXITED, 0, 0, 0, 0)[0] for channel in channels if channel.comm]
    completes(requests, None)


@functools.cache
def _attribute_key() -> Any:
    mpi = library()
    atexit.register(_say_farewell)
    # MPI.Finalize deletes the attributes of COMM_SELF first, while it can still communicate.
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: _say_farewell()), True)
    return mpi.Comm.Create_keyval(delete_fn=_close)


def channel_of(comm: Any) -> Channel:
    """The one channel of a communicator, which by default is ``COMM_WORLD``."""
    mpi = library()
    comm = mpi.COMM_WORLD if comm is None else comm
    if not isinstance(comm, mpi.Intracomm) or not comm:
        got = "COMM_NULL" if isinstance(comm, mpi.Comm) and not comm else type(comm).__name__
        raise InvalidArgumentError(f"comm: expected an mpi4py intracommunicator, got {got}")
    if not is_running():
        raise ContextError("MPI has not been initialized, or has been finalized")
    with _creation:
        channel: Channel | None = comm.Get_attr(_attribute_key())
        if channel is None:
            channel = Channel(comm)
            comm.Set_attr(_attribute_key(), channel)
            _channels.append(channel)
    return channel
