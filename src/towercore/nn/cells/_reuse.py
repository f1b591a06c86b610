"""A cell's bound forms, which it keeps from call to call under a stamp of what they came from."""

from typing import Any

from towercore._kernels.nn.stamp import Stamp
from towercore.nn.cells._bound import SweepingCell

# Objects, each with the names of some of its attributes.
Watched = list[tuple[object, tuple[str, ...]]]


class BoundCells:
    """A cell's bound forms for one stamp. Deep copies and pickles of it are None."""

    def __init__(self, stamp: Stamp) -> None:
        self.stamp = stamp
        self.by_call: dict[tuple[Any, ...], SweepingCell] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()
