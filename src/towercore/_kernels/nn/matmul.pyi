from typing import Any, final

from numpy.typing import NDArray

@final
class Panels:
    def __init__(self, matrix: NDArray[Any]) -> None: ...
    @property
    def depth(self) -> int: ...
    @property
    def cols(self) -> int: ...
    @property
    def padded_cols(self) -> int: ...

def matmul(
    a: NDArray[Any],
    b: Panels,
    out: NDArray[Any],
    bias: NDArray[Any] | None = None,
    active: NDArray[Any] | None = None,
) -> None: ...
def outer_sums(
    a: NDArray[Any],
    b: NDArray[Any],
    out: NDArray[Any],
    b_sums: NDArray[Any] | None = None,
    active: NDArray[Any] | None = None,
) -> None: ...
