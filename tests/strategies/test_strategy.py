import contextvars
import gc
import os
import pickle
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import threadpoolctl
from support.strategy_suite import CHECKS, in_towers

import towercore as tc


class Reverser(tc.Packer):
    """A user's packer, which has no `out` and its own kind of information."""

    calls = 0

    def pack(self, grouped):
        self.calls += 1
        return [values[::-1] for values in grouped], "reversed"

    def unpack(self, packed, info):
        assert info == "reversed"
        return [values[::-1] for values in packed]


STRATEGIES = {
    "default": tc.current_strategy,
    "one": lambda: tc.MirroredStrategy(1),
    "cores": tc.MirroredStrategy,
    "numa": lambda: tc.MirroredStrategy("numa"),
    "five": lambda: tc.MirroredStrategy(5),
    "sequential": lambda: tc.MirroredStrategy(3, sequential=True),
    "packer": lambda: tc.MirroredStrategy(3, packer=tc.AggregateSmallTensorsPacker(1024, 2)),
    "own packer": lambda: tc.MirroredStrategy(2, packer=Reverser()),
}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("kind", STRATEGIES)
def test_suite(kind, check):
    strategy = STRATEGIES[kind]()
    check(strategy)
    strategy.close()


@pytest.fixture
def strategy():
    with tc.MirroredStrategy(3) as strategy:
        yield strategy


def test_towers_run_at_once_on_long_lived_daemon_threads(strategy):
    barrier = threading.Barrier(3, timeout=20)

    def tower():
        barrier.wait()
        return threading.current_thread()

    threads = strategy.for_each_tower(tower).values
    assert strategy.for_each_tower(tower).values == threads
    assert all(thread.daemon for thread in threads)
    strategy.close()
    assert not any(thread.is_alive() for thread in threads)
    with pytest.raises(tc.ContextError, match="closed"):
        strategy.for_each_tower(tower)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs affinity")
def test_towers_are_pinned():
    with tc.MirroredStrategy() as strategy:
        seen = strategy.for_each_tower(lambda: (tc.current_device(), os.sched_getaffinity(0)))
    assert seen.values == tuple((d.name, set(d.cpus)) for d in strategy.devices)


def test_garbage_collection_ends_the_threads():
    threads = tc.MirroredStrategy(2).for_each_tower(threading.current_thread).values
    gc.collect()
    for thread in threads:
        thread.join(20)
        assert not thread.is_alive()


def test_sequential_towers_take_turns():
    order = []

    def tower(ctx):
        for _ in range(3):
            order.append(ctx.tower_id)
            threading.Event().wait(0.001 * (3 - ctx.tower_id))
            order.append(ctx.tower_id)
            ctx.barrier()

    with tc.MirroredStrategy(3, sequential=True) as strategy:
        in_towers(strategy, tower)
    assert order == [0, 0, 1, 1, 2, 2] * 3


def test_the_packer_is_used():
    packer = Reverser()
    with tc.MirroredStrategy(2, packer=packer) as strategy:
        strategy.reduce(in_towers(strategy, lambda ctx: ctx.all_reduce([1, 2.0])))
    assert packer.calls == 2


def test_arguments_are_unwrapped_anywhere_and_the_rest_shared(strategy):
    shared, loop = [], []
    loop.append(loop)
    own = tc.PerDevice("abc")
    result = strategy.for_each_tower(
        lambda a, b, c: (a, b, c), {"x": [own], "s": shared}, loop, c=own
    )
    for letter, (a, b, c) in zip("abc", result.values, strict=True):
        assert (a["x"], c) == ([letter], letter)
        assert a["s"] is shared
        assert b is loop


def test_per_device_is_unzipped_and_not_iterated(strategy):
    result = in_towers(strategy, lambda ctx: (ctx.tower_id, {"g": -ctx.tower_id}))
    with pytest.raises(TypeError, match="unzip"):
        _, _, _ = result
    ids, grads = result.unzip()
    assert (ids.values, grads.unzip()["g"].values) == ((0, 1, 2), (0, -1, -2))
    assert ids.devices == strategy.devices


def test_context_variables_reach_towers_and_do_not_come_back(strategy):
    variable = contextvars.ContextVar("variable")
    variable.set("caller")

    def tower():
        seen = variable.get(), np.geterr()["divide"]
        variable.set("tower")
        return seen

    with np.errstate(divide="raise"):
        for _ in range(2):
            assert strategy.for_each_tower(tower).values == (("caller", "raise"),) * 3
    assert variable.get() == "caller"


def test_contexts_are_frozen_values(strategy):
    for make in (lambda: tc.InTowerContext(strategy, 1), lambda: tc.CrossTowerContext(strategy)):
        context = make()
        assert {context, make(), pickle.loads(pickle.dumps(context))} == {context}
        assert "MirroredStrategy" in repr(context)
        with pytest.raises(AttributeError):
            context.strategy = None
        with context.scope():
            assert tc.current_context() is context
    assert tc.InTowerContext(strategy, 0) != tc.InTowerContext(strategy, 1)
    assert tc.InTowerContext(strategy, 0) != tc.InTowerContext(tc.MirroredStrategy(3), 0)


def test_a_strategy_pickles_as_its_configuration():
    original = tc.MirroredStrategy(3, seed=7, packer=tc.AggregateSmallTensorsPacker())
    with pickle.loads(pickle.dumps(original)) as copy:
        assert (copy.seed, copy.devices) == (7, original.devices)
        assert in_towers(copy, lambda ctx: ctx.all_reduce(1)).values == (3, 3, 3)


def test_blas_has_one_thread_in_scope():
    def blas_threads():
        return {
            i["num_threads"] for i in threadpoolctl.threadpool_info() if i["user_api"] == "blas"
        }

    before = blas_threads()
    strategy = tc.MirroredStrategy(1)
    assert strategy.for_each_tower(blas_threads).values[0] <= {1}
    with strategy:
        assert blas_threads() <= {1}
    assert blas_threads() == before


def test_calls_from_several_threads_on_several_strategies(strategy):
    def call(index):
        chosen = (strategy, other)[index % 2]
        result = in_towers(chosen, lambda ctx: int(ctx.all_reduce(index)))
        return result.values == (index * chosen.num_towers,) * chosen.num_towers

    with tc.MirroredStrategy(2) as other, ThreadPoolExecutor(4) as pool:
        assert all(pool.map(call, range(80)))


def test_64_towers():
    with tc.MirroredStrategy(tc.simulated_devices(64)) as strategy:
        totals = in_towers(strategy, lambda ctx: ctx.all_reduce(np.full(50_000, ctx.tower_id)))
    assert all((total == 2016).all() for total in totals.values)


def test_fetch_takes_one_copy_of_equal_values(strategy):
    assert strategy.fetch(in_towers(strategy, lambda ctx: {"n": ctx.all_reduce(1)})) == {"n": 3}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: tc.InTowerContext(s, 3), r"tower_id must be from 0 to 2, got 3"),
        (lambda s: tc.InTowerContext(s, -1), r"tower_id must be from 0 to 2, got -1"),
        (lambda s: tc.CrossTowerContext("s"), "expected a DistributionStrategy"),
        (lambda s: s.distribute((np.ones(3), np.ones(4)), 0), r"\[1\]: expected length 3.*got 4"),
        (lambda s: s.distribute({"x": np.ones(3)}, 1), r"\['x'\]: axis 1 is out of range"),
        (lambda s: s.distribute(np.ones(3), "0"), "axis must be an integer"),
        (lambda s: s.distribute_batches(3, 0), "expected an iterable"),
        (lambda s: s.for_each_tower(print, tc.PerDevice([1])), "3 values, one for each tower"),
        (lambda s: s.for_each_tower(3), "must be a function"),
        (lambda s: s.reduce([1, 2, 3]), "expects a PerDevice"),
        (
            lambda s: s.reduce(tc.PerDevice([[np.ones(1)], [np.ones(1)], [np.ones(1, "f4")]])),
            r"tower 2 at \[0\]: expected dtype",
        ),
        (lambda s: s.gather(tc.PerDevice([np.ones(1)] * 2 + [1.0]), 0), "tower 2: expected shape"),
        (lambda s: s.fetch(tc.PerDevice([1, 1, 2])), "tower 2 differs"),
        (lambda s: s.update(3, print), "expected a Variable"),
        (lambda s: setattr(s, "step", -1), "step must be at least 0"),
        (lambda s: in_towers(s, lambda ctx: ctx.all_reduce(1, "avg")), "op must be 'sum'"),
        (lambda s: in_towers(s, lambda ctx: ctx.broadcast(1, 3)), "root must be from"),
        (lambda s: in_towers(s, lambda ctx: ctx.all_reduce(1, "mean", weight=0)), "all 0"),
        (lambda s: tc.MirroredStrategy(timeout=0), "timeout must be more than 0"),
        (lambda s: tc.MirroredStrategy(packer=print), "expected a Packer"),
        (lambda s: tc.MirroredStrategy(seed=-1), "seed must be at least 0"),
    ],
)
def test_refusals(strategy, call, message):
    with pytest.raises(tc.InvalidArgumentError, match=message):
        call(strategy)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("for_each_tower", (print,)),
        ("distribute", (np.ones(3), 0)),
        ("distribute_batches", ([], 0)),
        ("gather", (1, 0)),
        ("reduce", (1,)),
        ("broadcast", (1,)),
        ("update", (tc.Variable(1), print)),
        ("fetch", (1,)),
        ("close", ()),
    ],
)
def test_cross_tower_calls_are_refused_in_a_tower(strategy, name, args):
    with pytest.raises(tc.ContextError, match=f"{name} works across towers"):
        strategy.for_each_tower(lambda: getattr(strategy, name)(*args))


def test_collectives_are_refused_outside_their_tower(strategy):
    def from_another_thread(ctx):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(contextvars.copy_context().run, ctx.barrier).result()

    for call in (
        in_towers(strategy, lambda ctx: ctx).values[0].barrier,
        lambda: in_towers(strategy, lambda ctx: tc.InTowerContext(strategy, 0).barrier()),
        lambda: in_towers(strategy, lambda ctx: ctx.merge_call(lambda _: ctx.barrier())),
        lambda: in_towers(strategy, from_another_thread),
    ):
        with pytest.raises(tc.ContextError, match=r"barrier must be called by tower \d itself"):
            call()
    with pytest.raises(tc.ContextError, match="merge function cannot start it"):
        in_towers(strategy, lambda ctx: ctx.merge_call(lambda s: s.for_each_tower(print)))


def test_a_simulated_tower_obeys_the_thread_limit():
    with threadpoolctl.threadpool_limits(1), tc.MirroredStrategy(["/sim:0"]) as strategy:
        assert strategy.for_each_tower(tc.get_num_threads).values == (1,)


@pytest.mark.parametrize(
    "call",
    [
        lambda ctx, n: ctx.all_reduce(np.ones(n)),
        lambda ctx, n: ctx.all_gather([np.ones(1)] * n, 0),
        lambda ctx, n: ctx.all_gather(np.ones((1, n)), 0),
        lambda ctx, n: ctx.all_gather(tc.IndexedSlices([0], [[1.0]], (n, 1)), 1),
    ],
)
def test_values_that_do_not_fit_show_a_public_error(call):
    with tc.MirroredStrategy(2) as strategy, pytest.raises(tc.TowerMismatchError) as caught:
        in_towers(strategy, lambda ctx: call(ctx, ctx.tower_id + 1))
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, tc.InvalidArgumentError)
        assert ".TowerMismatchError: tower 1" in traceback.format_exception_only(error)[0]
        assert "Raised in tower" in error.__notes__[0]


def test_only_the_last_with_block_of_any_thread_closes():
    def visit():
        with strategy:
            return strategy.for_each_tower(int).values

    with tc.MirroredStrategy(2) as strategy, ThreadPoolExecutor(1) as pool:
        assert pool.submit(visit).result(30) == visit() == (0, 0)
    with pytest.raises(tc.ContextError, match="closed"):
        strategy.for_each_tower(int)


def test_fetch_matches_nans_and_reads_variables_anywhere():
    with tc.MirroredStrategy(2) as strategy:
        for nan in (np.array(np.nan, ml_dtypes.bfloat16), np.array("NaT", "M8[s]")):
            assert strategy.fetch(tc.PerDevice([nan, nan.copy()])) is nan
        variables = [tc.Variable([1.0]), tc.TowerLocalVariable([2.0])]
        fetched = strategy.fetch(tc.PerDevice([variables, list(variables)]))
        assert [array.tolist() for array in fetched] == [[1.0], [4.0]]
        assert np.asarray(variables[1]).tolist() == [4.0]


def test_arguments_of_the_wrong_kind_are_named():
    with pytest.raises(tc.InvalidArgumentError, match="values: expected"):
        tc.PerDevice(3)
    with pytest.raises(tc.InvalidArgumentError, match="fn must be"):
        tc.current_strategy().update(tc.Variable(1.0), 2.0)
