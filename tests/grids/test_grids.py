"""The checks that ranks also run, and what holds of grids in one process."""

import copy
import ctypes
import pickle
import threading
import time

import ml_dtypes
import numpy as np
import pytest
from support import c_api
from support.grid_suite import API, BOUNDARIES, CHECKS, DTYPES, assert_same, numbered
from support.strategy_suite import in_towers

import towercore as tc
from towercore.grids import _tiling

pytestmark = pytest.mark.timeout(100)
# NumPy 2.5 deprecates a timedelta that has no unit.
UNITLESS_TIMES = [np.timedelta64(1)] if np.lib.NumpyVersion(np.__version__) < "2.5.0" else []


@pytest.fixture
def strategy():
    with tc.MirroredStrategy(2) as strategy:
        yield strategy


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(
    ("count", "sequential"),
    [(1, False), (6, False), (2, True)]
    + [pytest.param(n, n == 4, marks=pytest.mark.slow) for n in (2, 3, 4, 8, 12)],
)
def test_suite(count, sequential, check):
    with tc.MirroredStrategy(count, sequential=sequential) as strategy:
        check(strategy)


def test_the_towers_share_out_the_faces(small_thresholds, strategy):
    CHECKS[0](strategy)


def test_the_default_strategy_and_a_merge_function(strategy):
    x, default = numbered((4, 3)), tc.DistributionStrategy()
    assert_same(default.shard(x, halo=1, boundary="edge").reshard(1).gather(), x)
    assert_same(default.map_overlap(np.negative, x, 1), -x)

    def merge(strategy):
        return strategy.shard(x, halo=1).reshard(1).gather()

    assert_same(in_towers(strategy, lambda ctx: ctx.merge_call(merge)).values[1], x)


@pytest.mark.parametrize(
    ("shape", "axis", "count", "halo", "grid"),
    [
        ((12, 12), (0, 1), 4, 0, (2, 2)),
        ((100, 4), (0, 1), 4, 0, (4, 1)),
        ((20, 30), (0, 1), 6, 0, (2, 3)),
        ((12, 12), (1, 0), 2, 0, (1, 2)),
        ((8, 8, 8), (0, 1, 2), 8, 0, (2, 2, 2)),
        ((12, 40), (0, 1), 2, (1, 30), (2, 1)),
        ((1,) * 40, tuple(range(40)), 8, 0, (2, 2, 2) + (1,) * 37),
    ],
)
def test_the_grid_has_the_least_surface_that_the_halos_allow(shape, axis, count, halo, grid):
    assert tc.MirroredStrategy(count).shard(np.ones(shape), axis, halo=halo).num_splits == grid


def test_the_repr_shows_the_grid_and_the_devices(strategy):
    first, second = (device.name for device in strategy.devices)
    assert repr(strategy.shard(np.ones((4, 6), "f4"), (0, 1), halo=(0, 1))) == (
        "ShardedArray(shape=(4, 6), axis=(0, 1), num_splits=(1, 2), halo=(0, 1), dtype=float32, "
        f"devices={{0: '{first}', 1: '{second}'}})"
    )


def test_copies(strategy):
    u = strategy.shard([1, 2, 3], halo=1)
    for twin in (copy.deepcopy(u), pickle.loads(pickle.dumps(u))):
        assert twin.reshard(0).gather().tolist() == [1, 2, 3]
        assert not np.shares_memory(twin.values[0], u.values[0])


@pytest.mark.parametrize(
    ("dtype", "good", "bad"),
    [
        ("u1", [255, 2.0, True, np.int64(3), np.array(4), 5 + 0j], [256, -1, 0.5, np.nan, 2**70]),
        ("i8", [2**63 - 1, -(2**63)], [2**63, np.inf, np.uint64(2**63), 10**400]),
        ("?", [0, 1, True], [2, 0.5]),
        ("f2", [0.1, -0.0, np.nan, -np.inf], [1e6, 1j]),
        (ml_dtypes.bfloat16, [0.1, np.nan, ml_dtypes.bfloat16(3)], [1e39]),
        (ml_dtypes.float4_e2m1fn, [3, 0.1], [1000, np.nan]),
        (ml_dtypes.float8_e4m3fn, [np.nan], [np.inf]),
        (ml_dtypes.int4, [7], [8, 0.5]),
        (">c8", [1j, 2], [1e40j]),
        ("U2", [12], [123]),
        ("M8[s]", [0, np.datetime64("NaT", "s"), np.datetime64("2020-01-01")], [0.5]),
        ("m8[s]", [3, np.timedelta64(2, "m"), *UNITLESS_TIMES], [np.timedelta64(1, "ms")]),
        ([("a", "u1"), ("b", ">f4", (2,))], [3], [-1]),
    ],
)
def test_a_boundary_is_a_number_that_the_dtype_can_hold(dtype, good, bad, strategy):
    x = np.zeros(2, dtype)
    for value in good:
        want = np.zeros(1, dtype)
        want[0] = value if np.dtype(dtype).kind == "c" else np.real(value)
        assert strategy.shard(x, halo=1, boundary=value).values[0][:1].tobytes() == want.tobytes()
    for value in [*bad, "mirror", b"edge", object(), np.ones(2)]:
        with pytest.raises(tc.InvalidArgumentError, match="boundary"):
            strategy.shard(x, halo=1, boundary=value)


@pytest.mark.parametrize("dtype", [*DTYPES, "V3", np.dtype("i1,f8", align=True)], ids=str)
@pytest.mark.parametrize("boundary", [None, "reflect"])
def test_map_overlap_takes_any_dtype(dtype, boundary, strategy):
    x = numbered((5, 3), "S3").view(dtype) if dtype == "V3" else numbered((5, 3), dtype)
    assert_same(strategy.map_overlap(lambda block: block, x.T, 1, boundary=boundary), x.T)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda s, u: s.shard(np.float64(1)), tc.InvalidArgumentError, "0 dimensions"),
        (lambda s, u: s.shard([[1]], (0, -2)), tc.InvalidArgumentError, "repeated"),
        (lambda s, u: s.shard([1], ()), tc.InvalidArgumentError, "one or more axes"),
        (lambda s, u: s.shard([1], None), tc.InvalidArgumentError, "axis must be an integer"),
        (lambda s, u: s.shard([[1]], (0, 1), num_splits=2), tc.InvalidArgumentError, "an item"),
        (lambda s, u: s.shard([None]), tc.InvalidArgumentError, "fixed-size"),
        (lambda s, u: s.shard(np.ma.masked_all(2)), tc.InvalidArgumentError, "mask"),
        (lambda s, u: s.shard(u), tc.InvalidArgumentError, r"use \.gather\(\)"),
        (lambda s, u: s.shard(np.broadcast_to(1, 2**50)), tc.InvalidArgumentError, "of memory"),
        (
            lambda s, u: s.map_overlap(abs, [1], 2**50, boundary=0),
            tc.InvalidArgumentError,
            "memory",
        ),
        (lambda s, u: s.shard([[]], (1, 0), halo=(0, 2**62)), tc.InvalidArgumentError, "too large"),
        (lambda s, u: s.map_overlap(None, [1], 1), tc.InvalidArgumentError, "fn"),
        (lambda s, u: s.map_overlap(abs, [1], -1), tc.InvalidArgumentError, "depth"),
        (
            lambda s, u: s.map_overlap(abs, [1], 1, out=[0]),
            tc.InvalidArgumentError,
            "out: expected",
        ),
        (lambda s, u: u.gather(np.broadcast_to(0, (2, 2))), tc.InvalidArgumentError, "writable"),
        (lambda s, u: u.gather(u.values[0][:2]), tc.InvalidArgumentError, "overlaps the block"),
        (lambda s, u: u.with_values(u.values), tc.InvalidArgumentError, "PerDevice"),
        (lambda s, u: s.gather(u, 1), tc.InvalidArgumentError, r"along the axes \(0,\)"),
        (lambda s, u: s.gather(tc.PerDevice(u.values)), TypeError, "needs an axis"),
        (lambda s, u: tc.ShardedArray(), tc.ContextError, "strategy.shard"),
        (lambda s, u: s.for_each_tower(u.gather), tc.ContextError, "inside tower"),
        (lambda s, u: s.for_each_tower(s.shard, [1]), tc.ContextError, "inside tower"),
    ],
)
def test_refusals(call, kind, message, strategy):
    with pytest.raises(kind, match=message):
        call(strategy, strategy.shard(numbered((2, 2)), halo=1))


def test_a_block_that_was_reshaped_in_place_is_refused(strategy):
    u = strategy.shard(np.ones((4, 2)))
    u.values[1].resize((1, 4))
    with pytest.raises(tc.InvalidArgumentError, match=r"tower 1: expected a block of shape"):
        u.reshard(1)


def test_towers_may_share_an_array_but_no_cell(strategy):
    whole = numbered((2, 6))
    with pytest.raises(tc.InvalidArgumentError, match="tower 0 overlaps the block of tower 1"):
        in_towers(strategy, lambda ctx: ctx.exchange_halo(whole, 1, 1))
    halves = tc.PerDevice(np.hsplit(whole, 2))
    in_towers(strategy, lambda ctx, block: ctx.exchange_halo(block, 1, 1), halves)
    assert whole[0].tolist() == [1, 2, 5, 2, 5, 6]


def test_a_tower_that_is_ahead_takes_more_tiles(strategy, monkeypatch):
    monkeypatch.setattr(_tiling, "TILE_BYTES", 8)
    rest_is_done, seen = threading.Event(), []

    def fn(block):
        seen.append(block[0])
        if len(seen) == 16:
            rest_is_done.set()
        assert block[0] != 1 or rest_is_done.wait(30)
        return block

    assert_same(strategy.map_overlap(fn, numbered((16,)), 0), numbered((16,)))


def test_a_failure_ends_the_other_towers_tiles(strategy, monkeypatch):
    monkeypatch.setattr(_tiling, "TILE_BYTES", 8)
    out = np.zeros(64, int)

    def fn(block):
        while block[0] != 1 and not tc.current_tower_context().cancelled:
            time.sleep(0.001)
        return block * (1 // int(block[0] - 1))

    with pytest.raises(ZeroDivisionError):
        strategy.map_overlap(fn, numbered((64,)), 0, out=out)
    assert not out.any()


def test_a_datetime_may_have_no_unit(strategy):
    assert not strategy.shard(np.zeros(4, "M8"), halo=1).values[0].view(int).any()


@pytest.mark.slow
def test_the_timeout_applies_to_each_tile(monkeypatch):
    monkeypatch.setattr(_tiling, "TILE_BYTES", 8)
    with tc.MirroredStrategy(1, timeout=1) as strategy:
        x = numbered((32,))
        assert_same(strategy.map_overlap(lambda a: time.sleep(0.05) or a, x, 0), x)
        with pytest.raises(tc.TowerTimeoutError):
            strategy.map_overlap(lambda a: time.sleep(1.4) or a, x, 0)


def test_zeros_from_c_need_no_value(strategy):
    def tower(ctx):
        block, halo = np.ones(4), c_api.Halo(0, 2, 1, BOUNDARIES.index(7), None)
        assert API.exchange_halo(c_api.describe(block), 1, ctypes.byref(halo)) == c_api.OK
        return block.tolist()

    assert in_towers(strategy, tower).values == ([0, 1, 1, 1], [1, 1, 1, 0])
