"""A call that finds its plan in the cache differs from the first in nothing."""

import ml_dtypes
import numpy as np
import pytest

import towercore as tc

SIZES = [0, 1, 64, 1024, 1025, 0, 70_001, 3]


def make_tree(seed, dtype):
    rng = np.random.default_rng(seed)
    return [rng.integers(1, 5, size).astype(dtype) for size in SIZES] + [np.full((2, 2), 2.0)]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int16", "complex128"])
@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize(("op", "weighted"), [("sum", False), ("sum", True), ("prod", False)])
def test_repeated_reductions(every_path, dtype, count, op, weighted):
    trees, total = [make_tree(0, dtype) for _ in range(count)], make_tree(0, dtype)
    weights = list(range(2, count + 2)) if weighted else None
    for step in range(3):
        fresh = [make_tree(10 * step + i, dtype) for i in range(count)]
        for tree, values in zip(trees, fresh, strict=True):
            for leaf, value in zip(tree, values, strict=True):
                leaf[...] = value
        tc.reduce(trees, op, weights=weights, out=total)
        tc.all_reduce(trees, op, weights=weights, out=trees)
        for index in range(len(total)):
            terms = [w * tree[index] for w, tree in zip(weights or [1] * count, fresh, strict=True)]
            for tree in [total, *trees]:
                np.testing.assert_array_equal(tree[index], getattr(np, op)(terms, 0))


def test_repeated_means():
    a, b = np.zeros(5), np.zeros(5)
    for step in range(3):
        a[:], b[:] = step, 3 * step + 2
        tc.all_reduce([a, b], "mean", out=[a, b])
        assert a.tolist() == b.tolist() == [2 * step + 1] * 5


def test_repeated_packs(every_path):
    tree, target = make_tree(0, "float32"), make_tree(0, "float32")
    buffers, info = tc.pack(tree)
    for _ in range(3):
        for leaf in tree:
            leaf += 1
        tc.pack(tree, out=buffers)
        np.testing.assert_array_equal(buffers[0], np.concatenate(tree[:-1]))
        np.testing.assert_equal(tc.unpack(buffers, info, out=target), tree)


def test_what_passed_before_is_still_checked():
    memory, other = np.zeros(8), [np.ones(4), np.ones(4)]
    apart, overlapping = [memory[:4], memory[4:]], [memory[:4], memory[3:7]]
    buffers, info = tc.pack(other)
    for call in (
        lambda out: tc.unpack(buffers, info, out=out),
        lambda out: tc.reduce([other, other], out=out),
    ):
        for _ in range(2):
            apart[1].flags.writeable = True
            call(apart)
            with pytest.raises(tc.InvalidArgumentError, match="overlaps"):
                call(overlapping)
            apart[1].flags.writeable = False
            with pytest.raises(tc.InvalidArgumentError, match="read-only"):
                call(apart)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_pair_of_half_types_rounds_as_any_other_sum(every_path, dtype):
    rng = np.random.default_rng(0)
    pair = [rng.permutation(1 << 16).astype(np.uint16)[3:].view(dtype) for _ in range(2)]
    want = tc.reduce([np.repeat(each, 2)[::2] for each in pair])
    tc.all_reduce(pair, out=pair)
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(want)
        for got in pair:
            np.testing.assert_array_equal(np.isnan(got), is_nan)
            assert got[~is_nan].tobytes() == want[~is_nan].tobytes()


@pytest.mark.parametrize("count", [2, 40, 400])
def test_overlap_is_found_among_any_number_of_arrays(count):
    memory = np.zeros(4 * count)
    slots = np.random.default_rng(count).permutation(count)
    apart = [memory[4 * slot : 4 * slot + 4] for slot in slots]
    others = [np.ones(4) for _ in range(count)]
    buffers, info = tc.pack(others)
    for bad in ([*apart[:-1], apart[0]], [memory[1:5], *apart[1:]]):
        with pytest.raises(tc.InvalidArgumentError, match="overlaps"):
            tc.unpack(buffers, info, out=bad)
        with pytest.raises(tc.InvalidArgumentError, match="overlaps"):
            tc.all_reduce([others, bad], out=[others, bad])
    with pytest.raises(tc.InvalidArgumentError, match="overlaps"):
        tc.pack(apart[::-1] if list(slots) == sorted(slots) else apart, out=memory)
    assert not memory.any()
    tc.unpack(buffers, info, out=apart)
    assert memory.all()


def test_a_packer_on_several_devices(every_path):
    packer = tc.AggregateSmallTensorsPacker(1 << 20, 3)
    grouped = [make_tree(seed, "float64") for seed in range(3)]
    targets = [[np.zeros_like(leaf) for leaf in values] for values in grouped]
    packed, info = packer.pack(grouped)
    for _ in range(2):
        for leaf in (leaf for values in grouped for leaf in values):
            leaf += 1
        packer.pack(grouped, out=packed)
        np.testing.assert_equal(packer.unpack(packed, info, out=targets), grouped)


@pytest.mark.parametrize("shape", [(6,), (4, 6), (3, 2, 6), (2, 3000), (6, 6, 150), (0, 6)])
@pytest.mark.parametrize("dtype", ["u1", ">f4", "S3"])
def test_parts_of_a_small_array_are_separate_copies(isa, shape, dtype):
    x = (np.arange(np.prod(shape)) % 251).astype(dtype).reshape(shape)
    for axis, count in [(-1, 1), (-1, 2), (-1, 6), (0, 1)]:
        parts = tc.partition(x, count, axis)
        np.testing.assert_equal(parts, np.split(x, count, axis))
        for index, part in enumerate(parts):
            assert part.dtype == x.dtype
            assert part.flags.carray
            assert not any(np.may_share_memory(part, other) for other in [x, *parts[:index]])


def test_keys_match_by_value():
    def make(scale, keys):
        return {key: np.full(2, scale * index) for index, key in enumerate(keys)}

    for keys in (lambda: [f"w{n}" for n in (10, 2, 33)], lambda: [n << 40 for n in (3, 1, 2)]):
        np.testing.assert_equal(tc.reduce([make(1, keys()), make(2, keys())]), make(3, keys()))
    with pytest.raises(tc.InvalidArgumentError, match="the key 'w33'"):
        tc.reduce([make(1, ["w10", "w33"]), make(1, ["w10", "w34"])])
