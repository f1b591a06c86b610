from collections.abc import Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.arrays.leaves import Leaves
from towercore._kernels.arrays.meaning import Meaning
from towercore._kernels.ops.reduce_plan import ReducePlan
from towercore._kernels.runtime.threads import Placement

@final
class Reduction:
    def __init__(
        self,
        op: str,
        weights: object,
        num_inputs: int,
        *,
        noun: str = "input",
        first: int = 0,
        mismatch: type[Exception] = ...,
        is_first_stage: bool = False,
    ) -> None: ...
    @property
    def weights(self) -> list[float] | None: ...
    @property
    def inputs(self) -> list[Leaves]: ...
    @property
    def plan(self) -> ReducePlan: ...
    def read_inputs(self, trees: list[Any]) -> int: ...
    def read_outs(self, outs: list[Any]) -> list[Leaves]: ...
    def meanings(self, outputs: list[Leaves] | None) -> dict[int, dict[str, Meaning | None]]: ...
    def check_outputs(self, outputs: list[Leaves]) -> int: ...
    def name(self, i: int, leaf: int) -> str: ...
    def write(self, outputs: list[Leaves]) -> int: ...
    def run(
        self,
        trees: list[Any],
        placements: Sequence[Placement | None],
        outs: list[Any] | None = None,
    ) -> list[Any]: ...

def reduce_trees(trees: object, op: str, weights: object, out: object) -> Any: ...
def all_reduce_trees(trees: object, op: str, weights: object, out: object) -> list[Any]: ...
def compare_meanings(op: str, meanings: dict[int, dict[str, Meaning | None]]) -> int: ...
def round_into(op: str, outputs: list[Leaves], source: Leaves) -> None: ...
def combine(
    op: str,
    dtype: np.dtype[Any],
    partials: Sequence[NDArray[np.uint8] | None],
    divisor: float,
    out: NDArray[np.uint8],
) -> None: ...
