"""Checks of routed rows and planned exchanges that hold wherever the towers are.

The cases are seeded, so all ranks draw the same ones. NumPy on the whole array gives the answers.
"""

import dataclasses
import random
import re
import time

import ml_dtypes
import numpy as np
import pytest
from support import c_api
from support.grid_suite import CASES, Grid, laid_out, numbered
from support.strategy_suite import in_towers

import towercore as tc

CHECKS = []
NUMBERS = ["f8", "f4", "f2", ml_dtypes.bfloat16, "c8", "g", "i1", "u8", "?"]
OTHERS = ["U3", "M8[s]", "i1,f8", "S5"]
ROW_SHAPES = [(), (), (1,), (3,), (0,), (2, 3), (300,)]
API = c_api.import_table(4)


def check(function):
    CHECKS.append(function)
    return function


def on_all_and_in_groups(strategy, work):
    """`work` takes the towers, this one's position among them, and their number."""

    def tower(ctx):
        work(ctx, ctx.tower_id, ctx.num_towers)
        group = ctx.split(int(ctx.tower_id % 3 == 1))
        work(group, group.index, group.size)

    in_towers(strategy, tower)


def random_rows(rng, count, dtypes):
    """A dict of arrays whose values would round differently if added in another order."""
    tree = {}
    for name in "abc"[: rng.integers(1, 4)]:
        shape = (count, *ROW_SHAPES[rng.integers(len(ROW_SHAPES))])
        values, dtype = rng.uniform(0, 90, shape), np.dtype(dtypes[rng.integers(len(dtypes))])
        is_real = dtype.kind in "fc" or dtype == ml_dtypes.bfloat16
        tree[name] = (values if is_real else values.astype(int) % 50).astype(dtype)
    return tree


def as_users_have_it(values, way):
    if way == 3 and values.dtype.kind in "fiucUM":
        return values.astype(values.dtype.newbyteorder())
    return laid_out(values, way % 3)


def assert_equal_trees(got, want):
    assert got.keys() == want.keys()
    for name, values in want.items():
        assert (got[name].shape, got[name].dtype.newbyteorder("=")) == (values.shape, values.dtype)
        assert np.array_equal(got[name], values), (name, got[name], values)


def random_bounds(rng, size):
    return np.cumsum([0, *rng.choice([0, 1, 2, 7, 40, 90], size)])


@check
def rows_arrive_in_order_of_sender_and_then_of_row(strategy):
    def work(towers, index, size):
        rng = np.random.default_rng(size)
        for case in range(CASES // 2):
            bounds = random_bounds(rng, size)
            whole, own = random_rows(rng, bounds[-1], NUMBERS + OTHERS), slice(*bounds[index:][:2])
            to = rng.choice(rng.integers(size, size=rng.integers(1, 5)), bounds[-1])
            to = to.repeat(rng.choice([1, 1, 15, 50], len(to)))[: len(to)] if case % 3 else to
            tree = {k: as_users_have_it(x[own], (case + index) % 4) for k, x in whole.items()}
            given = [to[own], to[own].astype("u1"), to[own].tolist(), laid_out(to[own], 2)]
            got = towers.route(tree, given[(case // 4 + index) % 4])
            assert_equal_trees(got, {name: x[to == index] for name, x in whole.items()})

    on_all_and_in_groups(strategy, work)


@check
def columns_matrices_and_empty_towers_are_routed(strategy):
    from scipy import sparse

    def tower(ctx):
        size, index = ctx.num_towers, ctx.tower_id
        senders = np.arange(max(size - 1, 1)).repeat(4)
        rows = np.arange(len(senders))

        def tree_of(rows):
            return {
                "x": np.outer(rows, [1, 2]).astype("f4"),
                "names": [f"row {row}" for row in rows],
                "digits": np.array([str(10**row) for row in rows.tolist()]),
                "matrix": sparse.csr_array(np.outer(rows, [0, 1, 0])),
                "nothing": None,
            }

        own = tree_of(rows[senders == index])
        own["x"] = own["x"] if len(own["x"]) else np.array([])
        got = ctx.route(own, [row % size for row in rows[senders == index]])
        want = tree_of(rows[rows % size == index])
        assert (got["x"].dtype, got["names"], got["nothing"]) == ("f4", want["names"], None)
        assert got["x"].tolist() == want["x"].tolist()
        assert got["digits"].tolist() == want["digits"].tolist()
        assert got["matrix"].toarray().tolist() == want["matrix"].toarray().tolist()

    in_towers(strategy, tower)


@check
def ghosts_are_filled_and_added_back_as_numpy_does(strategy):
    def work(towers, index, size):
        rng = np.random.default_rng(size)
        for case in range(CASES // 2):
            bounds = random_bounds(rng, size)
            counts = rng.choice([0, 1, 5, 60], size) * (bounds[-1] > 0)
            wanted = [rng.integers(max(bounds[-1], 1), size=count) for count in counts]
            both = random_rows(rng, bounds[-1] + sum(counts), NUMBERS + OTHERS * (case % 4 == 0))
            own = np.arange(*bounds[index:][:2])
            ghosts = bounds[-1] + sum(counts[:index]) + np.arange(counts[index])

            def local(rows, way, both=both, own=own):
                return {k: as_users_have_it(x[[*own, *rows]], way % 4) for k, x in both.items()}

            plan = towers.plan_ghosts(local(ghosts, 0), wanted[index])
            x = local(ghosts, case + index)
            if (case + index) % 2:
                plan.fill(x)
            else:
                with plan.filling(x):
                    assert_equal_trees(x, local(ghosts, 0))
            assert_equal_trees(x, local(wanted[index], 0))
            if case % 4:
                plan.add_back(x := local(ghosts, case // 4 + index))
                for values in both.values():
                    for row, ghost in zip(
                        np.concatenate(wanted), values[bounds[-1] :], strict=True
                    ):
                        values[row : row + 1] += ghost
                assert_equal_trees(x, local(ghosts, 0))

    on_all_and_in_groups(strategy, work)


def padded(x, grid, untouched):
    """Each end of each axis is padded by itself."""
    for axis, _, width, boundary in sorted(grid.per_axis()):
        ends = []
        for side, widths in ("low", (width, 0)), ("high", (0, width)):
            mode = boundary[side] if isinstance(boundary, dict) else boundary
            value = {"constant_values": untouched if mode is None else mode}
            every = [widths if d == axis else (0, 0) for d in range(x.ndim)]
            wide = np.pad(x, every, **({"mode": mode} if isinstance(mode, str) else value))
            ends.append(wide.take(np.arange(width) + (side == "high") * x.shape[axis], axis))
        x = np.concatenate([ends[0], x, ends[1]], axis)
    return x


def with_unlike_ends(rng, grid):
    """The other end takes any boundary for which the array has room."""
    boundaries = []
    for axis, _, _, boundary in grid.per_axis():
        others = [None, 5, *["edge", "symmetric"] * bool(grid.shape[axis])]
        sides = rng.sample([boundary, rng.choice(others)], 2)
        is_kept = boundary == "wrap" or rng.random() < 0.3
        boundaries.append(boundary if is_kept else dict(zip(["low", "high"], sides, strict=True)))
    grid.boundaries = tuple(boundaries)
    return grid


@check
def a_plan_fills_the_halos_of_a_tree_again_and_again(strategy):
    def work(towers, index, size):
        rng, junk = random.Random(size), -1 - index
        for case in range(CASES // 2):
            grid = with_unlike_ends(rng, Grid(rng, size))
            plan, options = None, {"num_splits": grid.splits, "boundary": grid.boundaries}
            for step in range(3):
                x = numbered(grid.shape) + step
                wholes = {"x": x, "y": np.stack([x / 3, -x], -1).astype("f4")}
                want, tree = {}, {}
                for name, whole in wholes.items():
                    want[name] = grid.blocks(padded(whole, grid, junk))[index]
                    blank = np.full_like(want[name], junk)
                    tree[name] = as_users_have_it(blank, (case + step + index) % 4)
                    grid.interior(tree[name])[...] = whole[grid.slices()[index]]
                plan = plan or towers.plan_halos(tree, grid.widths, grid.axes, **options)
                if step == 0:
                    plan.fill(tree)
                elif step == 1:
                    with plan.filling(tree):
                        pass
                else:
                    towers.exchange_halo(tree, grid.widths, grid.axes, **options)
                assert_equal_trees(tree, want)

    on_all_and_in_groups(strategy, work)


@check
def shard_and_map_overlap_take_unlike_ends(strategy):
    rng = random.Random(5)
    for _ in range(CASES // 4):
        grid = with_unlike_ends(rng, Grid(rng, strategy.num_towers))
        x = numbered(grid.shape)
        u, want = strategy.shard(x, grid.axes, **grid.options()), grid.blocks(padded(x, grid, 0))
        np.testing.assert_equal(u.values, [want[tower] for tower in u.tower_ids])
    x = numbered((2 * strategy.num_towers,))
    for low, high in [(None, 7), (7, "reflect"), ("symmetric", None), ("edge", 0)]:
        grid.axes, grid.splits, grid.widths = (0,), (1,), (2,)
        grid.boundaries = ({"low": low, "high": high},)
        got = strategy.map_overlap(
            lambda block: np.convolve(block, [1, 2, 3, 4, 5])[2:-2], x, 2, boundary=grid.boundaries
        )
        assert got.tolist() == np.convolve(padded(x, grid, 0), [1, 2, 3, 4, 5], "valid").tolist()


def ring_of(ctx, length):
    """Rows of the tower's id, and a plan that gives it ghosts of the tower before."""
    x = np.full((2, length), float(ctx.tower_id))
    return x, ctx.plan_ghosts(x, [(ctx.tower_id - 1) % ctx.num_towers])


@dataclasses.dataclass(frozen=True)
class Field:
    """A key that has no order, and whose text does not tell it from another."""

    name: str = dataclasses.field(repr=False)


@check
def leaves_are_matched_by_keys_that_have_no_order(strategy):
    def tower(ctx):
        before, keys = (ctx.tower_id - 1) % ctx.num_towers, [Field("u"), Field("v"), Field("w")]
        turned = keys[ctx.tower_id % 3 :] + keys[: ctx.tower_id % 3]

        def fresh():
            return {
                k: np.full(3, 10 * keys.index(k) + ctx.tower_id, f"i{2 << keys.index(k)}")
                for k in turned
            }

        ctx.exchange_halo(halos := fresh(), 1, boundary="wrap")
        plan = ctx.plan_ghosts(fresh(), [2 * before])
        plan.fill(ghosts := dict(reversed(fresh().items())))
        plan.add_back(sums := fresh())
        routed = ctx.route(fresh(), [(ctx.tower_id + 1) % ctx.num_towers] * 3)
        for number, key in enumerate(keys):
            assert halos[key][0] == ghosts[key][2] == routed[key][0] == 10 * number + before
            assert sums[key][0] == 20 * number + ctx.tower_id + (ctx.tower_id + 1) % ctx.num_towers

    in_towers(strategy, tower)


@check
def transfers_of_any_size_may_enclose_other_calls(strategy):
    def tower(ctx):
        before = (ctx.tower_id - 1) % ctx.num_towers
        for length in 1, 4094, 300_001:
            (x, outer), (y, inner) = ring_of(ctx, length), ring_of(ctx, length + 1)
            for step in range(3):
                x[0], y[0] = 10 * step + ctx.tower_id, -ctx.tower_id
                with outer.filling(x), inner.filling(y):
                    x[0] = -1  # It has been copied already.
                    if step:
                        assert ctx.all_reduce(1) == ctx.num_towers
                assert (x[1] == 10 * step + before).all()
                assert (y[1] == -before).all()
            rows = np.full((length, 2), ctx.tower_id)
            assert (ctx.route(rows, (rows[:, 0] + 1) % ctx.num_towers) == before).all()

    in_towers(strategy, tower)


@check
def a_plan_outlasts_calls_even_failed_ones(strategy):
    x, plans = in_towers(strategy, lambda ctx: ring_of(ctx, 20_000)).unzip()

    def step(ctx, x, plan, value, fails):
        x[0] = value + ctx.tower_id
        with plan.filling(x):
            if fails and ctx.tower_id == ctx.num_towers - 1:
                raise KeyError("in the body")
        assert (x[1] == value + (ctx.tower_id - 1) % ctx.num_towers).all()
        while fails:
            plan.fill(x)

    for value in range(0, 30, 10):
        with pytest.raises(KeyError, match="in the body"):
            in_towers(strategy, step, x, plans, -value, True)
        in_towers(strategy, step, x, plans, value, False)


@check
def a_body_that_raises_writes_nothing_and_the_tower_may_go_on(strategy):
    def tower(ctx):
        x, plan = ring_of(ctx, 20_000)
        x[1] = -1
        with pytest.raises(KeyError), plan.filling(x):
            raise KeyError
        assert (x[1] == -1).all()
        x[0] += 10
        plan.fill(x)
        assert (x[1] == 10 + (ctx.tower_id - 1) % ctx.num_towers).all()
        with pytest.raises(KeyError), plan.filling(x):
            raise KeyError

    in_towers(strategy, tower)


@check
def a_fill_waits_only_for_its_partners(strategy):
    """The last tower has none, and goes straight to a barrier, or else only it fills."""
    last = strategy.num_towers - 1

    def tower(ctx):
        x = np.zeros(1 + (ctx.tower_id < last))
        plan = ctx.plan_ghosts(x, [(ctx.tower_id + 1) % last] if ctx.tower_id < last else [])
        for _ in range(5 if ctx.tower_id < last else 2):
            x[0] = ctx.tower_id
            plan.fill(x)
        ctx.barrier()
        assert x[-1] == ((ctx.tower_id + 1) % last if ctx.tower_id < last else last)

    in_towers(strategy, tower)


@check
def towers_that_fill_out_of_step_get_an_error(strategy):
    if strategy.num_towers == 1:
        return
    x, plans = in_towers(strategy, lambda ctx: ring_of(ctx, 20_000)).unzip()
    _, others = in_towers(strategy, lambda ctx: ring_of(ctx, 20_000)).unzip()
    odd_calls = {
        "made different calls to each other": [
            lambda ctx, x, plan, other: other.fill(x),
            lambda ctx, x, plan, other: plan.add_back(x),
        ],
        "wait for each other": [lambda ctx, *_: None, lambda ctx, *_: ctx.all_reduce(1)],
    }

    def tower(ctx, odd, x, plan, other):
        x[1] = -1
        if ctx.tower_id == ctx.num_towers - 1:
            return odd(ctx, x, plan, other)
        plan.fill(x)
        return ctx.all_reduce(1)

    for message, calls in odd_calls.items():
        for odd in calls:
            start = time.monotonic()
            with pytest.raises(tc.TowerMismatchError, match=message):
                in_towers(strategy, tower, odd, x, plans, others)
            assert time.monotonic() - start < 20
            for tower_id, own in zip(x.tower_ids, x.values, strict=True):
                assert (own[1] == -1).all() or 0 < tower_id < strategy.num_towers - 2


@check
def every_tower_gets_the_refusal_of_bad_rows(strategy):
    count, last = strategy.num_towers, strategy.num_towers - 1

    def tower(ctx):
        is_odd, tree = ctx.tower_id == last, {"x": np.ones((3, 2)), "y": np.ones(3)}

        def refused(message, call, own, numbers, usual, kind=tc.InvalidArgumentError):
            with pytest.raises(kind, match=re.escape(message)):
                call(*((own, numbers) if is_odd else (tree, usual)))

        route, ghosts = (ctx.route, [0, 0, 0]), (ctx.plan_ghosts, [0])
        short = {**tree, "y": np.ones(2)}
        for (call, usual), message, own, numbers in [
            (route, f"tower {last}: row 1 of to is {count}, but", tree, [0, count, 0]),
            (route, f"tower {last}: row 2 of to is -1", tree, np.array([0, 0, -1])),
            (route, "row 0 of to is 9223372036854775808", tree, np.full(3, 2**63, "u8")),
            (route, "to must have one integer for each row", tree, [0.0, 0.0, 0.0]),
            (route, "has shape () and", tree, 0),
            (route, "to: expected an array", tree, None),
            (route, "at ['y']: expected 3 rows, like to, got 2, so row 2", short, [0, 0, 0]),
            (route, "at ['y']: expected 3 rows, like to, got a single", {**tree, "y": 1}, [0] * 3),
            (
                ghosts,
                f"tower {last}: row 1 of wanted is {2 * count - 1},",
                tree,
                [0, 2 * count - 1],
            ),
            (ghosts, "row 0 of wanted is -1", tree, [-1]),
            (ghosts, "at ['y']: expected 3 rows, like", short, [0]),
            (ghosts, "and then 4 ghosts, got 3 rows", tree, [0] * 4),
            (ghosts, "wanted must have one integer", tree, [True]),
            (ghosts, "expected a writable array", {**tree, "y": np.broadcast_to(1.0, 3)}, [0]),
            (ghosts, "overlaps", {**tree, "y": tree["x"][:, 0]}, [0]),
        ]:
            refused(message, call, own, numbers, usual)
        for call, usual in [route, ghosts] * bool(last):
            for own in np.ones((3, 1)), np.ones(3, int):
                message = f"tower {last} at ['y']: expected"
                refused(message, call, {**tree, "y": own}, usual, usual, tc.TowerMismatchError)
            refused(f"tower {last}", call, {"x": tree["x"]}, usual, usual, tc.TowerMismatchError)
        for message, boundary in [
            ("the keys 'low' and 'high', got ['low']", {"low": 0}),
            ("wraps at both of its ends", {"low": 0, "high": "wrap"}),
        ]:
            with pytest.raises(tc.InvalidArgumentError, match=re.escape(message)):
                ctx.plan_halos(tree, 1, boundary=boundary if is_odd else 0)
        with pytest.raises(tc.InvalidArgumentError, match=re.escape("the blocks at ['y']: width")):
            ctx.plan_halos(short if is_odd else tree, 1, boundary="wrap")
        assert all((each == 1).all() for each in tree.values())

    in_towers(strategy, tower)


@check
def a_plan_refuses_what_it_was_not_made_for(strategy):
    def tower(ctx):
        x, plan = ring_of(ctx, 3)
        for message, other in [
            ("expected shape (2, 3), got (2, 2)", x[:, :2]),
            ("expected dtype float64, got int64", x.view(int)),
            ("expected a writable array", np.broadcast_to(x, x.shape)),
            ("expected a leaf", {"x": x}),
        ]:
            with pytest.raises(tc.InvalidArgumentError, match=re.escape(message)):
                plan.fill(other)
        with plan.filling(x):
            for call in plan.fill, plan.add_back, lambda x: plan.filling(x).__enter__():
                with pytest.raises(tc.ContextError, match="while that plan is filling"):
                    call(x.copy())
        with pytest.raises(tc.InvalidArgumentError, match="this is one of halos"):
            ctx.plan_halos(x, 0).add_back(x)
        with pytest.raises(tc.InvalidArgumentError, match="cannot add values of dtype <U2"):
            ctx.plan_ghosts(x.view("U2"), []).add_back(x.view("U2"))
        return x, plan, ctx.split(0).plan_ghosts(x, [])

    x, plans, of_groups = in_towers(strategy, tower).unzip()
    with pytest.raises(tc.ContextError, match="the for_each_tower of the group that made it"):
        strategy.for_each_tower(tc.Exchange.fill, of_groups, x)
    with pytest.raises(tc.ContextError, match=f"must be called by tower {x.tower_ids[0]} itself"):
        plans.values[0].fill(x.values[0])
    with pytest.raises(tc.ContextError, match="of the strategy that made it"):
        tc.DistributionStrategy().for_each_tower(plans.values[0].fill, x.values[0])
    strategy.for_each_tower(tc.Exchange.fill, plans, x)


@check
def the_c_api_uses_a_plan(strategy):
    def tower(ctx):
        tree = {"b": np.full((2, 3), ctx.tower_id), "a": np.full(2, 0.5 + ctx.tower_id)}
        before, (a, b) = (ctx.tower_id - 1) % ctx.num_towers, (tree["a"], tree["b"])
        plan, arrays = ctx.plan_ghosts(tree, [before]), c_api.describe(a, b)
        dtypes = np.array([c_api.DTYPES.index(x.dtype.type) for x in (a, b)], np.intc)
        arguments = id(plan), 2, arrays, dtypes.ctypes.data
        assert API.fill(*arguments) == c_api.OK
        assert (a[1], b[1].tolist()) == (0.5 + before, [before] * 3)
        assert API.add_back(*arguments[:3], None) == c_api.OK
        assert a[0] == 1 + 2 * ctx.tower_id
        assert API.end_fill(*arguments) == c_api.INVALID_ARGUMENT
        assert API.begin_fill(*arguments) == c_api.OK
        assert API.fill(*arguments) == c_api.INVALID_ARGUMENT
        assert (API.barrier(), a[1]) == (c_api.OK, 0.5 + before)
        assert (API.end_fill(*arguments), a[1]) == (c_api.OK, 1 + 2 * before)
        for status, *odd in [
            (c_api.INVALID_ARGUMENT, None, *arguments[1:]),
            (c_api.INVALID_ARGUMENT, id(tree), *arguments[1:]),
            (c_api.INVALID_ARGUMENT, id(plan), 1, arrays, None),
            (c_api.INVALID_ARGUMENT, id(plan), 2, None, None),
            (c_api.SHAPE_MISMATCH, id(plan), 2, c_api.describe(a, b[:, 1:]), None),
            (
                c_api.SHAPE_MISMATCH,
                id(plan),
                2,
                arrays,
                (turned := dtypes[::-1].copy()).ctypes.data,
            ),
        ]:
            assert API.fill(*odd) == status, turned
        halos = ctx.plan_halos(tree, 0)
        assert API.add_back(id(halos), *arguments[1:]) == c_api.UNSUPPORTED
        return plan, tree

    plan, tree = in_towers(strategy, tower).values[0]
    assert API.fill(id(plan), 2, c_api.describe(tree["a"], tree["b"]), None) == c_api.NOT_IN_TOWER
