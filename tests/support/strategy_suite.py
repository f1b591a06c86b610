"""Checks that hold for every strategy. Under MPI, every rank runs each of them."""

import numpy as np
import pytest

import towercore as tc

CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def in_towers(strategy, function, *args):
    return strategy.for_each_tower(lambda *a: function(tc.current_tower_context(), *a), *args)


def coded(tower, size=5):
    """Integers that encode tower and position."""
    return 1000 * tower + np.arange(size)


@check
def contexts(strategy):
    result = in_towers(strategy, lambda ctx: (ctx, ctx.local_id, tc.current_strategy()))
    assert tc.current_tower_context() is None
    for local, (ctx, local_id, current) in enumerate(result.values):
        assert ctx == tc.InTowerContext(strategy, result.tower_ids[local])
        assert (local_id, ctx.num_towers) == (local, strategy.num_towers)
        assert current is strategy


@check
def all_reduce_every_op(strategy):
    stacked = np.stack([coded(t) % 7 + 1 for t in range(strategy.num_towers)])

    def tower(ctx):
        for op in ("sum", "mean", "min", "max", "prod"):
            own = {"x": stacked[ctx.tower_id], "rest": (None, 2.0)}
            result = ctx.all_reduce(own, op)
            np.testing.assert_array_equal(result["x"], getattr(np, op)(stacked, 0), strict=True)
            assert result["rest"] == (None, getattr(np, op)([2.0] * ctx.num_towers))

    in_towers(strategy, tower)


@check
def all_reduce_has_the_bits_of_reduce(strategy):
    def tree(tower):
        rng = np.random.default_rng(tower)
        return [
            rng.standard_normal(300_001, np.float32),
            rng.standard_normal((7, 5)).T,
            rng.standard_normal(9).astype(np.float16),
        ]

    towers = range(strategy.num_towers)
    expected = tc.reduce([tree(t) for t in towers], "mean", weights=[t + 1 for t in towers])

    def tower(ctx):
        own = tree(ctx.tower_id)
        fresh = ctx.all_reduce(own, "mean", weight=ctx.tower_id + 1)
        assert ctx.all_reduce(own, "mean", weight=ctx.tower_id + 1, out=own) is own
        for got, want in zip(fresh + own, expected * 2, strict=True):
            np.testing.assert_array_equal(got, want, strict=True)
        return fresh[0]

    results = in_towers(strategy, tower).values
    assert not any(np.shares_memory(results[0], other) for other in results[1:])


@check
def weighted_mean_is_the_one_tower_answer(strategy):
    def tower(ctx, shard):
        mean = shard.mean(0) if len(shard) else np.full(3, np.nan)
        return ctx.all_reduce(mean, "mean", weight=len(shard))

    for rows in range(1, 2 * strategy.num_towers + 2):
        batch = np.random.default_rng(rows).standard_normal((rows, 3))
        for mean in in_towers(strategy, tower, strategy.distribute(batch, 0)).values:
            np.testing.assert_allclose(mean, batch.mean(0), atol=1e-14)


@check
def none_and_sparse_leaves(strategy):
    count = strategy.num_towers

    def tower(ctx):
        sparse = tc.IndexedSlices([ctx.tower_id, 0], np.ones((2, 2)), (count + 1, 2))
        last = np.ones(2) if ctx.tower_id == count - 1 else None
        return ctx.all_reduce({"sparse": sparse, "last": last})

    for result in in_towers(strategy, tower).values:
        rows = result["sparse"].to_dense()[:, 0].tolist()
        assert rows == [count + 1] + [1] * (count - 1) + [0]
        assert result["last"].tolist() == [1, 1]


@check
def sparse_leaves_are_cut_and_joined(strategy):
    count = strategy.num_towers
    sparse = tc.IndexedSlices([4, 0, 4, 2], np.arange(12.0).reshape(4, 3), (5, 3))
    dense = sparse.to_dense()

    def tower(ctx, axis):
        part = ctx.reduce_scatter(sparse, axis)
        expected = np.array_split(count * dense, count, axis)[ctx.tower_id]
        np.testing.assert_array_equal(part.to_dense(), expected)
        np.testing.assert_array_equal(ctx.all_gather(part, axis).to_dense(), count * dense)
        mixed = ctx.all_gather(part if ctx.tower_id else expected, axis)
        np.testing.assert_array_equal(mixed, count * dense)

    for axis in (0, 1, -2):
        in_towers(strategy, tower, axis)
        again = strategy.gather(strategy.distribute(sparse, axis), axis)
        np.testing.assert_array_equal(again.to_dense(), dense)


@check
def gather_scatter_and_broadcast(strategy):
    count = strategy.num_towers

    def tower(ctx):
        gathered = ctx.all_gather([coded(ctx.tower_id, ctx.tower_id)], 0)[0]
        assert gathered.tolist() == [v for t in range(count) for v in coded(t, t)]
        total = sum(coded(t, 7) for t in range(count))
        part = ctx.reduce_scatter(coded(ctx.tower_id, 7), 0)
        assert part.tolist() == np.array_split(total, count)[ctx.tower_id].tolist()
        ctx.barrier()
        own = coded(ctx.tower_id)
        copy = ctx.broadcast({"x": own}, root=count - 1)["x"]
        assert copy.tolist() == coded(count - 1).tolist()
        assert not np.shares_memory(copy, own)

    in_towers(strategy, tower)


@check
def merge_call(strategy):
    merges = []

    def merge(current, values, *, scale):
        assert tc.current_tower_context() is None
        assert tc.current_context() == tc.CrossTowerContext(strategy)
        merges.append(current)
        return int(current.reduce(values)) * scale.values[0], values

    result = in_towers(strategy, lambda ctx: ctx.merge_call(merge, ctx.tower_id, scale=10))
    assert result.values == tuple(
        (10 * sum(range(strategy.num_towers)), t) for t in result.tower_ids
    )
    assert merges == [strategy]


@check
def distribute_and_gather(strategy):
    batch = {"x": np.arange(42).reshape(2, 7, 3), "y": np.arange(7.0), "none": None}
    axes = {"x": 1, "y": 0, "none": 0}
    shards = strategy.distribute(batch, axes)
    for tower, shard in zip(shards.tower_ids, shards.values, strict=True):
        assert (
            shard["y"].tolist() == np.array_split(batch["y"], strategy.num_towers)[tower].tolist()
        )
    np.testing.assert_equal(strategy.gather(shards, axes), batch)
    stream = strategy.distribute_batches((np.arange(n) for n in (8, 8, 1)), 0)
    assert [len(strategy.gather(shards, 0)) for shards in stream] == [8, 8, 1]


@check
def variables(strategy):
    with strategy.scope():
        variable, seen = tc.Variable(np.zeros(2)), tc.TowerLocalVariable(0)
        strategy.update(
            variable, lambda v, d: v.assign(v.value + d), strategy.broadcast(np.ones(2))
        )
        in_towers(strategy, lambda ctx: seen.assign_add(int(variable.value[0]) + ctx.tower_id))
        assert strategy.fetch(variable).tolist() == [1, 1]
        assert seen.value == sum(range(strategy.num_towers + 1))
        seen.reset()
        assert seen.value == 0


@check
def random_streams_differ(strategy):
    def draws():
        own = in_towers(strategy, lambda ctx: ctx.rng.integers(1 << 60, size=1))
        return strategy.gather(own, 0).tolist()

    step = strategy.step
    strategy.step = 5
    first, second = draws(), draws()
    strategy.step = 6
    assert len({*first, *second, *draws()}) == 3 * strategy.num_towers
    strategy.step = 5
    assert draws() == first
    strategy.step = step


@check
def a_failure_leaves_the_strategy_working(strategy):
    def tower(ctx):
        if ctx.tower_id == ctx.num_towers - 1:
            raise ZeroDivisionError("planted")
        ctx.barrier()

    with pytest.raises(Exception, match="planted"):
        in_towers(strategy, tower)
    assert in_towers(strategy, lambda ctx: ctx.all_reduce(1)).values[0] == strategy.num_towers


@check
def mismatches_are_reported(strategy):
    if strategy.num_towers == 1:
        return
    for tower in (
        lambda ctx: ctx.all_reduce(1, "sum" if ctx.tower_id else "max"),
        lambda ctx: ctx.barrier() if ctx.tower_id else None,
        lambda ctx: ctx.all_reduce(1.0, weight=ctx.tower_id or None),
        lambda ctx: ctx.all_reduce({"w": np.ones(1 + bool(ctx.tower_id))}),
    ):
        with pytest.raises(tc.TowerMismatchError):
            in_towers(strategy, tower)
