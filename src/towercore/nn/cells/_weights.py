"""A built-in cell's packed weights, each under a stamp of all that they were made from."""

from typing import Any

from towercore._kernels.nn.recurrent import Weights
from towercore._kernels.nn.stamp import Stamp


class WeightCache:
    """The latest `Weights` on each memory node. Deep copies and pickles of it are empty."""

    def __init__(self) -> None:
        self.by_node: dict[int, tuple[Stamp, Weights]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightCache, ()
