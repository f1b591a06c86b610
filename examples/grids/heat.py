"""Heat spreads over an insulated plate, in a numba loop that exchanges halos without the GIL.

A run goes on from its checkpoint, with any number of towers or ranks:

    python heat.py --steps 10000 --towers 2
    mpiexec -n 3 python heat.py --steps 20000
"""

import argparse
import os

import numba
import numpy as np
from matplotlib.image import imsave
from tqdm import tqdm

import towercore as tc
from towercore.numba import fill

SAVE_EVERY = 1000  # steps


@numba.njit(nogil=True)
def diffuse(old: np.ndarray, halos: tc.Exchange, steps: int) -> np.ndarray:
    new = old.copy()
    for _ in range(steps):
        fill(halos, old)
        for i in range(1, old.shape[0] - 1):
            for j in range(1, old.shape[1] - 1):
                around = old[i - 1, j] + old[i + 1, j] + old[i, j - 1] + old[i, j + 1]
                new[i, j] = 0.2 * (old[i, j] + around)
        old, new = new, old
    return old


def plan(block: np.ndarray, grid: tuple[int, int]) -> tc.Exchange:
    ctx = tc.current_tower_context()
    return ctx.plan_halos(block, 1, (0, 1), num_splits=grid, boundary="edge")


def hot_spots(size: int) -> np.ndarray:
    y, x = np.ogrid[0 : 1 : size * 1j, 0 : 1 : size * 1j]
    return 100.0 * (np.hypot(x - 0.3, y - 0.4) < 0.15) + 60.0 * ((abs(x - 0.8) < 0.05) & (y > 0.3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=512, help="the side of a new plate, in cells")
    parser.add_argument("--steps", type=int, default=10_000, help="the step at which to stop")
    parser.add_argument("--towers", type=int, help="towers per process; by default, one per core")
    parser.add_argument("--checkpoint", default="heat.safetensors")
    parser.add_argument("--picture", default="heat.png")
    args = parser.parse_args()
    if args.size < 1 or not args.picture.lower().endswith(".png"):
        parser.error("--size must be 1 or more, and --picture must end in .png")

    under_mpi = {"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"} & os.environ.keys()
    strategy_class = tc.mpi.MPIStrategy if under_mpi else tc.MirroredStrategy
    with strategy_class(devices=args.towers) as strategy:
        if os.path.exists(args.checkpoint):
            plate, done = tc.checkpoint.load(args.checkpoint, None)
        else:
            plate, done = hot_spots(args.size), 0
        u = strategy.shard(plate, axis=(0, 1), halo=1)
        halos = strategy.for_each_tower(plan, u, u.num_splits)
        is_first_rank = 0 in u.tower_ids
        with tqdm(total=args.steps, initial=done, unit="step", disable=not is_first_rank) as bar:
            while done < args.steps:
                steps = min(SAVE_EVERY, args.steps - done)
                u = u.with_values(strategy.for_each_tower(diffuse, u, halos, steps))
                done += steps
                tc.checkpoint.save(args.checkpoint, None, extra=(u, done))
                bar.update(steps)
        plate = u.gather()
    if is_first_rank:
        imsave(args.picture, plate, cmap="inferno")
        print(f"step {done} on a grid of {u.num_splits}: {plate.max():.2f} degrees at most")


if __name__ == "__main__":
    main()
