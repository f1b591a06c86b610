import collections
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.layouts import (
    assert_filled,
    assert_same_bits,
    bits,
    blank,
    dtypes,
    generators,
    lay_out,
    refused,
    shapes,
    source,
)

import towercore as tc

Pair = collections.namedtuple("Pair", "left right")
PACKER = tc.AggregateSmallTensorsPacker(max_bytes=64)


@st.composite
def signatures(draw):
    """The shapes and dtypes of some values, among which dtypes repeat."""
    few = draw(st.lists(dtypes, min_size=1, max_size=3))
    return draw(st.lists(st.tuples(shapes(max_size=2000), st.sampled_from(few)), max_size=8))


@given(signatures(), generators)
def test_a_tree_round_trips_through_one_buffer_for_each_dtype(every_path, signature, rng):
    leaves = [source(rng, shape, dtype) for shape, dtype in signature]
    buffers, info = tc.pack(leaves)
    assert [b.dtype for b in buffers] == list(dict.fromkeys(leaf.dtype for leaf in leaves))
    for buffer in buffers:
        assert bits(buffer) == b"".join(bits(x) for x in leaves if x.dtype == buffer.dtype)

    out = [blank(rng, buffer.shape, buffer.dtype) for buffer in buffers]
    filled, again = tc.pack(leaves, out=out)
    assert filled is out
    assert again == info
    for target, buffer in zip(out, buffers, strict=True):
        assert_filled(target, buffer)

    targets = [blank(rng, shape, dtype) for shape, dtype in signature]
    assert tc.unpack(out, info, out=targets) is targets
    for i, (view, strided) in enumerate(
        zip(tc.unpack(buffers, info), tc.unpack(out, info), strict=True)
    ):
        assert view.dtype == leaves[i].dtype
        assert_same_bits(view, leaves[i])
        assert_same_bits(strided, leaves[i])
        assert_filled(targets[i], leaves[i])


def expected_groups(values, max_bytes, max_groups):
    small = collections.defaultdict(list)
    for index, value in enumerate(values):
        if value.nbytes <= max_bytes:
            small[value.dtype].append(index)
    groups = [
        run[i : i + max_groups] for run in small.values() for i in range(0, len(run), max_groups)
    ]
    return sorted(group for group in groups if len(group) > 1)


@given(signatures(), st.sampled_from([1 << 20, 1000, 24, 1]), st.integers(1, 4), generators)
def test_the_packer_follows_its_plan(num_threads, signature, max_bytes, max_groups, rng):
    packer = tc.AggregateSmallTensorsPacker(max_bytes, max_groups)
    grouped = [[source(rng, *entry, swap=device > 0) for entry in signature] for device in range(2)]
    groups = expected_groups(grouped[0], max_bytes, max_groups)
    alone = [i for i in range(len(signature)) if not any(i in group for group in groups)]

    packed, info = packer.pack(grouped)
    assert (info is None) == (not groups)
    for values, buffers in zip(grouped, packed, strict=True):
        assert [bits(b) for b in buffers[: len(groups)]] == [
            b"".join(bits(values[i]) for i in group) for group in groups
        ]
        assert [id(b) for b in buffers[len(groups) :]] == [id(values[i]) for i in alone]

    out = [[blank(rng, b.shape, b.dtype) for b in buffers] for buffers in packed]
    assert packer.pack(grouped, out=out)[0] is out
    targets = [[blank(rng, *entry) for entry in signature] for _ in grouped]
    assert packer.unpack(out, info, out=targets) is targets
    for device, views in enumerate(packer.unpack(packed, info)):
        for view, target, value in zip(views, targets[device], grouped[device], strict=True):
            assert_same_bits(view, value)
            assert_filled(target, value)


def test_the_limit_on_bytes_is_inclusive():
    packed, _ = PACKER.pack([[np.zeros(64, "u1"), np.zeros(65, "u1"), np.zeros(64, "u1")]])
    assert [len(value) for value in packed[0]] == [128, 65]


def test_none_and_sparse_values_pass_through():
    sparse = tc.IndexedSlices([0], [1.0], (2,))
    grouped = [[None, np.ones(2), sparse, np.ones(1), value] for value in (np.ones(2), None)]
    packed, info = PACKER.pack(grouped)
    assert [len(values) for values in packed] == [4, 4]
    for values, restored in zip(grouped, PACKER.unpack(packed, info), strict=True):
        assert all(restored[i] is values[i] for i in (0, 2, 4))


def test_reducing_in_place_reaches_small_values_at_unpack():
    grouped = [[np.full(2, n), np.full(100, n), np.full(3, n)] for n in (1.0, 2.0)]
    packed, info = PACKER.pack(grouped)
    tc.all_reduce(packed, out=packed)
    assert [value[0] for value in grouped[0]] == [1, 3, 1]
    PACKER.unpack(packed, info, out=grouped)
    assert all((value == 3).all() for values in grouped for value in values)
    assert len(PACKER.unpack([tc.reduce(packed)], info)) == 1


def test_a_tree_keeps_its_containers():
    sparse = tc.IndexedSlices([1], [[2.0]], (3, 1))
    tree = collections.OrderedDict(z=Pair(1.5, None), a=(2**62 + 1, [sparse]), m={})
    buffers, info = tc.pack(tree)
    assert [buffer.tolist() for buffer in buffers] == [[2**62 + 1, 1], [2.0, 1.5]]
    for plan in (info, pickle.loads(pickle.dumps(info))):
        back = tc.unpack(buffers, plan)
        assert (type(back), list(back)) == (collections.OrderedDict, ["z", "a", "m"])
        assert back["z"] == Pair(1.5, None)
        assert type(back["z"]) is Pair
        assert back["a"][1][0].to_dense().tolist() == [[0], [2], [0]]


def test_views_of_the_buffers_may_be_packed_and_unpacked_in_place():
    buffers, info = tc.pack([np.zeros(2), np.zeros((2, 2))])
    views = tc.unpack(buffers[0], info)
    views[1][0] = 5
    tc.pack([np.ones(2), views[1]], out=buffers)
    tc.unpack(buffers, info, out=views)
    assert buffers[0].tolist() == [1, 1, 5, 5, 0, 0]


def test_sixty_four_dimensions():
    x = np.arange(6).reshape((2,) + (1,) * 62 + (3,)).T
    assert_same_bits(tc.unpack(*tc.pack(x)), x)


def test_layouts_do_not_change_the_plan():
    rng, x = np.random.default_rng(0), np.ones((3, 4))
    assert len({tc.pack([lay_out(rng, x, swap=False), x])[1] for _ in range(10)}) == 1


class TestPackInformation:
    info = PACKER.pack([[np.ones(2), np.ones(99), np.ones((1, 3))]])[1]

    def test_shows_the_plan(self):
        assert repr(self.info) == (
            "PackInformation(3 values: float64[5] <- 0 (2,), 2 (1, 3); passed through: 1)"
        )
        assert len(repr(tc.pack([1.0] * 10_000)[1])) < 200

    def test_is_an_immutable_value(self):
        assert {self.info} == {pickle.loads(pickle.dumps(self.info))}
        assert tc.pack({"a": 1})[1] != tc.pack({"b": 1})[1]
        with pytest.raises(AttributeError):
            self.info.max_bytes = 1
        with refused("cannot be made by hand"):
            tc.PackInformation()

    def test_a_changed_pickle_is_refused(self):
        restore, (state, structure, checksum) = self.info.__reduce__()
        with refused("the pickled PackInformation is damaged: its checksum is wrong"):
            restore((*state[:3], ((0, (200,)), *state[3][1:])), structure, checksum)
        with refused("the pickled PackInformation is damaged"):
            restore(None, structure, checksum)

    def test_a_bare_instance_fits_nothing(self):
        with refused("packed: expected 0 values on device 0, got 1"):
            PACKER.unpack([[np.ones(5)]], tc.PackInformation.__new__(tc.PackInformation))


@pytest.mark.parametrize("name", ["max_bytes", "max_groups"])
def test_the_packer_s_limits(name):
    packer = tc.AggregateSmallTensorsPacker(**{name: 7})
    assert getattr(packer, name) == 7
    with pytest.raises(AttributeError):
        setattr(packer, name, 8)
    with refused(f"{name} must be at least 1, got 0"):
        tc.AggregateSmallTensorsPacker(**{name: 0})
    with refused(f"{name} must be an integer, got 1.5"):
        tc.AggregateSmallTensorsPacker(**{name: 1.5})


def test_packer_is_abstract():
    assert isinstance(PACKER, tc.Packer)
    with pytest.raises(TypeError, match="abstract"):
        tc.Packer()


A, B, BIG = np.ones(2), np.ones(3), np.ones(99)


@pytest.mark.parametrize(
    ("grouped", "out", "message"),
    [
        (A, None, "grouped: expected a list, got a ndarray"),
        ([A, B], None, "grouped[0]: expected a list, got a ndarray"),
        ([[A, B], [A]], None, "grouped: expected 2 values on device 1, got 1"),
        ([[A, B], [A, A]], None, "(device 1, value 1): expected shape (3,), got (2,)"),
        ([[BIG], [BIG.astype("f4")]], None, "expected dtype float64, got float32"),
        ([["text"]], None, "(device 0, value 0): expected an array, got a str"),
        ([[A, B]], [], "out: expected 1 devices, got 0"),
        ([[A, B]], [[np.ones(4)]], "out[0][0] does not fit the PackInformation: expected shape"),
        ([[BIG[:2], B]], [[BIG[1:6]]], "out[0][0] overlaps grouped[0][0]"),
        ([[A, B]] * 2, [[np.ones(5)]] * 2, "out[0][0] overlaps out[1][0]"),
        ([[None]], [[A]], "out[0][0]: expected None, got a ndarray"),
    ],
)
def test_pack_refuses(grouped, out, message):
    with refused(message):
        PACKER.pack(grouped, out=out)


def test_unpack_refuses():
    packed, info = PACKER.pack([[A, B, BIG]])
    aggregate, first = packed[0][0], np.zeros(2)
    for args, message in [
        ((packed, None), "packed[0][0] is an aggregate, but info is None"),
        ((packed, "plan"), "info: expected a PackInformation, got a str"),
        ((packed, tc.pack(A)[1]), "that a packer's pack made"),
        (([[aggregate]], info), "packed: expected 2 values on device 0, got 1"),
        (([[aggregate[1:], BIG]], info), "packed[0][0] does not fit the PackInformation"),
        (([[aggregate.view(int), BIG]], info), "expected dtype float64, got int64"),
        (([[aggregate, A]], info), "packed[0][1] does not fit the PackInformation"),
        ((packed, info, [[first, A, BIG]]), "(device 0, value 1): expected shape (3,), got (2,)"),
        ((packed, info, [[first, B, A]]), "out[0][2]: expected shape (99,), got (2,)"),
        ((packed, info, [[first, BIG[:3], BIG]]), "overlaps packed[0][1]"),
    ]:
        with refused(message):
            PACKER.unpack(*args)
    assert not first.any()


def test_unpacked_views_are_not_taken_for_aggregates():
    views = PACKER.unpack(*PACKER.pack([[A, B]]))
    assert PACKER.unpack(views, None)[0][1] is views[0][1]


def test_unpacking_a_tree_refuses():
    buffers, info = tc.pack({"a": A, "b": A, "c": None})
    first = np.zeros(2)
    for args, message in [
        ((buffers, None), "info: expected a PackInformation, got a NoneType"),
        ((buffers, PACKER.pack([[A, A]])[1]), "that tc.pack made"),
        ((buffers * 2, info), "buffers: expected 1 buffers, one for each dtype, got 2"),
        (([B], info), "buffers[0] does not fit the PackInformation: expected shape (4,), got (3,)"),
        ((buffers, info, {"a": first, "c": None}), "out: expected the key 'b'"),
        ((buffers, info, {"a": first, "b": A, "c": A}), "out at ['c']: expected None"),
        ((buffers, info, {"a": first, "b": first, "c": None}), "['a'] overlaps out at ['b']"),
        ((buffers, info, {"a": first, "b": 1.0, "c": None}), "['b']: expected a writable array"),
    ]:
        with refused(message):
            tc.unpack(*args)
    assert not first.any()


def test_a_sparse_out_must_have_the_same_dense_shape():
    buffers, info = tc.pack(tc.IndexedSlices([5], [1.0], (9,)))
    with refused("out: expected dense_shape (9,), got (2,)"):
        tc.unpack(buffers, info, out=tc.IndexedSlices([0], [0.0], (2,)))


def test_values_too_large_for_one_buffer_are_refused():
    with refused("too large"):
        tc.pack([np.broadcast_to(np.int8(0), 2**62)] * 4)
