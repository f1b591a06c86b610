"""This process's current topology, which follows its affinity mask."""

import math
import threading

from towercore._kernels import runtime
from towercore.devices._topology import Topology, process_cpus, read_topology


def _read() -> Topology:
    found = read_topology(process_cpus())
    runtime.set_quota(math.ceil(found.quota or 0))
    return found


def topology() -> Topology:
    """The cores and nodes that this process may use now.

    It is the same object until the main thread's affinity mask changes outside a device scope.
    Launchers, MPI libraries and process pools all change that mask after imports have run.
    """
    global _topology, _mask
    mask = runtime.unpinned_mask()
    if mask != _mask and mask and threading.current_thread() is threading.main_thread():
        if process_cpus() != set(_topology.cpus):
            _topology = _read()
        _mask = mask
    return _topology


_mask: bytes | None = None
_topology = _read()
