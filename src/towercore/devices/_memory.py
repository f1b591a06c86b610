"""Arrays on a device: allocating there, copying there, asking where they are, and the pool."""

import mmap
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from towercore import _checks
from towercore._kernels import arrays
from towercore._kernels.arrays import as_array, copy_tree
from towercore._kernels.runtime import Placement
from towercore.devices._cgroups import memory_limit_bytes
from towercore.devices._device import Device
from towercore.devices._scope import resolve
from towercore.devices._topology import installed_bytes

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_MAX_SAMPLED_PAGES = 1024
_MAX_POOL_BYTES = 2 << 30
# Faulting in a full pool again takes a small part of this time, so slower loops lose little.
_POOL_IDLE_SECONDS = 10.0


def _limit_pool(root: str = "") -> None:
    # At a cgroup's limit the process is killed, and no allocation fails first. So Linux may reclaim
    # all of the pool beyond 1/64 of that limit. Allowing it costs a system call for each result.
    limit_bytes = int(min(memory_limit_bytes(root), sys.maxsize))
    max_bytes = min(_MAX_POOL_BYTES, min(installed_bytes(), limit_bytes) // 8)
    arrays.limit_pool(max_bytes, limit_bytes // 64, _POOL_IDLE_SECONDS)


_limit_pool()


def _placement(device: str | Device | None) -> Placement | None:
    found = resolve("" if device is None else device)
    return None if found is None else found._placement


def empty(
    shape: int | Iterable[int], dtype: "DTypeLike" = float, *, device: str | Device | None = None
) -> NDArray[Any]:
    """An uninitialised C-contiguous array in a device's memory, whichever thread fills it.

    Parameters
    ----------
    shape : int or tuple of int
    dtype : dtype
        Any that holds no Python objects.
    device : str or Device, optional
        By default the current one.

    Examples
    --------
    >>> tc.empty((2, 3), np.float32, device="/cpu:0").shape
    (2, 3)
    """
    sizes: Iterable[object] = shape if np.iterable(shape) else [shape]
    dims = [_checks.integer(size, "shape") for size in sizes]
    # NumPy gives a dtype such as "U" its size, and turns one such as "(2,)f4" into more axes.
    element = np.empty(0, _checks.dtype(dtype, "dtype"))
    return arrays.empty([*dims, *element.shape[1:]], element.dtype, _placement(device))


def to_device(tree: Any, device: str | Device) -> Any:
    """A copy of a tree of arrays, with each array C-contiguous and in a device's memory.

    A tree is an array, or nested containers of arrays and None.

    Examples
    --------
    >>> tc.to_device({"w": np.arange(3), "b": None}, "/cpu:0")
    {'w': array([0, 1, 2]), 'b': None}
    """
    return copy_tree(tree, [_placement(device)])[0]


def memory_node(array: Any) -> int | None:
    """The NUMA node that holds most of an array's pages, according to Linux.

    It is None if the array is empty or has never been written, or if the system will not say, as
    in a container that refuses ``move_pages``. A large array is sampled at even steps.

    Examples
    --------
    >>> tc.memory_node(np.empty(0)) is None
    True
    """
    array = as_array(array, "array")
    if not array.nbytes:
        return None
    low, high = byte_bounds(array)
    first, last = low // mmap.PAGESIZE, (high - 1) // mmap.PAGESIZE
    step = (last - first) // _MAX_SAMPLED_PAGES + 1
    pages = np.arange(first, last + 1, step, dtype=np.uintp) * np.uintp(mmap.PAGESIZE)
    nodes = np.empty(len(pages), np.intc)
    if arrays.page_nodes(pages, nodes) or not (nodes >= 0).any():
        return None
    return int(np.bincount(nodes[nodes >= 0]).argmax())


def release_memory() -> int:
    """Give the system back the memory that towercore keeps for later results.

    Arrays that are alive are not affected. Any thread may call this at any time.

    Returns
    -------
    int
        The bytes freed.

    Notes
    -----
    A result of 128 KiB or more goes to a pool when its last reference dies. Its pages then serve
    results of any size on the same node, so a steady loop pays no page faults, even if its batches
    change in size. Smaller arrays that are bound to a node share slabs of 1 MiB, and a slab goes to
    the pool with its last array.

    - The pool keeps at most 2 GiB, or an eighth of the machine's or cgroup's memory if that is
      less.
    - Pages that have been unused for 10 seconds are unmapped. A thread does that once the pool
      holds over 16 MiB, and ends when it is empty. A smaller pool waits until a result is freed.
    - Pages that are too scattered to serve a request are unmapped once the pool and the live
      results together pass twice the peak of the live results.
    - Under ``ulimit -v`` or ``ulimit -d`` the pool keeps nothing, since other allocators could not
      ask for its pages.
    - If a cgroup limits memory at import, all that the pool keeps beyond 1/64 of the limit is
      marked ``MADV_FREE``. It still counts as resident, but Linux reclaims it before it kills a
      process.

    Examples
    --------
    >>> result = tc.empty(1 << 20, np.uint8)
    >>> del result
    >>> tc.release_memory() >= 1 << 20
    True
    >>> tc.release_memory()
    0
    """
    return arrays.release_pool()
