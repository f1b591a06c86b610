"""What `distribute` cuts, and `gather` joins again."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import towercore as tc

DENSE = np.arange(20.0).reshape(5, 4) % 3


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    x: object
    y: object


@pytest.fixture
def strategy():
    with tc.MirroredStrategy(3, timeout=60) as strategy:
        yield strategy


def test_one_axis_stands_for_a_subtree(strategy):
    batch, axes = Batch(DENSE.T, {"h": DENSE, "c": (DENSE, None)}), Batch(-1, 0)
    shards = strategy.distribute(batch, axes)
    assert [shard.x.shape for shard in shards.values] == [(4, 2), (4, 2), (4, 1)]
    assert shards.values[2].y["c"][0].tolist() == DENSE[4:].tolist()
    joined = strategy.gather(shards, axes)
    assert type(joined) is Batch
    np.testing.assert_equal((joined.x, joined.y), (batch.x, batch.y))


def test_none_gives_every_tower_the_whole(strategy):
    whole = {"table": np.eye(2), "words": ["a"], "rate": 0.5, "name": "n", "call": len}
    axes = (0, None)
    shards = strategy.distribute((DENSE, whole), axes)
    for _, own in shards.values:
        np.testing.assert_equal(own, whole)
        assert not np.shares_memory(own["table"], whole["table"])
        assert own["words"] is not whole["words"]
    np.testing.assert_equal(strategy.gather(shards, axes), (DENSE, whole))
    shards.values[2][1]["table"][0, 0] = 7
    with pytest.raises(tc.TowerMismatchError, match=r"tower 2 at \[1\]\['table'\] differs"):
        strategy.gather(shards, axes)
    assert strategy.distribute(DENSE, None).values[2].tolist() == DENSE.tolist()


def test_without_copy_the_shards_of_a_memmap_are_views(strategy, tmp_path):
    np.save(tmp_path / "x.npy", DENSE)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    (views,) = strategy.distribute_batches([(mapped, mapped)], (1, None), copy=False)
    for (view, whole), part in zip(views.values, np.array_split(DENSE, 3, 1), strict=True):
        assert view.tolist() == part.tolist()
        assert np.shares_memory(view, mapped)
        assert np.shares_memory(whole, mapped)
        assert not view.flags.writeable
    assert not np.shares_memory(strategy.distribute(mapped, 1).values[0], mapped)


@pytest.mark.parametrize(
    "column", [[3, 1.5], ["a", "bc"], [Path("a"), Path("b")], [np.int8(1), np.True_]]
)
def test_a_column_is_cut_into_lists(strategy, column):
    shards = strategy.distribute({"x": np.ones(2), "c": column, "none": []}, 0)
    assert [shard["c"] for shard in shards.values] == [column[:1], column[1:], []]
    assert strategy.gather(shards, 0)["c"] == column
    assert strategy.gather(tc.PerDevice([[], column, column]), 0) == column * 2


def test_lists_of_arrays_and_empty_lists_are_trees(strategy):
    batch, axes = {"a": [DENSE, DENSE.T], "b": []}, {"a": [0, 1], "b": []}
    np.testing.assert_equal(strategy.gather(strategy.distribute(batch, axes), axes), batch)


@pytest.mark.parametrize("family", ["array", "matrix"])
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "dok", "lil", "bsr", "dia"])
@pytest.mark.parametrize("axis", [0, -1])
def test_a_sparse_matrix_gives_sparse_shards(strategy, family, form, axis):
    matrix = getattr(scipy.sparse, f"{form}_{family}")(DENSE)
    kind = getattr(scipy.sparse, f"{'csr' if form in ('bsr', 'dia') else form}_{family}")
    shards = strategy.distribute({"m": matrix}, axis)
    for shard, part in zip(shards.values, np.array_split(DENSE, 3, axis), strict=True):
        assert type(shard["m"]) is kind
        assert shard["m"].toarray().tolist() == part.tolist()
    joined = strategy.gather(shards, axis)["m"]
    assert type(joined) is kind
    assert joined.toarray().tolist() == DENSE.tolist()


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "dok", "lil"])
def test_a_tower_may_get_no_sparse_rows(strategy, form):
    shards = strategy.distribute(scipy.sparse.coo_array(DENSE[:2]).asformat(form), 0)
    assert shards.values[2].shape == (0, 4)
    assert strategy.gather(shards, 0).toarray().tolist() == DENSE[:2].tolist()


@pytest.mark.parametrize("shape", [(20,), (5, 2, 2)])
def test_sparse_arrays_of_other_dimensions(strategy, shape):
    shards = strategy.distribute(scipy.sparse.coo_array(DENSE.reshape(shape)), 0)
    assert strategy.gather(shards, 0).toarray().tolist() == DENSE.reshape(shape).tolist()


def test_sparse_pieces_join_with_empty_and_dense_ones(strategy):
    rows, empty = scipy.sparse.csr_array(DENSE.astype(np.int8)), scipy.sparse.csr_array((0, 4))
    assert strategy.gather(tc.PerDevice([empty, rows, rows]), 0).dtype == np.int8
    mixed = strategy.gather(tc.PerDevice([rows, DENSE.astype(np.int8), rows]), 0)
    assert mixed.tolist() == DENSE.tolist() * 3
    slices = tc.IndexedSlices([1], np.ones((1, 4), np.float32), (2, 4))
    nothing = tc.IndexedSlices(np.zeros(0, int), np.zeros((0, 4)), (0, 4))
    assert strategy.gather(tc.PerDevice([nothing, slices, slices]), 0).values.dtype == np.float32


def gathering(*values):
    return lambda s: s.gather(tc.PerDevice([{"k": value} for value in values]), 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.distribute((DENSE, [1, 2]), 0), r"\[1\]: expected length 5.*got 2"),
        (lambda s: s.distribute({"c": [1, 2]}, 1), r"\['c'\]: axis 1 is out of range"),
        (lambda s: s.distribute({"c": (1, 2)}, 0), r"\['c'\]\[0\]: axis 0 is out of range"),
        (lambda s: s.distribute([DENSE], [1.0]), r"\[0\]: axis must be an integer"),
        (lambda s: s.distribute({"x": DENSE}, {"y": 0}), "axis: expected the key 'x'"),
        (lambda s: s.distribute(DENSE, 0, copy=None), "copy must be True or False"),
        (lambda s: s.distribute_batches([], 0, copy=0), "copy must be True or False"),
        (lambda s: s.distribute(DENSE, 0, per_rank="no"), "per_rank must be True or False"),
        (lambda s: s.distribute_batches([], 0, per_rank=None), "per_rank must be True or False"),
        (gathering([1], np.ones(1), [2]), r"tower 1 at \['k'\]: expected a list"),
        (gathering(np.ones(1), [1], [2]), r"tower 0 at \['k'\]: expected a list, like others"),
        (
            gathering(*map(scipy.sparse.eye_array, (2, 2, 3))),
            r"tower 2 at \['k'\]: expected shape \(2, 2\)",
        ),
        (
            gathering(*(scipy.sparse.eye_array(2, dtype=dtype) for dtype in "dfd")),
            r"tower 1 at \['k'\]: expected dtype float64",
        ),
    ],
)
def test_refusals_name_the_leaf(strategy, call, message):
    with pytest.raises(tc.InvalidArgumentError, match=message):
        call(strategy)


def test_fetch_opens_a_dataclass(strategy):
    assert strategy.fetch([Batch(tc.Variable(1.0), tc.PerDevice([2, 2, 2]))]) == [Batch(1.0, 2)]
    assert strategy.fetch(tc.PerDevice([Batch(i, "a") for i in range(3)]).unzip().y) == "a"
    equal = tc.PerDevice([Batch(DENSE.copy(), "a") for _ in range(3)])
    assert strategy.fetch(equal) is equal.values[0]
    equal.values[1].x[0, 0] = 7
    with pytest.raises(tc.InvalidArgumentError, match=r"tower 1 at \.x differs"):
        strategy.fetch(equal)
