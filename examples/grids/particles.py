"""Particles drift in a whirl. Each tower holds those in its strip, and they migrate between towers.

python particles.py
mpiexec -n 3 python particles.py
"""

import argparse
import os

import numpy as np

import towercore as tc

Particles = dict[str, np.ndarray]


def scattered(count: int) -> Particles:
    """Random particles in the unit square, each with a colour that says where it began."""
    place = np.random.default_rng(0).random((count, 2))
    return {"place": place, "colour": place[:, 0].astype(np.float32), "id": np.arange(count)}


def drift(place: np.ndarray, seconds: float = 0.01) -> None:
    """Move particles along a flow that circles the middle of the square."""
    x, y = place.T
    x += seconds * 16 * x * (1 - x) * (1 - 2 * y)
    y -= seconds * 16 * y * (1 - y) * (1 - 2 * x)


def strips_of(place: np.ndarray, num_strips: int) -> np.ndarray:
    return (place[:, 0] * num_strips).astype(int).clip(0, num_strips - 1)


def simulate(own: Particles, steps: int) -> Particles:
    ctx = tc.current_tower_context()
    for _ in range(steps):
        drift(own["place"])
        own = ctx.route(own, strips_of(own["place"], ctx.num_towers))
    return own


def main() -> None:
    from matplotlib.image import imsave

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=500_000, help="the number of particles")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--picture", default="particles.png")
    args = parser.parse_args()
    if min(args.count, args.steps) < 1 or not args.picture.lower().endswith(".png"):
        parser.error("--count and --steps must be 1 or more, and --picture must end in .png")

    under_mpi = {"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"} & os.environ.keys()
    with tc.mpi.MPIStrategy() if under_mpi else tc.MirroredStrategy() as strategy:
        strips = strategy.distribute(scattered(args.count), axis=0)
        strips = strategy.for_each_tower(simulate, strips, args.steps)
        counts = strategy.gather(strategy.for_each_tower(lambda own: [len(own["id"])], strips), 0)
        everyone = strategy.gather(strips, axis=0)
    if 0 in strips.tower_ids:
        picture = np.full((256, 256), np.nan)
        columns, rows = (everyone["place"] * 256).astype(int).clip(0, 255).T
        picture[rows, columns] = everyone["colour"]
        imsave(args.picture, picture, cmap="twilight", vmin=0, vmax=1, origin="lower")
        print(f"the strips hold {counts} particles")


if __name__ == "__main__":
    main()
