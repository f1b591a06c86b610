import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.layouts import (
    assert_filled,
    assert_same_bits,
    blank,
    dtypes,
    generators,
    lay_out,
    random_bits,
    raw,
    refused,
    shapes,
    source,
)

import towercore as tc


def numpy_parts(x, counts, axes, uneven):
    whole = raw(x)
    if uneven == "pad":
        shape = list(x.shape)
        for count, axis in zip(counts, axes, strict=True):
            shape[axis] += -shape[axis] % count
        whole = np.zeros(shape, whole.dtype)
        whole[tuple(map(slice, x.shape))] = raw(x)
    parts = [whole]
    for count, axis in zip(counts, axes, strict=True):
        parts = [piece for part in parts for piece in np.array_split(part, count, axis)]
    return [part.view(x.dtype) for part in parts]


@given(dtypes, shapes(min_dims=1), st.sampled_from(["balanced", "pad"]), generators)
def test_any_grid_of_any_array_matches_numpy(every_path, dtype, shape, uneven, rng):
    x = source(rng, shape, dtype)
    axes = [int(a) - len(shape) * int(rng.integers(2)) for a in rng.permutation(len(shape))]
    axes = axes[: rng.choice([1, 1, 2, 3])]
    counts = rng.integers(1, 10 if len(axes) == 1 else 4, len(axes)).tolist()
    expected = numpy_parts(x, counts, axes, uneven)

    parts = tc.partition(x, counts, axes, uneven=uneven)
    out = [blank(rng, part.shape, dtype) for part in expected]
    assert tc.partition(x, counts, axes, uneven=uneven, out=out) is out
    for part, target, wanted in zip(parts, out, expected, strict=True):
        assert part.flags.c_contiguous
        assert part.dtype == x.dtype
        assert not np.may_share_memory(part, x)
        assert_same_bits(part, wanted)
        assert_filled(target, wanted)

    assert_same_bits(tc.unpartition(parts, axes, num_splits=counts, shape=shape), x)
    whole = blank(rng, shape, dtype)
    assert tc.unpartition(out, axes, num_splits=counts, shape=shape, out=whole) is whole
    assert_filled(whole, x)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 6, 8, 12, 16, 24, 40, 255, 256, 511, 512])
def test_narrow_columns(every_path, size):
    rng, dtype = np.random.default_rng(size), np.dtype(f"V{size}")
    for count in [2, 3, 4, 5, 8, 9, 20]:
        for rows, extra in [(2, 0), (33, 1), (5000 // size, 0), (700 // size + 2, -1)]:
            x = random_bits(rng, (rows, count + extra), dtype)
            parts = tc.partition(x, count, 1, uneven="balanced")
            for part, wanted in zip(parts, np.array_split(x, count, 1), strict=True):
                assert_same_bits(part, wanted)
            assert_same_bits(tc.unpartition(parts, 1), x)


@pytest.mark.parametrize("size", [1, 2, 4, 8, 12, 16, 63])
def test_transposes(every_path, size):
    rng = np.random.default_rng(size)
    for rows in [2, 3, 4, 7, 8, 16, 17, 130, 259]:
        for cols in [2, 3, 8, 15, 128, 273]:
            x = random_bits(rng, (rows, cols), np.dtype(f"V{size}"))
            for view in (x.T, x[::-1, ::2].T):
                assert_same_bits(tc.partition(view, 1)[0], view)


@given(shapes(min_dims=1), st.integers(1, 5), generators)
def test_views_are_those_of_array_split(shape, count, rng):
    x = lay_out(rng, random_bits(rng, shape, np.dtype("i4")))
    parts = tc.partition(x, count, -1, uneven="balanced", copy=False)
    for part, wanted in zip(parts, np.array_split(x, count, -1), strict=True):
        assert_same_bits(part, wanted)
        assert part.flags.writeable
        assert not part.size or part.ctypes.data == wanted.ctypes.data


def test_views_of_a_read_only_array_are_read_only():
    assert not tc.partition(np.broadcast_to(1.0, 4), 2, copy=False)[0].flags.writeable


def test_sixty_four_dimensions(every_path):
    x = np.arange(24).reshape((2, 3) + (1,) * 61 + (4,)).T
    parts = tc.partition(x, (2, 2), (0, 63))
    assert_same_bits(parts[1], x[:2, ..., 1:])
    assert_same_bits(tc.unpartition(parts, (0, 63), num_splits=(2, 2)), x)


def test_out_may_be_interleaved_columns_of_one_matrix():
    x, matrix = np.arange(6000.0), np.zeros((6, 1000))
    tc.partition(x, 1000, out=list(matrix.T))
    assert_same_bits(matrix.T, x.reshape(1000, 6))


def test_parts_on_devices():
    parts = tc.partition(np.arange(4), 2, devices=[tc.list_devices()[0], "/cpu:0"])
    assert [part.tolist() for part in parts] == [[0, 1], [2, 3]]
    with pytest.raises(tc.DeviceError):
        tc.partition(np.arange(4), 1, devices=["/cpu:99999"])


X = np.zeros((4, 6))


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((3,), {}, "axis 0 has length 4, which is not divisible by num_splits=3"),
        ((0,), {}, "num_splits must be at least 1, got 0"),
        ((2.0,), {}, "num_splits must be an integer, got 2.0"),
        ((True,), {}, "num_splits must be an integer, got True"),
        ((10**12,), {"uneven": "balanced"}, "at most 1048576 parts"),
        ((10**30,), {}, "num_splits is too large"),
        (((2000, 2000), (0, 1)), {"uneven": "pad"}, "at most 1048576 parts"),
        ((2, 2), {}, "axis 2 is out of range for an array of 2 dimensions"),
        ((2, -3), {}, "axis -3 is out of range"),
        ((2, None), {}, "axis must be an integer, got None"),
        (((2, 2), (1, -1)), {}, "axis 1 is repeated"),
        (((2, 2), 0), {}, "num_splits and axis must have one length"),
        ((2,), {"uneven": "drop"}, "uneven must be 'error', 'balanced' or 'pad', got 'drop'"),
        ((3,), {"uneven": "pad", "copy": False}, "padded parts cannot be views"),
        ((2,), {"copy": None}, "copy must be True or False, got None"),
        ((2,), {"copy": X}, "copy must be True or False"),
        ((2,), {"copy": False, "out": []}, "pass only one"),
        ((1,), {"copy": False, "devices": ["/cpu:0"]}, "pass only one"),
        ((2,), {"devices": ["/cpu:0"]}, "devices: expected 2, one for each part, got 1"),
        ((2,), {"devices": "/cpu:0"}, "devices: expected a list"),
        ((2,), {"out": X}, "out: expected a list of arrays"),
        ((2,), {"out": []}, "out: expected 2 arrays, got 0"),
    ],
)
def test_partition_refuses(args, options, message):
    with refused(message):
        tc.partition(X, *args, **options)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda x, first: np.zeros(3), "out[1]: expected shape (2,), got (3,)"),
        (lambda x, first: np.zeros(2, "f4"), "out[1]: expected dtype float64, got float32"),
        (lambda x, first: np.frombuffer(bytes(16)), "out[1]: expected a writable array"),
        (lambda x, first: np.ndarray(2, float, bytearray(8), 0, (0,)), "overlaps itself"),
        (lambda x, first: [0.0, 0.0], "out[1]: expected an array, got a list"),
        (lambda x, first: first[::-1], "out[0] overlaps out[1]"),
        (lambda x, first: x[1:3], "out[1] overlaps the input"),
    ],
)
def test_a_bad_out_is_refused_with_nothing_written(second, message):
    x, first = np.ones(4), np.zeros(2)
    with refused(message):
        tc.partition(x, 2, out=[first, second(x, first)])
    assert not first.any()


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        ([], {}, "parts: expected at least one array"),
        (X, {}, "parts: expected a list of arrays, got a ndarray"),
        ([X, None], {}, "parts[1]: expected an array, got None"),
        ([X, X.T], {}, "parts[1]: expected shape (6, 6), got (6, 4)"),
        ([X, X[0]], {}, "parts[1]: expected shape"),
        ([X, X.astype(int)], {}, "parts[1]: expected dtype float64, got int64"),
        ([X, X], {"axis": (0, 1)}, "needs num_splits"),
        ([X, X], {"num_splits": 3}, "parts: expected 3 for num_splits=3, got 2"),
        ([X, X, X, X[1:]], {"axis": (0, 1), "num_splits": (2, 2)}, "parts[3]: expected shape"),
        ([X, X], {"shape": (9, 6)}, "shape: expected (8, 6), or less along the axes [0]"),
        ([X, X], {"shape": (8, 5)}, "shape: expected (8, 6)"),
        ([X, X], {"out": np.zeros(3)}, "out: expected shape (8, 6), got (3,)"),
        ([X[2:], X[:2]], {"out": X}, "out overlaps parts[1]"),
        ([1.0, 2.0], {}, "axis 0 is out of range for an array of 0 dimensions"),
        ([np.broadcast_to(np.int8(0), 2**62)] * 4, {}, "too large"),
    ],
)
def test_unpartition_refuses(parts, options, message):
    with refused(message):
        tc.unpartition(parts, **options)


def test_parts_that_could_never_fit_in_memory_are_refused():
    row = np.broadcast_to(0.0, (1, 1 << 24))
    with refused("1048576 parts would take 140737488355328 bytes"):
        tc.PartitionedOutput.create(row, 1 << 20, -1)
    with refused("bytes of memory"):
        tc.partition(row, 1 << 20, uneven="pad")


class TestPartitionedOutput:
    def test_is_a_sequence_of_its_outputs(self):
        x = np.arange(12).reshape(2, 6)
        op = tc.PartitionedOutput.create(x, 3, partition_dim=1)
        assert (len(op), op.num_splits, op.partition_dim, op.device) == (3, 3, 1, "")
        assert op.OP_NAME == "TPUPartitionedOutput"
        assert op[0] is op.output[0] is next(iter(op))
        assert_same_bits(op[-1], x[:, 4:])
        assert_same_bits(tc.unpartition(op, 1), x)
        assert "num_splits=3, partition_dim=1, shape=(2, 2)" in repr(op)

    @given(dtypes, shapes(), generators)
    def test_minus_one_replicates(self, dtype, shape, rng):
        x = source(rng, shape, dtype)
        first, second = tc.PartitionedOutput.create(x, 2, -1)
        assert_same_bits(first, x)
        assert_same_bits(second, x)
        assert not np.may_share_memory(first, second)
        out = [blank(rng, shape, dtype) for _ in range(2)]
        assert tc.PartitionedOutput.create(x, 2, -1, out=out)[1] is out[1]
        assert_filled(out[1], x)

    def test_runs_in_the_current_device_scope(self):
        with tc.device("/cpu:0"):
            assert tc.PartitionedOutput.create(X, 2).device == "/device:CPU:0"

    @pytest.mark.parametrize(
        ("args", "message"),
        [
            ((3,), "dimension 0 has length 4, which is not divisible by num_splits=3"),
            ((0,), "num_splits must be at least 1"),
            ((0, -1), "num_splits must be from 1 to 1048576"),
            (((2,), 0), "num_splits must be an integer"),
            ((2, -2), "partition_dim must be -1 (replicate) or in [0, 2), got -2; tc.partition"),
            ((2, 2), "partition_dim must be -1 (replicate) or in [0, 2), got 2"),
        ],
    )
    def test_refuses(self, args, message):
        with refused(message):
            tc.PartitionedOutput.create(X, *args)

    def test_is_made_only_by_create(self):
        with refused("use PartitionedOutput.create"):
            tc.PartitionedOutput(X, 2)
