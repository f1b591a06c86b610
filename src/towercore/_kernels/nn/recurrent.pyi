from typing import Any, final

from numpy.typing import NDArray

from towercore._kernels.nn.matmul import Panels

def padded(width: int, itemsize: int) -> int: ...

@final
class Cell:
    def __init__(
        self,
        kind: str,
        kernel: Panels,
        recurrent: Panels,
        projection: Panels | None,
        bias: NDArray[Any],
        candidate_bias: NDArray[Any] | None,
        peepholes: NDArray[Any] | None,
        units: int,
        cell_clip: float,
        projection_clip: float,
    ) -> None: ...
    @property
    def layout(self) -> dict[str, int]: ...
    @property
    def record_size(self) -> int: ...
    def forward(
        self,
        x: NDArray[Any],
        y: NDArray[Any],
        h: NDArray[Any],
        c: NDArray[Any] | None,
        records: NDArray[Any],
        active: NDArray[Any] | None,
        resets: NDArray[Any] | None,
        h_mask: NDArray[Any] | None,
    ) -> None: ...
    def backward(
        self,
        recurrent: Panels,
        projection: Panels | None,
        dy: NDArray[Any],
        dh: NDArray[Any],
        dc: NDArray[Any] | None,
        records: NDArray[Any],
        deltas: NDArray[Any],
        active: NDArray[Any] | None,
        resets: NDArray[Any] | None,
        h_mask: NDArray[Any] | None,
    ) -> None: ...
