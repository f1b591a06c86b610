"""The checks of plans that ranks also run, and what holds of plans in one process."""

import copy
import gc
import mmap
import os
import signal
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
from support.plan_suite import CHECKS, ring_of
from support.strategy_suite import in_towers

import towercore as tc

pytestmark = pytest.mark.timeout(100)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(
    ("count", "sequential"),
    [(1, False), (2, False), (3, True)]
    + [pytest.param(n, False, marks=pytest.mark.slow) for n in (3, 4, 5, 6, 7)],
)
def test_suite(count, sequential, check):
    with tc.MirroredStrategy(count, sequential=sequential) as strategy:
        check(strategy)


def test_the_towers_share_out_the_rows(small_thresholds):
    with tc.MirroredStrategy(2) as strategy:
        CHECKS[0](strategy)


def test_a_tower_gets_ahead_of_one_that_is_no_partner():
    has_filled = threading.Event()

    def tower(ctx):
        plan = ctx.plan_ghosts(x := np.ones(2), [[1], [0], [2]][ctx.tower_id])
        assert ctx.tower_id < 2 or has_filled.wait(20)
        plan.fill(x)
        has_filled.set()

    with tc.MirroredStrategy(3) as strategy:
        in_towers(strategy, tower)


def test_a_plan_is_refused_on_another_tower_and_after_its_strategy_has_closed():
    for kind in tc.DistributionStrategy, lambda: tc.MirroredStrategy(2):
        with kind() as strategy:
            x, plans = in_towers(strategy, ring_of, 3).unzip()
            if strategy.num_towers > 1:
                with pytest.raises(tc.ContextError, match=r"must be called by tower . itself"):
                    strategy.for_each_tower(tc.Exchange.fill, tc.PerDevice(plans.values[::-1]), x)
        with kind() as other, pytest.raises(tc.ContextError, match="the strategy that made it"):
            other.for_each_tower(tc.Exchange.fill, plans, x)
    assert repr(plans.values[1]) == "Exchange(ghosts of tower 1, with towers (0,))"
    with pytest.raises(TypeError, match="cannot be pickled"):
        copy.copy(plans.values[0])
    with pytest.raises(tc.ContextError, match="made by a tower"):
        tc.Exchange()


def test_a_plan_keeps_neither_its_arrays_nor_its_strategy_alive():
    strategy = tc.MirroredStrategy(2)
    x, plans = in_towers(strategy, ring_of, 3).unzip()
    references = weakref.ref(x.values[0]), weakref.ref(strategy)
    del x, strategy
    # Without a GIL, a tower's thread may let go just after the call has returned.
    deadline = time.monotonic() + 20
    while any(reference() is not None for reference in references):
        assert time.monotonic() < deadline, plans
        gc.collect()
        time.sleep(0.01)


@pytest.mark.slow
def test_fills_count_as_progress_and_a_timeout_names_the_partner():
    def tower(ctx, stalls):
        x, plan = ring_of(ctx, 1)
        while stalls and ctx.tower_id and not ctx.cancelled:
            time.sleep(0.01)
        for _ in range(12):
            time.sleep(0.1)
            plan.fill(x)

    with tc.MirroredStrategy(2, timeout=0.8) as strategy:
        in_towers(strategy, tower, False)
        with pytest.raises(tc.TowerTimeoutError, match=r"is in a fill at .*waits for tower 1"):
            in_towers(strategy, tower, True)


def test_ctrl_c_ends_a_loop_of_fills(request):
    # A job in the background starts with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def tower(ctx):
        x, plan = ring_of(ctx, 1)
        if ctx.tower_id:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        while True:
            plan.fill(x)

    with tc.MirroredStrategy(2) as strategy:
        with pytest.raises(KeyboardInterrupt) as raised:
            in_towers(strategy, tower)
        assert "Left behind" not in str(getattr(raised.value, "__notes__", ""))


def test_a_circle_of_different_fills_is_found():
    def tower(ctx):
        x = np.ones(2)
        pairs = [{0: [1], 1: [0]}, {1: [2], 2: [1]}, {2: [0], 0: [2]}]
        plans = [ctx.plan_ghosts(x, pair.get(ctx.tower_id, [ctx.tower_id])) for pair in pairs]
        plans[ctx.tower_id].fill(x)

    with (
        tc.MirroredStrategy(3) as strategy,
        pytest.raises(tc.TowerMismatchError, match="wait for each other in different calls"),
    ):
        in_towers(strategy, tower)


def test_a_trace_has_the_fills():
    def tower(ctx):
        x, plan = ring_of(ctx, 1)
        plan.fill(x)
        plan.add_back(ctx.route(x, [0, 1]))

    with tc.MirroredStrategy(2) as strategy, tc.trace() as trace:
        in_towers(strategy, tower)
    names = [
        event.name for event in trace.events if event.kind == "collective" and event.tower == 1
    ]
    assert names == ["plan_ghosts", "fill", "route", "add_back"]


def test_a_filling_that_never_ends_is_no_obstacle_to_later_plans():
    def tower(ctx):
        for _ in range(20):
            x, plan = ring_of(ctx, 1)
            plan.filling(x).__enter__()
            del plan
        x, plan = ring_of(ctx, 1)
        plan.fill(x)
        return x[1, 0]

    with tc.MirroredStrategy(2) as strategy:
        assert in_towers(strategy, tower).values == (1, 0)


@pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="a sanitizer has memory of its own")
def test_small_messages_touch_little_of_their_rings():
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    def tower(ctx, x, plan):
        for _ in range(150):
            plan.fill(x)

    with tc.MirroredStrategy(16) as strategy:
        x = in_towers(strategy, lambda ctx: np.ones((17, 60)))
        plans = in_towers(strategy, lambda ctx, x: ctx.plan_ghosts(x, range(16)), x)
        before = resident_bytes()
        in_towers(strategy, tower, x, plans)
        assert resident_bytes() - before < 16 * 15 * max(16 << 10, 2 * mmap.PAGESIZE)


@pytest.mark.peer
def test_units_and_names_of_dimensions_must_agree():
    import astropy.units as units
    import xarray

    def tower(ctx):
        x, unit = np.ones((3, 3)), [units.m, units.km][ctx.tower_id]
        for odd, word in (
            (x * unit, "km"),
            (xarray.DataArray(x, dims=[*"xyx"[ctx.tower_id :][:2]]), "y"),
        ):
            for make in lambda odd: ctx.plan_halos(odd, 1), lambda odd: ctx.plan_ghosts(odd, [0]):
                with pytest.raises(tc.TowerMismatchError, match=word):
                    make(odd)
        assert ctx.route(x * units.m, [0, 1, 1]).unit == units.m
        ctx.plan_halos(x, 1).fill(x * unit)

    with tc.MirroredStrategy(2) as strategy, pytest.raises(tc.TowerMismatchError, match="units"):
        in_towers(strategy, tower)
