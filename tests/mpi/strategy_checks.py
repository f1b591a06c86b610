"""Checks of what only MPIStrategy does. Every rank runs each."""

import contextlib
import dataclasses
import os
import pickle
import sys
import threading
import time
from functools import partial
from unittest import mock

import numpy as np
import pytest
from job import LAST, RANK, SIZE, WORLD, assert_same_bits, check, check_on_several, mixed_tree
from support.strategy_suite import in_towers

import towercore as tc


def assert_works(strategy):
    assert in_towers(strategy, lambda ctx: ctx.all_reduce(1)).values[0] == strategy.num_towers


@check
def the_layout_does_not_change_the_bits():
    for count in (1, 2, 4):
        trees = [mixed_tree(tower, "f2 f4", tower % 4) for tower in range(count * SIZE)]
        for weights in (None, [0.1 * tower + 0.3 for tower in range(len(trees))]):

            def tower(ctx, trees=trees, weights=weights):
                own = ctx.tower_id
                return ctx.all_reduce(trees[own], "mean", weight=weights and weights[own])

            with tc.mpi.MPIStrategy(devices=count) as strategy:
                for got in in_towers(strategy, tower).values:
                    assert_same_bits(got, tc.reduce(trees, "mean", weights=weights))


@check
def towers_that_add_nothing_leave_the_sign_of_zero():
    trees = [np.ones(1), None] * LAST + [np.ones(1), np.array([-0.0])]
    weights = [0, 1] * SIZE
    with tc.mpi.MPIStrategy(devices=2) as strategy:
        got = in_towers(
            strategy, lambda ctx: ctx.all_reduce(trees[ctx.tower_id], weight=ctx.local_id)
        )
    assert_same_bits(got.values[0], tc.reduce(trees, weights=weights))


@check
def ranks_share_out_their_cores():
    with tc.mpi.MPIStrategy() as strategy:
        assert (strategy.rank, strategy.num_ranks) == (RANK, SIZE)
        masks = strategy.for_each_tower(os.sched_getaffinity, 0).values
    cpus = [cpu for own in WORLD.allgather(masks) for mask in own for cpu in mask]
    cores = [device for device in tc.list_devices() if ":CPU:" in device.name]
    if len(cores) >= SIZE:
        assert len(cpus) == len(set(cpus))
    else:
        assert len(masks) == 1


@check
def variables_start_equal():
    before = tc.Variable(np.full(3, RANK + 1.0))
    with tc.mpi.MPIStrategy(devices=2, seed=5 + RANK) as strategy:
        assert strategy.seed == 5
        assert before.value.tolist() == [1, 1, 1]
        private = tc.Variable(np.full(7, 9)) if RANK == LAST else None
        pair = [tc.Variable(np.full(20_000, RANK + offset)) for offset in (10, 20)]
        seen = strategy.for_each_tower(lambda: [int(each.value[-1]) for each in pair])
        assert seen.values == ([10, 20], [10, 20])
        assert private is None or private.value[0] == 9


@check
def a_rank_that_runs_out_joins_with_weight_0():
    def batches(rank):
        return [
            {"x": np.full((2, 3), 10.0 * rank + i)} for i in range(0 if rank == 1 else rank + 1)
        ]

    def tower(ctx, shard):
        rows = shard["x"].shape[1]
        return ctx.all_reduce(shard["x"].mean() if rows else np.nan, "mean", weight=rows)

    with tc.mpi.MPIStrategy(devices=2) as strategy:
        stream = strategy.distribute_batches(batches(RANK), 1, per_rank=True)
        means = [in_towers(strategy, tower, shards).values[0] for shards in stream]
    every = [batches(rank) for rank in range(SIZE)]
    steps = range(max(map(len, every)))
    want = [np.mean([own[i]["x"] for own in every if i < len(own)]) for i in steps]
    np.testing.assert_allclose(means, want)


@check
def a_failing_reader_is_raised_on_all():
    def batches():
        yield np.ones(2)
        if RANK == LAST:
            raise OSError("unreadable")

    with tc.mpi.MPIStrategy(devices=1) as strategy, pytest.raises(OSError, match="unreadable"):
        list(strategy.distribute_batches(batches(), 0, per_rank=True))


def new_model():
    model = tc.nn.Sequential("m", [tc.nn.Linear("a", 3), tc.nn.Linear("b", 2)])
    model.build(np.ones((1, 4)))
    return model, tc.nn.Adam(model, learning_rate=0.1)


def values_of(model):
    return {path: np.array(variable.value) for path, variable in model.parameters().items()}


def train(strategy, model, optimizer):
    def tower(ctx, x):
        y, pullback = model.vjp(x)
        grads = pullback(y)[1]
        if ctx.tower_id:  # the others lack a path
            del grads[min(grads)]
        optimizer.apply(grads, weight=len(x))

    for _ in range(2):
        in_towers(strategy, tower, strategy.distribute(np.arange(44.0).reshape(11, 4), 0))


@check
def training_and_checkpoints_match_one_process():
    with tc.MirroredStrategy(2 * SIZE) as strategy:
        alone = new_model()
        train(strategy, *alone)
    with tc.mpi.MPIStrategy(devices=2) as strategy:
        together = new_model()
        train(strategy, *together)
        assert_same_bits(values_of(together[0]), values_of(alone[0]))
        tc.checkpoint.save(f"rank{RANK}.safetensors", *together)
        assert os.path.exists(f"rank{RANK}.safetensors") == (RANK == 0)
        with pytest.raises((OSError, tc.TowercoreError), match="missing"):
            tc.checkpoint.save("missing/file.safetensors", *together)
    for strategy in (tc.MirroredStrategy(3), tc.mpi.MPIStrategy(devices=1)):
        with strategy:
            loaded = new_model()
            tc.checkpoint.load("rank0.safetensors", *loaded)
            assert strategy.step == 2
            assert_same_bits(values_of(loaded[0]), values_of(alone[0]))


@check_on_several
def a_failure_matches_whatever_the_others_do():
    def persist(ctx):
        for _ in range(3):
            with contextlib.suppress(Exception):
                ctx.barrier()

    def merge(ctx):
        ctx.merge_call(lambda strategy, x: strategy.reduce(x), 1)

    with tc.mpi.MPIStrategy(devices=2) as strategy:
        for others in (lambda ctx: None, lambda ctx: ctx.all_reduce(1), merge, persist):

            def tower(ctx, others=others):
                ctx.barrier()
                return {}["lost"] if ctx.tower_id == 2 * LAST + 1 else others(ctx)

            with pytest.raises(KeyError, match="lost") as caught:
                in_towers(strategy, tower)
            notes = " ".join(caught.value.__notes__)
            assert f"tower {2 * LAST + 1}" in notes
            assert RANK == LAST or f"rank {LAST}" in notes
            assert_works(strategy)


@check_on_several
def failures_in_merge_functions_and_odd_exceptions():
    def merge(strategy):
        return 1 / RANK + tc.mpi.all_reduce(1)

    def unpicklable():
        if RANK == 0:
            raise ValueError(threading.Lock())

    with tc.mpi.MPIStrategy(devices=1) as strategy:
        with pytest.raises(ZeroDivisionError):
            in_towers(strategy, lambda ctx: ctx.merge_call(merge))
        with pytest.raises(tc.TowercoreError if RANK else ValueError, match="lock"):
            strategy.for_each_tower(unpicklable)
        with pytest.raises(tc.TowercoreError if RANK else SystemExit):
            strategy.for_each_tower(lambda: RANK or sys.exit(0))
        with pytest.raises(tc.ContextError, match="inside tower"):
            strategy.for_each_tower(tc.mpi.all_reduce, 1)
        assert_works(strategy)


@check_on_several
def a_rank_that_returns_early_is_named():
    with tc.mpi.MPIStrategy(devices=1) as strategy:
        message = r"(?s)rank 0: tower 0 .* returned.*rank 1: .*barrier\(\) at .*strategy_checks.py"
        with pytest.raises(tc.TowerMismatchError, match=message):
            in_towers(strategy, lambda ctx: RANK and ctx.barrier())
        assert_works(strategy)


@check
def construction():
    for bad, message in [
        ({"devices": 0}, "at least 1"),
        ({"timeout": 0}, "timeout must be"),
        ({"sequential": "no"}, "True or False"),
    ]:
        with pytest.raises(tc.InvalidArgumentError, match=message):
            tc.mpi.MPIStrategy(**(bad if RANK == LAST else {}))
    with tc.mpi.MPIStrategy(devices=1, seed=3) as strategy:
        twin = pickle.loads(pickle.dumps(strategy))
        assert (twin, twin.seed) == (strategy, 3)
        assert_works(twin)
    with pytest.raises(tc.ContextError, match="closed"):
        assert_works(strategy)
    half = WORLD.Split(RANK % 2)
    with tc.mpi.MPIStrategy(half, 2) as strategy:
        assert strategy.num_towers == 2 * half.size
        assert_works(strategy)


@check_on_several
def an_update_that_fails_on_one_rank_is_made_on_none():
    failures = []

    def decay(weights):
        if failures and RANK == LAST:
            raise failures[0]
        return 0.0, 0 * weights

    class Model(tc.nn.Layer):
        def forward_without_context(self, x, mode):
            return x * self.get_parameter("w", float, (1,), lambda *_: [0.0], decay)

    with tc.mpi.MPIStrategy(devices=2) as strategy:
        model = Model("m").build(np.ones(1))
        optimizer = tc.nn.SGD(model, 1.0)
        strategy.for_each_tower(optimizer.apply, {"m/w": -np.ones(1)})
        failures.append(MemoryError())
        with pytest.raises(MemoryError):
            strategy.for_each_tower(optimizer.apply, {"m/w": -np.ones(1)})
        failures.clear()
        strategy.for_each_tower(optimizer.apply, {"m/w": -np.ones(1)})
        assert (strategy.step, model.parameters()["m/w"].value[0]) == (2, 2)


@check_on_several
def an_exception_that_cannot_travel_still_reaches_every_rank():
    @dataclasses.dataclass(frozen=True)
    class OddError(Exception):
        def __str__(self):
            raise RuntimeError

    def step():
        if RANK == LAST:
            raise OddError
        tc.current_tower_context().barrier()

    with tc.mpi.MPIStrategy(devices=1) as strategy:
        with pytest.raises(OddError if RANK == LAST else tc.TowercoreError) as caught:
            strategy.for_each_tower(step)
        assert RANK == LAST or str(caught.value) == f"rank {LAST} failed with OddError"
        assert strategy.reduce(strategy.for_each_tower(lambda: 1)) == SIZE


@check_on_several
def equal_batches_pass_whatever_their_keys_and_whoever_brings_them():
    with tc.mpi.MPIStrategy(devices=1) as strategy:
        shards = strategy.distribute({object(): np.ones(SIZE), object(): np.ones((SIZE, 2))}, 0)
        assert strategy.for_each_tower(len, shards).values == (2,)
        assert strategy.for_each_tower(bool, shards if RANK else None).values == (RANK > 0,)


@check_on_several
def a_failure_on_one_rank_cancels_the_towers_of_all():
    def step(ctx, fails):
        if fails and RANK == LAST:
            raise ZeroDivisionError
        deadline = time.monotonic() + (30 if fails else 0.12)
        while not ctx.cancelled and time.monotonic() < deadline:
            time.sleep(0.01)
        seen.append(ctx.cancelled)

    with tc.mpi.MPIStrategy(devices=1) as strategy:
        seen = []
        with pytest.raises(ZeroDivisionError):
            in_towers(strategy, lambda ctx: (ctx.barrier(), step(ctx, True)))
        in_towers(strategy, step, False)
        assert seen == [True] * (RANK != LAST) + [False]


@check_on_several
def arguments_that_one_rank_refuses_are_refused_on_all():
    with tc.mpi.MPIStrategy(devices=1) as strategy:
        values = tc.PerDevice([1] * (1 + (RANK == LAST)))
        for call in (partial(strategy.for_each_tower, int), strategy.reduce):
            with pytest.raises(tc.InvalidArgumentError, match="one for each tower"):
                call(values)
            assert_works(strategy)


@check_on_several
def new_variables_are_equalized_on_all_ranks_or_on_none():
    with tc.mpi.MPIStrategy(devices=1) as strategy:
        variable = tc.Variable(RANK, name="differs")
        failing = mock.patch("towercore.distribute._mirror.copy", side_effect=MemoryError)
        with failing if RANK == LAST else contextlib.nullcontext(), pytest.raises(MemoryError):
            assert_works(strategy)
        assert_works(strategy)
        assert variable.value == 0


@check
def one_ranks_pickle_gives_each_rank_its_own_devices():
    with tc.mpi.MPIStrategy() as strategy:
        pickled = WORLD.bcast(pickle.dumps(strategy))
        with pickle.loads(pickled) as copy:
            assert copy.devices == strategy.devices
