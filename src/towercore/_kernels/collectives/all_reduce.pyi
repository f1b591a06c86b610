from typing import Any

from towercore._kernels.arrays.leaves import Leaves
from towercore._kernels.collectives.roster import Roster
from towercore._kernels.ops.reduce import Reduction
from towercore._kernels.runtime.threads import Placement

def weight_of_rank(group: Roster, local: Reduction) -> float: ...
def exchange(
    group: Roster,
    call: str,
    local: Reduction,
    digest: int,
    amount: float,
    divisor: float,
    target: Leaves,
    source: Leaves,
) -> bool: ...
def reduce_trees(
    group: Roster,
    call: str,
    trees: list[Any],
    op: str,
    weights: Any,
    placements: list[Placement | None],
    outs: list[Any] | None = None,
) -> list[Any]: ...
def all_reduce(group: Roster, call: str, payloads: list[Any], op: str) -> list[Any]: ...
