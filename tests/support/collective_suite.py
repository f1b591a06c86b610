"""Checks of the collectives that hold wherever the towers are. Under MPI, every rank runs each.

Every tower can work out every other's tree, and so its own result, with NumPy alone.
"""

import ctypes
import random
import time
from functools import partial

import numpy as np
import pytest
from support import c_api
from support.strategy_suite import in_towers

import towercore as tc

CHECKS = []
EVERY_SIZE = [0, 1, 7, 2_051, 70_001]  # rows of 8 bytes; the last takes several rounds
OPS = ["sum", "mean", "min", "max", "prod"]


def check(function):
    CHECKS.append(function)
    return function


def check_in_groups(function):
    """Calls `function(towers, index, size)` on the context, and then on a group."""

    def tower(ctx):
        function(ctx, ctx.tower_id, ctx.num_towers)
        group = ctx.split(ctx.tower_id % 2)
        function(group, group.index, group.size)

    def run(strategy):
        in_towers(strategy, tower)

    run.__name__ = function.__name__
    return check(run)


def coded(tower, *shape, dtype="i8"):
    """Integers that encode tower and position."""
    return (tower + 10 * np.arange(np.prod(shape, dtype=int))).reshape(shape).astype(dtype)


def tree_of(tower, rows):
    """Leaves of `rows` rows, in several dtypes and layouts."""
    return {
        "plain": coded(tower, rows, 2, dtype="i4"),
        "odd": (coded(tower, min(rows, 9), 3, dtype="i1"), None),
        "transposed": coded(tower, 3, min(rows, 99), dtype="f8").T,
        "swapped": coded(tower, min(rows, 9), 4, dtype=">i2")[::-1, ::2],
    }


def map_leaves(function, *trees):
    if isinstance(trees[0], dict):
        return {key: map_leaves(function, *(tree[key] for tree in trees)) for key in trees[0]}
    if isinstance(trees[0], tuple | list):
        return type(trees[0])(map_leaves(function, *each) for each in zip(*trees, strict=True))
    return None if all(tree is None for tree in trees) else function(*trees)


def assert_same(got, want):
    def compare(a, b):
        assert (a.shape, a.dtype.name) == (b.shape, b.dtype.name)
        assert np.array_equal(a, b), (a, b)

    map_leaves(compare, got, want)


def assert_gives(call, want):
    """As a new tree, and in an `out` that is not contiguous."""
    assert_same(call(), want)
    out = map_leaves(lambda x: np.full((*x.shape, 2), 77, x.dtype)[..., 0], want)
    assert call(out=out) is out
    assert_same(out, want)


def joined(trees, axis):
    return map_leaves(lambda *xs: np.concatenate(xs, axis), *trees)


def piece(tree, count, axis, index):
    return map_leaves(lambda x: np.array_split(x, count, axis)[index], tree)


def summed(trees):
    return map_leaves(lambda *xs: np.sum(xs, 0, xs[0].dtype.name), *trees)


def all_reduce(towers, index, size, rows):
    want = summed([tree_of(t, rows) for t in range(size)])
    assert_gives(partial(towers.all_reduce, tree_of(index, rows)), want)


def reduce_scatter(towers, index, size, rows):
    total = summed([tree_of(t, rows) for t in range(size)])
    for axis in (0, -1):
        call = partial(towers.reduce_scatter, tree_of(index, rows), axis)
        assert_gives(call, piece(total, size, axis, index))


def all_gather(towers, index, size, rows):
    trees = [tree_of(t, rows + t % 3) for t in range(size)]
    assert_gives(partial(towers.all_gather, trees[index], 0), joined(trees, 0))
    trees = [tree_of(t, rows) for t in range(size)]
    assert_gives(partial(towers.all_gather, trees[index], 1), joined(trees, 1))


def all_to_all(towers, index, size, rows):
    for split_axis, concat_axis, extra in [(1, 0, 1), (0, 1, 0), (0, 0, 2)]:
        trees = [tree_of(t, rows + extra * (t % 2)) for t in range(size)]
        want = joined([piece(tree, size, split_axis, index) for tree in trees], concat_axis)
        assert_gives(partial(towers.all_to_all, trees[index], split_axis, concat_axis), want)


def broadcast(towers, index, size, rows):
    root = rows % size
    own = tree_of(index, rows) if index == root else "not read"
    assert_gives(partial(towers.broadcast, own, root), tree_of(root, rows))


def shift(towers, index, size, rows):
    offset, own = rows % 5 - 1, tree_of(index, rows + index % 2)
    sender = (index - offset) % size
    want = tree_of(sender, rows + sender % 2)
    assert_gives(partial(towers.shift, own, offset), want)
    out = map_leaves(np.zeros_like, want)
    if sender == index - offset:
        assert_same(towers.shift(own, offset, wrap=False, out=out), want)
    else:
        assert towers.shift(own, offset, wrap=False, out=out) is None
        assert not out["plain"].any()


def scan(towers, index, size, rows):
    trees = [tree_of(t, rows) for t in range(size)]
    assert_gives(partial(towers.scan, trees[index]), summed(trees[: index + 1]))
    want = summed([map_leaves(np.zeros_like, trees[0]), *trees[:index]])
    assert_gives(partial(towers.scan, trees[index], inclusive=False), want)


def all_gather_object(towers, index, size, rows):
    values = [{"name": str(t) * rows, "set": {t}, "none": None} for t in range(size)]
    got = towers.all_gather_object(values[index])
    assert got == values
    assert got[index] is values[index]


COLLECTIVES = [
    *(all_reduce, reduce_scatter, all_gather, all_to_all),
    *(broadcast, shift, scan, all_gather_object),
]


@check_in_groups
def every_collective_at_every_size(towers, index, size):
    for collective in COLLECTIVES:
        for rows in EVERY_SIZE:
            collective(towers, index, size, rows)


@check_in_groups
def out_may_be_the_tree_itself(towers, index, size):
    trees = [coded(t, 4 * size, 9_001) for t in range(size)]
    calls = {
        partial(towers.all_reduce): sum(trees),
        partial(towers.scan): sum(trees[: index + 1]),
        partial(towers.scan, inclusive=False): sum(trees[:index], 0 * trees[0]),
        partial(towers.shift): trees[index - 1],
        partial(towers.broadcast, root=size - 1): trees[-1],
        partial(towers.all_to_all, split_axis=0, concat_axis=0): joined(
            [piece(tree, size, 0, index) for tree in trees], 0
        ),
    }
    for call, want in calls.items():
        own = trees[index].copy()
        assert_same(call(own, out=own), want)
    whole = trees[index].copy()
    assert_same(towers.reduce_scatter(whole, 0, out=whole[:4]), piece(sum(trees), size, 0, index))
    heads = joined([tree[:4] for tree in trees], 0)
    assert_same(towers.all_gather(trees[index][:4], 0, out=whole), heads)
    own = whole[4 * index : 4 * index + 4]
    assert_same(towers.all_gather(own, 0, out=whole), heads)


@check_in_groups
def scan_has_the_bits_of_reduce(towers, index, size):
    def tree(tower):
        rng = np.random.default_rng(tower)
        return [rng.standard_normal(999, np.float32), rng.random(9).astype(np.float16), tower + 1]

    for op in OPS:
        want = tc.reduce([tree(t) for t in range(index + 1)], op)
        assert_same(towers.scan(tree(index), op), want)
    product = towers.scan(index + 2, "prod", inclusive=False)
    assert product == np.prod(np.arange(index) + 2)


@check_in_groups
def reduce_scatter_has_the_bits_of_all_reduce(towers, index, size):
    rng = np.random.default_rng(index)
    own = [rng.standard_normal((31, 3), np.float32), rng.random(9).astype(np.float16)]
    for op, weight in [*((op, None) for op in OPS), ("mean", index + 1), ("mean", index + 0.1)]:
        want = piece(towers.all_reduce(own, op, weight=weight), size, 0, index)
        assert_same(towers.reduce_scatter(own, 0, op, weight=weight), want)


@check_in_groups
def sparse_leaves_strings_and_trees_of_axes(towers, index, size):
    def sparse(tower):
        return tc.IndexedSlices([tower, 0], coded(tower, 2, 2, dtype="f4"), (size + 1, 2))

    dense = [sparse(t).to_dense() for t in range(size)]
    assert_same(towers.shift([sparse(index)])[0].to_dense(), dense[index - 1])
    assert_same(towers.broadcast(sparse(index), size - 1).to_dense(), dense[-1])
    assert_same(towers.scan(sparse(index)).to_dense(), sum(dense[: index + 1]))
    want = joined([piece(each, size, 0, index) for each in dense], 1)
    assert_same(towers.all_to_all(sparse(index), 0, 1).to_dense(), want)
    assert towers.scan(None if index % 2 else np.ones(2))[0] == index // 2 + 1

    words = [np.array(["x" * (t + 1) + str(to) for to in range(size)]) for t in range(size)]
    assert towers.all_to_all(words[index], 0, 0).tolist() == [each[index] for each in words]
    assert towers.shift(words[index], -1).tolist() == words[(index + 1) % size].tolist()

    trees = [{"a": coded(t, 5, 3), "b": coded(t, 2, 7)} for t in range(size)]
    got = towers.all_to_all(trees[index], {"a": 0, "b": 1}, {"b": 0, "a": -1})
    assert_same(got["a"], joined([piece(tree["a"], size, 0, index) for tree in trees], 1))
    assert_same(got["b"], joined([piece(tree["b"], size, 1, index) for tree in trees], 0))


class Key:
    """Equal keys whose reprs, by which they are sorted, are in another order on each tower."""

    def __init__(self, number, tower):
        self.number, self.place = number, (number + tower) % 3

    def __eq__(self, other):
        return self.number == other.number

    def __hash__(self):
        return self.number

    def __repr__(self):
        return f"Key at {self.place}"


@check_in_groups
def values_stay_with_keys_that_have_no_order(towers, index, size):
    tree = {Key(number, index): np.full(size, number) for number in range(3)}
    for got in towers.all_gather(tree, 0), towers.all_to_all(tree, 0, 0), towers.shift(tree):
        assert {key.number: set(value) for key, value in got.items()} == {0: {0}, 1: {1}, 2: {2}}
    sums = {key.number: value[0] for key, value in towers.scan(tree).items()}
    assert sums == {number: number * (index + 1) for number in range(3)}


@check_in_groups
def a_refusal_reaches_all_with_nothing_written(towers, index, size):
    is_odd_one = index == size - 1
    x = coded(index, size, 2)
    shapes = {
        partial(towers.all_reduce, x): (size, 2),
        partial(towers.scan, x): (size, 2),
        partial(towers.shift, x): (size, 2),
        partial(towers.broadcast, x): (size, 2),
        partial(towers.all_to_all, x, 0, 0): (size, 2),
        partial(towers.all_gather, x, 1): (size, 2 * size),
        partial(towers.reduce_scatter, x, 0): (1, 2),
    }
    for call, shape in shapes.items():
        out = np.full((*shape, 1) if is_odd_one else shape, -1)
        with pytest.raises(tc.InvalidArgumentError, match="out"):
            call(out=out)
        assert (out == -1).all()
    with pytest.raises(tc.InvalidArgumentError, match="axis"):
        towers.all_to_all(x, 2, 0)
    odd = {"w": coded(index, 2, 2 + is_odd_one)}
    calls = towers.scan, towers.all_reduce, partial(towers.all_to_all, split_axis=0, concat_axis=0)
    for call in calls if size > 1 else ():
        with pytest.raises(tc.TowercoreError, match=r"\['w'\]"):
            call(odd)
    assert towers.all_reduce(1) == size


@check
def groups_count_positions_and_meet_independently(strategy):
    def tower(ctx):
        group = ctx.split(-(ctx.tower_id % 3))
        ids = tuple(range(ctx.tower_id % 3, ctx.num_towers, 3))
        assert (group.tower_ids, group.size, group.index) == (ids, len(ids), ctx.tower_id // 3)
        for _ in range(ids[0] + 1):
            assert group.all_gather_object(ctx.tower_id) == list(ids)
        inner = group.split(group.index // 2)
        assert inner.all_reduce(ctx.tower_id) == sum(ids[group.index // 2 * 2 :][:2])
        assert ctx.split(0).all_reduce(1) == ctx.all_reduce(1) == ctx.num_towers
        return group

    for _ in range(2):
        group = in_towers(strategy, tower).values[0]
    with pytest.raises(tc.ContextError, match="during the for_each_tower"):
        group.barrier()


def assert_fails(strategy, tower, kind, message):
    with pytest.raises(kind, match=message):
        in_towers(strategy, tower)
    assert set(in_towers(strategy, lambda ctx: int(ctx.split(0).all_reduce(1))).values) == {
        strategy.num_towers
    }


@check
def arguments_that_disagree_are_named(strategy):
    last, x = strategy.num_towers - 1, np.ones((2, 2))
    calls = {
        "offset=2": lambda towers, odd: towers.shift(x, 1 + odd),
        "wrap=False": lambda towers, odd: towers.shift(x, wrap=not odd),
        "'max'": lambda towers, odd: towers.scan(x, "max" if odd else "sum"),
        "concat_axis=1": lambda towers, odd: towers.all_to_all(x, 0, int(odd)),
        "all_gather_object": lambda towers, odd: (towers.scan, towers.all_gather_object)[odd](x),
        "split": lambda towers, odd: towers.split(0) if odd else towers.barrier(),
    }
    for message, call in calls.items() if last else ():
        for choose in (lambda ctx: ctx, lambda ctx: ctx.split(0)):

            def tower(ctx, call=call, choose=choose):
                call(choose(ctx), ctx.tower_id == last)

            assert_fails(strategy, tower, tc.TowerMismatchError, message)


@check
def no_tower_waits_for_ever_in_a_group(strategy):
    last = strategy.num_towers - 1

    def raises(ctx):
        group = ctx.split(int(ctx.tower_id in (0, last)))
        group.all_reduce(1 / (last - ctx.tower_id))
        ctx.barrier()

    def returns(ctx):
        group = ctx.split(0)
        if ctx.tower_id != last:
            group.barrier()

    def crosses(ctx):
        groups = ctx.split(0), ctx.split(int(ctx.tower_id in (0, last)))
        groups[ctx.tower_id == last].barrier()

    def stays_outside(ctx):
        group = ctx.split(int(ctx.tower_id in (0, last)))
        (group if ctx.tower_id == last else ctx).barrier()

    assert_fails(strategy, raises, ZeroDivisionError, "division")
    for tower in (returns, crosses, stays_outside) if last else ():
        assert_fails(strategy, tower, tc.TowerMismatchError, r"barrier\(\) in the group")


API = c_api.import_table(2)


def all_reduce_from_c(op, values, out):
    codes = OPS.index(op), c_api.DTYPES.index(values.dtype.type)
    return API.all_reduce(*codes, c_api.describe(values), c_api.describe(out))


def shift_from_c(values, out, offset, wrap):
    return API.shift(c_api.describe(values), c_api.describe(out), offset, wrap)


@check
def the_c_api_gives_what_the_context_does(strategy):
    with_gil = ctypes.PYFUNCTYPE(ctypes.c_int)(ctypes.cast(API.barrier, ctypes.c_void_p).value)

    def tower(ctx):
        assert (API.tower_id(), API.num_towers()) == (ctx.tower_id, ctx.num_towers)
        assert API.barrier() == with_gil() == c_api.OK
        rng = np.random.default_rng(ctx.tower_id)
        for rows, dtype, op in zip(EVERY_SIZE, "fdedf", reversed(OPS), strict=True):
            values = rng.standard_normal((2, rows)).astype(dtype).T
            for word in (op, "mean"):
                out = np.empty((rows, 2), dtype)
                assert all_reduce_from_c(word, values, out) == c_api.OK
                assert_same(out, ctx.all_reduce(values, word))
            for offset, wrap in [(1, True), (-2, True), (1, False)]:
                want = ctx.shift(values, offset, wrap=wrap)
                out = values.copy()
                assert shift_from_c(out if wrap else values, out, offset, wrap) == c_api.OK
                assert_same(out, values if want is None else want)
            want = ctx.all_reduce(values)
            assert all_reduce_from_c("sum", values, values) == c_api.OK
            assert_same(values, want)

    in_towers(strategy, tower)
    assert (API.tower_id(), API.num_towers(), API.barrier()) == (-1, -1, c_api.NOT_IN_TOWER)


@check
def the_c_api_returns_a_status_for_every_failure(strategy):
    last, statuses = strategy.num_towers - 1, []

    def refused(ctx):
        values, out = np.ones(3, int), np.zeros(3 + (ctx.tower_id == last), int)
        assert all_reduce_from_c("sum", values, out) != c_api.OK
        assert shift_from_c(values, out, 1, True) != c_api.OK
        assert (all_reduce_from_c("sum", out, out) != c_api.OK) == (last > 0)
        assert all_reduce_from_c("mean", values, out[:3]) == c_api.UNSUPPORTED
        assert API.all_reduce(0, 0, None, None) == c_api.INVALID_ARGUMENT
        assert not out.any()
        assert API.barrier() == c_api.OK

    def waits_for(action):
        return lambda ctx: action(ctx) if ctx.tower_id == last else statuses.append(API.barrier())

    in_towers(strategy, refused)
    assert_fails(strategy, waits_for(lambda ctx: 1 / 0), ZeroDivisionError, "division")
    for action in (lambda ctx: None, lambda ctx: ctx.scan(1)) if last else ():
        assert_fails(strategy, waits_for(action), tc.TowerMismatchError, r"barrier\(\) from C")
    assert set(statuses) <= {c_api.CANCELLED}


def mixed_run(strategy, seed, num_calls):
    """Collectives in a seeded order, on rows and columns of towers that are late at random."""

    def tower(ctx):
        shared, own = random.Random(seed), random.Random(f"{seed} {ctx.tower_id}")
        rows, columns = ctx.split(ctx.tower_id // 2), ctx.split(ctx.tower_id % 2)
        whole = ctx, ctx.tower_id, ctx.num_towers
        choices = [whole, whole, *((g, g.index, g.size) for g in (rows, columns))]
        for _ in range(num_calls):
            if own.random() < 0.1:
                time.sleep(own.random() * 0.002)
            length = int(2 ** shared.uniform(0, 16))
            shared.choice(COLLECTIVES)(*shared.choice(choices), length)
            if shared.random() < 0.2:
                values = coded(ctx.tower_id, length)
                assert all_reduce_from_c("max", values, values) == c_api.OK
                assert_same(values, coded(ctx.num_towers - 1, length))

    in_towers(strategy, tower)


@check
def a_short_mixed_run(strategy):
    mixed_run(strategy, 0, 30)
