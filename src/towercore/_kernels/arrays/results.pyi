from towercore._kernels.arrays.layout import Layout
from towercore._kernels.arrays.leaves import Leaves
from towercore._kernels.runtime.threads import Placement

def allocate(
    layout: Layout, placement: Placement | None = None, models: list[Leaves] | None = None
) -> Leaves: ...
