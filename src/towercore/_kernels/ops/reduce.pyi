from typing import Any, final

from numpy.typing import NDArray

from towercore._kernels.ops.survey import Survey
from towercore._kernels.runtime.threads import Placement

@final
class Reduction:
    def __init__(
        self,
        op: object,
        weights: object,
        num_inputs: int,
        *,
        label: str = "input",
        first: int = 0,
        mismatch: type[Exception] = ...,
        partial: bool = False,
    ) -> None: ...
    def run(
        self, trees: list[Any], placements: list[Placement | None], outs: list[Any] | None = None
    ) -> list[Any]: ...
    def run_surveyed(self, inputs: list[Survey | None], outputs: list[Survey | None]) -> bool: ...

def reduce_trees(trees: object, op: str, weights: object, out: object) -> Any: ...
def all_reduce_trees(trees: object, op: str, weights: object, out: object) -> list[Any]: ...
def finish(
    op: str, partials: list[NDArray[Any] | None], divisor: float, out: NDArray[Any]
) -> None: ...
