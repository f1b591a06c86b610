"""Checks of tc.mpi's functions. Every rank runs each, and computes all ranks' inputs itself."""

import array
import collections
import itertools
import time
import types
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from job import LAST, RANK, SIZE, WORLD, assert_same_bits, check, check_on_several, mixed_tree
from mpi4py import MPI

import towercore as tc
from towercore._kernels.arrays import map_leaves
from towercore.protocol import stand_ins


def like_reduce(make, op="sum", weights=None, in_place=True, **options):
    """`make(rank)` gives each rank's tree."""
    want = tc.reduce([make(rank) for rank in range(SIZE)], op, weights=weights)
    options["weight"] = None if weights is None else weights[RANK]
    own = make(RANK)
    first = tc.mpi.all_reduce(own, op, **options)
    assert_same_bits(own, make(RANK))
    out = own if in_place else map_leaves(np.zeros_like, want)
    assert tc.mpi.all_reduce(own, op, out=out, **options) is out
    assert_same_bits(out, want)
    assert_same_bits(first, want)


@check
def every_op_dtype_and_layout():
    for op, shift in itertools.product(["sum", "min", "max", "prod"], [0, 2]):
        like_reduce(lambda rank, shift=shift: mixed_tree(rank, way=(rank + shift) % 4), op)
    like_reduce(lambda rank: mixed_tree(rank, "f2 f4 c16", rank % 4), "mean")
    like_reduce(lambda rank: mixed_tree(rank, "i4 ? f2"), "mean", in_place=False)
    like_reduce(lambda rank: np.arange(9) == rank, "max")


@check
def chunks_of_any_length():
    def mixed(rank, length):
        rng = np.random.default_rng(rank)
        dtypes = ["i1", "f8", "c16", "f2", "f4"]
        return [rng.uniform(0, 9, length + n).astype(dtype) for n, dtype in enumerate(dtypes)]

    for length in (1, 700, 2113, 8453, 8457, 40_001):
        like_reduce(lambda rank, length=length: mixed(rank, length))
    like_reduce(
        lambda rank: [np.full(3000 + n, rank + n) for n in range(150)],
        packer=tc.AggregateSmallTensorsPacker(1, 1),
    )
    like_reduce(lambda rank: np.random.default_rng(rank).standard_normal(700_001, np.float32))
    got = tc.mpi.all_gather(np.arange(200_000) + 200_000 * RANK, 0)
    assert_same_bits(got, np.arange(200_000 * SIZE))


def plain_tree(seed, dtypes, way=0):
    tree = mixed_tree(seed, dtypes, way)
    del tree["none"]
    return dict(sorted(tree.items()))


@check
def a_repeated_call_compares_only_digests_whatever_the_strides():
    whole, fractional = [rank + 2 for rank in range(SIZE)], [1] * LAST + [0.5]
    cases = [("sum", None, "f2 i1 bfloat16"), ("max", None, "f4 ?"), ("mean", None, "f2 c8")]
    cases += [("mean", weights, "f4 f8") for weights in (whole, fractional, [3] + [0] * LAST)]
    cases += [("sum", whole, "f2 i4")]
    for (op, weights, dtypes), way in itertools.product(cases, [0, 0, 1]):

        def make(rank, dtypes=dtypes, way=way):
            return plain_tree(rank, dtypes, way * (rank == LAST))

        like_reduce(make, op, weights)
    tree = plain_tree(RANK, "f4 f8")
    with mock.patch.object(stand_ins, "trees_of_all_towers", side_effect=AssertionError):
        tc.mpi.all_reduce(tree, "mean", weight=2, out=tree)


@check_on_several
def a_repeated_call_is_still_checked():
    def make():
        return [np.ones(3), np.ones(3), np.ones(20_000)]

    def read_only(tree):
        tree[1].flags.writeable = False

    spoilers = {
        "read-only": read_only,
        "overlaps": lambda tree: tree.__setitem__(1, tree[2][:3]),
        "expected shape": lambda tree: tree.__setitem__(1, np.ones(4)),
    }
    for message, spoil in spoilers.items():
        like_reduce(lambda _: make())
        tree = make()
        if RANK == LAST:
            spoil(tree)
        with pytest.raises(tc.InvalidArgumentError, match=message):
            tc.mpi.all_reduce(tree, out=tree)
        assert all((leaf == 1).all() for leaf in tree)
    like_reduce(lambda _: make(), "max")
    with pytest.raises(tc.InvalidArgumentError, match="only a sum or a mean"):
        tc.mpi.all_reduce(make(), "max", weight=1)
    with pytest.raises(tc.InvalidArgumentError, match="finite real number"):
        tc.mpi.all_reduce(make(), weight="1" if RANK == LAST else 1)


@check
def a_packers_aggregates_are_reduced_in_place():
    packer = tc.AggregateSmallTensorsPacker()
    for options in ({}, {}, {"packer": packer}):
        grouped = [[np.ones(3), np.full(4, 2.0), np.ones(6, np.float32)[::2], None]]
        packed, info = packer.pack(grouped)
        tc.mpi.all_reduce(packed[0], out=packed[0], **options)
        packer.unpack(packed, info, out=grouped)
        want = [np.full(3, 1.0 * SIZE), np.full(4, 2.0 * SIZE), np.full(3, SIZE, np.float32), None]
        assert_same_bits(grouped[0], want)


@check
def a_tied_array_may_be_both_aggregated_and_left_alone():
    tied, packer = np.ones(13, np.int16), tc.AggregateSmallTensorsPacker(999, 2)
    for _ in range(2):
        got = tc.mpi.all_reduce({"tied": [tied, 2 * tied, tied]}, packer=packer)
        assert_same_bits(got["tied"], [SIZE * tied, 2 * SIZE * tied, SIZE * tied])


@check
def out_is_filled_even_if_it_overlaps_the_input():
    memory = np.arange(400_001.0)
    tc.mpi.all_reduce(memory[:-1], out=memory[1:])
    assert_same_bits(memory[1:], SIZE * np.arange(400_000.0))
    foreign = array.array("d", [RANK, 1])
    tc.mpi.all_reduce([foreign], out=[foreign])
    assert list(foreign) == [sum(range(SIZE)), SIZE]


@check
def arrival_order_changes_nothing():
    time.sleep(0.005 * (LAST - RANK))
    like_reduce(lambda rank: mixed_tree(rank, "f4"))


@check
def weights():
    for scale in (1, 0.37, 1e-60, 1e60):
        each = [scale * (rank + 1) for rank in range(SIZE)]
        like_reduce(lambda rank: mixed_tree(rank, "f2 f4 f8 bfloat16"), "mean", each)
    like_reduce(lambda rank: mixed_tree(rank, "i8 f4"), "sum", [r - 2 for r in range(SIZE)])
    only_last = [0] * LAST + [3]
    like_reduce(lambda rank: np.full(3, -0.0 if rank == LAST else np.nan), "mean", only_last)
    like_reduce(lambda rank: np.full(3, np.nan), "sum", [0] * SIZE)
    assert tc.mpi.all_reduce(np.float16(60000), "mean", weight=8) == 60000
    with pytest.raises(tc.InvalidArgumentError, match="must not be all 0"):
        tc.mpi.all_reduce(1.0, "mean", weight=0)


@check
def a_rank_of_weight_zero_may_have_another_dtype():
    def make(rank):
        return {"loss": np.float32(2.5) if rank == LAST else 0.0, "n": np.full(2, rank)}

    for packer in (None, Reversing()):
        each = [0] * LAST + [3]
        got = tc.mpi.all_reduce(make(RANK), "mean", weight=each[RANK], packer=packer)
        assert_same_bits(got, {"loss": np.array(2.5, "f4"), "n": np.full(2, float(LAST))})


@check_on_several
def a_fraction_is_refused_in_a_sum_of_another_ranks_integers():
    with pytest.raises(tc.InvalidArgumentError, match="whole numbers"):
        tc.mpi.all_reduce([None if RANK else np.ones(2, int)], weight=0.5 if RANK else 1)


@check
def none_and_sparse_leaves():
    def make(rank):
        rows = tc.IndexedSlices(
            [rank, 1, 1][: rank + 1], np.full((min(rank + 1, 3), 2), 0.1), (6, 2)
        )
        return {
            "sometimes": np.array([-0.0, 1.5], np.float16) if rank == LAST else None,
            "sparse": rows if rank != 1 else None,
            "mixed": rows if rank else np.ones((6, 2)),
            "dense": np.arange(3.0) * rank,
        }

    for op, each in [("sum", None), ("mean", [rank + 1 for rank in range(SIZE)])]:
        want = tc.reduce([make(rank) for rank in range(SIZE)], op, weights=each)
        assert_same_bits(tc.mpi.all_reduce(make(RANK), op, weight=each and each[RANK]), want)


class Reversing(tc.Packer):
    calls = 0

    def pack(self, grouped, out=None):
        self.calls += 1
        return [values[::-1] for values in grouped], None

    def unpack(self, packed, info, out=None):
        return [values[::-1] for values in packed]


@check
def a_users_packer():
    packer = Reversing()
    like_reduce(lambda rank: mixed_tree(rank, "f2 i4"), packer=packer)
    like_reduce(lambda rank: mixed_tree(rank, "f2 f8"), "mean", [2] * SIZE, packer=packer)
    assert packer.calls == 4


@check
def broadcast_and_all_gather():
    pair = collections.namedtuple("Pair", "a b")

    def make(rank):
        dates = np.arange(rank).astype("M8[s]")
        return pair(np.full((rank, 9000), rank + 0.5).T, {"dates": dates, "none": None})

    got = tc.mpi.broadcast(make(RANK) if RANK == LAST else None, LAST)
    assert_same_bits([got.a, got.b], list(make(LAST)))
    got.a[...] = 0
    own = mixed_tree(RANK, way=2)
    assert tc.mpi.broadcast(own, out=own) is own
    assert_same_bits(own, mixed_tree(0))

    got = tc.mpi.all_gather(make(RANK), pair(1, {"dates": 0, "none": 0}))
    trees = [make(rank) for rank in range(SIZE)]
    assert_same_bits(got.a, np.concatenate([tree.a for tree in trees], 1))
    assert_same_bits(got.b["dates"], np.concatenate([tree.b["dates"] for tree in trees]))
    assert list(tc.mpi.all_gather(memoryview(bytes([RANK])), 0)) == list(range(SIZE))


@check
def all_gather_joins_columns_and_sparse_matrices():
    rows = scipy.sparse.csr_array(np.eye(SIZE))
    got = tc.mpi.all_gather({"names": [f"r{RANK}"] * RANK, "rows": rows[[RANK]]}, 0)
    assert got["names"] == [f"r{rank}" for rank in range(SIZE) for _ in range(rank)]
    assert got["rows"].toarray().tolist() == np.eye(SIZE).tolist()


@check
def any_communicator():
    for _ in range(3):
        half = WORLD.Split(RANK % 2)
        assert tc.mpi.all_reduce(RANK, comm=half) == sum(range(RANK % 2, SIZE, 2))
        half.Free()
    assert tc.mpi.all_reduce(RANK, comm=MPI.COMM_SELF) == RANK
    for comm in (half, "world"):
        with pytest.raises(tc.InvalidArgumentError, match="intracommunicator"):
            tc.mpi.all_reduce(1, comm=comm)


@check
def the_users_messages_are_left_alone():
    request = WORLD.irecv()
    tc.mpi.all_reduce(np.ones(50_000))
    WORLD.send("mine", (RANK + 1) % SIZE)
    assert request.wait() == "mine"


@check
def a_refusal_on_one_rank_is_raised_on_all_with_nothing_written():
    frozen = np.broadcast_to(1.0, 3)
    own = [np.ones(50_000), np.ones(3)]
    for options, message in [
        ({"op": "median"}, "op must be"),
        ({"weight": np.nan}, "finite"),
        ({"timeout": -1}, "timeout must be"),
        ({"packer": "fast"}, "expected a Packer"),
        ({"out": [own[0], frozen]}, r"out at \[1\].*read-only"),
        ({"out": [own[0], np.ones(4)]}, r"out at \[1\]: expected shape \(3,\)"),
        ({"out": [own[0], own[0][:3]]}, "overlaps"),
        ({"tree": [own[0], np.array([None] * 3)]}, "object"),
        ({"tree": [own[0], np.ones(3, bool)], "out": None}, "bool"),
    ]:
        with pytest.raises(tc.InvalidArgumentError, match=message) as caught:
            tc.mpi.all_reduce(**{"tree": own, "out": own, **(options if RANK == LAST else {})})
        notes = getattr(caught.value, "__notes__", [])
        assert RANK == LAST or f"rank {LAST}" in "".join([str(caught.value), *notes])
        assert all((leaf == 1).all() for leaf in own)
    with pytest.raises(tc.InvalidArgumentError, match="root must be"):
        tc.mpi.broadcast(1, SIZE if RANK == LAST else 0)


@check
def broadcast_and_all_gather_refuse_on_all_ranks_too():
    own = [np.full(3, RANK + 0.5), np.full(3, RANK + 0.5)]
    for out, message in [
        ([own[0], np.broadcast_to(1.0, 3)], r"out at \[1\].*read-only"),
        ([own[0], np.ones(4)], r"out at \[1\]: expected shape \(3,\)"),
        ([own[0], np.ones(3, "f4")], r"out at \[1\]: .*float64.*float32"),
        ([own[0], None], r"out at \[1\]: .*got None"),
        ([own[0], own[0][::-1]], "overlaps"),
        (own[:1], "a list of 2"),
    ]:
        with pytest.raises(tc.InvalidArgumentError, match=message):
            tc.mpi.broadcast(own, out=out if RANK == LAST else own)
        assert all((leaf == RANK + 0.5).all() for leaf in own)
    assert_same_bits(tc.mpi.broadcast(own, out=own if RANK else None), [np.full(3, 0.5)] * 2)
    for call in (tc.mpi.broadcast, tc.mpi.all_gather):
        with pytest.raises(tc.InvalidArgumentError, match="timeout"):
            call(own, 0, timeout="soon" if RANK == LAST else None)
    with pytest.raises(tc.InvalidArgumentError, match="axis"):
        tc.mpi.all_gather(own, "0" if RANK == LAST else 0)


@check
def an_out_of_the_wrong_kind_is_refused_on_all_ranks():
    rows, dense = tc.IndexedSlices([1], np.ones((1, 2)), (3, 2)), np.ones((3, 2))
    for leaf, wrong in [(None, dense), (None, rows), (rows, dense), (rows, None)]:
        first = np.zeros(2)
        with pytest.raises(tc.InvalidArgumentError, match=r"out at \[1\]: expected"):
            tc.mpi.all_reduce([np.ones(2), leaf], out=[first, wrong if RANK == LAST else leaf])
        assert not first.any()
    if SIZE > 1:
        own = dense if RANK else rows
        with pytest.raises(tc.InvalidArgumentError, match=r"expected shape \(3, 2\)"):
            tc.mpi.all_reduce(own, out=own)
        out = np.zeros((3, 2))
        assert (tc.mpi.all_reduce(dense if RANK else None, out=out) == LAST).all()


@check
def equal_keys_match_whatever_their_type():
    keys = [np.str_("w"), np.int64(3), (np.str_("x"), 1.0)] if RANK else ["w", 3, ("x", 1)]
    tree = {key: np.full(1, index) for index, key in enumerate(keys)}
    got = tc.mpi.all_reduce(tree, np.str_("sum") if RANK else "sum")
    assert_same_bits(got, {key: SIZE * leaf for key, leaf in tree.items()})
    got = tc.mpi.all_gather(tree, dict.fromkeys(keys, 0))
    assert_same_bits(got, {key: leaf.repeat(SIZE) for key, leaf in tree.items()})


@check
def containers_that_pickle_refuses():
    class Items(list):
        pass

    pair = collections.namedtuple("Pair", "a b")

    def make(leaf):
        lazy = collections.defaultdict(lambda: None, x=Items([leaf]))
        return pair(types.MappingProxyType({"w": leaf}), lazy)

    want = map_leaves(np.copy, make(np.arange(SIZE)))
    assert_same_bits(tc.mpi.all_gather(make(np.array([RANK])), 0), want)
    assert_same_bits(list(tc.mpi.broadcast(make(np.arange(SIZE) + RANK))), list(want))


@check
def zeros_have_the_sign_that_reduce_gives():
    for dtype, op in [("f2", "sum"), ("c8", "sum"), ("f8", "mean")]:
        for others, last in [(1, 0), (-1, 0), (-1, 9), (0, 1)] if SIZE > 1 else ():
            trees = [None] * LAST + [-np.zeros(2, dtype)]
            each = [others] * LAST + [last]
            got = tc.mpi.all_reduce(trees[RANK], op, weight=each[RANK])
            assert_same_bits(got, tc.reduce(trees, op, weights=each))


@check
def a_trace_has_each_call():
    with tc.trace() as trace:
        tc.mpi.all_gather(tc.mpi.broadcast(tc.mpi.all_reduce(np.ones(2))), 0)
    names = ["mpi.all_reduce", "mpi.broadcast", "mpi.all_gather"]
    assert [event[:2] for event in trace.events] == [("collective", name) for name in names]
    assert all(0 <= event.waited < event.duration for event in trace.events)


@check_on_several
def different_trees_name_the_leaf_and_the_ranks():
    x = np.ones(2)
    for odd, message in [
        ({"a": x, "b": np.ones(3)}, rf"rank {LAST} at \['b'\]: .*\(2,\), got \(3,\)"),
        ({"a": x, "b": x.astype("i8")}, r"\['b'\].*float64.*int64"),
        ({"a": x, "c": x}, f"rank {LAST}: expected the key 'b'"),
        ({"a": x, "b": None}, "None counts as zeros only"),
    ]:
        with pytest.raises(tc.TowerMismatchError, match=message):
            tc.mpi.all_reduce(odd if RANK == LAST else {"a": x, "b": x}, "max")
    with pytest.raises(tc.TowerMismatchError, match="rank 1: expected a tuple of 1, got a list"):
        tc.mpi.all_reduce([x] if RANK else (x,))
    packer = tc.AggregateSmallTensorsPacker(max_groups=RANK + 1)
    with pytest.raises(tc.TowerMismatchError, match="different buckets"):
        tc.mpi.all_reduce([x, x.astype("f4"), x], packer=packer)
    assert_same_bits(tc.mpi.all_reduce([x], packer=packer), [SIZE * x])
    with pytest.raises(tc.InvalidArgumentError, match="rank 1"):
        tc.mpi.all_gather(np.ones((1, RANK + 1)), 0)


@check_on_several
def different_calls():
    call = tc.mpi.broadcast if RANK else tc.mpi.all_reduce
    with pytest.raises(tc.TowerMismatchError, match=r"(?s)rank 0: .*all_reduce.*rank 1: .*broadc"):
        call(1.0)
    with pytest.raises(tc.TowerMismatchError, match="weight"):
        tc.mpi.all_reduce(1.0, weight=RANK or None)
