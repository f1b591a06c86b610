"""The memory that the ranks of one host share, in an MPI window.

Making or freeing a window blocks with no timeout. So each follows an agreement, which shows that
all of its ranks are here.
"""

import collections
import contextlib
import mmap
import os
from typing import Any

from towercore._kernels.exchange import (
    BELL_BYTES,
    BUFFER_BYTES,
    RING_BYTES,
    area_bytes,
    board_bytes,
    clear_area,
    clear_bells,
    clear_ring,
)
from towercore.distribute._group import Group
from towercore.distribute._transport import MAX_SHARING, Transport
from towercore.distribute.mpi._library import library, wait_until

# A rank's memory has these parts, in order:
# - small areas for the groups that towers make, whose pages are untouched until they are used
# - the bells on which its towers sleep during planned exchanges (drivers/pipes.h)
# - its area for the whole communicator (drivers/link.h)
# - the host's board, if it is the leader
# - as many rings for planned exchanges as there is room for
NUM_GROUP_AREAS, GROUP_BUFFER_BYTES, MAX_GROUP_RANKS = 8, 16 << 10, 64
MAX_RINGS, _NUM_BELLS = 32, 64
_BELLS = NUM_GROUP_AREAS * area_bytes(GROUP_BUFFER_BYTES)
_OWN_AREA = _BELLS + _NUM_BELLS * BELL_BYTES
_BOARD = _OWN_AREA + area_bytes(BUFFER_BYTES)
BYTES_PER_RANK = _BOARD + mmap.PAGESIZE  # The extra page is for alignment.
MAX_WINDOWS = 3  # of one process, however many communicators it has
_FOLDER = "/dev/shm"


class Window:
    """One host's shared memory. `node` is the communicator of its ranks, and `handle` the window.

    `key` is the same on all of them, so that they free their windows in the same order.
    """

    def __init__(self, node: Any, members: list[int], handle: Any, key: tuple[int, bytes]) -> None:
        self.node, self.handle, self.key = node, handle, key
        self.retirement: Any = None  # the barrier that ends once all its ranks have retired it
        starts = [handle.Shared_query(member)[0].address for member in range(len(members))]
        pages = [-(-start // mmap.PAGESIZE) * mmap.PAGESIZE for start in starts]
        self.addresses: dict[int, int] = dict(zip(members, pages, strict=True))  # by rank
        self._rank = members[node.Get_rank()]
        self.free_rings: list[int] = []  # their offsets in this rank's memory
        self.free_all_areas()

    def free_all_areas(self) -> None:
        self.free_areas = list(range(NUM_GROUP_AREAS))

    def take_area(self) -> int | None:
        """Reserve and clear one of this rank's areas for a group. Returns its number, or None."""
        with contextlib.suppress(IndexError):
            area = self.free_areas.pop()
            if clear_area(self.group_area(self._rank, area), GROUP_BUFFER_BYTES):
                return area
        return None

    def group_area(self, rank: int, area: int | None) -> int:
        """The address of a rank's area, or 0 if it has none or is on another host."""
        if area is None or rank not in self.addresses:
            return 0
        return self.addresses[rank] + area * area_bytes(GROUP_BUFFER_BYTES)

    def take_ring(self) -> int | None:
        """Reserve and clear one of this rank's rings. Returns its offset, or None."""
        with contextlib.suppress(IndexError):
            ring = self.free_rings.pop()
            if clear_ring(self.addresses[self._rank] + ring):
                return ring
        return None

    def bell(self, rank: int, tower: int) -> int:
        """The address of a tower's bell. Towers that share one only wake each other needlessly."""
        return self.addresses[rank] + _BELLS + tower % _NUM_BELLS * BELL_BYTES

    def retire(self) -> None:
        """Say that this rank will not use it again. This does not wait."""
        if self.retirement is None:
            self.retirement = self.node.Ibarrier()

    def free(self) -> None:
        wait_until(self.retirement.Test)
        _windows.remove(self)
        self.handle.Free()
        self.node.Free()


_windows: list[Window] = []
os.register_at_fork(after_in_child=_windows.clear)


def _spare_bytes(num_ranks: int, further_bytes: int) -> float:
    """The shared memory that each rank could have beyond its need. If negative, it gets none."""
    if os.environ.get("TOWERCORE_SHARED_MEMORY") == "0":
        return -1
    if not 1 < num_ranks <= MAX_SHARING or len(_windows) >= MAX_WINDOWS:
        return -1
    if not os.path.isdir(_FOLDER):
        return MAX_RINGS * RING_BYTES
    space = os.statvfs(_FOLDER)  # If this is full, MPI may end the job without an error.
    spare = space.f_bavail * space.f_frsize - further_bytes - (1 << 20)
    return spare / num_ranks - BYTES_PER_RANK


def _free_retired(ranks: Group) -> tuple[int, list[bytes]]:
    """Free the windows that all their ranks have retired.

    Returns what the next window's key is made of: a serial number, and each rank's random token.
    """
    retired = [window for window in _windows if window.retirement is not None]
    serial = max((window.key[0] for window in _windows), default=0)
    offers = ranks.all_values([(serial, os.urandom(8), [each.key for each in retired])])
    counts = collections.Counter(key for *_, keys in offers for key in keys)
    for window in sorted(retired, key=lambda window: window.key):
        if counts[window.key] == window.node.Get_size():
            window.free()
    return 1 + max(offer[0] for offer in offers), [offer[1] for offer in offers]


def _hosts(ranks: Group, leader: int) -> list[int]:
    """The number of each rank's host, given the first rank that shares memory with this one."""
    ranks.agree(0, leader)
    numbers: dict[float, int] = {}
    return [numbers.setdefault(first, len(numbers)) for first in ranks.amounts]


def share_memory(transport: Transport, comm: Any) -> tuple[Window | None, Any]:
    """Attach a transport to shared memory on each host that has room for it.

    A rank without shared memory counts as a host of its own. Returns the window, if there is one,
    and the communicator of the hosts' leaders.
    """
    mpi, ranks, rank = library(), transport.group, transport.rank
    serial, tokens = _free_retired(ranks)
    node = comm.Split_type(mpi.COMM_TYPE_SHARED, rank)
    groups = node.Get_group(), comm.Get_group()
    members: list[int] = groups[0].Translate_ranks(None, groups[1])
    for group in groups:
        group.Free()
    ranks.agree(0, _spare_bytes(len(members), board_bytes(_hosts(ranks, members[0]))))
    spares, window, is_ready = ranks.amounts, None, True
    spare_bytes = min(spares[member] for member in members)
    is_shared = spare_bytes >= 0
    leader = members[0] if is_shared else rank
    hosts = _hosts(ranks, leader)
    if is_shared:
        further_bytes = board_bytes(hosts) * (rank == leader)
        ring_bytes = min(MAX_RINGS, int(spare_bytes / 2 // RING_BYTES)) * RING_BYTES
        try:
            own_bytes = BYTES_PER_RANK + further_bytes + ring_bytes
            handle = mpi.Win.Allocate_shared(own_bytes, 1, comm=node)
            window = Window(node, members, handle, (serial, tokens[leader]))
            rings = _BOARD + further_bytes
            window.free_rings += range(rings, rings + ring_bytes, RING_BYTES)
            is_ready = clear_area(window.addresses[rank] + _OWN_AREA, BUFFER_BYTES, further_bytes)
            is_ready &= clear_bells(window.bell(rank, 0), _NUM_BELLS)
        except mpi.Exception:
            is_ready = False
    else:
        node.Free()
    ranks.agree(0, is_ready)
    outcomes = ranks.amounts
    if window is not None and all(outcomes[member] for member in members):
        _windows.append(window)  # Otherwise some rank may lack it, and then it cannot be freed.
    if all(outcomes):
        areas = [start + _OWN_AREA for start in window.addresses.values()] if window else None
        board = window.addresses[leader] + _BOARD if window else 0
        transport.link.attach(hosts, areas, BUFFER_BYTES, board)
    if 1 < transport.link.num_hosts < transport.size:
        comm = comm.Split(0 if rank == leader else mpi.UNDEFINED, rank)
    return window if window in _windows else None, comm


def free_windows() -> None:
    """Free all windows at the end of the program. This waits for the other ranks to end too."""
    for window in _windows:
        window.retire()
    for window in sorted(_windows, key=lambda window: window.key):
        window.free()
