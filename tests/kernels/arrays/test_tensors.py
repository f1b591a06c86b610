"""PyTorch's tensors are read where they lie, and anything that is not simply its memory is not."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from support.layouts import assert_same_bits, refused

import towercore as tc

pytestmark = pytest.mark.peer


@pytest.fixture
def torch():
    import torch

    return torch


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


class OldDLPack:
    def __init__(self, tensor):
        self.__dlpack__ = lambda: tensor.__dlpack__()


def test_tensors_of_any_layout_are_read_and_written_without_numpy(torch, num_threads):
    def make(start):
        x = torch.arange(start, start + 120.0).reshape(4, 5, 6)
        views = [x, x.permute(2, 0, 1), x[1:, ::2, 3], x[0, 0, 1], x[:0], x[:, :1].double()]
        return [torch.empty_strided(v.shape, v.stride(), dtype=v.dtype).copy_(v) for v in views]

    trees = [make(0), make(7)]
    want = [np.array((a + b).numpy()) for a, b in zip(*trees, strict=True)]
    with mock.patch.multiple(torch.Tensor, __array__=None, numpy=None, __dlpack__=None):
        tc.all_reduce(trees, out=trees)
        packed = tc.unpack(*tc.pack(trees[1]))
        halves = tc.partition(trees[0][1], 2)
    for got, tensor, expected in zip(packed, trees[0], want, strict=True):
        assert_same_bits(got, expected)
        assert_same_bits(tensor.numpy(), expected)
    assert_same_bits(np.concatenate(halves), want[1])


@pytest.mark.parametrize("wrap", [lambda x: x, OnlyDLPack, OldDLPack])
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "bool", "complex64"])
def test_each_dtype_comes_through_any_producer(torch, wrap, name):
    tensor = torch.tensor([[0, 1.5], [2, 3]]).to(getattr(torch, name)).T
    want = np.array([0, 2, 1.5, 3]).astype(getattr(ml_dtypes, name, name))
    assert_same_bits(tc.pack(wrap(tensor))[0][0], want)
    assert_same_bits(tc.partition(wrap(tensor), 2, copy=False)[1], want[None, 2:])


def test_lazy_signs_are_applied_when_read_and_refused_when_written(torch):
    z = torch.tensor([1 + 2j])
    for lazy, value in [(z.conj(), 1 - 2j), (z.conj().imag, -2)]:
        assert lazy.is_conj() or lazy.is_neg()
        assert tc.pack(lazy)[0][0].tolist() == [value]
        with refused("out: expected a writable array, got a Tensor"):
            tc.reduce([lazy], out=lazy)
    assert z.tolist() == [1 + 2j]


def test_a_cached_plan_sees_a_tensor_change(torch):
    tree = [torch.ones(2) for _ in range(30)]
    tc.all_reduce([tree], out=[tree])
    tree[9].data = tree[3].data
    with refused("out at [3] overlaps out at [9]"):
        tc.all_reduce([tree], out=[tree])
    tree[9].requires_grad_()
    with refused("input 0 at [9]: the tensor requires a gradient"):
        tc.reduce([tree])
    with refused("overlaps itself"):
        tc.reduce([np.ones(3, "f4")], out=torch.ones(1).expand(3))


def test_a_subclass_is_asked_for_its_values(torch):
    class Scaled(torch.Tensor):
        def __array__(self, dtype=None, copy=None):
            return 10 * self.as_subclass(torch.Tensor).numpy()

    assert tc.pack(torch.ones(1).as_subclass(Scaled))[0][0].tolist() == [10]


@pytest.mark.timeout(60)
def test_memory_outlives_another_threads_assignment_to_data(torch):
    tensor, done = torch.ones(1 << 23), threading.Event()

    def replace():
        while not done.is_set():
            tensor.data = torch.ones(1 << 23)

    with ThreadPoolExecutor(1) as pool:
        replacing = pool.submit(replace)
        try:
            assert all(tc.pack(tensor)[0][0].all() for _ in range(30))
        finally:
            done.set()
        replacing.result()


def test_units_count_in_sparse_leaves_and_in_an_out_of_weight_zero():
    import astropy.units as u

    rows = [tc.IndexedSlices([0], [1.0] * unit, (2,)) for unit in (u.km, u.m, u.m)]
    assert tc.reduce(rows[1:]).values.tolist() == [2]
    with refused("km"):
        tc.reduce(rows)
    lengths = [[1.0] * u.km, [5.0] * u.m]
    with refused("km"):
        tc.all_reduce(lengths, "mean", weights=[1, 0], out=lengths)
    assert lengths[1].value.tolist() == [5]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_without_plain_memory_are_refused(torch):
    x = torch.eye(2)
    for tensor in (
        x.to_sparse(),
        x.to_sparse_csr(),
        x.to("meta"),
        x.to(torch.complex32),
        torch.nested.nested_tensor([x, x[:1]]),
        torch.masked.masked_tensor(x, x > 0),
    ):
        with refused("tree at [0]: "):
            tc.pack([tensor])
