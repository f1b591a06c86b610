"""Contests of planned exchanges with themselves: more fields, more rows, and work meanwhile."""

import functools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import towercore as tc
from bench import simulations
from bench.contest import Contest
from bench.hosts import job_on
from bench.ranks import COUNT, RANKS
from bench.simulations import Program

TRANSFER_BYTES, LINK_BYTES_PER_SECOND = 4 << 20, 1e9 / 8


def filling_fields(count: int, ctx: tc.InTowerContext) -> Program:
    fields = tuple(np.full((count, 66, 66), float(ctx.tower_id)))
    tree = fields if count > 1 else fields[0]
    halos = ctx.plan_halos(tree, 1, boundary="wrap")
    return Program(functools.partial(halos.fill, tree), lambda: fields[0])


def on_one_host(ours: Callable, other: Callable, name: str, on_ranks: bool) -> Contest:
    strategy = tc.MirroredStrategy(COUNT)
    first, second = (
        RANKS.contestant(label, simulations.on_strategy, make)
        if on_ranks
        else replace(simulations.on_towers(make, strategy), name=label)
        for label, make in [("towercore", ours), (name, other)]
    )
    return Contest(first, [second], close=lambda: (strategy.close(), RANKS.forget()))


def three_fields(on_ranks: bool) -> Contest:
    three, one = (functools.partial(filling_fields, count) for count in (3, 1))
    return on_one_host(three, one, "one field", on_ranks)


def with_rows(call: str, count: int, repeats: int, ctx: tc.InTowerContext) -> Program:
    """Rows go to random towers, and a tenth as many ghosts are of random rows.

    Each repeat has arrays of its own, so that few rows are no more in the cache than many.
    """
    rng, calls = np.random.default_rng(ctx.tower_id), []
    for _ in range(repeats):
        x, to = np.ones((count + count // 10, 3)), rng.integers(ctx.num_towers, size=count)
        wanted = rng.integers(count * ctx.num_towers, size=count // 10)
        ghosts = ctx.plan_ghosts(x, wanted)
        ways = {
            "route": functools.partial(ctx.route, x[:count], to),
            "plan_ghosts": functools.partial(ctx.plan_ghosts, x, wanted),
            "fill": functools.partial(ghosts.fill, x),
            "add_back": functools.partial(ghosts.add_back, x),
        }
        calls.append(ways[call])
    return Program(lambda: [each() is None for each in calls], lambda: x[:1])


def ten_times_the_rows(call: str, count: int) -> Contest:
    large, small = (functools.partial(with_rows, call, count // n, n) for n in (1, 10))
    return on_one_host(large, small, "ten calls with a tenth of the rows", True)


def compute(values: np.ndarray, passes: int) -> None:
    for _ in range(passes):
        np.sqrt(values, out=values)


@functools.cache
def workload() -> tuple[np.ndarray, int]:
    """An array, and the passes over it that take half as long as the transfer."""
    values, times = np.ones(50_000), []
    for _ in range(20):
        start = time.perf_counter()
        compute(values, 5)
        times.append((time.perf_counter() - start) / 5)
    return values, round(TRANSFER_BYTES / LINK_BYTES_PER_SECOND / 2 / np.median(times))


def overlapping(ctx: tc.InTowerContext) -> Program:
    x = np.full((2, TRANSFER_BYTES // 8), float(ctx.tower_id))
    ghosts, work = ctx.plan_ghosts(x, [1 - ctx.tower_id]), workload()

    def step() -> None:
        with ghosts.filling(x):
            compute(*work)

    return Program(step, lambda: x)


def in_turn(comm: Any) -> Program:
    x, other = np.full((2, TRANSFER_BYTES // 8), float(comm.rank)), 1 - comm.rank
    work = workload()
    return Program(lambda: (comm.Sendrecv(x[0], other, 0, x[1], other), compute(*work)), lambda: x)


def overlap() -> Contest:
    ranks = job_on(2, 1, "1gbit")
    return Contest(
        ranks.contestant("towercore", simulations.on_strategy, overlapping),
        [ranks.contestant("mpi4py Sendrecv, and then the work", simulations.on_mpi4py, in_turn)],
        close=ranks.forget,
    )
