"""The base class of transports, which connect the ranks of a `Link`."""

from typing import Any, NoReturn

from towercore._kernels.arrays import digest_of
from towercore._kernels.exchange import Link
from towercore.devices._layout import usable_cores
from towercore.devices._machine import topology
from towercore.distribute._group import Group
from towercore.errors import TowerMismatchError

# The most ranks that meet in shared memory. With more, each one's box would be too small to use.
MAX_SHARING = 256

Messages = tuple[memoryview, list[int], list[int]]
"""A buffer, with the size and the offset of each peer's bytes in it."""


class Transport:
    """Connects the ranks of one group. `numbers` has each rank's number in the whole job.

    Within a host, the link needs only `idle`. Between hosts, `gather` and `swap` carry the bytes.
    Each returns a request, whose ``Test()`` says whether it has ended.
    """

    def __init__(self, rank: int, numbers: list[int]) -> None:
        self.rank, self.size = rank, len(numbers)
        self.link = Link(self, rank, numbers)
        self.group = Group((), None, None, "rank", self.link, [1] * self.size)
        self.neighbours = [rank]  # the ranks with the same host and affinity mask as this one

    def open(self) -> None:
        """Set up the connection. All ranks call this together, at the start of their first call."""
        self.share_out_cores("")

    def check_thread(self) -> None:
        """Refuse a thread that may not make calls."""

    def gather(self, board: memoryview, counts: list[int]) -> Any:
        """Begin an all-gather in `board` among the hosts' leaders, of `counts` bytes from each."""
        raise NotImplementedError

    def swap(self, among_leaders: bool, sent: Messages, received: Messages) -> Any:
        """Begin to exchange messages with the other ranks, or only among the hosts' leaders."""
        raise NotImplementedError

    def idle(self, waited: float) -> None:
        """Called now and then during a long wait, on whichever thread is waiting."""

    def refuse_exit(self, rank: int) -> NoReturn:
        raise TowerMismatchError(
            f"rank {rank} exited while rank {self.rank} was in {self.link.call}"
        )

    def share_out_cores(self, host: str) -> None:
        """Find the ranks that use the same cores as this one, and take a share of those."""
        place = digest_of(repr((host, sorted(topology().cpus))))
        self.group.agree(place)
        self.neighbours = [i for i, each in enumerate(self.link.ballots) if each.digest == place]
        self.link.max_threads = max(1, usable_cores() // len(self.neighbours))
        self.link.is_crowded = len(self.neighbours) > usable_cores()
