import array

import numpy as np
import pytest
from support.layouts import BFLOAT16, refused

import towercore as tc


class DLPack:
    def __init__(self, values, device=1):
        self.values, self.device = values, device

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device, 0


class HasArray:
    def __init__(self, make):
        self.make = make

    def __array__(self, dtype=None, copy=None):
        return self.make()


class Subclass(np.ndarray):
    pass


WRAPPERS = [memoryview, lambda x: HasArray(lambda: x), lambda x: x.view(Subclass)]


@pytest.mark.parametrize("wrap", [DLPack, *WRAPPERS])
def test_inputs_are_read_without_a_copy(wrap):
    x = np.arange(8.0)[::-2]
    assert np.shares_memory(tc.partition(wrap(x), 2, copy=False)[0], x)
    assert tc.pack([wrap(x), x])[0][0].tolist() == x.tolist() * 2
    total = tc.reduce([wrap(x), x])
    assert type(total) is np.ndarray
    assert total.tolist() == (2 * x).tolist()


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_out_is_written_and_returned(wrap):
    x = np.zeros(2)
    out = wrap(x)
    assert tc.reduce([np.ones(2)] * 2, out=out) is out
    assert x.tolist() == [2, 2]


def test_buffers_and_numbers():
    buffers, _ = tc.pack([array.array("h", [1, 2]), b"\x03", np.int16(4), True, 1j])
    assert [buffer.tolist() for buffer in buffers] == [[1, 2, 4], [3], [True], [1j]]


def test_dtypes_of_no_bytes():
    for dtype in (np.dtype([]), np.dtype("V0"), np.dtype("S0")):
        x = np.ndarray((4, 2), dtype, b"")
        assert tc.unpack(*tc.pack([x, x]))[1].tolist() == x.tolist()
        assert tc.unpartition(tc.partition(x, 2)).tolist() == x.tolist()


def test_an_out_that_hands_over_a_copy_is_refused():
    with refused("out: expected a writable array, got a HasArray"):
        tc.reduce([np.ones(2)], out=HasArray(lambda: np.zeros(2)))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.array([None]), "expected a fixed-size dtype, got object"),
        (np.zeros(1, "f4,O"), "which holds objects"),
        (np.array(["a"], "T"), "expected a fixed-size dtype, got StringDType"),
        (2**70, "does not fit in 64 bits"),
        (np.ma.masked_all(2), "got a masked array"),
        ({1}, "expected an array, got a set"),
        (DLPack(np.ones(2), device=2), "expected an array on the CPU"),
        (HasArray(lambda: "nonsense"), "cannot read a HasArray as an array"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_no_array_is_refused_everywhere(value, message):
    for call in (tc.pack, lambda x: tc.partition(x, 1), lambda x: tc.reduce([x])):
        with refused(message):
            call(value)


@pytest.mark.peer
def test_torch_tensors():
    import torch

    for dtype, expected in [(torch.float32, np.float32), (torch.bfloat16, BFLOAT16)]:
        tensors = [torch.full((2, 3), n, dtype=dtype).T for n in (1, 2)]
        assert tc.pack(tensors)[0][0].dtype == expected
        tc.all_reduce(tensors, out=tensors)
        assert all((tensor == 3).all() for tensor in tensors)
    with refused("pass tensor.detach()"):
        tc.pack(torch.ones(1, requires_grad=True))
