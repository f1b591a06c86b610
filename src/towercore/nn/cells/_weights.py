"""What a cell keeps from call to call, each under a stamp of all that it was made from."""

from typing import Any

from towercore._kernels.nn.recurrent import Weights
from towercore._kernels.nn.stamp import Stamp
from towercore.nn.cells._bound import SweepingCell

# Objects, each with the names of some of its attributes.
Watched = list[tuple[object, tuple[str, ...]]]


class WeightCache:
    """The latest `Weights` on each memory node. Deep copies and pickles of it are empty."""

    def __init__(self) -> None:
        self.by_node: dict[int, tuple[Stamp, Weights]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightCache, ()


class BoundCells:
    """A cell's bound forms for one stamp. Deep copies and pickles of it are None."""

    def __init__(self, stamp: Stamp) -> None:
        self.stamp = stamp
        self.by_call: dict[tuple[Any, ...], SweepingCell] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()
