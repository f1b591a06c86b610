from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from towercore._kernels.runtime.threads import Placement

def cut_array(
    x: object,
    num_splits: object,
    axis: object,
    uneven: object,
    copy: bool,
    placements: list[Placement | None] | None,
    out: object,
    memory_bytes: Callable[[], int] | None = None,
) -> list[NDArray[Any]]: ...
def replicate(
    array: NDArray[Any], count: int, out: object, memory_bytes: Callable[[], int] | None = None
) -> list[NDArray[Any]]: ...
def join_arrays(
    values: list[Any],
    axis: object,
    num_splits: object,
    shape: object,
    out: object,
    placement: Placement | None = None,
    label: str = ...,
) -> NDArray[Any]: ...
