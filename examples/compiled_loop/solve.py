"""Finds the temperature along a rod, in a compiled loop that all-reduces without the GIL.

meson setup build && meson compile -C build
PYTHONPATH=build python solve.py
PYTHONPATH=build mpiexec -n 2 python solve.py --mpi
"""

import argparse

import numpy as np
import rod

import towercore as tc

COLD, HOT = 0.0, 100.0


def solve(piece: np.ndarray) -> tuple[np.ndarray, int]:
    cells = np.concatenate([[COLD], piece, [HOT]])
    sweeps = rod.relax(cells, 1e-6)
    return cells[1:-1], sweeps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mpi", action="store_true", help="use the towers of all ranks")
    with tc.mpi.MPIStrategy() if parser.parse_args().mpi else tc.MirroredStrategy() as strategy:
        start = strategy.distribute(np.zeros(max(99, strategy.num_towers)), axis=0)
        pieces, sweeps = strategy.for_each_tower(solve, start).unzip()
        cells = strategy.gather(pieces, axis=0)
    if 0 in pieces.tower_ids:
        print(f"the middle is at {np.median(cells):.1f} degrees after {sweeps.values[0]} sweeps")


if __name__ == "__main__":
    main()
