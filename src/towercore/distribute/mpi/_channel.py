"""A private copy of a communicator, with the memory that its ranks share within each host."""

import atexit
import functools
import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any

from towercore import _process, tracing
from towercore._kernels.runtime.guard import Changes
from towercore.distribute._context import refuse_in_tower
from towercore.distribute._origins import Outline
from towercore.distribute.mpi._courier import Courier, Messages
from towercore.distribute.mpi._library import completes, is_running, library
from towercore.distribute.mpi._window import Window, free_windows, share_memory
from towercore.distribute.ranks._group import RankGroup
from towercore.distribute.ranks._transport import Transport
from towercore.errors import ContextError, InvalidArgumentError

_BOX_TAG, _NOTICE_TAG = range(2)  # Each depth of runs has a tag after these, for its courier.
_FIRST_LOOK_SECONDS, _MAX_LOOK_SECONDS = 0.5, 5.0  # between looks for a rank that has exited


class _Reporting:
    """Steps between agreements. The other ranks get what stops this one, in their next."""

    def __init__(self, channel: "Channel") -> None:
        self._channel = channel

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and not self._channel.is_shared(error):
            self._channel.retire_courier()
            self._channel.fail(error)


class Channel(Transport):
    """The transport of a whole communicator. Only the thread that has its turn calls MPI."""

    def __init__(self, parent: Any) -> None:
        super().__init__(parent.Get_rank(), list(range(parent.Get_size())))
        self.traces = tracing._active
        self.comm: Any = None
        self.window: Window | None = None
        self.abandoned: list[Any] = []  # requests, whose buffers MPI may still use
        self.pid = os.getpid()
        self.group = RankGroup(self, [1] * self.size, (), None, noun="rank")
        self.handle: Any = parent  # what the user last passed as `comm`, to find it again quickly
        self._parent = parent
        self._courier: Courier | None = None  # of the innermost run
        self._depth = 0  # of runs, since a merge function may start another strategy's
        self._farewell: list[Any] | None = None
        self._next_look = _FIRST_LOOK_SECONDS
        self._notices: list[Any] = []  # requests for them that have not been seen to end

    def _check_thread(self) -> None:
        refuse_in_tower("an MPI collective")
        mpi = library()
        if os.getpid() != self.pid or mpi.Is_finalized():
            raise ContextError("MPI cannot be used in a forked process, or after MPI.Finalize")
        if mpi.Query_thread() < mpi.THREAD_SERIALIZED and not mpi.Is_thread_main():
            raise ContextError(
                "MPI was started with a thread level that allows only its own thread"
            )

    def _open(self) -> None:
        with self.transfer():
            self.max_threads = 1
            self.comm, request = self._parent.Idup()
            self.wait([request], self._watch_for_exits)
            if self.size > 1:
                self.window = share_memory(self, self.comm)
            self.count_neighbours()

    def _watch_for_exits(self, waited: float) -> None:
        """A rank that exits before its first call can tell the others only by the name service."""
        self._keep_watch(waited)
        if waited < self._next_look:
            return
        self._next_look = waited + min(waited, _MAX_LOOK_SECONDS)
        mpi = library()
        own, world = self._parent.Get_group(), mpi.COMM_WORLD.Get_group()
        world_ranks = own.Translate_ranks(None, world)
        own.free()
        world.free()
        if (exited := _process.first_exited(mpi, world_ranks)) is not None:
            rank = world_ranks.index(exited)
            self._note_exit(rank)
            self._refuse_exit(rank, self.call)

    def _host(self) -> str:
        return str(library().Get_processor_name())

    def run(self) -> Changes:
        """A `for_each_tower`. Once some rank has left it, the rest of it sends nothing."""

        def begin(changes: Changes) -> None:
            if not self._depth:
                changes.assign(self, "ending", None)
            changes.assign(self, "_depth", self._depth + 1)
            changes.assign(self, "attendant", self.attendant)
            changes.assign(self, "_courier", None)
            changes.defer(self._dismiss_courier)

        return Changes(begin)

    def retire_courier(self) -> None:
        """Ranks that have finished the run wait for this before they come to any agreement."""
        if self._courier is not None:
            self._courier.retire()

    def _dismiss_courier(self) -> None:
        """This waits for the other ranks, so it comes after the report of any failure."""
        if self._courier is not None:
            self._courier.close(self.timeout)

    def _note_parting(self, error: BaseException) -> None:
        if self._depth:
            self.ending = error

    def comparing(self, outlines: list[Outline]) -> Changes:
        """Have the first agreement in this block compare these global batches. It needs no turn."""

        def begin(changes: Changes) -> None:
            changes.make(self.lock.acquire, self.lock.release)
            changes.assign(self, "outlines", sorted({o.digest: o for o in outlines}.values()))

        return Changes(begin)

    def reporting(self) -> AbstractContextManager[None]:
        return _Reporting(self)

    def new_courier(self) -> Courier:
        self._courier = Courier(self, _NOTICE_TAG + self._depth)
        return self._courier

    def send(self, data: Any, peer: int, tag: int) -> Any:
        return self.comm.Isend([data, library().BYTE], peer, tag)

    def receive(self, data: Any, peer: int, tag: int) -> Any:
        return self.comm.Irecv([data, library().BYTE], peer, tag)

    def wait(self, requests: list[Any], idle: Callable[[float], None] | None = None) -> None:
        try:
            completes(requests, None, idle or self._keep_watch)
        except BaseException as error:
            self.abandoned += requests
            self.broken = f"{self.call} was cut short by {type(error).__name__}"
            raise

    def _send_notices(self) -> None:
        self._notices += [self.send(b"", peer, _NOTICE_TAG) for peer in self.peers]

    def _drop_stale_notices(self) -> None:
        while self.stale_notices:
            self._notices.append(self.receive(bytearray(), self.stale_notices.pop(), _NOTICE_TAG))

    def has_notice(self) -> bool:
        """Asking lets MPI make progress, which a message of the user's may be waiting for."""
        self._drop_stale_notices()
        if self._notices and library().Request.Testall(self._notices):
            self._notices.clear()
        return bool(self.comm.Iprobe(library().ANY_SOURCE, _NOTICE_TAG))

    def _record(self, call: str, start: float, waited: float) -> None:
        name = f"mpi.{call.partition('(')[0]}"
        tracing._record("collective", name, start, perf_counter(), waited)

    def _share_records(self, own: bytes, table: memoryview) -> None:
        byte = library().BYTE
        request = self.comm.Iallgather([own, byte], [table, byte])
        if self._farewell is None:
            self.wait([request])
        else:
            self._farewell.append(request)

    def _carry(self, sends: Messages, receives: Messages) -> None:
        requests = [self.receive(data, peer, _BOX_TAG) for peer, data in receives]
        self.wait(requests + [self.send(data, peer, _BOX_TAG) for peer, data in sends])

    def _idle(self, waited: float) -> None:
        """Called now and then during a wait in shared memory, perhaps by a tower."""
        if threading.get_ident() == self.owner:
            self.has_notice()
        self._keep_watch(waited)

    def _keep_watch(self, waited: float) -> None:
        self._check_timeout(waited)
        if threading.get_ident() != self.owner:
            if self.attendant is not None:
                self.attendant.wake()
        elif self._courier is not None and self._courier.has_retired:
            self._courier.serve(True)
        elif self.attendant is not None:
            self.attendant.attend()

    def leave(self) -> list[Any]:
        """Match the next agreement of any rank that still counts on this one, without waiting."""
        self._drop_stale_notices()
        self._farewell = self._notices
        if self.comm is not None:
            self.post_exit()
        self.broken = "the program has ended"
        self.forget_thread()
        return self._farewell

    def free(self) -> None:
        self.broken = "the communicator was freed"
        if self.window is not None:
            self.window.retire()
        if self.comm is not None:
            self.has_notice()  # which takes the stale ones
            self.comm.Free()


_channels: list[Channel] = []
_creation = threading.Lock()


def _close(comm: Any, key: int, channel: Channel) -> None:
    """MPI calls this when the user frees the communicator."""
    if not channel.broken and channel in _channels:
        _channels.remove(channel)
        channel.free()


def _say_farewell() -> None:
    """Match the agreement of any rank that still counts on this one."""
    channels = [channel for channel in _channels if channel.pid == os.getpid()]
    _channels[:] = [channel for channel in _channels if channel not in channels]
    if not is_running() or _process.will_abort():
        return
    for channel in channels:
        if channel.broken:
            print(f"towercore: ending the job, because {channel.broken}", file=sys.stderr)
            _process.abort()
            return
    requests = [request for channel in channels for request in channel.leave()]
    completes(requests, None)
    free_windows()


def _after_fork() -> None:
    for channel in _channels:
        channel.forget_thread()


os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def _attribute_key() -> Any:
    mpi = library()
    atexit.register(_say_farewell)
    # MPI.Finalize deletes the attributes of COMM_SELF first, while it can still communicate.
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: _say_farewell()), True)
    return mpi.Comm.Create_keyval(delete_fn=_close)


def channel_of(comm: Any) -> Channel:
    """The one channel of a communicator, which by default is ``COMM_WORLD``."""
    refuse_in_tower("an MPI collective")
    for channel in _channels:
        if channel.handle is comm and not channel.broken:
            return channel
    return _look_up(comm)


def _look_up(given: Any) -> Channel:
    mpi = library()
    comm = mpi.COMM_WORLD if given is None else given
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
        channel.handle = given
    return channel
