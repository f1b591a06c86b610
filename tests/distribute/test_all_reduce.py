"""Towers read their own trees before they meet for an all-reduce."""

import ml_dtypes
import numpy as np
import pytest

import towercore as tc

pytestmark = pytest.mark.timeout(60)


def make_tree(seed):
    rng = np.random.default_rng(seed)
    shapes = [(), (0, 2), (5, 3), (1,) * 60, (70_001,)]
    return {
        str(dtype): [np.array(rng.uniform(1, 9, shape)).astype(dtype) for shape in shapes]
        for dtype in map(np.dtype, ["f4", "i2", "f2", ml_dtypes.bfloat16])
    }


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize(("op", "weighted"), [("sum", False), ("sum", True), ("max", False)])
@pytest.mark.parametrize("in_place", [True, False])
def test_the_result_is_that_of_reduce(count, op, weighted, in_place):
    weights = list(range(count, 0, -1)) if weighted else None
    want = tc.reduce([make_tree(tower) for tower in range(count)], op, weights=weights)

    def step():
        context = tc.current_tower_context()
        tree = make_tree(context.tower_id)
        out = tree if in_place else make_tree(9)
        weight = weights and weights[context.tower_id]
        assert context.all_reduce(tree, op, weight=weight, out=out) is out
        return out

    with tc.MirroredStrategy(count) as strategy:
        for got in strategy.for_each_tower(step).values:
            np.testing.assert_equal(got, want)


@pytest.mark.parametrize("packer", [None, tc.AggregateSmallTensorsPacker()])
def test_a_tower_of_weight_zero_may_have_another_dtype(packer):
    def step(value, weight):
        return tc.current_tower_context().all_reduce([value, value], "mean", weight=weight)

    with tc.MirroredStrategy(2, packer=packer) as strategy:
        values, weights = tc.PerDevice([0.0, np.float32(3)]), tc.PerDevice([0, 2])
        for got in strategy.for_each_tower(step, values, weights).values:
            assert [(leaf.dtype, leaf.item()) for leaf in got] == [(np.float32, 3)] * 2


def test_all_gather_joins_columns():
    def step(column):
        return tc.current_tower_context().all_gather(column, 0)

    with tc.MirroredStrategy(3) as strategy:
        for got in strategy.for_each_tower(step, strategy.distribute([5, 6], 0)).values:
            assert [(type(item), item) for item in got] == [(int, 5), (int, 6)]


def test_a_whole_leaf_of_objects_is_shared():
    names = np.array(["a", None])
    with tc.MirroredStrategy(2) as strategy:
        shards = strategy.distribute([np.ones(2), names], [0, None])
    assert [shard[1] is names for shard in shards.values] == [True, True]


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("second", "op", "message"),
    [
        (lambda _: {"a": np.ones((3, 2), int)}, "sum", "expected shape"),
        (lambda _: {"b": np.ones((2, 3), int)}, "sum", "the key 'a'"),
        (lambda _: [np.ones((2, 3), int)], "sum", "expected a mapping"),
        (lambda _: {"a": read_only(np.ones((2, 3), int))}, "sum", "read-only"),
        (lambda memory: {"a": memory[1:].reshape(2, 3)}, "sum", "overlaps"),
        (lambda _: {"a": np.ones((2, 3), int)}, "mean", "expected dtype float64"),
    ],
)
def test_what_does_not_fit_is_refused(second, op, message):
    memory = np.ones(7, int)
    trees = [{"a": memory[:6].reshape(2, 3)}, second(memory)]

    def step():
        context = tc.current_tower_context()
        context.all_reduce(trees[context.tower_id], op, out=trees[context.tower_id])

    with tc.MirroredStrategy(2) as strategy, pytest.raises(tc.InvalidArgumentError, match=message):
        strategy.for_each_tower(step)
    assert memory.tolist() == [1] * 7
