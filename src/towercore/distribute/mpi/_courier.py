"""What passes between the ranks during one `for_each_tower`, besides its collectives.

That is the bytes of planned exchanges, the collectives of the groups that towers make with `split`,
the notice of a failure, and the towers' positions, by which a deadlock is found. MPICH has only
2,046 communicators, so a group gets none. It meets in shared memory within a host, and otherwise by
letters (`_post.py`).
"""

import itertools
import weakref
from time import monotonic
from typing import Any, NoReturn

from towercore._kernels.exchange import Link, Roster, Run
from towercore.distribute._transport import Messages, Transport
from towercore.distribute.mpi._channel import Channel
from towercore.distribute.mpi._library import wait_until
from towercore.distribute.mpi._window import GROUP_BUFFER_BYTES, MAX_GROUP_RANKS
from towercore.errors import TowerTimeoutError
from towercore.protocol.deadlock import Members, Position


class _LetterSwap:
    """The request of one swap by letters. `sent` and `awaited` have buffers, by rank in the job."""

    def __init__(
        self, channel: Channel, key: Any, sent: dict[int, Any], awaited: dict[int, Any]
    ) -> None:
        self._post, self._key = channel.post, key
        if channel.rank in sent:
            awaited.pop(channel.rank)[:] = sent.pop(channel.rank)
        self._awaited = {rank: room for rank, room in awaited.items() if len(room)}
        self._requests = [self._post.send(r, key, bytes(x), True) for r, x in sent.items() if x]

    def Test(self) -> bool:
        self._post.serve()
        if len(self._post.letters.get(self._key, ())) < len(self._awaited) or any(self._requests):
            return False
        for rank, data in self._post.letters.pop(self._key, {}).items():
            self._awaited[rank][:] = data
        return True


class _GroupTransport(Transport):
    """The transport of one group. Unless it has shared memory, each rank counts as a host."""

    def __init__(self, channel: Channel, key: Any, numbers: list[int]) -> None:
        super().__init__(numbers.index(channel.rank), numbers)
        self._channel, self._keys = channel, zip(itertools.repeat(key), itertools.count())
        self.link.attendant, self.link.is_crowded = channel.link.attendant, channel.link.is_crowded
        self.link.max_threads = channel.link.max_threads  # This marks the link as already open.

    def gather(self, board: memoryview, counts: list[int]) -> Any:
        offsets = [0, *itertools.accumulate(counts[:-1])]
        own = board, [counts[self.rank]] * self.size, [offsets[self.rank]] * self.size
        return self.swap(True, own, (board, counts, offsets))

    def swap(self, among_leaders: bool, sent: Messages, received: Messages) -> Any:
        sides = [
            {r: data[at : at + n] for r, n, at in zip(self.link.numbers, *places, strict=True)}
            for data, *places in (sent, received)
        ]
        return self._channel.start(_LetterSwap, self._channel, next(self._keys), *sides)

    def refuse_exit(self, rank: int) -> NoReturn:
        self.link.attendant.desert()
        raise AssertionError("the run has failed")


class Courier:
    """Carries one run's traffic between ranks. A run is one call of `for_each_tower`.

    It is made just after an agreement, whose number tells this run's letters from those of others.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel, self._serial = channel, channel.link.num_agreements
        self._links: list[Link] = []
        self.freight, self.is_threaded = channel.freight, channel.is_threaded
        if channel.link.attendant is None:  # This run is not inside another's merge function.
            channel.begin_run(self._serial)

    def _send_to_all(self, subject: str, value: Any) -> None:
        for rank in range(self._channel.size):
            if rank != self._channel.rank:
                self._channel.post.send(rank, ((self._serial, subject), 0), value, False)

    def _letters(self, subject: str) -> list[Any]:
        return list(self._channel.post.letters.get(((self._serial, subject), 0), {}).values())

    def send_notices(self) -> None:
        """Tell the other ranks at once that this one has failed, so their towers can stop work."""
        self._send_to_all("notice", True)

    def tell(self, positions: dict[int, Position]) -> None:
        """Send the other ranks where this rank's towers are waiting."""
        self._send_to_all("positions", positions)

    def positions(self) -> dict[int, Position]:
        """Where the other ranks' towers were waiting, when those last told this one."""
        return {tower: at for own in self._letters("positions") for tower, at in own.items()}

    def offer(self) -> int | None:
        """Reserve an area of shared memory for a new group. Returns its number, or None."""
        window = self._channel.window
        return window.take_area() if window else None

    def take_back(self, area: int | None) -> None:
        """Release an area from `offer` that no group has used."""
        if area is not None and self._channel.window:
            self._channel.window.free_areas.append(area)

    def connect(self, members: Members, areas: dict[int, int | None]) -> Link:
        """The link of a new group. `areas` has what each of its ranks has offered."""
        channel, window = self._channel, self._channel.window
        link = _GroupTransport(channel, (self._serial, members), list(areas)).link
        addresses = [window.group_area(*offer) if window else 0 for offer in areas.items()]
        if all(addresses) and len(areas) <= MAX_GROUP_RANKS:
            link.attach([0] * len(areas), addresses, GROUP_BUFFER_BYTES, 0)
        self._links.append(link)
        return link

    def offer_ring(self, rank: int, holder: object) -> int | None:
        """Reserve a ring for messages to a rank of this host, until `holder` has been collected."""
        window = self._channel.window
        ring = window.take_ring() if window and rank in window.addresses else None
        if window and ring is not None:
            weakref.finalize(holder, window.free_rings.append, ring)
        return ring

    def rings(self, rank: int, ours: int | None, theirs: int | None) -> tuple[int, int]:
        """The addresses of the rings to a rank and from it, or zeros unless both have offered."""
        window = self._channel.window
        if window is None or ours is None or theirs is None:
            return 0, 0
        return window.addresses[self._channel.rank] + ours, window.addresses[rank] + theirs

    def bell_of(self, group: Roster, tower: int) -> int:
        """The address of a tower's bell, or 0 if its rank shares no memory with this one."""
        window, rank = self._channel.window, group.rank_of(tower)
        return window.bell(rank, tower) if window and rank in window.addresses else 0

    def serve(self, run: Run, is_over: bool) -> float:
        """Advance the run's messages, and return the seconds until the next call is due."""
        pause = self._channel.serve()
        if self._channel.post.letters and self._letters("notice"):
            run.status.has_failed = True
        if self._links and not self._leave(is_over):
            return min(pause, 1e-3) if is_over else pause
        return pause

    def _leave(self, is_over: bool) -> bool:
        """Once the towers here have ended, leave their groups. True if all ranks have left them."""
        with self._channel.group.unbroken():
            for link in self._links:
                if not link.delegate and (is_over or link.broken):
                    link.leave("for_each_tower has ended")
        return all(link.has_ended and not link.delegate for link in self._links)

    def close(self) -> None:
        """Wait until every group has ended, so that the next run can use the same memory."""
        whole, start = self._channel.link, monotonic()

        def has_ended() -> bool:
            if whole.timeout is not None and monotonic() - start > whole.timeout:
                whole.stop(cause := "the other ranks did not leave their groups in time")
                raise TowerTimeoutError(f"the timeout of {whole.timeout:g} s expired: {cause}")
            self._channel.serve()
            return self._leave(True)

        try:
            wait_until(lambda: bool(whole.broken) or has_ended())
        finally:
            for link in self._links:
                link.stop("for_each_tower has ended")
                if not link.delegate:
                    link.attendant = None
