from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.runtime.threads import Placement

def empty(
    shape: Sequence[int],
    dtype: np.dtype[Any],
    placement: Placement | None = None,
    aligned: bool = False,
) -> NDArray[Any]: ...
def page_nodes(addresses: NDArray[np.uintp], nodes: NDArray[np.intc]) -> int: ...
def limit_pool(max_bytes: int, max_firm_bytes: int, idle_seconds: float) -> None: ...
def release_pool() -> int: ...
