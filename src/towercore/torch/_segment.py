"""A transport between processes of one host, through memory that has no name and needs no MPI.

Rank 0 makes a memory file for its owner alone, and the others open it through that rank's
descriptor. So it ends with the last of them, however they end. Each rank holds a lock on one byte
of it, which the system releases when that process dies.
"""

import contextlib
import fcntl
import mmap
import os
from typing import Any

import numpy as np
import torch

from towercore._kernels.exchange import BUFFER_BYTES, area_bytes, clear_area
from towercore.distribute._transport import MAX_SHARING, Transport
from towercore.errors import TowerMismatchError

# Each rank's area starts a page.
_STRIDE_BYTES = -(-area_bytes(BUFFER_BYTES) // mmap.PAGESIZE) * mmap.PAGESIZE
_CHECK_SECONDS = 0.05  # between two checks for ranks that have gone


class Segment(Transport):
    """One rank's view of a process group's shared memory."""

    def __init__(self, rank: int, size: int, descriptor: int) -> None:
        super().__init__(rank, list(range(size)))
        self._last_check = 0.0
        self._gone: int | None = None
        self._memory = mmap.mmap(descriptor, size * _STRIDE_BYTES)
        start = np.frombuffer(self._memory, np.uint8).ctypes.data
        addresses = [start + member * _STRIDE_BYTES for member in range(size)]
        if not clear_area(addresses[rank], BUFFER_BYTES):
            raise MemoryError
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        self.link.attach([0] * size, addresses, BUFFER_BYTES, 0)
        self._descriptor: int | None = descriptor

    def idle(self, waited: float) -> None:
        # A rank may have left just after doing its part, so this raises only after one more poll.
        if self._gone is not None:
            raise TowerMismatchError(
                f"rank {self._gone} died or left the group, while rank {self.rank} waited for it "
                f"in {self.link.call}"
            )
        if waited < self._last_check or waited > self._last_check + _CHECK_SECONDS:
            self._last_check = waited
            self._gone = next(filter(self._has_gone, range(self.size)), None)

    def _has_gone(self, rank: int) -> bool:
        if rank == self.rank or self._descriptor is None:
            return False
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def leave(self, reason: str) -> None:
        """Stop for good. A rank that waits for this one, now or later, raises."""
        self.link.stop(reason)
        with self.link.lock:
            if self._descriptor is not None:
                os.close(self._descriptor)  # which releases the lock
                self._descriptor = None


def _in_place(collective: Any, array: Any, *args: Any) -> None:
    """Run a collective of Gloo's on an array, unseen by any mode that the group is made under."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        collective(torch.from_numpy(array), *args).wait()


def connect(gloo: Any, rank: int, size: int) -> Segment | None:
    """Give all ranks a segment. If any is on another host or cannot have one, all get None."""
    is_wanted = os.environ.get("TOWERCORE_SHARED_MEMORY") != "0" and size <= MAX_SHARING
    descriptor, segment = -1, None
    # Rank 0's process id and descriptor, a random token, and the number of ranks that failed.
    offer = np.array([0, 0, int.from_bytes(os.urandom(7)), 0])
    if rank == 0 and is_wanted and hasattr(os, "memfd_create"):
        with contextlib.suppress(OSError):
            descriptor = os.memfd_create(f"towercore-{int(offer[2])}")
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, size * _STRIDE_BYTES)
            offer[0], offer[1] = os.getpid(), descriptor
    try:
        _in_place(gloo.broadcast, offer, 0)
        pid, number, token, _ = offer.tolist()
        path = f"/proc/{pid}/fd/{number}"
        with contextlib.suppress(OSError, MemoryError):
            if rank and is_wanted and os.readlink(path).startswith(f"/memfd:towercore-{token} "):
                descriptor = os.open(path, os.O_RDWR)
            if pid and descriptor >= 0:
                segment = Segment(rank, size, descriptor)
        offer[-1] = segment is None
        _in_place(gloo.allreduce, offer[-1:])
        if not offer[-1]:
            descriptor = -1
            return segment
        return None
    finally:
        if descriptor >= 0:
            os.close(descriptor)
