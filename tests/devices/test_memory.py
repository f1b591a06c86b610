import numpy as np
import pytest

import towercore as tc
from towercore._kernels import runtime


@pytest.mark.parametrize("shape", [(), 0, 5, (2, 0), [300, 300], np.array([2, 3])])
@pytest.mark.parametrize("dtype", [float, ">i2", "U", "(2,)f4", [("a", "u1"), ("b", "f8")]])
def test_empty_is_like_numpys(shape, dtype):
    made, expected = tc.empty(shape, dtype, device="/cpu:0"), np.empty(shape, dtype)
    assert (made.shape, made.dtype) == (expected.shape, expected.dtype)
    assert made.flags.carray


@pytest.mark.parametrize(
    "arguments",
    [
        (-1,),
        (1.5,),
        (np.array(1.5),),
        (10**30,),
        ((1 << 40,) * 2,),
        (1, object),
        (1, "T"),
        (1, "z"),
    ],
)
def test_empty_refuses(arguments):
    with pytest.raises(tc.InvalidArgumentError):
        tc.empty(*arguments)


def test_to_device_copies_a_tree():
    x = np.arange(12.0).reshape(3, 4).T
    sparse = tc.IndexedSlices([1], [[2.0]], (3, 1))
    moved = tc.to_device({"x": x, "rest": (None, 3, sparse)}, "/cpu:0")
    np.testing.assert_array_equal(moved["x"], x, strict=True)
    assert moved["x"].flags.c_contiguous
    assert moved["rest"][:2] == (None, 3)
    np.testing.assert_array_equal(moved["rest"][2].to_dense(), sparse.to_dense())
    assert not np.shares_memory(moved["rest"][2].values, sparse.values)


def test_to_device_names_a_bad_leaf():
    with pytest.raises(tc.InvalidArgumentError, match="bad"):
        tc.to_device({"good": 1.0, "bad": np.array([None])}, "/sim:0")


def test_memory_node_knows_only_written_pages():
    if tc.memory_node(np.ones(1)) is None:
        pytest.skip("the system does not say where pages lie")
    tc.release_memory()
    array = tc.empty(1 << 20, device="/cpu:0")
    assert tc.memory_node(array) is None
    array[:] = 1
    assert tc.memory_node(array[::-3]) == tc.list_devices()[0].node


def test_numpy_works_on_the_placing_allocator():
    binding = runtime.Placement((), tc.list_devices()[0].node, False, 0).bind()
    try:
        np.ones(5000)  # leaves a dirty block in the pool
        zeros, grown = np.zeros(5000), np.arange(10)
        grown.resize(100_000, refcheck=False)
    finally:
        binding.restore()
    assert not zeros.any()
    assert grown.sum() == 45
