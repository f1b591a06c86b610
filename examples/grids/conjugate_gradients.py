"""Finds the steady warmth of a plate with holes, by conjugate gradients on a SciPy sparse matrix.

python conjugate_gradients.py
mpiexec -n 3 python conjugate_gradients.py
"""

import argparse
import os

import numpy as np
from scipy import sparse

import towercore as tc


def plate(size: int) -> tuple[np.ndarray, sparse.csr_array]:
    """Which cells are metal, and the Laplacian among those. All edges are held at 0."""
    y, x = np.ogrid[0 : 1 : size * 1j, 0 : 1 : size * 1j]
    is_metal = (np.hypot(x - 0.3, y - 0.35) > 0.12) & (np.hypot(x - 0.7, y - 0.75) > 0.06)
    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size))
    cells = np.flatnonzero(is_metal)
    return is_metal, sparse.csr_array(sparse.kronsum(line, line))[cells][:, cells]


def with_ghosts(rows: sparse.csr_array, first: int) -> tuple[sparse.csr_array, np.ndarray]:
    """Renumber the columns as a tower's own and then its ghosts, and list the ghosts' numbers."""
    count, columns = rows.shape[0], rows.indices
    is_own = (first <= columns) & (columns < first + count)
    wanted = np.unique(columns[~is_own])
    columns = np.where(is_own, columns - first, count + np.searchsorted(wanted, columns))
    arrays = rows.data, columns.astype(rows.indptr.dtype), rows.indptr
    return sparse.csr_array(arrays, shape=(count, count + len(wanted))), wanted


def solve(rows: sparse.csr_array, b: np.ndarray, tolerance: float = 1e-10) -> np.ndarray:
    """A tower's part of x in ``matrix @ x = b``, given its rows of both."""
    ctx = tc.current_tower_context()
    rows, wanted = with_ghosts(rows, int(ctx.scan(len(b), inclusive=False)))
    direction = np.append(b, np.zeros(len(wanted)))
    ghosts, own = ctx.plan_ghosts(direction, wanted), direction[: len(b)]
    x, residual = np.zeros_like(b), b.copy()
    error = first_error = ctx.all_reduce(b @ b)
    while error > tolerance**2 * first_error:
        ghosts.fill(direction)
        image = rows @ direction
        length = error / ctx.all_reduce(own @ image)
        x += length * own
        residual -= length * image
        before, error = error, ctx.all_reduce(residual @ residual)
        own *= error / before
        own += residual
    return x


def main() -> None:
    from matplotlib.image import imsave

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=300, help="the side of the plate, in cells")
    parser.add_argument("--picture", default="plate.png")
    args = parser.parse_args()
    if args.size < 2 or not args.picture.lower().endswith(".png"):
        parser.error("--size must be 2 or more, and --picture must end in .png")

    is_metal, matrix = plate(args.size)
    heating = np.full(matrix.shape[0], 1 / args.size**2)
    under_mpi = {"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"} & os.environ.keys()
    with tc.mpi.MPIStrategy() if under_mpi else tc.MirroredStrategy() as strategy:
        parts = strategy.for_each_tower(solve, *strategy.distribute((matrix, heating), 0).unzip())
        warmth = np.full(is_metal.shape, np.nan)
        warmth[is_metal] = strategy.gather(parts, axis=0)
    if 0 in parts.tower_ids:
        imsave(args.picture, warmth, cmap="inferno", vmin=0, vmax=np.nanmax(warmth))
        print(f"{len(heating)} unknowns, of which the warmest is {np.nanmax(warmth):.6f}")


if __name__ == "__main__":
    main()
