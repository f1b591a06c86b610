"""k-means on towers: each sums its own points, and one all-reduce gives the new centres."""

import numpy as np
from numpy.typing import NDArray

import towercore as tc

Matrix = NDArray[np.float64]


def lloyd(points: Matrix, centres: Matrix, iterations: int) -> Matrix:
    ctx = tc.current_tower_context()
    assert ctx is not None
    for _ in range(iterations):
        nearest = ((centres**2).sum(1) - 2 * points @ centres.T).argmin(1)
        members = np.eye(len(centres))[nearest]
        sums, counts = ctx.all_reduce((members.T @ points, members.sum(0)[:, None]))
        centres = np.where(counts > 0, sums / np.maximum(counts, 1), centres)
    return centres


def kmeans(points: Matrix, start: Matrix, towers: int | None = None) -> Matrix:
    with tc.MirroredStrategy(towers) as strategy:
        shards = strategy.distribute(points, axis=0)
        return strategy.for_each_tower(lloyd, shards, start, 20).values[0]


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    true_centres = np.array([[-5.0, 0.0], [0.0, 5.0], [5.0, 0.0]])
    data = np.tile(true_centres, (30_000, 1)) + rng.standard_normal((90_000, 2))
    print(kmeans(data, data[:3]).round(1))
