"""Channels. A channel is towercore's private copy of a communicator, and its shared memory."""

import atexit
import collections
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

from towercore import _process
from towercore._kernels.exchange import Freight
from towercore.devices._worker import POLL_SECONDS
from towercore.distribute._context import refuse_in_tower
from towercore.distribute._transport import Messages, Transport
from towercore.distribute.mpi._library import is_running, library, pause_after, wait_until
from towercore.distribute.mpi._post import Post
from towercore.distribute.mpi._window import Window, free_windows, share_memory
from towercore.errors import ContextError, InvalidArgumentError

_FIRST_CHECK_SECONDS, _MAX_CHECK_SECONDS = 0.5, 5.0  # between checks for a rank that has exited
_PIECE_BYTES = 512 << 10  # of a broadcast


class _DeferredRequest:
    """An MPI operation of a tower that may not call MPI. The strategy's caller runs it instead."""

    def __init__(self, start: Callable[[], Any]) -> None:
        self.start, self.request, self.is_done = start, None, False

    def Test(self) -> bool:
        return self.is_done


class _Broadcasts:
    """A broadcast in pieces, so that a host passes on one piece while the next is reaching it."""

    def __init__(self, comm: Any, data: memoryview, root: int) -> None:
        starts = range(0, len(data), _PIECE_BYTES)
        self._requests = [comm.Ibcast(data[at : at + _PIECE_BYTES], root) for at in starts]

    def Test(self) -> bool:
        return bool(library().Request.Testall(self._requests))


class Channel(Transport):
    """The transport of a whole communicator. Between hosts, MPI's own collectives carry its bytes.

    Towers call MPI themselves only if it allows calls from several threads at once.
    """

    post: Post
    freight: Freight

    def __init__(self, parent: Any) -> None:
        super().__init__(parent.Get_rank(), list(range(parent.Get_size())))
        self.comm: Any = None
        self.window: Window | None = None
        self.pid = os.getpid()
        self.handle: Any = parent  # what the user last passed as `comm`, to find it again quickly
        self._parent, self._mpi = parent, library()
        self._leaders: Any = None  # the communicator of the first rank of each host
        self.is_threaded = self._mpi.Query_thread() == self._mpi.THREAD_MULTIPLE
        self._deferred: collections.deque[_DeferredRequest] = collections.deque()
        self._next_check, self._last_progress = _FIRST_CHECK_SECONDS, 0.0

    def check_thread(self) -> None:
        refuse_in_tower("an MPI collective")
        mpi = self._mpi
        if os.getpid() != self.pid or mpi.Is_finalized():
            raise ContextError("MPI cannot be used in a forked process, or after MPI.Finalize")
        if mpi.Query_thread() < mpi.THREAD_SERIALIZED and not mpi.Is_thread_main():
            raise ContextError(
                "MPI was started with a thread level that allows only its own thread"
            )

    def open(self) -> None:
        # The request is kept, since MPI may still use it if the wait is cut short.
        comm, self._request = self._parent.Idup()
        wait_until(self._request.Test, self._watch_for_exits)
        self.post, self.freight = Post(comm, self.group), Freight(self._mpi, comm, self.link)
        self.comm = self._leaders = comm
        if self.size > 1:
            self.window, self._leaders = share_memory(self, comm)
        self.share_out_cores(self._mpi.Get_processor_name())

    def _watch_for_exits(self, waited: float) -> None:
        """Raise if a rank exited before its first call, which only MPI's name service can tell."""
        self.link.keep_watch(waited)
        if waited < self._next_check:
            return
        self._next_check = waited + min(waited, _MAX_CHECK_SECONDS)
        own, world = self._parent.Get_group(), self._mpi.COMM_WORLD.Get_group()
        world_ranks = own.Translate_ranks(None, world)
        own.free()
        world.free()
        if (exited := _process.first_exited(self._mpi, world_ranks)) is not None:
            self.link.stop(f"rank {world_ranks.index(exited)} exited")
            self.refuse_exit(world_ranks.index(exited))

    def _may_call(self) -> bool:
        link = self.link
        return self.is_threaded or link.attendant is None or link.owner == threading.get_ident()

    def start(self, function: Callable[..., Any], *args: Any) -> Any:
        """Start an MPI operation, and return its request. It is deferred if this thread may not."""
        if self._may_call():
            return function(*args)
        self._deferred.append(deferred := _DeferredRequest(functools.partial(function, *args)))
        self.link.attendant.wake()
        return deferred

    def gather(self, board: memoryview, counts: list[int]) -> Any:
        leaders, in_place, most = self._leaders, self._mpi.IN_PLACE, max(counts)
        if most == min(counts):
            return self.start(leaders.Iallgather, in_place, board)
        if most == len(board):
            return self.start(_Broadcasts, leaders, board, counts.index(most))
        offsets = [0, *itertools.accumulate(counts[:-1])]
        return self.start(leaders.Iallgatherv, in_place, [board, counts, offsets, self._mpi.BYTE])

    def swap(self, among_leaders: bool, sent: Messages, received: Messages) -> Any:
        comm, byte = self._leaders if among_leaders else self.comm, self._mpi.BYTE
        return self.start(comm.Ialltoallv, [*sent, byte], [*received, byte])

    def idle(self, waited: float) -> None:
        if self.comm is not None and self.link.attendant is None:
            self.serve()

    def serve(self) -> float:
        """Advance all messages while a rank waits. Returns the seconds until it is due again."""
        self.post.serve()
        self.freight.serve()
        if not self._deferred:
            return POLL_SECONDS
        with self.group.unbroken():
            for deferred in list(self._deferred):
                if deferred.request is None:
                    deferred.request, self._last_progress = deferred.start(), monotonic()
                if deferred.request.Test():
                    self._deferred.remove(deferred)
                    deferred.is_done, self._last_progress = True, monotonic()
        return pause_after(monotonic() - self._last_progress)

    def begin_run(self, serial: int) -> None:
        """Drop what earlier runs left behind, since all ranks have ended them."""
        for key in [key for key in self.post.letters if key[0][0] < serial]:
            del self.post.letters[key]
        self.freight.forget_before(serial)
        if self.window is not None:
            self.window.free_all_areas()

    def free(self) -> None:
        """Release the communicators and retire the window, without waiting for other ranks."""
        self.link.stop("the communicator was freed")
        if self.window is not None:
            self.window.retire()
        if self.comm is not None:
            self.post.serve()
            self.freight.serve()
            if self._leaders and self._leaders is not self.comm:
                self._leaders.Free()
            # It is kept while a message is on its way, which a later one might otherwise receive.
            if not (self.post.sending or self.freight.is_busy):
                self.comm.Free()


_channels: list[Channel] = []
_creation = threading.Lock()


def _close(comm: Any, key: int, channel: Channel) -> None:
    """MPI calls this when the user frees the communicator."""
    if not channel.link.broken and channel in _channels:
        _channels.remove(channel)
        channel.free()


def _leave_all() -> None:
    """At the end of the program, tell any rank that waits for this one that it has exited."""
    channels = [channel for channel in _channels if channel.pid == os.getpid()]
    _channels[:] = [channel for channel in _channels if channel not in channels]
    if not is_running() or _process.will_abort():
        return
    for channel in channels:
        if channel.link.broken:
            print(f"towercore: ending the job, because {channel.link.broken}", file=sys.stderr)
            _process.abort()
            return
    opened = [channel for channel in channels if channel.comm is not None]

    def have_left() -> bool:
        """Another rank may be waiting in any channel, so all are polled in turn."""
        for channel in opened:
            channel.serve()
        return False not in [channel.link.leave("the program has ended") for channel in opened]

    wait_until(have_left)
    for channel in channels:
        channel.link.stop("the program has ended")
        channel.link.forget_thread()
    free_windows()


def _after_fork() -> None:
    for channel in _channels:
        channel.link.forget_thread()


os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def _attribute_key() -> Any:
    """The key under which a communicator holds its channel. This also registers `_leave_all`."""
    mpi = library()
    atexit.register(_leave_all)
    # MPI.Finalize deletes the attributes of COMM_SELF first, while it can still communicate.
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: _leave_all()), True)
    return mpi.Comm.Create_keyval(delete_fn=_close)


def channel_of(comm: Any) -> Channel:
    """The one channel of a communicator, which by default is ``COMM_WORLD``."""
    refuse_in_tower("an MPI collective")
    for channel in _channels:
        if channel.handle is comm and not channel.link.broken:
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
