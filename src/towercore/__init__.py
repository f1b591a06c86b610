"""CPU parallelism for NumPy: towers, packing, partitioning and pinned recurrent cells."""

import importlib as _importlib
import os as _os
import typing as _typing

from towercore import _process
from towercore._kernels.exchange import Exchange
from towercore._kernels.exchange import capsule as _C_API  # noqa: F401
from towercore.devices import (
    Device,
    DeviceSpec,
    OpSpecification,
    current_device,
    device,
    device_report,
    empty,
    get_num_threads,
    list_devices,
    memory_node,
    release_memory,
    set_num_threads,
    simulated_devices,
    to_device,
)
from towercore.distribute import (
    CrossTowerContext,
    DistributionContext,
    InTowerContext,
    Mirrored,
    PerDevice,
    TowerGroup,
    TowerLocalVariable,
    Variable,
    current_context,
    current_tower_context,
)
from towercore.errors import (
    ContextError,
    DeviceError,
    InvalidArgumentError,
    NonFiniteError,
    TowercoreError,
    TowerMismatchError,
    TowerTimeoutError,
)
from towercore.packing import AggregateSmallTensorsPacker, Packer, PackInformation, pack, unpack
from towercore.partitioning import PartitionedOutput, partition, unpartition
from towercore.reduction import IndexedSlices, all_reduce, reduce
from towercore.strategies import DistributionStrategy, MirroredStrategy, current_strategy
from towercore.tracing import Trace, TraceEvent, trace

__all__ = [
    "AggregateSmallTensorsPacker",
    "ContextError",
    "CrossTowerContext",
    "Device",
    "DeviceError",
    "DeviceSpec",
    "DistributionContext",
    "DistributionStrategy",
    "Exchange",
    "InTowerContext",
    "IndexedSlices",
    "InvalidArgumentError",
    "Mirrored",
    "MirroredStrategy",
    "NonFiniteError",
    "OpSpecification",
    "PackInformation",
    "Packer",
    "PartitionedOutput",
    "PerDevice",
    "ShardedArray",
    "TowerGroup",
    "TowerLocalVariable",
    "TowerMismatchError",
    "TowerTimeoutError",
    "TowercoreError",
    "Trace",
    "TraceEvent",
    "Variable",
    "all_reduce",
    "checkpoint",
    "current_context",
    "current_device",
    "current_strategy",
    "current_tower_context",
    "device",
    "device_report",
    "empty",
    "get_include",
    "get_num_threads",
    "list_devices",
    "memory_node",
    "mpi",
    "nn",
    "pack",
    "partition",
    "reduce",
    "release_memory",
    "set_num_threads",
    "simulated_devices",
    "to_device",
    "trace",
    "unpack",
    "unpartition",
]

__version__ = "0.2.0"

_process.set_up()


def get_include() -> str:
    """The folder of ``towercore.h``, for building an extension against the C API."""
    return _os.path.join(_os.path.dirname(__file__), "include")


if _typing.TYPE_CHECKING:
    from towercore import checkpoint, mpi, nn
    from towercore import numba as numba
    from towercore import torch as torch
    from towercore.grids._sharded import ShardedArray
else:
    # These would double what towercore adds to NumPy's import, so they load on first use. Type
    # checkers must not see `__getattr__`, or they would accept any misspelt name.
    def __getattr__(name):
        if name == "ShardedArray":
            return _importlib.import_module("towercore.grids._sharded").ShardedArray
        if name not in ("checkpoint", "mpi", "nn", "numba", "torch"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "checkpoint":
            # Two threads that entered `nn` by different modules could deadlock on import locks.
            _importlib.import_module("towercore.nn")
        return _importlib.import_module(f"towercore.{name}")

    def __dir__():
        return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})
