"""Letters, which are pickled messages between two ranks that need no posted receive."""

import threading
from typing import Any

from towercore.distribute._group import Group
from towercore.distribute.mpi._library import library


class Post:
    """Receives every letter whenever the rank waits, and keeps each until it is asked for.

    This leaves few messages unmatched. libfabric's TCP provider stops reading from a rank once 64
    of its messages are unmatched, and each group of towers could otherwise leave one.
    """

    def __init__(self, comm: Any, ranks: Group) -> None:
        self._comm, self._ranks, self._lock = comm, ranks, threading.RLock()
        self._arriving: list[tuple[int, Any]] = []
        self.sending: list[Any] = []
        self.letters: dict[Any, dict[int, Any]] = {}  # by key, and then by sender

    def send(self, rank: int, key: Any, value: Any, is_awaited: bool) -> Any:
        """Start to send a letter, and return its request.

        Unless the receiver is sure to ask for it (`is_awaited`), the send is synchronous, so that
        it stays in `sending` until it has been received.
        """
        start = self._comm.isend if is_awaited else self._comm.issend
        with self._lock, self._ranks.unbroken():
            self.sending.append(request := start((key, value), rank))
        return request

    def serve(self) -> None:
        """Receive what has come. This also lets MPI make progress on the user's own messages."""
        if not (self._comm.Iprobe(tag=0) or self._arriving or self.sending):
            return
        status = library().Status()
        with self._lock, self._ranks.unbroken():
            while message := self._comm.improbe(tag=0, status=status):
                self._arriving.append((status.source, message.irecv()))
            for rank, request in self._arriving:
                has_arrived, letter = request.test()
                if has_arrived:
                    self.letters.setdefault(letter[0], {})[rank] = letter[1]
            self._arriving = [each for each in self._arriving if each[1]]
            self.sending = [request for request in self.sending if not request.Test()]
