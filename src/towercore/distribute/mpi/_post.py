"""Letters between two ranks, which need no receive to be waiting for them."""

import threading
from typing import Any

from towercore.distribute._group import Group
from towercore.distribute.mpi._library import library


class Post:
    """A rank takes in every letter whenever it waits, and keeps each until it is asked for.

    So few messages are ever unmatched. libfabric's TCP provider stops reading from a rank once 64
    of its messages are, and each group of towers could otherwise have one.
    """

    def __init__(self, comm: Any, ranks: Group) -> None:
        self._comm, self._ranks, self._lock = comm, ranks, threading.RLock()
        self._arriving: list[tuple[int, Any]] = []
        self.sending: list[Any] = []
        self.letters: dict[Any, dict[int, Any]] = {}  # by key, and then by sender

    def send(self, rank: int, key: Any, value: Any, is_awaited: bool) -> Any:
        """A letter that the receiver will not ask for stays in `sending` until it has arrived."""
        start = self._comm.isend if is_awaited else self._comm.issend
        with self._lock, self._ranks.unbroken():
            self.sending.append(request := start((key, value), rank))
        return request

    def serve(self) -> None:
        """This also lets MPI make progress, which a message of the user's may be waiting for."""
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
