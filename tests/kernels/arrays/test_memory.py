import gc
import sys
import tracemalloc

import numpy as np
import pytest
from support.layouts import refused

import towercore as tc
from towercore._kernels import arrays

BYTE = np.dtype("u1")


def test_memory_returns_to_the_pool_with_its_last_view():
    gc.collect()
    tc.release_memory()
    view = arrays.empty((1 << 20,), BYTE)[:1]
    assert tc.release_memory() == 0
    del view
    assert tc.release_memory() == 1 << 20


def test_a_result_is_never_overwritten_by_a_later_call():
    results = [tc.reduce([np.full(1 << 16, n)])[-1:] for n in range(20)]
    assert np.concatenate(results).tolist() == list(range(20))


@pytest.mark.parametrize("size", [8, 1 << 16])
def test_a_frozen_result_can_be_made_writable_again(size):
    x = np.zeros(size)
    parts = tc.partition(x, 2)
    for result in (*parts, tc.unpartition(parts), *tc.pack(x)[0], tc.reduce([x, x])):
        result.flags.writeable = False
        result.flags.writeable = True
        result += 1
        assert (result == 1).all()


def test_impossible_sizes():
    with refused("no array can have the shape"):
        arrays.empty((2**40, 2**40), BYTE)
    with pytest.raises(MemoryError):
        arrays.empty((2**61,), BYTE)


def test_with_out_no_layout_is_copied_first():
    gc.collect()
    tc.release_memory()
    x = np.ones((1024, 1024), ">f4").T[::-1]
    y, halves = np.ones((1024, 1024), "f4"), [np.ones((1024, 1024), "f4")[:, ::2] for _ in "ab"]
    buffers, info = tc.pack([x, x])
    tracemalloc.start()
    try:
        tc.pack([x, x], out=buffers)
        tc.unpack(buffers, info, out=[x, y])
        tc.partition(x, 2, 1, out=halves)
        tc.unpartition(halves, 1, out=x)
        tc.all_reduce([x, y], "mean", weights=[1, 2], out=[x, y])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 64 << 10
    assert tc.release_memory() == 0


def test_failing_and_succeeding_calls_leak_nothing():
    dtype = np.dtype("f8", metadata={"watched": True})
    x, y, wrong = np.ones(4, dtype), np.ones(4, dtype), np.ones(3)
    sparse = tc.IndexedSlices([0, 1, 2, 3], x, (4,))
    packer, tree = tc.AggregateSmallTensorsPacker(), {"a": x, "b": (y, None, sparse)}
    buffers, info = tc.pack([x, y])

    def work():
        tc.unpack(*tc.pack(tree))
        tc.unpack(buffers, info, out=[x, y])
        packer.unpack(*packer.pack([[x, y, sparse]]))
        tc.unpartition(tc.partition(x, 3, uneven="pad"), shape=4, out=y)
        tc.partition(x, 2, copy=False)
        tc.partition(x, 2)[0].setflags(write=True)
        tc.all_reduce([{"a": x}, {"a": y}], "max", out=[{"a": x}, {"a": y}])
        tc.reduce([[x, y], [y, x]])
        tc.PartitionedOutput.create(x, 2, -1)
        tc.all_reduce([tree, tree], "mean", weights=[1, 2])
        for call in (
            lambda: tc.pack([x, "text"]),
            lambda: tc.unpack(buffers, info, out=[x, x]),
            lambda: packer.pack([[x, y], [x, wrong]]),
            lambda: tc.partition(x, 2, out=[y[:2], wrong]),
            lambda: tc.unpartition([x[2:], x[:2]], out=x),
            lambda: tc.reduce([[x, y], [x, wrong]]),
            lambda: tc.reduce([tree, {"a": x, "b": y}]),
        ):
            with pytest.raises(tc.InvalidArgumentError):
                call()

    def measure():
        for _ in range(200):
            work()
        gc.collect()
        # The cache of attribute look-ups holds on to a few thousand names.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        watched = (dtype, x, y, wrong, sparse, tree, info, buffers[0])
        return [sys.getrefcount(item) for item in watched], tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        (counts, held), (counts_later, held_later) = measure(), measure()
    finally:
        tracemalloc.stop()
    assert counts_later == counts
    assert held_later - held < 200 * 16
