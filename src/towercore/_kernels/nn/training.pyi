from typing import Any

import numpy as np
from numpy.typing import NDArray

def cross_entropy(
    logits: NDArray[Any],
    labels: NDArray[np.int64],
    scale: float,
    losses: NDArray[np.float64],
    gradient: NDArray[Any],
) -> None: ...
def add_rows(table: NDArray[Any], ids: NDArray[np.int64], values: NDArray[Any]) -> None: ...
def sum_squares(values: NDArray[Any]) -> float: ...

class Rule:
    def __init__(
        self,
        *,
        gradient_scale: float,
        rate: float,
        decay: float,
        beta1: float,
        beta2: float = 0,
        epsilon: float = 0,
        second_scale: float = 0,
    ) -> None: ...

def update(
    gradient: NDArray[Any],
    moments: list[NDArray[Any]],
    new_moments: list[NDArray[Any]],
    weights: list[NDArray[Any]],
    rules: list[Rule | None],
) -> list[NDArray[Any] | None]: ...
