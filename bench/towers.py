"""Contests for what device scopes and towers cost, and what towers gain."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

import towercore as tc
from bench.contest import Contest, Contestant


def scope_cost():
    core = tc.list_devices()[0]
    cpus, everywhere = set(core.cpus), os.sched_getaffinity(0)

    @contextmanager
    def on_that_core():
        os.sched_setaffinity(0, cpus)
        os.sched_setaffinity(0, everywhere)  # The thread stays where it is, free to leave.
        yield

    def ours(inside=int):
        with tc.device("/cpu:0"):
            return inside()

    def bare(inside=int):
        os.sched_setaffinity(0, cpus)
        result = inside()
        os.sched_setaffinity(0, everywhere)
        return result

    def mask():
        return sorted(os.sched_getaffinity(0))

    return Contest(
        Contestant("towercore", ours, lambda: ours(mask), scope=on_that_core),
        [Contestant("os.sched_setaffinity twice", bare, lambda: bare(mask), scope=on_that_core)],
    )


def empty_call(towers: int, idle_seconds: float = 0.0) -> Contest:
    strategy, pool = tc.MirroredStrategy(towers), ThreadPoolExecutor(towers)

    def nothing(_: object = None) -> int:
        return 0

    def after_idling(contestant: Contestant) -> Contestant:
        def clock(calls: int) -> float:
            return sum(contestant.single_calls(min(calls, 10), idle_seconds)) * max(calls / 10, 1)

        return replace(contestant, clock=clock) if idle_seconds else contestant

    ours = Contestant(
        "towercore", lambda: strategy.for_each_tower(nothing).values, scope=strategy.scope
    )
    peer = Contestant("ThreadPoolExecutor.map", lambda: list(pool.map(nothing, range(towers))))
    return Contest(
        after_idling(ours), [after_idling(peer)], close=lambda: (strategy.close(), pool.shutdown())
    )


def small_all_reduce(towers):
    strategy, pool = tc.MirroredStrategy(towers), ThreadPoolExecutor(towers)
    value = np.arange(64, dtype=np.float32)

    def step():
        return tc.current_tower_context().all_reduce(value)

    def by_hand():
        total = sum(pool.map(lambda _: value, range(towers)))
        return list(pool.map(lambda _: total.copy(), range(towers)))

    return Contest(
        Contestant("towercore", lambda: strategy.for_each_tower(step).values, scope=strategy.scope),
        [Contestant("ThreadPoolExecutor.map twice", by_hand)],
        close=lambda: (strategy.close(), pool.shutdown()),
    )


def two_against_one(size, layers):
    """Two shards through ``layers`` products of ``size`` x ``size``, on two cores and on one."""
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((size, size), np.float32) / np.float32(size**0.5)
    shards = rng.standard_normal((2, size, size), np.float32)
    one, two = tc.MirroredStrategy(["/cpu:0"]), tc.MirroredStrategy(["/cpu:0", "/cpu:1"])

    def network(x):
        for _ in range(layers):
            x = np.tanh(x @ weights)
        return x

    def own_shard():
        return network(shards[tc.current_tower_context().tower_id])

    def both_shards():
        return [network(shard) for shard in shards]

    return Contest(
        Contestant("towercore", lambda: two.for_each_tower(own_shard).values, scope=two.scope),
        [Contestant("one tower", lambda: one.for_each_tower(both_shards).values, scope=one.scope)],
        tolerance=1e-4,
        close=lambda: (one.close(), two.close()),
    )
