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
def update(
    gradient: NDArray[Any],
    old: list[NDArray[Any]],
    new: list[NDArray[Any]],
    *,
    gradient_scale: float,
    rate: float,
    beta1: float = 0,
    beta2: float = 0,
    epsilon: float = 0,
    second_scale: float = 0,
) -> None: ...
