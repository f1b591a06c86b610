"""Contests for sharded arrays: a stencil, a transpose and a filter."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import towercore as tc
from bench import workloads
from bench.contest import CORES, Contest, Contestant
from bench.ranks import COUNT, RANKS

CHECKED_STEPS = 4
SIGMA, RADIUS = 2.0, 8


def plate(size: int) -> np.ndarray:
    """With a rim of zeros, which no step changes."""
    return np.pad(np.random.default_rng(0).random((size, size)), 1)


def stencil_on_towers(size: int, way: str, strategy: tc.DistributionStrategy) -> Contestant:
    from bench import stencils

    start = plate(size)[1:-1]  # Only the rows have halos, since only they are cut.
    pair = [strategy.shard(start, halo=1) for _ in range(2)]

    def tower(old: np.ndarray, new: np.ndarray, steps: int) -> float:
        halos = tc.current_tower_context().plan_halos(old, 1)
        begin = time.perf_counter()
        stencils.LOOPS[way](old, new, halos, steps)
        return time.perf_counter() - begin

    def result() -> np.ndarray:
        fresh = [strategy.shard(start, halo=1) for _ in range(2)]
        strategy.for_each_tower(tower, *fresh, CHECKED_STEPS)
        return fresh[0].gather()

    return Contestant(
        "towercore",
        result=result,
        clock=lambda steps: max(strategy.for_each_tower(tower, *pair, steps).values),
    )


def stepping(name: str, loop: Callable, start: np.ndarray, join: Callable) -> Contestant:
    """`loop` takes two arrays like `start`, and a number of steps."""
    pair = start.copy(), start.copy()

    def clock(steps: int) -> float:
        begin = time.perf_counter()
        loop(*pair, steps)
        return time.perf_counter() - begin

    def result() -> np.ndarray:
        old = start.copy()
        loop(old, start.copy(), CHECKED_STEPS)
        return join(old[1:-1])

    return Contestant(name, result=result, clock=clock)


def stencil_on_strategy(size: int, way: str, comm: Any) -> Contestant:
    return stencil_on_towers(size, way, tc.mpi.MPIStrategy(comm, devices=1))


def stencil_on_mpi4py(size: int, comm: Any) -> Contestant:
    from bench import stencils

    rows = size // comm.size
    start = plate(size)[comm.rank * rows : (comm.rank + 1) * rows + 2]
    loop = partial(stencils.sendrecv_loop, comm)
    return stepping("", loop, start, lambda own: np.concatenate(comm.allgather(own)))


def stencil_on_threads(size: int, way: str) -> Contest:
    from bench import stencils

    strategy = tc.MirroredStrategy(COUNT)
    loops = {"numba prange": stencils.prange_loop, "numba, one thread": stencils.serial_loop}
    return Contest(
        stencil_on_towers(size, way, strategy),
        [stepping(name, loop, plate(size), np.array) for name, loop in loops.items()],
        close=strategy.close,
    )


def stencil_on_ranks(size: int, way: str) -> Contest:
    return Contest(
        RANKS.contestant("towercore", stencil_on_strategy, size, way),
        [RANKS.contestant("mpi4py Sendrecv", stencil_on_mpi4py, size)],
        close=RANKS.forget,
    )


def matrix(size: int) -> np.ndarray:
    return workloads.array((size, size), "complex128")


def reshard_on_towers(size: int, strategy: tc.DistributionStrategy) -> Contestant:
    rows = strategy.shard(matrix(size))
    return Contestant("towercore", lambda: rows.reshard(1), lambda: rows.reshard(1).values[0])


def reshard_on_strategy(size: int, comm: Any) -> Contestant:
    return reshard_on_towers(size, tc.mpi.MPIStrategy(comm, devices=1))


def reshard_on_mpi4py(size: int, is_packed: bool, comm: Any) -> Contestant:
    """By a copy and `Alltoall`, or by `Alltoallw` with a datatype for each block."""
    from mpi4py import MPI

    count, side, item = comm.size, size // comm.size, MPI.DOUBLE_COMPLEX
    rows = matrix(size)[comm.rank * side : (comm.rank + 1) * side].copy()
    packed, columns = np.zeros((2, count, side, side), rows.dtype)
    sent = [item.Create_subarray(rows.shape, (side, side), (0, i * side)) for i in range(count)]
    received = [
        item.Create_subarray((size, side), (side, side), (i * side, 0)) for i in range(count)
    ]
    for kind in sent + received:
        kind.Commit()

    def run() -> np.ndarray:
        if is_packed:
            packed[...] = rows.reshape(side, count, side).transpose(1, 0, 2)
            comm.Alltoall(packed, columns)
        else:
            comm.Alltoallw([rows, sent], [columns, received])
        return columns.reshape(size, side)

    return Contestant("", run)


def reshard(size: int, on_ranks: bool) -> Contest:
    strategy = tc.MirroredStrategy(COUNT)
    if on_ranks:
        ours = RANKS.contestant("towercore", reshard_on_strategy, size)
    else:
        ours = reshard_on_towers(size, strategy)
    ways = {"mpi4py Alltoall, with its copy": True, "mpi4py Alltoallw": False}
    peers = [RANKS.contestant(name, reshard_on_mpi4py, size, way) for name, way in ways.items()]
    return Contest(ours, peers, close=lambda: (strategy.close(), RANKS.forget()))


def gaussian(size: int, against_dask: bool) -> Contest:
    from scipy.ndimage import gaussian_filter

    image, strategy = workloads.array((size, size)), tc.MirroredStrategy(COUNT)
    blur = partial(gaussian_filter, sigma=SIGMA, radius=RADIUS)

    def with_dask() -> np.ndarray:
        import dask.array

        chunks = dask.array.from_array(image, chunks=1024, name=False)  # which spares it a hash
        blurred = chunks.map_overlap(blur, depth=RADIUS, boundary="none", meta=image[:0, :0])
        return blurred.compute(num_workers=CORES)

    return Contest(
        Contestant("towercore", lambda: strategy.map_overlap(blur, image, RADIUS, (0, 1))),
        [
            Contestant("Dask", with_dask)
            if against_dask
            else Contestant("SciPy", lambda: blur(image))
        ],
        close=strategy.close,
    )
