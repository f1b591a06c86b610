import pickle
from types import MappingProxyType

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.layouts import (
    BFLOAT16,
    NUMBERS,
    assert_filled,
    assert_same_bits,
    blank,
    generators,
    lay_out,
    random_bits,
    refused,
    shapes,
)

import towercore as tc

HALVES = [np.dtype("f2"), BFLOAT16]


def multiply(a, b):
    """NumPy's own complex product may be fused."""
    if a.dtype.kind != "c":
        return a * b
    product = np.empty_like(a)
    product.real = a.real * b.real - a.imag * b.imag
    product.imag = a.real * b.imag + a.imag * b.real
    return product


COMBINE = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum, "prod": multiply}


def numpy_reduce(arrays, op, weights=None):
    """The documented order of operations."""
    model = next(array for array in arrays if array is not None)
    whole = model.dtype.kind in "biu"
    result = np.dtype(float) if whole and op == "mean" else model.dtype
    work = np.dtype("f4") if result in HALVES else result
    real = np.zeros(0, work).real.dtype

    def term(array, weight):
        if array is None or weight == 0:
            return None
        values = array.astype(work).flatten()
        if weight != 1:
            values = (values.view(real) * np.array(weight).astype(real)).view(work)
        return values

    def combine(a, b=None):
        return a if b is None else b if a is None else COMBINE[op](a, b)

    weights = weights or [1] * len(arrays)
    terms = list(map(term, arrays, weights))
    with np.errstate(all="ignore"):
        while len(terms) > 1:
            terms = [combine(*terms[i : i + 2]) for i in range(0, len(terms), 2)]
        total = np.zeros(model.size, work) if terms[0] is None else terms[0]
        if op == "mean":
            total = (total.view(real) / real.type(sum(weights))).view(work)
        return total.astype(result).reshape(model.shape)


def random_numbers(rng, shape, dtype):
    if dtype.kind in "biu":
        return random_bits(rng, shape, dtype)
    values = rng.normal(size=shape) + (1j * rng.normal(size=shape) if dtype.kind == "c" else 0)
    return np.asarray(values).astype(dtype)


def assert_same_numbers(actual, expected):
    if expected.dtype.char in "gG":  # a long double has bytes that mean nothing
        np.testing.assert_array_equal(actual.astype(expected.dtype), expected, strict=True)
    else:
        assert_same_bits(actual, expected)


CASES = [
    (dtype, op)
    for dtype in NUMBERS
    for op in COMBINE
    if (dtype.kind, op) not in [("b", "sum"), ("c", "min"), ("c", "max")]
]


@given(st.sampled_from(CASES), shapes(max_size=5000), st.integers(1, 9), generators)
def test_any_reduction_has_the_bits_of_the_fixed_order(every_path, case, shape, count, rng):
    dtype, op = case
    arrays = [random_numbers(rng, shape, dtype) for _ in range(count)]
    weights = None
    if op in ("sum", "mean") and rng.random() < 0.5:
        weights = rng.choice([0, 1, 3, 7] if dtype.kind in "iu" else [0, 1, 0.3, 7], count).tolist()
        weights[0] = 2
        arrays[1:] = [None if rng.random() < 0.2 else array for array in arrays[1:]]
        arrays = [arrays[i] for i in rng.permutation(count)]
    expected = numpy_reduce(arrays, op, weights)
    inputs = [None if array is None else lay_out(rng, array) for array in arrays]

    assert_same_numbers(tc.reduce(arrays, op, weights=weights), expected)
    for copy in tc.all_reduce(inputs, op, weights=weights):
        assert copy.dtype == expected.dtype
        assert_same_numbers(copy, expected)
    out = [blank(rng, shape, expected.dtype) for _ in inputs]
    if dtype == expected.dtype:
        out = [
            y if x is None or rng.random() < 0.3 else x for x, y in zip(inputs, out, strict=True)
        ]
    assert tc.all_reduce(inputs, op, weights=weights, out=out) is out
    for target in out:
        assert_same_numbers(target, expected)
        assert_filled(target, target)


@pytest.mark.parametrize(("dtype", "op"), CASES, ids=str)
def test_every_loop(isa, dtype, op):
    rng = np.random.default_rng(0)
    arrays = [random_numbers(rng, (1100,), dtype) for _ in range(5)]
    assert_same_numbers(tc.reduce(arrays, op), numpy_reduce(arrays, op))
    if op in ("sum", "mean"):
        weights = [3, -2, 1, 0, 5]
        assert_same_numbers(
            tc.reduce(arrays, op, weights=weights), numpy_reduce(arrays, op, weights)
        )


def test_many_leaves_and_a_packer_change_no_bits(every_path):
    rng, packer = np.random.default_rng(1), tc.AggregateSmallTensorsPacker(400, 3)
    signature = [((n,), NUMBERS[n % 3]) for n in rng.integers(0, 200, 40)]
    trees = [[random_numbers(rng, *entry) for entry in signature] for _ in range(5)]
    packed, info = packer.pack(trees)
    (through_packer,) = packer.unpack([tc.reduce(packed, "mean")], info)
    for i, leaf in enumerate(tc.reduce(trees, "mean")):
        assert_same_bits(leaf, numpy_reduce([tree[i] for tree in trees], "mean"))
        assert_same_bits(through_packer[i], leaf)


def test_the_most_inputs():
    assert tc.reduce([np.ones(3, "f2")] * 65536, "mean").tolist() == [1, 1, 1]
    with refused("expected 1 to 65536 inputs, got 65537"):
        tc.reduce([1.0] * 65537)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_half_value_is_widened_and_rounded_as_in_numpy(isa, dtype):
    every = np.arange(1 << 16, dtype="u2").view(dtype)
    for other, op in [(np.roll(every, 1), "mean"), (every[::-1], "sum"), (every, "prod")]:
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(
                tc.reduce([every, other], op).astype("f4"),
                numpy_reduce([every, other], op).astype("f4"),
            )


def test_half_precision_neither_overflows_nor_underflows():
    values = np.array([60000, 2.0**-24], "f2")
    assert_same_bits(tc.reduce([values] * 8, "mean"), values)


def test_subnormals_survive(every_path):
    tiny = np.ones(100, "u4").view("f4")
    assert (tc.reduce([tc.pack(tiny)[0][0], tiny]).view("u4") == 2).all()
    assert ((tiny + tiny).view("u4") == 2).all()


@pytest.mark.parametrize("op", COMBINE)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "g"])
def test_nan_propagates_from_any_input(isa, op, dtype):
    arrays = np.ones((3, 40), dtype)
    for i in range(3):
        arrays[i, i::4] = np.nan
    assert np.isnan(tc.reduce(list(arrays), op)).tolist() == [True, True, True, False] * 10


def test_an_input_of_weight_zero_is_not_read():
    assert tc.reduce([np.nan, 4.0], "mean", weights=[0, 3]) == 4
    assert tc.reduce([np.nan, 4.0], "sum", weights=[0, 0]) == 0


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_a_mean_takes_weights_of_any_scale(scale):
    arrays = [np.float32(0), np.float32(4)]
    assert tc.reduce(arrays, "mean", weights=[scale, 3 * scale]) == pytest.approx(3)


def test_none_counts_as_zeros_or_stays_none():
    trees = [{"a": None, "b": None}, {"b": 6.0, "a": None}]
    assert tc.reduce(trees, "mean") == {"a": None, "b": 3.0}


def test_results_are_new_arrays():
    x = np.ones(3)
    first, second = tc.all_reduce([x, x])
    assert not np.may_share_memory(first, second)
    assert not np.may_share_memory(tc.reduce([x]), x)


def test_sixty_four_dimensions():
    x = np.arange(6).reshape((2,) + (1,) * 62 + (3,)).T
    assert_same_bits(tc.reduce([x, x.copy()]), x + x)


class TestAliasing:
    def test_out_may_be_any_input(self, every_path):
        for index in range(5):
            arrays = [np.full(3000, 10.0**i) for i in range(5)]
            assert tc.reduce(arrays, out=arrays[index]) is arrays[index]
            assert (arrays[index] == 11111).all()

    def test_one_array_may_be_several_inputs(self, every_path):
        x = np.ones(3000)
        tc.all_reduce([x, x, x], out=[x, x, x])
        assert (x == 3).all()

    def test_interleaved_arrays_do_not_overlap(self):
        x = np.arange(6.0)
        tc.all_reduce([x[::2], x[1::2]], out=[x[::2], x[1::2]])
        assert x.tolist() == [1, 1, 5, 5, 9, 9]

    def test_tied_weights_are_refused_in_place(self):
        trees = [{"a": x, "b": x, "0": None} for x in (np.ones(2), np.ones(2))]
        assert tc.reduce(trees)["b"].tolist() == [2, 2]
        with pytest.raises(tc.InvalidArgumentError, match=r"'a'] overlaps the out of .*'b']"):
            tc.all_reduce(trees, out=trees)
        assert trees[0]["a"].tolist() == [1, 1]

    @given(generators)
    def test_views_of_one_array_give_the_right_sum_or_a_refusal(self, num_threads, rng):
        memory = np.arange(144.0).reshape(12, 12)

        def view():
            rows, cols = (slice(rng.integers(6), None, rng.integers(1, 3)) for _ in range(2))
            return (memory, memory.T, memory[::-1])[rng.integers(3)][rows, cols][:3, :3]

        for _ in range(10):
            a, b, out = view(), view(), view()
            before, expected = memory.copy(), a + b
            if any(
                np.shares_memory(out, x) and out.__array_interface__ != x.__array_interface__
                for x in (a, b)
            ):
                with refused("out overlaps input"):
                    tc.reduce([a, b], out=out)
                assert_same_bits(memory, before)
            else:
                assert_same_bits(tc.reduce([a, b], out=out), expected)


class TestIndexedSlices:
    @given(st.sampled_from(["f8", "f2", "i4", ">f4"]), st.sampled_from(list(COMBINE)), generators)
    def test_stays_sparse_and_equals_the_dense_result(self, dtype, op, rng):
        leaves = [
            tc.IndexedSlices(
                rng.integers(0, 9, n), rng.integers(-3, 4, (n, 2)).astype(dtype), (9, 2)
            )
            for n in rng.integers(0, 5, 3)
        ]
        dense = [leaf.to_dense() for leaf in leaves]
        expected = tc.reduce(dense, op)
        total = tc.reduce(leaves, op)
        assert total.indices.tolist() == sorted({i for x in leaves for i in x.indices.tolist()})
        np.testing.assert_array_equal(total.to_dense(), expected, strict=True)
        assert_same_bits(tc.reduce([leaves[0], dense[1], leaves[2]], op), expected)

    def test_in_place_with_weights(self):
        leaves = [tc.IndexedSlices([i], [4.0], (10**12,)) for i in (7, 2)]
        assert tc.reduce([None, leaves[0]], "mean").values.tolist() == [2]
        tc.all_reduce(leaves, "mean", weights=[1, 3], out=leaves)
        for leaf in (*leaves, pickle.loads(pickle.dumps(leaves[0]))):
            assert (leaf.indices.tolist(), leaf.values.tolist()) == ([2, 7], [3, 1])

    @pytest.mark.parametrize(
        ("args", "message"),
        [
            (([3], [1.0], (3,)), "indices: expected rows in [0, 3), got 3"),
            (([-1], [1.0], (3,)), "indices: expected rows in [0, 3), got -1"),
            (([0.5], [1.0], (3,)), "indices: expected a 1-D array of integers"),
            (([0], [1.0], (3, 2)), "values: expected shape (1, 2), got (1,)"),
            (([0], [1.0], 3), "dense_shape must be a tuple"),
            (([0], [1.0], (3, (1, 2))), "dense_shape must be an integer"),
            (([0], [1.0], ()), "dense_shape must have rows"),
        ],
    )
    def test_refuses(self, args, message):
        with refused(message):
            tc.IndexedSlices(*args)


X, SPARSE = np.ones(2), tc.IndexedSlices([0], [1.0], (3,))


@pytest.mark.parametrize(
    ("trees", "options", "message"),
    [
        ([], {}, "expected 1 to 65536 inputs, got 0"),
        ({"a": X}, {}, "trees: expected a list with one tree for each input, got a dict"),
        ([X], {"op": "add"}, "op must be 'sum', 'mean', 'min', 'max' or 'prod', got 'add'"),
        ([{"w": X}, {"w": X[:1]}], {}, "input 1 at ['w']: expected shape (2,), got (1,)"),
        ([X, X.astype("f4")], {}, "input 1: expected dtype float64, got float32"),
        ([[X], [X, X]], {}, "input 1: expected a list of 1, got a list of 2"),
        ([np.True_, np.False_], {}, "a sum of bools is ambiguous"),
        ([1j, 1j], {"op": "max"}, "complex numbers have no max"),
        ([np.array(["a"])], {}, "expected numbers or bools, got dtype <U1"),
        ([np.zeros(1, "m8[s]")], {}, "expected numbers or bools, got dtype timedelta64[s]"),
        ([X, None], {"op": "min"}, "input 1: None counts as zeros only in a sum or a mean"),
        ([X, X], {"op": "max", "weights": [1, 1]}, "only a sum or a mean takes weights"),
        ([X, X], {"weights": [1]}, "weights: expected 2 numbers, one for each input"),
        ([X, X], {"weights": 2}, "weights: expected 2 numbers"),
        ([X, X], {"weights": {0: 5, 1: 5}}, "weights: expected 2 numbers"),
        ([X, X], {"weights": MappingProxyType({0: 5, 1: 5})}, "weights: expected 2 numbers"),
        ([X, X], {"weights": frozenset([5, 7])}, "weights: expected 2 numbers"),
        ([X, X], {"weights": bytearray(b"12")}, "weights: expected 2 numbers"),
        ([X, X], {"weights": [1, np.nan]}, "the weight of input 1 must be a finite real number"),
        ([X, X], {"weights": [1, "2"]}, "the weight of input 1 must be a finite real number"),
        ([X, X], {"op": "mean", "weights": [0, 0]}, "the weights of a mean must not be all 0"),
        ([np.int64(1), np.int64(2)], {"weights": [0.5, 1]}, "its weights must be whole numbers"),
        ([X, X], {"out": np.ones(3)}, "out: expected shape (2,), got (3,)"),
        ([1, 2], {"op": "mean", "out": np.array(0)}, "out: expected dtype float64, got int64"),
        ([X, X], {"out": np.frombuffer(bytes(16))}, "out: expected a writable array"),
        ([X, X], {"out": X[::-1]}, "out overlaps input 0"),
        ([[None]], {"out": [X]}, "out at [0]: expected None, got a ndarray"),
        ([SPARSE, X], {}, "input 1: expected shape (3,) and dtype float64, got (2,)"),
        ([SPARSE], {"out": np.ones(3)}, "out: expected IndexedSlices, got a ndarray"),
    ],
)
def test_reduce_refuses(trees, options, message):
    with refused(message):
        tc.reduce(trees, **options)


def test_all_reduce_checks_every_out_before_it_writes():
    trees = [[np.ones(2), np.ones(2)], [np.ones(2), np.frombuffer(bytes(16))]]
    with refused("the out of input 1 at [1]: expected a writable array, got a read-only one"):
        tc.all_reduce(trees, out=trees)
    with refused("out: expected 2 trees, one for each input, got 1"):
        tc.all_reduce(trees, out=trees[:1])
    assert trees[0][0].tolist() == [1, 1]
