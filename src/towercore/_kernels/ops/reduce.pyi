from collections.abc import Sequence
from typing import Any, final

from towercore._kernels.arrays.leaves import Leaves
from towercore._kernels.ops.reduce_plan import ReducePlan
from towercore._kernels.runtime.threads import Placement

@final
class Reduction:
    def __init__(self, op: str, weights: object, num_inputs: int) -> None: ...
    @property
    def weights(self) -> list[float] | None: ...
    @property
    def inputs(self) -> list[Leaves]: ...
    @property
    def plan(self) -> ReducePlan: ...
    def run(
        self,
        trees: list[Any],
        placements: Sequence[Placement | None],
        outs: list[Any] | None = None,
    ) -> list[Any]: ...

def reduce_trees(trees: object, op: str, weights: object, out: object) -> Any: ...
def all_reduce_trees(trees: object, op: str, weights: object, out: object) -> list[Any]: ...
