"""Arrays of any dtype, shape and layout, for property tests of the kernels."""

import math
import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

import towercore as tc

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
NUMBERS = [np.dtype(code) for code in "fdeg?bhiqBHIQFDG"] + [BFLOAT16]
OTHERS = ["M8[ns]", "m8[s]", "S3", "S7", "S20", "U3", "V48", "V100", "V600", "i1,>f8,(2,)u2"]
DTYPES = NUMBERS + [np.dtype(code) for code in OTHERS]
FILLER = 0xA5

dtypes = st.sampled_from(DTYPES)
generators = st.integers(0, 2**32).map(np.random.default_rng)
# Lengths under, at and over the sizes of vectors and tiles.
LENGTHS = [2, 3, 4, 1, 5, 8, 7, 9, 16, 17, 31, 33, 64, 129, 300, 1025, 0]


@st.composite
def shapes(draw, min_dims=0, max_size=12_000):
    shape = draw(st.lists(st.sampled_from(LENGTHS), min_size=min_dims, max_size=4))
    while math.prod(max(length, 1) for length in shape) > max_size:
        shape[shape.index(max(shape))] //= 3
    return tuple(shape)


def random_bits(rng, shape, dtype):
    data = rng.integers(0, 256, math.prod(shape) * dtype.itemsize, np.uint8)
    if dtype.kind == "b":
        data &= 1
    return np.ndarray(shape, dtype, data)


def raw(array):
    return array.view(f"V{array.itemsize}")


def bits(array):
    """The bytes in C order, with numbers in native byte order."""
    if array.dtype.names is None and not array.dtype.isnative:
        unit = {"c": array.itemsize // 2, "U": 4}.get(array.dtype.kind, array.itemsize)
        return np.frombuffer(raw(array).tobytes(), np.uint8).reshape(-1, unit)[:, ::-1].tobytes()
    return raw(array).ravel().tobytes()  # NumPy 2.0 cannot walk over 32 dimensions


def assert_same_bits(actual, expected):
    assert type(actual) is np.ndarray
    assert actual.shape == expected.shape
    assert actual.dtype in (expected.dtype, expected.dtype.newbyteorder())
    same = bits(actual) == bits(expected)  # apart, so that pytest makes no diff of them
    assert same, f"{actual!r} with strides {actual.strides} is not {expected!r}"


def blank(rng, shape, dtype, swap=True):
    """A writable array, perhaps transposed, stepped, reversed, unaligned or byte-swapped."""
    ndim = len(shape)
    order = rng.permutation(ndim) if rng.random() < 0.4 else np.arange(ndim)
    steps = rng.choice([1, 1, 1, -1, 2, -3], ndim) if rng.random() < 0.4 else np.ones(ndim, int)
    gaps = rng.integers(0, 3, ndim) * (rng.random() < 0.3)
    strides, size, offset = [0] * ndim, dtype.itemsize, int(rng.choice([0, 0, 16, 48, 1, 3]))
    for axis in order[::-1]:
        strides[axis] = size * int(steps[axis])
        offset += max(shape[axis] - 1, 0) * max(-strides[axis], 0)
        size *= max(shape[axis], 1) * abs(int(steps[axis])) + int(gaps[axis])
    if swap and dtype.kind in "iufcMmU" and rng.random() < 0.15:
        dtype = dtype.newbyteorder()
    return np.ndarray(shape, dtype, np.full(size + 112, FILLER, np.uint8), offset, strides)


def lay_out(rng, array, swap=True):
    """The same values in a random layout."""
    result = blank(rng, array.shape, array.dtype, swap)
    raw(result)[...] = raw(array if result.dtype == array.dtype else array.byteswap())
    return result


def source(rng, shape, dtype, swap=True):
    """Random bits in a random layout, which is read-only and may be broadcast."""
    stored = [min(n, 1) if rng.random() < 0.08 else n for n in shape]
    return np.broadcast_to(lay_out(rng, random_bits(rng, stored, dtype), swap), shape)


def assert_filled(out, expected):
    """For an array from `blank`: it has these values, and no byte around them was written."""
    assert_same_bits(out, expected)
    kept = raw(out).copy()
    raw(out)[...] = np.full(out.itemsize, FILLER, np.uint8).view(kept.dtype)[0]
    assert (out.base == FILLER).all()
    raw(out)[...] = kept


def refused(message):
    return pytest.raises(tc.InvalidArgumentError, match=re.escape(message))
