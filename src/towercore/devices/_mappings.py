"""Finds the file behind an array that is mapped into memory."""

import mmap
import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class MappedFile(NamedTuple):
    """Where an array's first item lies in a file."""

    identity: tuple[bytes, int]  # These are the file's st_dev and its inode.
    path: str | None  # It is None if the file has no name, or has been deleted.
    offset: int
    is_shared: bool  # Writes reach the file only if this is true.


def mapped_file(array: NDArray[Any]) -> MappedFile | None:
    """The array's file, or None unless it has items and lies in an `mmap` that Linux lists."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not (isinstance(owner, mmap.mmap) and array.size and os.path.exists("/proc/self/maps")):
        return None
    address = array.ctypes.data
    with open("/proc/self/maps", "rb") as lines:
        for line in lines:
            span, access, offset, device, inode, *rest = line.rstrip(b"\n").split(None, 5)
            start, stop = (int(bound, 16) for bound in span.split(b"-"))
            if start <= address < stop:
                path = os.fsdecode(b"".join(rest))  # It ends in " (deleted)" once the file is gone.
                return MappedFile(
                    (device, int(inode)),
                    path if os.path.isfile(path) else None,
                    int(offset, 16) + address - start,
                    access.endswith(b"s"),
                )
    return None
