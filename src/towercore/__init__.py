"""CPU parallelism for NumPy: towers, packing, partitioning and pinned recurrent cells."""

from towercore.errors import (
    ContextError,
    DeviceError,
    InvalidArgumentError,
    TowercoreError,
    TowerMismatchError,
    TowerTimeoutError,
)
from towercore.packing import AggregateSmallTensorsPacker, Packer, PackInformation, pack, unpack
from towercore.reduction import IndexedSlices, all_reduce, reduce

__all__ = [
    "AggregateSmallTensorsPacker",
    "ContextError",
    "DeviceError",
    "IndexedSlices",
    "InvalidArgumentError",
    "PackInformation",
    "Packer",
    "TowerMismatchError",
    "TowerTimeoutError",
    "TowercoreError",
    "all_reduce",
    "pack",
    "reduce",
    "unpack",
]
