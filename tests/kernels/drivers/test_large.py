"""Inputs that reach threads and streaming stores by their own size."""

import numpy as np
import pytest

import towercore as tc


def test_arrays_larger_than_the_cache():
    x = np.arange(4 * 1_000_003, dtype="i4").reshape(-1, 4)
    parts = tc.partition(x, 4, 1)
    assert np.array_equal(parts[3], x[:, 3:])
    assert np.array_equal(tc.reduce(parts)[:, 0], 4 * x[:, 0] + 6)
    assert np.array_equal(tc.pack(parts)[0][0], x.T.ravel())
    assert np.array_equal(tc.unpartition(parts, 1), x)


def test_a_hundred_thousand_leaves():
    trees = [dict(enumerate(np.full((100_000, 2), n))) for n in (1, 2)]
    tc.all_reduce(trees, out=trees)
    buffers, info = tc.pack(trees[0])
    assert buffers[0].tolist() == [3] * 200_000
    tc.unpack(buffers[0] + 1, info, out=trees[1])
    assert trees[1][99_999].tolist() == [4, 4]


@pytest.mark.huge
@pytest.mark.timeout(600)
def test_more_than_two_to_the_31_elements():
    row = np.arange(251, dtype="u1")
    rows = 2**31 // len(row) + 10
    pattern = np.broadcast_to(row, (rows, len(row)))

    def assert_rows(x, expected):
        assert np.array_equal(x.min(axis=0), expected)
        assert np.array_equal(x.max(axis=0), expected)

    buffers, info = tc.pack([pattern, np.uint8(255)])
    x, last = tc.unpack(buffers, info)
    assert x.size > 2**31
    assert last == buffers[0][-1] == 255
    assert_rows(x, row)
    tc.reduce([x, pattern], out=x)
    tc.reduce([x, x], out=x)
    assert_rows(x, 4 * row)
    tc.partition(pattern, 2, uneven="balanced", out=np.array_split(x, 2))
    assert_rows(x, row)
    tc.unpartition([pattern[:, 1:], pattern[:, :1]], 1, out=x)
    assert_rows(x, np.roll(row, -1))
