"""Loops of one 5-point stencil in numba. Each takes two arrays with a rim, and a count of steps."""

from typing import Any

import numba
import numpy as np

import towercore as tc
from towercore.numba import fill


def _step(old: np.ndarray, new: np.ndarray) -> None:
    for i in numba.prange(old.shape[0] - 2):
        above, row, below, out = old[i], old[i + 1], old[i + 2], new[i + 1]
        for j in range(old.shape[1] - 2):
            out[j + 1] = 0.2 * (row[j + 1] + (above[j + 1] + below[j + 1] + row[j] + row[j + 2]))


step, parallel_step = numba.njit(_step, nogil=True), numba.njit(_step, parallel=True)


@numba.njit
def serial_loop(old: np.ndarray, new: np.ndarray, steps: int) -> None:
    for _ in range(steps):
        step(old, new)
        old, new = new, old


@numba.njit
def prange_loop(old: np.ndarray, new: np.ndarray, steps: int) -> None:
    for _ in range(steps):
        parallel_step(old, new)
        old, new = new, old


def unplanned_loop(old: np.ndarray, new: np.ndarray, halos: tc.Exchange, steps: int) -> None:
    ctx = tc.current_tower_context()
    for _ in range(steps):
        ctx.exchange_halo(old, 1)
        step(old, new)
        old, new = new, old


def python_loop(old: np.ndarray, new: np.ndarray, halos: tc.Exchange, steps: int) -> None:
    for _ in range(steps):
        halos.fill(old)
        step(old, new)
        old, new = new, old


@numba.njit(nogil=True)
def compiled_loop(old: np.ndarray, new: np.ndarray, halos: tc.Exchange, steps: int) -> None:
    for _ in range(steps):
        fill(halos, old)
        step(old, new)
        old, new = new, old


LOOPS = {"exchange_halo": unplanned_loop, "fill": python_loop, "numba": compiled_loop}


def sendrecv_loop(comm: Any, old: np.ndarray, new: np.ndarray, steps: int) -> None:
    """One `Sendrecv` for each neighbour that there is, on views that are made once."""
    sides = [(comm.rank - 1, 1, 0), (comm.rank + 1, -2, -1)]
    swaps = [
        [(x[own], to, 0, x[halo], to) for to, own, halo in sides if 0 <= to < comm.size]
        for x in (old, new)
    ]
    for number in range(steps):
        for arguments in swaps[number % 2]:
            comm.Sendrecv(*arguments)
        step(old, new)
        old, new = new, old
