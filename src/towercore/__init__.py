"""CPU parallelism for NumPy: towers, packing, partitioning and pinned recurrent cells."""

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
    set_num_threads,
    simulated_devices,
    to_device,
)
from towercore.errors import (
    ContextError,
    DeviceError,
    InvalidArgumentError,
    TowercoreError,
    TowerMismatchError,
    TowerTimeoutError,
)
from towercore.packing import AggregateSmallTensorsPacker, Packer, PackInformation, pack, unpack
from towercore.partitioning import PartitionedOutput, partition, unpartition
from towercore.reduction import IndexedSlices, all_reduce, reduce
from towercore.tracing import Trace, TraceEvent, trace

__all__ = [
    "AggregateSmallTensorsPacker",
    "ContextError",
    "Device",
    "DeviceError",
    "DeviceSpec",
    "IndexedSlices",
    "InvalidArgumentError",
    "OpSpecification",
    "PackInformation",
    "Packer",
    "PartitionedOutput",
    "TowerMismatchError",
    "TowerTimeoutError",
    "TowercoreError",
    "Trace",
    "TraceEvent",
    "all_reduce",
    "current_device",
    "device",
    "device_report",
    "empty",
    "get_num_threads",
    "list_devices",
    "memory_node",
    "pack",
    "partition",
    "reduce",
    "set_num_threads",
    "simulated_devices",
    "to_device",
    "trace",
    "unpack",
    "unpartition",
]
