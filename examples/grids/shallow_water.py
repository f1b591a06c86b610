"""Waves cross a pond whose edges wrap. One plan fills the halos of all three fields.

python shallow_water.py
mpiexec -n 3 python shallow_water.py
"""

import argparse
import os

import numpy as np

import towercore as tc

COURANT = 0.5  # the cells that a wave crosses in a step; it must stay under 0.7


def splashes(size: int) -> np.ndarray:
    y, x = np.ogrid[0 : 1 : size * 1j, 0 : 1 : size * 1j]
    return sum(np.exp(-1500 * ((x - a) ** 2 + (y - b) ** 2)) for a, b in [(0.4, 0.4), (0.65, 0.55)])


def advance(height: np.ndarray, u: np.ndarray, v: np.ndarray) -> None:
    """One step of the linear equations. Each speed lies on the far face of its cell.

    The speeds are also advanced in the near halos, so that one fill is enough for both halves.
    """
    u[1:-1, :-1] -= COURANT * (height[1:-1, 1:] - height[1:-1, :-1])
    v[:-1, 1:-1] -= COURANT * (height[1:, 1:-1] - height[:-1, 1:-1])
    height[1:-1, 1:-1] -= COURANT * (u[1:-1, 1:-1] - u[1:-1, :-2] + v[1:-1, 1:-1] - v[:-2, 1:-1])


def simulate(height: np.ndarray, grid: tuple[int, int], steps: int) -> None:
    ctx = tc.current_tower_context()
    fields = height, np.zeros_like(height), np.zeros_like(height)
    halos = ctx.plan_halos(fields, 1, (0, 1), num_splits=grid, boundary="wrap")
    for _ in range(steps):
        halos.fill(fields)
        advance(*fields)


def main() -> None:
    from matplotlib.image import imsave

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=512, help="the side of the pond, in cells")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--picture", default="waves.png")
    args = parser.parse_args()
    if min(args.size, args.steps) < 1 or not args.picture.lower().endswith(".png"):
        parser.error("--size and --steps must be 1 or more, and --picture must end in .png")

    under_mpi = {"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"} & os.environ.keys()
    with tc.mpi.MPIStrategy() if under_mpi else tc.MirroredStrategy() as strategy:
        pond = strategy.shard(splashes(args.size), axis=(0, 1), halo=1, boundary="wrap")
        strategy.for_each_tower(simulate, pond, pond.num_splits, args.steps)
        height = pond.gather()
    if 0 in pond.tower_ids:
        limit = abs(height).max()
        imsave(args.picture, height, cmap="RdBu", vmin=-limit, vmax=limit)
        print(f"after {args.steps} steps the highest wave is {height.max():.6f}")


if __name__ == "__main__":
    main()
