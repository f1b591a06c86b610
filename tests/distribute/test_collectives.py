import pickle
import signal
import threading
import time

import numpy as np
import pytest
from support import c_api
from support.collective_suite import CHECKS, all_reduce_from_c, mixed_run
from support.strategy_suite import in_towers

import towercore as tc

pytestmark = pytest.mark.timeout(100)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(
    ("count", "sequential"),
    [(1, False), (2, False), (5, False), (3, True), *(slow(n, n == 7) for n in (3, 4, 6, 7, 8))],
)
def test_suite(count, sequential, check):
    with tc.MirroredStrategy(count, sequential=sequential) as strategy:
        check(strategy)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "sequential"), [(2, False), (5, False), (4, True)])
def test_a_long_mixed_run(count, sequential):
    with tc.MirroredStrategy(count, sequential=sequential) as strategy:
        mixed_run(strategy, count, 1000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ctx: ctx.scan(1, "max", inclusive=False), "'max' of nothing"),
        (lambda ctx: ctx.scan(1, "median"), "op"),
        (lambda ctx: ctx.shift(1, 0.5), "offset"),
        (lambda ctx: ctx.shift(1, wrap="no"), "wrap"),
        (lambda ctx: ctx.all_to_all(np.ones(2), "rows", 0), "split_axis"),
        (lambda ctx: ctx.split("red"), "color"),
        (lambda ctx: ctx.split(ctx.tower_id).broadcast(1, root=1), "root"),
        (lambda ctx: ctx.rng_for(-1), "index"),
    ],
)
def test_refusals(call, message):
    with tc.MirroredStrategy(2) as strategy, pytest.raises(tc.InvalidArgumentError, match=message):
        in_towers(strategy, call)


def test_the_largest_offsets():
    def tower(ctx):
        return int(ctx.shift(ctx.tower_id, 2**63 - 1)), ctx.shift(1, -(2**63), wrap=False)

    with tc.MirroredStrategy(3) as strategy:
        assert in_towers(strategy, tower).values == ((2, None), (0, None), (1, None))


def test_objects_are_not_copied_in_one_process():
    locks = [threading.Lock(), threading.Lock()]
    with tc.MirroredStrategy(2) as strategy:
        result = in_towers(strategy, lambda ctx: ctx.all_gather_object(locks[ctx.tower_id]))
    assert result.values == (locks, locks)


def test_a_group_belongs_to_its_tower():
    def tower(ctx):
        group = ctx.split(0)
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(group)
        with pytest.raises(tc.ContextError, match=f"tower {1 - ctx.tower_id} itself"):
            ctx.all_gather_object(group)[1 - ctx.tower_id].barrier()
        group.barrier()

    with tc.MirroredStrategy(2) as strategy:
        in_towers(strategy, tower)
    with pytest.raises(tc.ContextError, match="split"):
        tc.TowerGroup()


def test_a_group_that_keeps_meeting_does_not_put_off_the_timeout():
    def tower(ctx):
        group = ctx.split(ctx.tower_id // 2)
        while not ctx.cancelled:
            time.sleep(0.002) if ctx.tower_id == 3 else group.barrier()

    expected = pytest.raises(tc.TowerTimeoutError, match=r"tower 3 on .* is still running")
    with tc.MirroredStrategy(4, timeout=0.3) as strategy, expected:
        in_towers(strategy, tower)


def test_a_cancelled_call_from_c_has_finished_with_its_arrays():
    """The caller may free them as soon as the call returns."""
    values, marks = np.ones(1 << 21), []
    outs = [np.zeros_like(values) for _ in range(4)]
    main = threading.get_ident()

    def tower(ctx):
        out = outs[ctx.tower_id]
        if ctx.all_reduce(1) and ctx.tower_id == 0:
            threading.Timer(0.02, signal.pthread_kill, [main, signal.SIGINT]).start()
        while all_reduce_from_c("sum", values, out) == c_api.OK:
            pass
        out[::4096] = -1
        time.sleep(0.03)
        marks.append(set(out[::4096]))

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with tc.MirroredStrategy(4) as strategy:
            for _ in range(8):
                with pytest.raises(KeyboardInterrupt):
                    in_towers(strategy, tower)
    finally:
        signal.signal(signal.SIGINT, before)
    assert marks
    assert all(mark == {-1} for mark in marks)


def draws(count, seed, steps=0):
    def tower(ctx):
        return {task: ctx.rng_for(task).random() for task in range(ctx.tower_id, 6, ctx.num_towers)}

    with tc.MirroredStrategy(count, seed=seed) as strategy:
        optimizer = tc.nn.SGD(tc.nn.Linear("fit", 1).build(np.ones((1, 1))), 1.0)
        for _ in range(steps):
            strategy.for_each_tower(optimizer.apply, {"fit/bias": np.ones(1)})
        parts = in_towers(strategy, tower).values
    return {task: value for part in parts for task, value in part.items()}


def test_a_task_draws_the_same_on_any_number_of_towers():
    assert draws(1, 2**100) == draws(4, 2**100)
    assert draws(1, 7, steps=1) == draws(3, 7, steps=1)
    everything = [draws(2, 7), draws(2, 7, steps=1), draws(2, 7 + 2**64)]
    assert len({value for each in everything for value in each.values()}) == 18
