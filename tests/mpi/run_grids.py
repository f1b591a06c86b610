"""Runs the checks of grids. The arguments are each rank's number of towers."""

import pickle
import re
import sys
from unittest import mock

import numpy as np
import pytest
from job import LAST, RANK, WORLD
from support import grid_suite, plan_suite
from support.grid_suite import Store, assert_same, numbered

import towercore as tc
from towercore.checkpoint import _file

COUNTS = [int(word) for word in sys.argv[1:] if word.isdigit()]
IS_LAST = RANK == LAST


def ranks_compare_their_arguments(strategy):
    x = numbered((4 * strategy.num_towers, 6))
    u, v = strategy.shard(x), strategy.shard(x, 1)
    plain = strategy.distribute(x, 0, per_rank=True)
    calls = {
        "halo=(1,)": lambda: strategy.shard(x, halo=int(IS_LAST)),
        "dtype=float64": lambda: strategy.shard(x * 1.0 if IS_LAST else x),
        "boundary=('edge',)": lambda: u.reshard(0, halo=1, boundary="edge" if IS_LAST else None),
        "axis=(1,)": (v if IS_LAST else u).gather,
        "num_splits=": lambda: (v if IS_LAST else u).with_values(v if IS_LAST else u),
        "ShardedArray.gather": lambda: u.gather() if IS_LAST else strategy.gather(plain, 0),
        "depth=(2,)": lambda: strategy.map_overlap(abs, x, 1 + IS_LAST),
    }
    for words, call in calls.items():
        with pytest.raises(tc.TowerMismatchError, match=f"rank {LAST}: .*{re.escape(words)}"):
            call()


def one_ranks_failure_reaches_all(strategy):
    class Broken(Store):
        def __getitem__(self, region):
            raise OSError("the disk has gone")

        def __setitem__(self, region, values):
            raise OSError("the disk has gone")

    x = numbered((4 * strategy.num_towers, 6))
    u, store = strategy.shard(x), (Broken if IS_LAST else Store)(x.copy())
    for call in (
        lambda: strategy.shard(store),
        lambda: u.gather(store),
        lambda: strategy.map_overlap(abs, store, 1),
        lambda: strategy.map_overlap(abs, x, 1, out=store),
    ):
        with pytest.raises(OSError, match="the disk has gone"):
            call()
    with pytest.raises(tc.InvalidArgumentError, match="halo must be at least 0"):
        u.reshard(1, halo=-IS_LAST)
    assert_same(u.gather(), x)


def each_rank_has_an_out_of_its_own_kind(strategy):
    x = numbered((1100, 1001))
    for fill in (strategy.shard(x, 1).gather, lambda out: strategy.map_overlap(abs, x, 1, out=out)):
        got = fill(Store(np.zeros_like(x), (100, 64)) if IS_LAST else None)
        assert_same(got.array if IS_LAST else got, x)


def a_pickle_has_one_ranks_blocks(strategy):
    x = numbered((2 * strategy.num_towers,))
    u = strategy.shard(x)
    assert_same(pickle.loads(pickle.dumps(u)).gather(), x)
    others = pickle.loads(WORLD.allgather(pickle.dumps(u))[(RANK + 1) % WORLD.size])
    assert_same(others.values[0], x[others.slices[0]])
    for call in (others.gather, lambda: others.reshard(0)):
        with pytest.raises(tc.ContextError, match="has only the blocks of the towers"):
            call()


def ranks_may_share_a_file(strategy):
    x = numbered((1100, 1001))
    if RANK == 0:
        np.save("out.npy", np.zeros_like(x))
    WORLD.Barrier()
    strategy.map_overlap(np.negative, x, 1, (0, 1), out=np.load("out.npy", "r+"))
    assert_same(np.load("out.npy"), -x)


def store_needs_a_file_that_all_ranks_share(strategy):
    x = numbered((1100, 1001))
    u = strategy.shard(x, (0, 1), halo=1)
    np.save(f"{RANK}.npy", np.zeros_like(x))
    WORLD.Barrier()
    for out in np.zeros_like(x), np.load("0.npy", "c"):
        with pytest.raises(tc.InvalidArgumentError, match="in the memory of one rank"):
            u.store(out)
    with pytest.raises(tc.TowerMismatchError, match="different arguments"):
        u.store(np.load(f"{RANK}.npy", "r+"))
    assert not np.load(f"{RANK}.npy").any()
    with pytest.raises(tc.InvalidArgumentError, match="lacks what other ranks have written"):
        u.store(Store(np.zeros_like(x)))
    WORLD.Barrier()
    u.store(np.load("0.npy", "r+"))
    assert_same(np.load("0.npy"), x)


def a_save_that_fails_between_pieces_fails_on_all_ranks(strategy):
    x = numbered((1100, 1001))
    u, v = strategy.shard(x, 1), strategy.shard(-x[:5].astype("i1"))
    extra = {"u": u, "v": v} if IS_LAST else {"v": v, "u": u}
    tc.checkpoint.save("large.safetensors", None, extra=extra)
    full = mock.Mock(crc32=mock.Mock(side_effect=[0] * 25 + [OSError(28, "no space")]))
    with mock.patch.object(_file, "zlib", full), pytest.raises(OSError, match="no space"):
        tc.checkpoint.save("large.safetensors", None, extra=extra)
    with pytest.raises(FileNotFoundError), tc.DistributionStrategy().scope():
        tc.checkpoint.save("none/own.safetensors" if IS_LAST else f"{RANK}.tmp", None, extra=u)
    want = {"u": x, "v": -x[:5].astype("i1")}
    np.testing.assert_equal(tc.checkpoint.load("large.safetensors", None), want)


def a_checkpoint_has_the_whole_array(strategy):
    x = numbered((2 * strategy.num_towers + 1, 5))
    u = strategy.shard(x, halo=1)
    tc.checkpoint.save("run.safetensors", None, extra={"u": u, "v": [u.reshard(1)]})
    np.testing.assert_equal(tc.checkpoint.load("run.safetensors", None), {"u": x, "v": [x]})
    local = tc.MirroredStrategy(1 + RANK)
    tc.checkpoint.save("run.safetensors", None, extra=local.shard(x))
    with pytest.raises(tc.TowerMismatchError, match="extra differs between the ranks"):
        tc.checkpoint.save("run.safetensors", None, extra=local.shard(x + IS_LAST))
    with tc.DistributionStrategy().scope():
        tc.checkpoint.save(f"{RANK}.safetensors", None, extra=u)
        assert_same(tc.checkpoint.load(f"{RANK}.safetensors", None), x)


with tc.mpi.MPIStrategy(devices=COUNTS[RANK], sequential="sequential" in sys.argv) as strategy:
    for check in [
        *grid_suite.CHECKS,
        *plan_suite.CHECKS,
        ranks_compare_their_arguments,
        one_ranks_failure_reaches_all,
        each_rank_has_an_out_of_its_own_kind,
        a_pickle_has_one_ranks_blocks,
        ranks_may_share_a_file,
        store_needs_a_file_that_all_ranks_share,
        a_checkpoint_has_the_whole_array,
        a_save_that_fails_between_pieces_fails_on_all_ranks,
    ]:
        check(strategy)
print(f"rank {RANK} passed", flush=True)
