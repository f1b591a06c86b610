"""Whether values can be added or joined, and what comes out, does not depend on a tower's rows."""

import datetime
import fractions
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import towercore as tc
from towercore import nn


@pytest.fixture(scope="module")
def strategy():
    strategy = tc.MirroredStrategy(3, timeout=60)
    yield strategy
    strategy.close()


def joins(strategy, parts):
    """The results of each way to join the towers' parts."""
    values = tc.PerDevice(parts)
    gathered = strategy.for_each_tower(
        lambda x: tc.current_tower_context().all_gather(x, 0), values
    )
    return [strategy.gather(values, 0), *gathered.values]


INTEGERS = st.integers(-3, 3) | st.integers(-(2**63), 2**64 - 1) | st.booleans()
OPS = {"sum": sum, "prod": math.prod, "min": min, "max": max}


@given(st.lists(INTEGERS, min_size=1, max_size=5), st.sampled_from([*OPS, "mean"]))
def test_pythons_integers_reduce_exactly_or_are_refused_past_64_bits(values, op):
    if op == "mean":
        assert tc.reduce(values, op) == pytest.approx(
            fractions.Fraction(sum(values), len(values)), 1e-15
        )
    elif -(2**63) <= (exact := OPS[op](values)) < 2**64:
        assert tc.reduce(values, op).item() == exact
    else:
        with pytest.raises(tc.InvalidArgumentError, match="does not fit in 64 bits"):
            tc.reduce(values, op)


@pytest.mark.parametrize("packer", [None, tc.AggregateSmallTensorsPacker()])
def test_a_python_number_takes_the_type_of_the_others(packer):
    def work(value):
        context = tc.current_tower_context()
        return context.all_reduce([value, 1]), context.scan(value)

    with tc.MirroredStrategy(3, packer=packer) as strategy:
        for values in (
            [0, 2.5, 1],
            [0, np.float32(2.5), 1],
            [0, np.full(2, 1.75), np.full(2, 1.75)],
        ):
            (total, count), last = strategy.for_each_tower(work, tc.PerDevice(values)).values[-1]
            assert (total.dtype, count) == (np.asarray(values[1]).dtype, 3)
            assert np.all(total == 3.5)
            assert np.all(last == 3.5)
    assert tc.reduce([np.int64(1), 0.5]) == 1.5
    assert tc.reduce([1, 2], weights=[0.5, 1]) == 2.5
    with pytest.raises(tc.InvalidArgumentError, match="300 does not fit the others' dtype, int8"):
        tc.reduce([np.int8(1), 300])
    with pytest.raises(tc.InvalidArgumentError, match="out"):
        tc.all_reduce(values := [0, 0.5], out=values)


@pytest.mark.parametrize(
    "column",
    [
        [b"ant0", b"bee1", b"cat2"],
        [b"a", b"bee", b"", b"dog"],
        [None, "b", None, None],
        [datetime.date(2024, 1, 1), datetime.date(2024, 1, 2)],
    ],
)
def test_a_column_is_cut_and_joined_by_row(strategy, column):
    shards = strategy.distribute({"x": np.ones(len(column)), "names": column}, 0)
    assert [name for shard in shards.values for name in shard["names"]] == column
    assert joins(strategy, [shard["names"] for shard in shards.values]) == [column] * 4


@pytest.mark.parametrize(
    "own",
    [[["red", "fox"], ["owl"]], [[1, 2], [3, 4]], [[], []], [{"words": ["a"]}], [(["a"], ["b"])]],
)
def test_a_list_of_lists_with_no_array_is_refused_in_a_cut_or_a_join(strategy, own):
    for call in (lambda: strategy.distribute(own, 0), lambda: joins(strategy, [own] * 3)):
        with pytest.raises(tc.InvalidArgumentError, match=r"tuple for columns.*all_gather_object"):
            call()
    assert strategy.gather(strategy.distribute({"k": own}, None), None) == {"k": own}
    assert strategy.gather(tc.PerDevice([(["a"], [1])] * 3), 0) == (["a"] * 3, [1] * 3)


def test_bytes_are_not_cut_or_joined_inside(strategy):
    for call in (lambda: strategy.distribute((b"abc",), 0), lambda: joins(strategy, [b"abc"] * 3)):
        with pytest.raises(tc.InvalidArgumentError, match="bytes, which are one item"):
            call()


@pytest.mark.parametrize(
    "parts",
    [
        [np.array(["2024-03-01T10:00:00"], "M8"), np.array(["2024-03-01T10:00:01.5"], "M8")],
        [np.array([1], "m8[D]"), np.array([1, "NaT"], "m8[s]")],
        [
            np.rec.fromrecords([("a", 1)], names="n,v"),
            np.rec.fromrecords([("bee", 2)], names="n,v"),
        ],
        [np.ones((2, 3), int), np.ones((1, 3), int)],
    ],
)
@pytest.mark.parametrize("nothing", [np.array([]), []])
def test_a_join_is_numpys_and_an_empty_tower_need_not_know_a_rows_form(strategy, parts, nothing):
    expected = np.concatenate(parts)
    for got in [*joins(strategy, [nothing, *parts]), tc.unpartition(parts)]:
        assert (got.dtype, got.shape, got.tobytes()) == (
            expected.dtype,
            expected.shape,
            expected.tobytes(),
        )


def test_a_time_that_the_finer_unit_cannot_hold_is_refused():
    with pytest.raises(tc.InvalidArgumentError, match="cannot hold"):
        tc.unpartition([np.array(["3000-01-01"], "M8[D]"), np.array(["2024"], "M8[ns]")])


@pytest.mark.parametrize(
    ("op", "added"), [("sum", 1005), ("mean", 1005), ("max", 1005), ("prod", None)]
)
def test_a_metric_reads_back_what_was_assigned_outside_the_towers(op, added):
    metric = tc.TowerLocalVariable(2.0, op)
    metric.assign(1000)
    with tc.MirroredStrategy(4) as strategy:
        assert metric.value == 1000
        strategy.for_each_tower(metric.assign_add, 1)
        metric.assign(1000)
        assert metric.value == 1000
        if added:
            metric.assign_add(5)
            assert metric.value == added


def test_apply_needs_a_weight_if_the_shards_differ_in_length(strategy):
    def gradients(x):
        return {"fit/bias": x.mean(0)}

    def step(x, state=None, **options):
        optimizer.apply(gradients(x), **options)

    optimizer = nn.SGD(nn.Linear("fit", 1).build(np.ones((1, 1))))
    even, uneven = (strategy.distribute({"x": np.ones((n, 1))}, 0).unzip()["x"] for n in (6, 7))
    computed = strategy.for_each_tower(gradients, uneven)
    before = strategy.step
    for fn, argument in [
        (step, uneven),
        (optimizer.apply, computed),
        (step, strategy.shard(np.ones((7, 1)))),
    ]:
        with pytest.raises(tc.InvalidArgumentError, match=r"weight=len\(shard\)"):
            strategy.for_each_tower(fn, argument)
    assert strategy.step == before
    strategy.for_each_tower(step, even, computed)
    strategy.for_each_tower(step, uneven, weight=1)
    strategy.for_each_tower(step, uneven, reduced=True)
    assert strategy.step == before + 3


def test_apply_needs_a_weight_for_a_users_own_uneven_shards(strategy):
    optimizer = nn.SGD(nn.Linear("fit", 1).build(np.ones((1, 1))))

    def step(shard):
        optimizer.apply({"fit/bias": shard[0].mean(0)})

    def shards(rows):
        return tc.PerDevice(
            (part,) for part in np.array_split(np.ones((rows, 1)), len(strategy.devices))
        )

    with pytest.raises(tc.InvalidArgumentError, match=r"weight=len\(shard\)"):
        strategy.for_each_tower(step, shards(7))
    strategy.for_each_tower(step, shards(6))


@pytest.mark.parametrize("rows", [[None] * 6, [bytearray(b"ab")] * 6])
def test_a_join_has_every_row(strategy, rows):
    mapped = strategy.for_each_tower(lambda x: rows[: len(x)], strategy.distribute(np.ones(6), 0))
    assert strategy.gather(mapped, 0) == rows
