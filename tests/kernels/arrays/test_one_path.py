"""Any mixture of containers, dtypes, layouts and overlaps gives what NumPy gives."""

import collections
import dataclasses
import gc
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given
from support.layouts import assert_same_bits, blank, generators, lay_out, refused

import towercore as tc
from towercore._kernels import arrays
from towercore._kernels.arrays import read

Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    first: object
    second: object


CONTAINERS = [
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    lambda a, b: {"z": b, "y": a},
    lambda a, b: collections.OrderedDict({(1, "k"): a, (2, "k"): b}),
    lambda a, b: {0.5: a, "x": b},
    Pair,
    Record,
]


def nest(seed, leaves):
    """The leaves, in order, in containers that depend only on the seed."""
    rng, nodes = np.random.default_rng(seed), list(leaves)
    while len(nodes) > 1:
        at = rng.integers(len(nodes) - 1)
        nodes[at : at + 2] = [CONTAINERS[rng.integers(len(CONTAINERS))](*nodes[at : at + 2])]
    return nodes[0]


def unnest(tree):
    if isinstance(tree, Record):
        tree = (tree.first, tree.second)
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree, key=str)]
    if not isinstance(tree, list | tuple):
        return [tree]
    return [leaf for part in tree for leaf in unnest(part)]


def random_forms(rng):
    dtypes = rng.choice(["f4", "f8", "i2", "u1", "c8", "f2"], rng.integers(1, 40))
    return [(tuple(rng.choice([0, 1, 3, 4, 17], rng.integers(4))), np.dtype(d)) for d in dtypes]


def random_leaves(rng, forms, swap=True):
    """Mostly contiguous, as trees are."""
    arrays = [np.array(rng.integers(0, 5, shape), dtype) for shape, dtype in forms]
    return [lay_out(rng, x, swap) if rng.random() < 0.3 else x for x in arrays]


@given(generators)
def test_reduce_on_any_tree(num_threads, rng):
    forms, seed, count = random_forms(rng), rng.integers(99), rng.integers(1, 5)
    for _ in range(3):  # The later rounds find the plan.
        columns = [random_leaves(rng, forms) for _ in range(count)]
        for column in columns[1:]:
            column[rng.integers(len(forms))] = None
        want = [
            np.array(sum(x for x in leaves if x is not None), dtype)
            for (_, dtype), *leaves in zip(forms, *columns, strict=True)
        ]
        trees = [nest(seed, column) for column in columns]
        out = nest(seed, [blank(rng, *form) for form in forms])
        fresh = tc.reduce(trees)
        assert type(fresh) is type(trees[0])
        for total in (fresh, tc.reduce(trees, out=out), tc.reduce(trees, out=trees[0])):
            for got, expected in zip(unnest(total), want, strict=True):
                assert_same_bits(got, expected)


@given(generators)
def test_pack_on_any_tree(num_threads, rng):
    forms, seed = random_forms(rng), rng.integers(99)
    for _ in range(3):
        leaves = random_leaves(rng, forms, swap=False)
        buffers, info = tc.pack(nest(seed, leaves))
        for buffer in buffers:
            own = [x.ravel() for x in leaves if x.dtype == buffer.dtype]
            assert_same_bits(buffer, np.concatenate(own))
        strided = [blank(rng, buffer.shape, buffer.dtype) for buffer in buffers]
        tc.pack(nest(seed, leaves), out=strided)
        out = nest(seed, [blank(rng, *form) for form in forms])
        for tree in (tc.unpack(strided, info), tc.unpack(strided, info, out=out)):
            for got, expected in zip(unnest(tree), leaves, strict=True):
                assert_same_bits(got, expected)


@given(generators)
def test_leaves_of_one_array_are_refused_exactly_if_they_overlap(rng):
    memory, count = np.zeros(4000), int(rng.choice([2, 30]))
    buffers, info = tc.pack([np.full(3, n + 1.0) for n in range(count)])
    starts = rng.integers(0, 12 if count == 2 else 3000, (4, count))
    for row in [*starts, *starts]:  # The second time, those that passed are remembered.
        out = [memory[at :: 1 + at % 3][:3] for at in row]
        memory[:] = 0
        if any(np.shares_memory(a, b) for i, a in enumerate(out) for b in out[:i]):
            with refused("overlaps"):
                tc.unpack(buffers, info, out=out)
            assert not memory.any()
        else:
            tc.unpack(buffers, info, out=out)
            assert [x.tolist() for x in out] == [[n + 1] * 3 for n in range(count)]


def test_an_input_of_another_size_at_the_address_of_out_is_refused():
    memory = np.ones(8, np.int32)
    with refused("out overlaps input 0"):
        tc.reduce([memory[:4], np.ones(4, np.int32)], "mean", out=memory.view(np.float64))


def spoilers(tree):
    """Ways to change leaf 20 of a tree that has passed, with the refusal that each must bring."""

    def assign(name, value):
        return lambda: setattr(tree[20], name, value)

    def replace(value):
        return lambda: tree.__setitem__(20, value)

    return [
        (lambda: tree[20].setflags(write=False), "read-only"),
        (assign("shape", (3, 2)), "expected shape"),
        (assign("dtype", np.int64), "expected dtype"),
        (replace(tree[3]), "overlaps"),
        (replace(tree[3][::-1]), "overlaps"),
        (replace(np.lib.stride_tricks.as_strided(tree[20], strides=(0, 8))), "overlaps itself"),
    ]


def check_changes_between_calls(which):
    ones = [np.ones((2, 3)) for _ in range(40)]
    buffers, info = tc.pack(ones)
    for call in (
        lambda out: tc.unpack(buffers, info, out=out),
        lambda out: tc.reduce([ones], out=out),
        lambda out: tc.partition(np.ones((80, 3)), 40, out=out),
    ):
        tree = [np.zeros((2, 3)) for _ in ones]
        for _ in range(2):
            call(tree)
        tree[7], moved = np.zeros((2, 3)), tree[7]
        moved[...] = 0
        call(tree)
        assert (tree[7].all(), moved.any()) == (True, False)
        tree[0][...] = 0
        spoil, message = spoilers(tree)[which]
        spoil()
        with pytest.raises(tc.InvalidArgumentError, match=message):
            call(tree)
        assert not tree[0].any()


@pytest.mark.filterwarnings("ignore:Setting the:DeprecationWarning")
@pytest.mark.parametrize("which", range(6))
def test_a_cached_plan_sees_changed_flags_shapes_and_addresses(which):
    check_changes_between_calls(which)


@pytest.mark.timeout(100)
@pytest.mark.filterwarnings("ignore:Setting the:DeprecationWarning")
def test_threads_share_plans_while_the_cache_turns_over():
    failures, large = [], np.ones(1 << 17)  # which releases the GIL

    def work(number):
        try:
            for step in range(150):
                check_changes_between_calls((number + step) % 6)
                for size in range(10 * step, 10 * step + 10):
                    x = np.ones((number, size))
                    assert tc.reduce([x, x]).sum() == 2 * x.size
                assert tc.reduce([large, large])[-1] == 2
        except BaseException as error:
            failures.append(error)

    first = read(np.ones((3, 99_991)), "x").layout
    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures
    assert read(np.ones((3, 99_991)), "x").layout is not first
    assert arrays.cached_bytes() <= 128 << 20


def test_layouts_are_shared_exactly_by_trees_that_differ_only_in_values_and_strides():
    x = np.ones((2, 3))
    trees = [[x], (x,), [x.T], [x.ravel()], [x.astype(int)], [x.astype(">f8")], [None], {0: x}]
    trees += [{False: x}, {"a": x, "b": x}, {"b": x, "a": x}, Pair(x, x), Record(x, x), [[x]]]
    trees += [[x.astype(np.dtype(float, metadata={"unit": "m"}))], [x.astype(np.longlong)]]
    layouts = [read(tree, "tree").layout for tree in trees]
    assert len(set(layouts)) == len(trees)
    assert read([x], "tree").layout is read([np.zeros((3, 2)).T], "tree").layout
    assert layouts[0].digest == layouts[5].digest != layouts[4].digest


def test_results_have_their_own_trees_keys_and_dtypes():
    for key in (1, True, 1.0, np.int64(1), (1,), (True,)):
        (got,) = tc.reduce([{key: 1.0}])
        assert repr(got) == repr(key)
    for names in ("ab", "ab"):
        dtype = np.dtype([(name, "f4") for name in names])
        assert tc.pack(np.zeros(1, dtype))[0][0].dtype.names == ("a", "b")
        dtype.names = ("x", "y")


def test_the_cache_keeps_no_array_or_key_alive():
    class Key:
        pass

    key, array = Key(), np.ones(3)
    watched = [weakref.ref(key), weakref.ref(array)]
    for tree in ({key: array}, [array]):
        tc.all_reduce([tree], out=[tree])
        tc.pack(tree)
    del key, array, tree
    gc.collect()
    assert [ref() for ref in watched] == [None, None]


@pytest.mark.parametrize("make", CONTAINERS)
def test_a_subtree_that_recurs_is_read_each_time_up_to_the_limit(make):
    tree = [np.ones(1), np.zeros(1)]
    for _ in range(10):
        tree = make(tree, tree)
    assert tc.pack(tree)[0][0].tolist() == [1, 0] * 1024
    for _ in range(50):
        tree = make(tree, tree)
    with refused("the tree has more than 4194304 nodes"):
        tc.pack(tree)


class TestDataclasses:
    def test_are_rebuilt_without_their_constructor(self):
        @dataclasses.dataclass
        class Scaled:
            x: np.ndarray

            def __post_init__(self):
                self.x = self.x / 2

        assert tc.reduce([Scaled(np.full(1, 2.0)), Scaled(np.full(1, 4.0))]).x.tolist() == [3]

    def test_one_that_is_an_array_stays_a_leaf(self):
        @dataclasses.dataclass
        class Wrapped:
            name: str

            def __array__(self, dtype=None, copy=None):
                return np.ones(2)

        assert tc.reduce([Wrapped("a"), Wrapped("b")]).tolist() == [2, 2]

    def test_refusals_name_the_field(self):
        other = dataclasses.make_dataclass("Other", ["first", ("last", int, 0)])
        with refused("input 1 at .second: expected shape (), got (2,)"):
            tc.reduce([Record(1.0, 1.0), Record(1.0, np.ones(2))])
        with refused("expected the fields ('first', 'second'), got ('first', 'last')"):
            tc.reduce([Record(1.0, 1.0), other(1.0)])
        with refused("the field 'first' of a Record has no value"):
            tc.pack(Record.__new__(Record))
        looped = other(None)
        looped.first = [looped]
        with refused("the tree contains itself"):
            tc.pack(looped)


class TestOtherDtypes:
    def test_an_input_of_weight_zero_may_have_any(self):
        x, rows = np.full(2, 4, "f4"), tc.IndexedSlices([1], np.full(1, 4, "f4"), (2,))
        for trees in ([np.zeros(2, int), x], [tc.IndexedSlices([0], [1j], (2,)), x]):
            assert_same_bits(tc.reduce(trees, "mean", weights=[0, 1]), x)
            with refused("dtype"):
                tc.reduce(trees, "mean", weights=[1, 1])
        assert_same_bits(tc.reduce([rows, np.ones(2)], weights=[1, 0]), rows.to_dense())
        with refused("input 0: expected shape (2,), got ()"):
            tc.reduce([0.0, x], weights=[0, 1])

    @pytest.mark.parametrize("kind", "US")
    def test_strings_join_in_the_widest(self, kind):
        parts = [np.array(words, kind) for words in (["a"], ["abcd", "b"], ["ab"])]
        assert_same_bits(tc.unpartition(parts), np.concatenate(parts))

    def test_an_empty_part_may_have_any(self):
        x = np.array([4, 7])
        assert_same_bits(tc.unpartition([np.array([]), x, np.array([], str)]), x)
        with refused("parts[1]: expected dtype <U1, got |S1"):
            tc.unpartition([np.array(["a"]), np.array([b"a"])])
