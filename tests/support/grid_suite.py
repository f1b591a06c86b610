"""Checks of grids that hold wherever the towers are. Under MPI, every rank runs each.

The cases are seeded, so all ranks draw the same ones. NumPy and SciPy give the answers.
"""

import itertools
import math
import os
import random
import re
import tempfile
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from support import c_api
from support.strategy_suite import in_towers

import towercore as tc
from towercore.grids import _storage, _tiling

CHECKS = []
CASES = 2 * int(os.environ.get("TOWERCORE_TEST_EXAMPLES", 40))
BOUNDARIES = [None, "wrap", "edge", "reflect", "symmetric", 7]
DTYPES = ["i8", "f4", ">i2", "c16", "u1", "g", "U5", ">U2", "M8[s]", ml_dtypes.bfloat16, "i1,>f8"]
API = c_api.import_table(3)


def check(function):
    CHECKS.append(function)
    return function


def assert_same(got, want):
    assert (type(got), got.shape, got.dtype) == (np.ndarray, want.shape, want.dtype)
    assert np.array_equal(got, want), (got, want)


def numbered(shape, dtype="i8"):
    values = 1 + np.arange(math.prod(shape)).reshape(shape)
    return (values if dtype == "i8" else values % 89).astype(dtype)


def laid_out(values, way):
    """A copy in C order, in Fortran order, or with reversed axes and gaps."""
    if way < 2:
        return values.copy(order="CF"[way])
    view = np.empty([2 * n for n in values.shape], values.dtype)
    view = view[(slice(None, None, -2),) * values.ndim]
    view[...] = values
    return view


class Grid:
    """A random grid for some towers. Unless it has a `shape`, the array fits the halos."""

    def __init__(self, rng, num_towers, shape=None):
        ndim = rng.randint(1, 4) if shape is None else len(shape)
        self.axes = tuple(rng.sample(range(ndim), rng.randint(1, ndim)))
        splits, left = [1] * len(self.axes), num_towers
        for factor in range(2, num_towers + 1):
            while left % factor == 0:
                splits[rng.randrange(len(splits))] *= factor
                left //= factor
        self.splits = tuple(splits)
        self.widths = tuple(rng.choice([0, 1, 1, 2, 3]) for _ in self.axes)
        self.boundaries = tuple(rng.choice(BOUNDARIES) for _ in self.axes)
        self.shape = shape or [rng.choice([0, 1, 2, 2, 3, 3, 4, 5]) for _ in range(ndim)]
        for axis, count, width, boundary in () if shape else self.per_axis():
            if width and (count > 1 or boundary in ("wrap", "reflect") or rng.random() < 0.5):
                self.shape[axis] += count * (width + (boundary == "reflect"))
            elif width:
                self.shape[axis] += 1
        self.shape = tuple(self.shape)

    def per_axis(self):
        return list(zip(self.axes, self.splits, self.widths, self.boundaries, strict=True))

    def options(self):
        return {"num_splits": self.splits, "halo": self.widths, "boundary": self.boundaries}

    def slices(self):
        """The places of the blocks, from `np.array_split`."""
        blocks = []
        for position in itertools.product(*map(range, self.splits)):
            block = [slice(0, length) for length in self.shape]
            for axis, count, index in zip(self.axes, self.splits, position, strict=True):
                lengths = [len(part) for part in np.array_split(range(self.shape[axis]), count)]
                block[axis] = slice(sum(lengths[:index]), sum(lengths[: index + 1]))
            blocks.append(tuple(block))
        return blocks

    def padded(self, x, untouched):
        """`untouched` stands past the edges that have no boundary."""
        for axis, _, width, boundary in sorted(self.per_axis()):
            widths = [(width * (d == axis),) * 2 for d in range(x.ndim)]
            if isinstance(boundary, str):
                x = np.pad(x, widths, boundary)
            else:
                x = np.pad(x, widths, constant_values=untouched if boundary is None else boundary)
        return x

    def blocks(self, padded):
        widths = dict(zip(self.axes, self.widths, strict=True))
        return [
            padded[tuple(slice(s.start, s.stop + 2 * widths.get(d, 0)) for d, s in enumerate(own))]
            for own in self.slices()
        ]

    def interior(self, block):
        widths = dict(zip(self.axes, self.widths, strict=True))
        return block[
            tuple(slice(widths.get(d, 0), n - widths.get(d, 0)) for d, n in enumerate(block.shape))
        ]


def exchange_from_python(towers, block, grid):
    options = {"num_splits": grid.splits, "boundary": grid.boundaries}
    assert towers.exchange_halo(block, grid.widths, grid.axes, **options) is None


def status_from_c(block, per_axis):
    value = np.array(7, block.dtype)
    halos = (c_api.Halo * len(per_axis))(
        *((*row[:3], BOUNDARIES.index(row[3]), value.ctypes.data) for row in per_axis)
    )
    return API.exchange_halo(c_api.describe(block), len(per_axis), halos)


def exchange_from_c(towers, block, grid):
    assert status_from_c(block, grid.per_axis()) == c_api.OK


def exchange_at_random(towers, index, size, exchange):
    rng = random.Random(size)
    for case in range(CASES):
        grid = Grid(rng, size)
        x, junk = numbered(grid.shape), -1 - index  # so that a copy of another's junk would show
        want = grid.blocks(grid.padded(x, junk))[index]
        block = laid_out(np.full_like(want, junk), (case + index) % 3)
        if exchange is exchange_from_python and (case + index) % 4 == 0:
            block = block.astype(">i8")
        grid.interior(block)[...] = x[grid.slices()[index]]
        exchange(towers, block, grid)
        assert np.array_equal(block, want), (vars(grid), block, want)


@check
def halos_are_those_of_np_pad(strategy):
    def tower(ctx):
        for exchange in (exchange_from_python, exchange_from_c):
            exchange_at_random(ctx, ctx.tower_id, ctx.num_towers, exchange)
        group = ctx.split(int(ctx.tower_id == 1))
        exchange_at_random(group, group.index, group.size, exchange_from_python)

    in_towers(strategy, tower)


@check
def faces_may_be_larger_than_a_round(strategy):
    count = strategy.num_towers
    x = numbered((150_001, 2 * count + 1))
    u = strategy.shard(x, axis=1, halo=2, boundary="wrap")
    want = np.pad(x, [(0, 0), (2, 2)], "wrap")
    for block, (_, columns) in zip(u.values, u.slices, strict=True):
        assert_same(block, want[:, columns.start : columns.stop + 4])
    assert_same(u.reshard(0).gather(), x)


@check
def a_block_may_change_as_soon_as_the_exchange_returns(strategy):
    def tower(ctx):
        block, before = np.empty((3, 500)), (ctx.tower_id - 1) % ctx.num_towers
        for step in range(200):
            block[:] = 100 * step + ctx.tower_id
            ctx.exchange_halo(block, 1, boundary="wrap")
            assert (block[0] == 100 * step + before).all()

    in_towers(strategy, tower)


@check
def any_blocks_are_exchanged_or_refused_with_nothing_written(strategy):
    """The rules in C and their wording in Python must agree, whatever the shapes."""

    def tower(ctx):
        rng, refusals = random.Random(1), 0
        for _ in range(CASES):
            grid = Grid(rng, ctx.num_towers)
            grid.shape = [max(0, length - rng.choice([0, 0, 1, 3])) for length in grid.shape]
            whole = np.zeros(grid.shape)
            whole = np.pad(whole, [(3, 3)] * whole.ndim)
            shape = list(grid.blocks(whole)[ctx.tower_id].shape)
            odd, axis = rng.randrange(2 * ctx.num_towers), rng.randrange(len(shape))
            shape[axis] = max(0, shape[axis] - (odd == ctx.tower_id))
            block = numbered(shape) + ctx.tower_id
            is_accepted = status_from_c(block.copy(), grid.per_axis()) == c_api.OK
            if is_accepted:
                exchange_from_python(ctx, block, grid)
                continue
            assert status_from_c(block, grid.per_axis()) != c_api.OK
            with pytest.raises(tc.InvalidArgumentError, match=r"axis \d"):
                exchange_from_python(ctx, block, grid)
            assert_same(block, numbered(shape) + ctx.tower_id)
            refusals += 1
        assert 0 < refusals < CASES

    in_towers(strategy, tower)


@check
def every_tower_gets_the_refusal_of_an_exchange(strategy):
    count, last = strategy.num_towers, strategy.num_towers - 1

    def tower(ctx):
        is_odd, block = ctx.tower_id == last, np.full((7, 7), float(ctx.tower_id))
        frozen = block.view()
        frozen.flags.writeable = not is_odd

        def refused(message, block, *args, kind=tc.InvalidArgumentError, **options):
            with pytest.raises(kind, match=re.escape(message)):
                ctx.exchange_halo(block, *args, **options)

        made = f"num_splits=({count}, 2) along the axes (0, 1) makes {2 * count} blocks"
        refused(made, block, 1, (0, 1), num_splits=(count, 2))
        refused("(0, 1) needs num_splits", block, 1, (0, 1))
        refused("axis 2 is out of range", block, 1, 2 * is_odd)
        refused("width must be at least 0, got -1", block, -is_odd)
        refused("width must be an integer, got 1.0", block, 1.0)
        refused("an item for each of the axes (0,)", block, (1, 1))
        refused("or a number, got 'periodic'", block, 1, boundary="periodic" if is_odd else 0)
        refused("float64 cannot hold 1j", block, 1, boundary=1j)
        refused(f"the block of tower {last}: expected a writable array", frozen, 1)
        refused("at [0]: expected a writable array", [1, 2, 3] if is_odd else block, 1)
        refused("expected an array, got None", None, 1)
        refused("width=4 on axis 1 needs a block of length 8", block, 4, 1)
        wider = f"width=2 on axis 0 is wider than the interior of a neighbour: block {last} "
        refused(wider, block[: 7 - 2 * is_odd], 2, boundary="wrap")
        refused("length 3 or more", block[: 7 - is_odd], 2, boundary="reflect")
        for message, own, width, boundary in [
            (f"width=(2,) on tower {last}, and (1,)", block, 1 + is_odd, None),
            (f"boundary=('edge',) on tower {last}", block, 1, "edge" if is_odd else None),
            (f"boundary=('1.0',) on tower {last}", block, 1, int(is_odd)),
            (f"dtype=int64 on tower {last}", block.view("i8") if is_odd else block, 1, None),
            ("got the shapes (7, 7) and (7, 6)", block[:, : 7 - is_odd], 1, None),
            ("2 dimensions", block[0] if is_odd else block, 1, None),
        ] * bool(last):
            refused(message, own, width, boundary=boundary, kind=tc.TowerMismatchError)
        for per_axis in [(0, count + is_odd, 1, None)], [(2, count, 1, 7)], [(0, count, -1, 7)]:
            assert status_from_c(block, per_axis) != c_api.OK
        assert status_from_c(block, [(0, count, 1, 7), (0, 1, 1, 7)]) == c_api.INVALID_ARGUMENT
        assert API.exchange_halo(None, 1, None) == c_api.INVALID_ARGUMENT
        assert (block == ctx.tower_id).all()

    in_towers(strategy, tower)
    assert status_from_c(np.ones(3), [(0, 1, 1, 7)]) == c_api.NOT_IN_TOWER


def assert_sharded(u, x, grid):
    assert (u.shape, u.dtype) == (x.shape, x.dtype)
    assert (u.axis, u.num_splits, u.halo) == (grid.axes, grid.splits, grid.widths)
    assert u.slices == tuple(grid.slices()[tower] for tower in u.tower_ids)
    want = grid.blocks(grid.padded(x, np.zeros((), x.dtype)))
    for tower, block in zip(u.tower_ids, u.values, strict=True):
        assert_same(block, want[tower])
        assert block.flags.c_contiguous
        assert not np.shares_memory(block, x)


@check
def any_chain_of_reshards_gathers_to_the_same_bytes(strategy):
    rng = random.Random(2)
    for case in range(CASES // 2):
        grid = Grid(rng, strategy.num_towers)
        x = laid_out(numbered(grid.shape, DTYPES[case % len(DTYPES)]), case % 3)
        u = strategy.shard(x, grid.axes, **grid.options())
        assert_sharded(u, x, grid)
        for _ in range(3):
            grid = Grid(rng, strategy.num_towers, x.shape)
            grid.widths = tuple(
                min(width, max(0, x.shape[axis] // count - 1))
                for axis, count, width, _ in grid.per_axis()
            )
            u = u.reshard(grid.axes, **grid.options())
            assert_sharded(u, x, grid)
        out = laid_out(np.zeros_like(x), case % 3)
        assert u.gather(out) is out
        for whole in (out, u.gather(), strategy.gather(u)):
            assert_same(whole, x)


@check
def results_take_the_grid_of_their_array(strategy):
    x, last = numbered((3, 2 * strategy.num_towers + 1)), strategy.num_towers - 1
    u = strategy.shard(x, -1, halo=1)
    halves = u.with_values(strategy.for_each_tower(lambda block: block / 2, u))
    assert (halves.dtype, halves.halo, halves.slices) == (float, (1,), u.slices)
    ids = in_towers(strategy, lambda ctx: np.array([ctx.tower_id]))
    both = strategy.gather(
        {"halves": halves, "ids": ids, "none": None}, {"halves": 1, "ids": 0, "none": 0}
    )
    np.testing.assert_equal(both, {"halves": x / 2, "ids": np.arange(last + 1), "none": None})
    np.testing.assert_equal(strategy.gather([u, halves]), [x, x / 2])

    short = in_towers(strategy, lambda ctx, block: block[:, ctx.tower_id == last :], u)
    with pytest.raises(tc.InvalidArgumentError, match=rf"tower {last}: expected a block of shape"):
        u.with_values(short)
    for change in lambda a: a.sum(0, keepdims=True), lambda a: np.stack([a, -a], -1):
        changed = u.with_values(strategy.for_each_tower(change, u))
        assert_same(changed.reshard(0).gather(), change(x))
    if last:
        with pytest.raises(tc.TowerMismatchError, match="whose other axes are like"):
            u.with_values(in_towers(strategy, lambda ctx, a: a[ctx.tower_id == last :], u))
    mixed = in_towers(strategy, lambda ctx, block: block / 2 if ctx.tower_id else block, u)
    if last:
        with pytest.raises(tc.TowerMismatchError, match="expected dtype int64, like tower 0's"):
            u.with_values(mixed)
    one = strategy.shard(np.ones(1))
    flags = one.with_values(strategy.for_each_tower(lambda b: b > 0 if b.size else [], one))
    assert_same(flags.gather(), np.array([True]))


def weighted_sum(block, depths):
    """Each cell within `depths` counts with a weight of its own, and none past the block does."""
    for axis, depth in depths:
        padded = np.pad(block, [(depth * (d == axis),) * 2 for d in range(block.ndim)])
        block = sum(
            (1 + i) * padded.take(range(i, i + block.shape[axis]), axis)
            for i in range(2 * depth + 1)
        )
    return block.astype(float)


@check
def overlapping_blocks_see_what_np_pad_gives(strategy):
    rng = random.Random(3)
    for case in range(CASES):
        shape = tuple(rng.choice([1, 2, 5, 9]) for _ in range(rng.randint(1, 4)))
        grid = Grid(rng, strategy.num_towers, shape)
        grid.widths = tuple(rng.choice([0, 1, 2, 6]) for _ in grid.axes)
        x, depths = laid_out(numbered(shape), case % 3), [row[::2] for row in grid.per_axis()]
        got = strategy.map_overlap(
            lambda block, depths=depths: weighted_sum(block, depths),
            x,
            grid.widths,
            grid.axes,
            num_splits=grid.splits if case % 2 else None,
            boundary=grid.boundaries,
        )
        padded = x
        for axis, _, width, boundary in sorted(grid.per_axis()):
            widths = [(width * (d == axis),) * 2 for d in range(x.ndim)]
            if boundary is not None:
                mode = {"mode": boundary} if boundary != 7 else {"constant_values": 7}
                padded = np.pad(padded, widths, **mode)
        grid.widths = tuple(w * (boundary is not None) for *_, w, boundary in grid.per_axis())
        assert_same(got, grid.interior(weighted_sum(padded, depths)))


@check
def map_overlap_equals_scipys_filters(strategy):
    from scipy import ndimage

    image = np.random.default_rng(0).random((901, 1003))  # which is cut into more than four tiles
    filters = [
        (lambda a: ndimage.gaussian_filter(a, 1.5), 6, None),
        (lambda a: ndimage.maximum_filter(a, (3, 5), mode="wrap"), (1, 2), "wrap"),
        (lambda a: ndimage.sobel(a, mode="mirror") > 0, 1, "reflect"),
    ]
    for fn, depth, boundary in filters:
        assert_same(strategy.map_overlap(fn, image, depth, (0, 1), boundary=boundary), fn(image))
    out, median = np.zeros((40, 901)).T, lambda a: ndimage.median_filter(a, 5)
    assert strategy.map_overlap(median, image[:, :40], 2, out=out) is out
    assert_same(out, median(image[:, :40]))
    assert_same(strategy.map_overlap(np.isnan, image[:0], 2, boundary="edge"), image[:0] > 0)


@check
def map_overlap_takes_and_gives_trees_whose_other_axes_change(strategy):
    from scipy.ndimage import maximum_filter

    def fn(part):
        grey = maximum_filter(part["image"].sum(2) * part["valid"], 3)
        assert part["nothing"] is None
        return {"grey": grey, "more": (np.stack(np.gradient(grey), -1), None)}

    rng = np.random.default_rng(0)
    for shape in (3 * strategy.num_towers, 11), (3, 3):
        x = {"image": rng.random((*shape, 3)), "valid": rng.random(shape) > 0.2, "nothing": None}
        want = fn(x)
        with mock.patch.multiple(_tiling, TILE_BYTES=300, _MIN_DEPTHS=1):
            np.testing.assert_equal(strategy.map_overlap(fn, x, 2, (0, 1)), want)
            out = {"grey": Store(np.zeros(shape), (2, 4)), "more": (np.zeros((*shape, 2)), None)}
            assert strategy.map_overlap(fn, x, 2, (0, 1), out=out) is out
        np.testing.assert_equal({**out, "grey": out["grey"].array}, want)


@check
def the_arrays_of_x_may_receive_each_others_results(strategy):
    def fn(pair):
        return np.roll(pair[1], 1, 0), np.roll(pair[0], -2, 0)

    x = numbered((8 * strategy.num_towers, 3)), -numbered((8 * strategy.num_towers, 3))
    want = fn(x)
    with mock.patch.multiple(_tiling, TILE_BYTES=100, _MIN_DEPTHS=1):
        strategy.map_overlap(fn, x, 2, boundary="wrap", out=x)
    np.testing.assert_equal(x, want)


@check
def fn_cannot_spoil_its_input(strategy):
    def spoil(block):
        block += 1
        return block

    x = numbered((4 * strategy.num_towers, 3))
    for boundary in (None, "edge"):
        assert_same(strategy.map_overlap(spoil, x, 1, boundary=boundary), numbered(x.shape) + 1)
    assert_same(x, numbered(x.shape))


@check
def out_may_be_x_itself(strategy):
    """Each rank has an x of its own, and tiles are narrower than the greater depth."""
    rng = np.random.default_rng(0)
    for depth, boundary in itertools.product([1, 3, 9], [None, "wrap", "reflect", 5]):
        x = rng.integers(100, size=(6 * strategy.num_towers + 1, 17))

        def blurred(block, depth=depth):
            return sum(np.roll(block, (i, j), (0, 1)) for i in (-depth, 0, 1) for j in (-1, depth))

        options = {"axis": (0, 1), "boundary": boundary}
        with mock.patch.multiple(_tiling, TILE_BYTES=200, _MIN_DEPTHS=0.4):
            expected = strategy.map_overlap(blurred, x, depth, **options)
            assert strategy.map_overlap(blurred, x, depth, out=x, **options) is x
        assert_same(x, expected)


@check
def blocks_of_strings_are_widened(strategy):
    def spelt(block):
        return np.array([str(value) for value in block.tolist()])

    x = 10 ** np.arange(2 * strategy.num_towers)
    u = strategy.shard(x)
    assert_same(strategy.map_overlap(spelt, x, 0), spelt(x))
    assert_same(u.with_values(strategy.for_each_tower(spelt, u)).gather(), spelt(x))


@check
def every_rank_gets_the_refusal_of_a_grid(strategy):
    count = strategy.num_towers
    x, out = numbered((2 * count, 3)), np.zeros((2 * count, 3), int)
    u = strategy.shard(x)

    def at_the_end(change):
        return lambda block: change(block) if block[-1, -1] == x.size else block

    def refused(message, function, *args, kind=tc.InvalidArgumentError, **options):
        with pytest.raises(kind, match=re.escape(message)):
            function(*args, **options)

    wrong = f"makes {count + 1} blocks, but there must be one for each of the {count} towers"
    refused(wrong, strategy.shard, x, num_splits=count + 1)
    refused(wrong, u.reshard, 1, num_splits=count + 1)
    refused(wrong, strategy.map_overlap, abs, x, 1, num_splits=count + 1, out=out)
    refused("halo=3 on axis 0 is wider", strategy.shard, x, halo=3, boundary="wrap")
    refused(
        "halo=2 on axis 0 needs an interior of length 3", u.reshard, 0, halo=2, boundary="reflect"
    )
    refused("int64 cannot hold 0.5", strategy.map_overlap, abs, x, 1, boundary=0.5, out=out)
    refused("out has int64", strategy.map_overlap, np.sqrt, x, 1, out=out)
    refused("out: expected shape", u.gather, out[1:])
    refused("out: expected dtype int64, got float64", u.gather, out.view(float))
    assert not out.any()
    refused("out overlaps x", strategy.map_overlap, abs, x, 1, out=x[::-1])
    refused("the axes that are cut, (0,)", strategy.map_overlap, at_the_end(lambda a: a[1:]), x, 0)
    refused("fn: expected an array", strategy.map_overlap, at_the_end(lambda a: None), x, 0)
    failing = at_the_end(lambda a: 1 / 0)
    refused("division", strategy.map_overlap, failing, x, 0, kind=ZeroDivisionError)
    if count > 1:
        for change in np.sqrt, lambda a: a[:, 1:]:
            refused("for another block", strategy.map_overlap, at_the_end(change), x, 0)
        refused("the result of fn", strategy.map_overlap, at_the_end(lambda a: (a, a)), x, 0)
    refused("x at [1]: expected shape", strategy.map_overlap, sum, (x, x[1:]), 0)
    refused("must have the same places", strategy.map_overlap, sum, (x, x[..., None]), 0, -1)
    refused(
        "out at [0] overlaps out at [1]", strategy.map_overlap, tuple, (x, x), 0, out=(out, out)
    )
    refused("but out has", strategy.map_overlap, lambda a: a[:, 0], x, 0, out=out)
    refused("out: expected shape", u.store, out[1:])
    assert_same(u.gather(), x)


class Store:
    """The least that a source or an `out` must have. It counts what is read and written."""

    def __init__(self, array, chunks=None):
        self.array, self.shape, self.dtype, self.chunks = array, array.shape, array.dtype, chunks
        self.reads, self.writes = np.zeros((2, *array.shape), int)

    def __getitem__(self, region):
        self.reads[region] += 1
        return self.array[region].copy()

    def __setitem__(self, region, values):
        self.array[region] = values
        self.writes[region] += 1


@check
def a_process_reads_only_its_own_blocks_once(strategy):
    x = numbered((1100, 1001))
    store, out = Store(x, (300, 70)), Store(np.zeros_like(x), (128, 500))
    u = strategy.shard(store, (0, 1), halo=2, boundary="wrap")
    for own in u.slices:
        store.reads[own] -= 1
    assert not store.reads.any()
    assert u.gather(out) is out
    assert_same(out.array, x)
    assert strategy.map_overlap(np.negative, store, 3, (1, 0), boundary="wrap", out=out) is out
    assert_same(out.array, -x)


@check
def store_writes_each_cell_once_and_each_chunk_whole(strategy):
    rng = random.Random(4)
    for _ in range(CASES // 4):
        grid = Grid(rng, strategy.num_towers)
        x, chunks = numbered(grid.shape), tuple(rng.randint(1, 5) for _ in grid.shape)
        u = strategy.shard(x, grid.axes, **grid.options())
        with tempfile.TemporaryDirectory() as folder:
            np.save(f"{folder}/x.npy", np.append(np.zeros_like(x), 0))
            names = in_towers(strategy, lambda ctx, own: ctx.all_gather_object(own)[0], folder)
            shared = np.load(f"{names.values[0]}/x.npy", "r+")[:-1].reshape(x.shape)
            with mock.patch.object(_storage, "PIECE_BYTES", 100):
                u.store(out := Store(shared, chunks))
        assert_same(np.array(shared), x)
        writes = in_towers(strategy, lambda ctx, own: own * (ctx.local_id == 0), out.writes)
        assert (strategy.reduce(writes) == 1).all()
        corners = np.ix_(*(np.arange(n) // c * c for n, c in zip(x.shape, chunks, strict=True)))
        assert_same(out.writes, out.writes[corners])
