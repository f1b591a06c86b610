"""CPU parallelism for NumPy: towers, packing, partitioning and pinned recurrent cells.

The rules below hold for all calls.

Arrays
------
An array is a NumPy array with any strides; anything on the CPU that has DLPack, the buffer protocol
or ``__array__``; or a Python number. It is read where it lies. Results are NumPy arrays, or
quantities for quantities.

Any dtype of fixed size can be copied, packed, cut and joined, and numbers and bools can be reduced.
bfloat16 and float8 need the ``ml_dtypes`` package, and float8 cannot be reduced. Object dtypes and
``StringDType`` are refused.

A PyTorch tensor that requires a gradient is refused; pass ``tensor.detach()``. Writing to a tensor
raises its version, so a backward pass that needs the old values raises. As with PyTorch's own
operations, no other thread may call ``resize_`` on it during a call.

Trees
-----
A tree is a leaf, or a tuple, list, mapping, named tuple or dataclass of trees. A leaf is an array,
``None`` or an `IndexedSlices`. A list of numbers is thus a tree with a leaf for each, though an
argument that must be a single array takes it as one.

Mappings match by key, and their leaves are taken in the order of their sorted keys. An
``OrderedDict`` or a ``defaultdict`` keeps its type, and any other mapping comes back as a ``dict``.
A dataclass, which may be frozen or have slots, is rebuilt without a call of ``__init__`` or
``__post_init__``. One that has ``__array__`` is an array.

Outputs
-------
``out`` has arrays shaped like the result, with any strides. The call fills and returns them, and
allocates nothing that grows with the data, except for sparse leaves. Without ``out``, inputs are
never written, and no later call overwrites a result. A call checks everything before it writes, so
after an `InvalidArgumentError` nothing has changed.

An ``out`` is refused if it is read-only, or overlaps itself, another output or an input, unless the
call says that it can run in place. Views that interleave, such as the columns of a matrix, do not
overlap. The search for a shared element is bounded, and views too intricate to settle are refused.

Threads
-------
Copies and reductions run on the current device's cores, or on `get_num_threads` threads outside a
device scope. Several threads may call at once, and all but small calls release the GIL.

Labels
------
Values are combined by position. So a reduction or a join compares the labels that pandas and xarray
give to corresponding leaves, whether these are in one list, on towers or on ranks. It accepts the
same labels in the same order, labels on only some inputs, and any labels on the axis that is being
joined. A default ``RangeIndex`` has labels like any other, and all missing labels are equal.
Results have no labels. These are refused:

- A label at different positions. Align the inputs with ``reindex`` or ``sort_index``.
- A named dimension, or a level of a ``MultiIndex``, at different positions. Use ``transpose`` or
  ``reorder_levels``.
- Any other difference in labels or in names of dimensions. Pass ``to_numpy()`` to combine by
  position.

Units
-----
The units of astropy and pint, also inside xarray, must be equal in anything but a product. They are
equal if their definitions are, as ``N`` and ``kg m / s2`` are, but astropy's never equal pint's. A
bare array is a pure number: it fits a dimensionless quantity, but not metres or percent. The
``units`` attribute of an xarray, a netCDF variable, an HDF5 dataset or a Zarr array is compared as
text, between the inputs that have it.

The shards, blocks, parts, copies, sums and joins of a quantity are quantities, and a product has
the product of the units. An ``out`` must agree in labels and units as an input must, except that a
bare one takes any result. Packing and unpacking move bare numbers, and layers compute them.

Masks and exact values
----------------------
A conversion that would change a value, or lose a mask or a unit, is refused. A masked array with no
masked cell is an ordinary array. towercore looks for these without importing their libraries:

- Masked values in a NumPy masked array, also inside a list, a quantity, a ``DataArray``, a Dask
  array or a netCDF variable, or in an astropy ``Masked``, table or ``CCDData``. Use ``filled()``,
  or pass the mask as another leaf.
- ``pd.NA`` in a nullable dtype. Use ``fillna()``, or ``to_numpy(float, na_value=np.nan)``.
- A frame whose common dtype would round an integer or overflow a time. Use ``dict(frame)``, or
  ``astype()``.
- Times with a time zone. Use ``tz_convert(None)``.
- A quantity as a `Variable`'s value, and a quantity or labels in a checkpoint's ``extra``. Pass the
  bare values.
- A list of quantities as one array. Use ``np.stack``.
- A SciPy sparse matrix, except where towers cut and join a batch. Use ``toarray()``.

Types that depend on the rows
-----------------------------
Whether values can be joined or added does not depend on which rows a tower got. A join takes
strings of unequal width and times of different units, in records too, and its result has the widest
and the finest, as in NumPy. A tower with no rows can give it ``[]`` or ``np.array([])``. `reduce`
has the rules for Python's numbers, and for inputs of weight 0.

Limits
------
- An array has at most 64 dimensions, and an array, a buffer or a tree at most ``2**63 - 1`` bytes.
- A tree is at most 100 deep, and has at most 4,194,304 nodes.
- Nested lists that stand for one array hold at most ``2**31 - 1`` items.

towercore remembers the shapes of recent trees, in at most 128 MiB, so the first call on a new set
of shapes costs more than later ones. It keeps no array alive.
"""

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

__version__ = "0.3.0"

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
