"""Blurs an image in a .npy file with SciPy, tile by tile, so it may be larger than memory.

python blur.py image.npy blurred.npy
mpiexec -n 2 python blur.py image.npy blurred.npy
"""

import argparse
import os
from collections.abc import Callable

import numpy as np
from numpy.lib.format import open_memmap
from scipy.ndimage import gaussian_filter

import towercore as tc


def blur(strategy: tc.DistributionStrategy, source: str, target: str, sigma: float) -> None:
    image, radius = np.load(source, mmap_mode="r"), int(4 * sigma + 0.5)
    if not isinstance(image, np.ndarray) or image.ndim < 2:
        raise ValueError(f"{source}: expected a .npy file of an array with rows and columns")
    unfinished = f"{target}.part"  # so that a failure leaves nothing that looks like a result

    def gaussian(tile: np.ndarray) -> np.ndarray:
        return gaussian_filter(tile, sigma, radius=radius, axes=(0, 1))  # not across colours

    def once(function: Callable[..., object], *args: object) -> None:
        """Call a function on the first tower only, while all ranks wait for it."""

        def on_first_tower() -> None:
            if tc.current_tower_context().tower_id == 0:
                function(*args)

        strategy.for_each_tower(on_first_tower)

    once(open_memmap, unfinished, "w+", image.dtype, image.shape)
    out = open_memmap(unfinished, "r+")
    strategy.map_overlap(gaussian, image, depth=radius, axis=(0, 1), out=out)
    out.flush()
    once(os.rename, unfinished, target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="rows by columns, with or without an axis of colours")
    parser.add_argument("target", help="a file that does not exist yet")
    parser.add_argument("--sigma", type=float, default=2.0, help="the width of the blur, in pixels")
    args = parser.parse_args()
    if os.path.exists(args.target):
        parser.error(f"{args.target} exists already")
    if not 0 < args.sigma < np.inf:
        parser.error(f"--sigma must be more than 0, got {args.sigma}")

    under_mpi = {"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"} & os.environ.keys()
    with tc.mpi.MPIStrategy() if under_mpi else tc.MirroredStrategy() as strategy:
        blur(strategy, args.source, args.target, args.sigma)


if __name__ == "__main__":
    main()
