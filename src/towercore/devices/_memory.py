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
from towercore.devices._topology import memory_bytes

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_MAX_SAMPLED_PAGES = 1024
_MAX_POOL_BYTES = 2 << 30
# Faulting in a full pool again takes a small part of this time, so slower loops lose little.
_POOL_IDLE_SECONDS = 10.0


def _limit_pool(root: str = "") -> None:
    # A cgroup kills at its limit, and no allocation fails first. So all but a sliver of the pool is
    # left for the kernel to reclaim, which costs a system call each time that a result dies.
    firm_bytes = min(memory_limit_bytes(root), sys.maxsize) // 64
    max_bytes = min(_MAX_POOL_BYTES, memory_bytes(root) // 8)
    arrays.limit_pool(max_bytes, int(firm_bytes), _POOL_IDLE_SECONDS)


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
    # This settles the size of "U", and unfolds "(2,)f4".
    element = np.empty(0, _checks.dtype(dtype, "dtype"))
    return arrays.empty([*dims, *element.shape[1:]], element.dtype, _placement(device))


def to_device(tree: Any, device: str | Device) -> Any:
    """A copy of a tree of arrays, C-contiguous and in a device's memory.

    Examples
    --------
    >>> tc.to_device({"w": np.arange(3), "b": None}, "/cpu:0")
    {'w': array([0, 1, 2]), 'b': None}
    """
    return copy_tree(tree, [_placement(device)])[0]


def memory_node(array: Any) -> int | None:
    """The NUMA node that holds most of an array's pages, according to the kernel.

    None if it is empty, has never been written, or the system will not say. A large array is
    sampled at even steps.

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
