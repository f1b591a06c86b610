"""Contests for cold calls, a busy machine and transposing copies."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

import towercore as tc
from bench import kernels, workloads
from bench.contest import Contest, Contestant
from bench.recurrent import normal


def partition(nbytes: int) -> Contest:
    """Against NumPy alone, which has no pool to wake or wait for."""
    contest = kernels.partition((nbytes // 2048, 512), 4, 1, out=True)
    return replace(contest, peers=contest.peers[:1])


def reduce(nbytes: int) -> Contest:
    """The sum of two arrays of ``nbytes`` each."""
    pair = workloads.arrays([(nbytes // 4,)] * 2)
    out = np.empty_like(pair[0])
    return Contest(
        Contestant("towercore", lambda: tc.reduce(pair, out=out)),
        [Contestant("np.add", lambda: np.add(*pair, out=out))],
        reset=partial(workloads.wipe, [out]),
    )


def lstm(steps: int, batch: int, hidden: int, backward: bool = False) -> Contest:
    rnn, x = tc.nn.RNN("rnn", tc.nn.LSTMCell("lstm", hidden)), normal(steps, batch, hidden)
    run = (lambda: rnn.vjp(x)[1](x)) if backward else (lambda: rnn(x))
    return Contest(Contestant("towercore", run), [])


@contextmanager
def one_thread() -> Iterator[None]:
    tc.set_num_threads(1)
    try:
        yield
    finally:
        tc.set_num_threads(None)


def against_one_thread(setup: Callable[[], Contest]) -> Contest:
    contest = setup()
    alone = replace(contest.ours, name="itself on one thread", scope=one_thread)
    return replace(contest, peers=[alone])


def barriers(count: int) -> Contest:
    strategy, pool = tc.MirroredStrategy(["/cpu:0", "/cpu:1"]), ThreadPoolExecutor(2)
    barrier = threading.Barrier(2)

    def ours() -> int:
        meet = tc.current_tower_context().barrier
        for _ in range(count):
            meet()
        return count

    def theirs(device: tc.Device) -> int:
        os.sched_setaffinity(0, device.cpus)
        for _ in range(count):
            barrier.wait()
        return count

    return Contest(
        Contestant("towercore", lambda: strategy.for_each_tower(ours).values, scope=strategy.scope),
        [Contestant("pinned threading.Barrier", lambda: list(pool.map(theirs, strategy.devices)))],
        close=lambda: (strategy.close(), pool.shutdown()),
    )


def transposed_partition(shape: tuple[int, int], dtype: str) -> Contest:
    x = workloads.array(shape, dtype, "transposed")
    straight = np.ascontiguousarray(x)
    parts = [part.copy() for part in np.split(straight, 4, 1)]
    return Contest(
        Contestant("towercore", lambda: tc.partition(x, 4, 1, out=parts)),
        [Contestant("itself on a contiguous one", lambda: tc.partition(straight, 4, 1, out=parts))],
        reset=partial(workloads.wipe, parts),
    )
