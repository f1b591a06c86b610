"""A repeated call with `out=` takes the short way, which must differ from the first in nothing."""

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
