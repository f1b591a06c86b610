"""The messages of planned exchanges, between towers that share no memory."""

import collections
import struct
import threading
from time import monotonic
from typing import Any

import numpy as np

from towercore.distribute._group import Group
from towercore.distribute.mpi._library import library

Address = tuple[int, int, int]
"""The number of a run, a sending tower and a receiving tower."""

_TAG = 1  # Letters have 0.
_LABEL = struct.Struct("=qii")  # an address, with which each piece starts
_PIECE_BYTES = 1 << 20  # so that one piece is copied while the next is on its way


class Freight:
    """A rank takes in every piece whenever it waits, and so a failed run leaves none unmatched.

    Any thread may `ship` and `collect`. Only `serve` calls MPI.
    """

    def __init__(self, comm: Any, ranks: Group) -> None:
        self._comm, self._ranks, self._lock = comm, ranks, threading.RLock()
        self._status, self._any_source = library().Status(), library().ANY_SOURCE
        self._unsent: collections.deque[tuple[int, int, bytes]] = collections.deque()
        self._sending: list[tuple[int, Any]] = []  # each tower's requests
        self._arriving: dict[int, collections.deque[tuple[Any, Any]]] = {}  # by rank
        self._arrived: dict[Address, collections.deque[Any]] = {}
        self.last_news = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._sending or self._arriving)

    def ship(self, address: Address, rank: int, data: memoryview) -> None:
        label = _LABEL.pack(*address)
        for at in range(0, len(data), _PIECE_BYTES):
            self._unsent.append((address[1], rank, label + data[at : at + _PIECE_BYTES]))

    def has_sent(self, tower: int) -> bool:
        with self._lock:
            if not (self._unsent or self._sending):
                return True
            return all(each[0] != tower for each in (*self._unsent, *self._sending))

    def collect(self, address: Address) -> Any:
        """The next piece, or None."""
        pieces = self._arrived.get(address)
        return pieces.popleft() if pieces else None

    def forget_before(self, run: int) -> None:
        with self._lock:
            self._arrived = {key: each for key, each in self._arrived.items() if key[0] >= run}

    def serve(self) -> None:
        comm, status = self._comm, self._status
        with self._lock, self._ranks.unbroken():
            while self._unsent:
                tower, rank, piece = self._unsent.popleft()
                self._sending.append((tower, comm.Isend(piece, rank, _TAG)))
                self.last_news = monotonic()
            while message := comm.Improbe(self._any_source, _TAG, status):
                room = np.empty(status.count, np.uint8)
                queue = self._arriving.setdefault(status.source, collections.deque())
                queue.append((message.Irecv(room), room))
            if self._arriving:
                self._deliver()
            if self._sending:
                self._sending = [each for each in self._sending if not each[1].Test()]

    def _deliver(self) -> None:
        """A rank's pieces may end in any order, but are delivered in that of their sending."""
        for rank, queue in list(self._arriving.items()):
            while queue and queue[0][0].Test():
                room = queue.popleft()[1]
                pieces = self._arrived.setdefault(_LABEL.unpack_from(room), collections.deque())
                pieces.append(room[_LABEL.size :])
                self.last_news = monotonic()
            if not queue:
                del self._arriving[rank]
