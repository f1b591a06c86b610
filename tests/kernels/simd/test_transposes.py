"""Any permutation of axes, under, at and over the sizes of vectors, passes and bands."""

import itertools

import numpy as np
import pytest

import towercore as tc

pytestmark = pytest.mark.usefixtures("every_path")


def noise(shape, itemsize, offset=0):
    size = int(np.prod(shape)) * itemsize
    raw = np.random.default_rng(size).integers(0, 256, size + offset, np.uint8)[offset:]
    return raw.view(f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}").reshape(shape)


def check_copies(x):
    expected = np.ascontiguousarray(x)
    guarded = noise(x.size + 2, x.itemsize, offset=3)
    ends = guarded[[0, -1]].tobytes()
    buffers, info = tc.pack([x], out=[guarded[1:-1]])
    assert (buffers[0].tobytes(), guarded[[0, -1]].tobytes()) == (expected.tobytes(), ends)
    back = np.zeros_like(x)  # in the same order of axes as x
    tc.unpack(buffers, info, out=[back])
    assert back.tobytes() == expected.tobytes()
    for axis in (0, -1):
        parts = [np.zeros(part.shape, x.dtype) for part in np.array_split(x, 2, axis)]
        tc.partition(x, 2, axis, uneven="balanced", out=parts)
        assert np.concatenate(parts, axis).tobytes() == expected.tobytes()


def check_sums(x):
    straight = np.ascontiguousarray(x)[::-1].copy()
    for out in np.zeros(x.shape, x.dtype), np.zeros_like(x):
        assert np.array_equal(tc.reduce([x, straight, x], out=out), x + straight + x)


@pytest.mark.parametrize("itemsize", [1, 2, 3, 4, 5, 6, 7, 8, 16, 63])
def test_matrices(itemsize):
    line = max(8, 64 // itemsize)
    sides = [8, line + 1, 4 * line, 17 * line + 5]
    for shape in [
        *itertools.product(sides, sides[:3]),
        (line - 1, sides[3]),
        (2100 // itemsize, 270),
    ]:
        check_copies(noise(shape, itemsize).T)


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8])
@pytest.mark.parametrize("shape", [(3, 20, 17, 9), (40, 70, 33)], ids=str)
def test_every_permutation(shape, itemsize):
    for axes in itertools.permutations(range(len(shape))):
        x = noise(shape, itemsize).transpose(axes)
        check_copies(x)
        check_sums(x)


@pytest.mark.parametrize("itemsize", [1, 4])
def test_many_short_axes_with_steps(itemsize):
    rng = np.random.default_rng(0)
    for ndim in (5, 7, 12, 17):
        x = noise(rng.integers(2, max(3, 40 // ndim), ndim), itemsize)
        steps = tuple(slice(None, None, rng.choice([1, 1, -1])) for _ in range(ndim))
        for view in x.T, x[steps].transpose(rng.permutation(ndim)):
            check_copies(view)
            check_sums(view)
    for view in noise((300, 200), itemsize)[::-2, ::3].T, noise((90, 300), itemsize)[:, ::-1].T:
        check_copies(view)
        check_sums(view)


def test_a_transposed_sum_in_place():
    x, y = noise((300, 500), 4).T, noise((500, 300), 4)
    expected = x + y
    tc.all_reduce([x, y], out=[x, y])
    assert np.array_equal(x, expected)
    assert np.array_equal(y, expected)
