"""Checks of the batches that ranks distribute and gather. Every rank runs each."""

import dataclasses

import numpy as np
import pytest
import scipy.sparse
from job import CHECKS, LAST, RANK, SIZE, check

import towercore as tc


@check
def unequal_global_batches_are_refused_on_every_rank(strategy):
    usual, started = {"x": np.ones((12, 12)), "c": [1] * 12}, []
    calls = [
        lambda shards: strategy.for_each_tower(started.append, shards),
        lambda shards: strategy.for_each_tower(lambda own: started.append(own), own=[shards]),
        lambda shards: strategy.gather(shards, 0),
        lambda shards: strategy.reduce(shards.unzip()["x"]),
    ]
    for odd, axis, phrase in [
        ({"x": np.ones((24, 12)), "c": [1] * 24}, 0, r"\['c'\] with shape \(24,\)"),
        ({**usual, "x": None}, 0, r"\['x'\] with no shape"),
        ({**usual, "y": np.ones(12)}, 0, r"\['y'\] with shape"),
        (usual, -1, "cut along axis 1"),
    ]:
        shards = strategy.distribute(odd, axis) if RANK == LAST else strategy.distribute(usual, 0)
        for call in calls:
            message = f"where rank {LAST} has .*{phrase}.*per_rank=True"
            with pytest.raises(tc.TowerMismatchError, match=message):
                call(shards)
    assert not started
    assert strategy.gather(strategy.distribute(usual, 0), 0)["c"] == usual["c"]


@check
def distribute_sends_nothing_and_binds_only_its_result(strategy):
    shards = strategy.distribute(np.arange(9), 0)
    for _ in range(RANK):
        strategy.distribute(np.ones(RANK), 0)
    assert strategy.reduce(strategy.for_each_tower(np.sum, shards)) == 36
    own = strategy.distribute(np.ones(RANK + 1), 0, per_rank=True)
    assert len(strategy.gather(own, 0)) == SIZE * (SIZE + 1) // 2


@check
def every_kind_of_leaf_travels_and_runs_out(strategy):
    @dataclasses.dataclass(frozen=True)
    class Batch:
        names: object
        matrix: object
        slices: object
        scale: object

    axes = Batch(0, 0, 0, None)
    matrix, slices = scipy.sparse.dok_array(np.eye(3)), tc.IndexedSlices([2], [[1.0]], (3, 1))
    batches = [Batch(list("abc"), matrix, slices, 0.5)] * (RANK + 1)
    stream = strategy.distribute_batches(batches, axes, per_rank=True)
    for left, shards in zip(range(SIZE, 0, -1), stream, strict=True):
        joined = strategy.gather(shards, axes)
        assert (joined.names, joined.scale) == (list("abc") * left, 0.5)
        assert joined.matrix.toarray().tolist() == np.eye(3).tolist() * left
        assert joined.slices.to_dense().tolist() == [[0], [0], [1]] * left
    joined = tc.mpi.all_gather(Batch(np.array([RANK]), None, None, None), 0)
    assert (type(joined), joined.names.tolist()) == (Batch, list(range(SIZE)))


@check
def an_array_that_cannot_be_read_is_refused_by_its_path(strategy):
    class Objects:
        def __array__(self, dtype=None, copy=None):
            return np.array([None])

    with pytest.raises(tc.InvalidArgumentError, match=rf"rank {LAST} at \['x'\]: .*objects"):
        tc.mpi.all_gather({"x": Objects() if RANK == LAST else np.ones(1)}, 0)


with tc.mpi.MPIStrategy(devices=2, timeout=60) as strategy:
    for each in CHECKS[__name__]:
        each(strategy)
print(f"rank {RANK} passed", flush=True)
