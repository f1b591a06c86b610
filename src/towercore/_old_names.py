"""Where the classes and functions that stored pickles name now live.

A pickle names the private module that defined each class. When such a module is moved or removed,
its old name gets an entry here, and importing that name gives a module that forwards to the new
places. `_migration` has what else a stored object needs.
"""

import importlib
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# For each module that is gone, the present "module:name" of each name that pickles take from it.
MOVED = {
    "towercore._kernels.arrays.sparse": {"IndexedSlices": "towercore:IndexedSlices"},
    "towercore._kernels.arrays.trees": {"_structure_of": "towercore._kernels.arrays:_structure_of"},
    "towercore._kernels.ops": {},
    "towercore._kernels.ops.pack_plan": {"_restore": "towercore._kernels.arrays:_restore"},
    "towercore._kernels.plans": {"_restore": "towercore._kernels.arrays:_restore"},
    "towercore._kernels.sparse": {"IndexedSlices": "towercore:IndexedSlices"},
    "towercore._kernels.trees": {"_structure_of": "towercore._kernels.arrays:_structure_of"},
    "towercore.distribute._mirrored": {"MirroredStrategy": "towercore:MirroredStrategy"},
    "towercore.distribute._mismatch": {"_unpickle": "towercore.protocol.mismatch:_unpickle"},
    "towercore.distribute._strategy": {
        "DistributionStrategy": "towercore:DistributionStrategy",
        "_unpickle": "towercore.strategies._strategy:_unpickle",
    },
    "towercore.distribute.grids": {},
    "towercore.distribute.grids._geometry": {"Geometry": "towercore.grids._geometry:Geometry"},
    "towercore.distribute.grids._sharded": {"ShardedArray": "towercore:ShardedArray"},
    "towercore.distribute.mpi._strategy": {"MPIStrategy": "towercore.mpi:MPIStrategy"},
    "towercore.distribute._outline": {"Outline": "towercore._migration:StoredOutline"},
    "towercore.distribute._variables": {
        "TowerLocalVariable": "towercore:TowerLocalVariable",
        "Variable": "towercore:Variable",
    },
    "towercore.nn.cells._weights": {"WeightCache": "types:NoneType"},
    "towercore.nn._combinators": {
        "Compose": "towercore.nn:Compose",
        "Concatenate": "towercore.nn:Concatenate",
        "Map": "towercore.nn._layer:Map",
        "Sequential": "towercore.nn:Sequential",
    },
    "towercore.nn._flat_state": {"FlatState": "towercore._migration:StoredMoments"},
}


def find(place: str) -> Any:
    """Import what "module:name" names."""
    module, _, name = place.partition(":")
    return getattr(importlib.import_module(module), name)


class Finder:
    """Imports the modules of `MOVED`. It goes at the end of `sys.meta_path`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update({name: find(new) for name, new in MOVED[module.__name__].items()})
