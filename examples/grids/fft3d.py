"""A 3-D FFT: each tower transforms the axes that it has whole, and a reshard gives it the other.

python fft3d.py
mpiexec -n 2 python fft3d.py
"""

import argparse
import os

import numpy as np

import towercore as tc


def fft3d(strategy: tc.DistributionStrategy, x: np.ndarray) -> tc.ShardedArray:
    """The spectrum, which stays sharded along its second axis."""
    slabs = strategy.shard(x, axis=0)
    slabs = slabs.with_values(strategy.for_each_tower(np.fft.fft2, slabs, axes=(1, 2)))
    columns = slabs.reshard(axis=1)
    return columns.with_values(strategy.for_each_tower(np.fft.fft, columns, axis=0))


def noisy_wave(size: int) -> np.ndarray:
    z, y, x = np.ogrid[:size, :size, :size]
    wave = np.exp(2j * np.pi * (3 * z + 5 * y + 7 * x) / size)
    return wave + np.random.default_rng(0).standard_normal(wave.shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=128, help="the side of the cube, in cells")
    parser.add_argument("--save", metavar="PATH", help="a .npy file for the spectrum")
    args = parser.parse_args()
    if args.size < 8:
        parser.error(f"--size must be 8 or more to hold the wave, got {args.size}")

    under_mpi = {"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"} & os.environ.keys()
    with tc.mpi.MPIStrategy() if under_mpi else tc.MirroredStrategy() as strategy:
        sharded = fft3d(strategy, noisy_wave(args.size))
        spectrum = sharded.gather()
    if 0 in sharded.tower_ids:
        peak = np.unravel_index(abs(spectrum).argmax(), spectrum.shape)
        print(f"the strongest wave has the frequencies {tuple(map(int, peak))}")
        if args.save:
            np.save(args.save, spectrum)


if __name__ == "__main__":
    main()
