"""Each allocation in C fails in turn: the first, then the second, and so on."""

import os
import platform
import subprocess
from pathlib import Path

import pytest
from support.machines import run_python

pytestmark = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or "LD_PRELOAD" in os.environ,
    reason="replaces glibc's allocator",
)

PROGRAM = """
import ctypes, itertools
from concurrent.futures import ThreadPoolExecutor
from towercore._kernels import runtime

fail_allocation = ctypes.CDLL(None).fail_allocation
runtime.set_thresholds(1, 1, 0)
rng = np.random.default_rng(0)
x, y = rng.normal(size=(2, 240, 240)).astype("f4")
tree = [x.T, y[::2], np.arange(5)]
buffers, info = tc.pack(tree)
columns = tc.partition(x, 20, 1)
sequence = rng.normal(size=(12, 24, 16)).astype("f4")

def recurrent(kind):
    rnn = tc.nn.RNN("rnn", kind("cell", 48)).build(sequence)

    def call(out):
        for variable in rnn.parameters().values():
            variable.assign(np.array(variable.value))  # so that the weights are packed again
        (output, _), pullback = rnn.vjp(sequence, lengths=np.arange(24) % 13)
        dx, grads = pullback(output)
        return [rnn(sequence)[0], output, dx, *grads.values()]

    return call

# Each call, and the arrays that its `out` is shaped like.
CALLS = {
    "pack": (lambda out: tc.pack(tree, out=out)[0], buffers),
    "unpack": (lambda out: tc.unpack(buffers, info, out=out), tree),
    "partition": (lambda out: tc.partition(x, 20, 1, out=out), columns),
    "transposed": (lambda out: tc.partition(x.T, 2, out=out), [x[:120]] * 2),
    "unpartition": (lambda out: [tc.unpartition(columns, 1, out=out and out[0])], [x]),
    "reduce": (lambda out: tc.reduce([[x, y.T], [y.T, x]], weights=[1, 2], out=out), [x, x]),
    "all_reduce": (lambda out: tc.all_reduce([x.T, y], "mean", weights=[1, 2], out=out), [x, x]),
    "lstm": (recurrent(tc.nn.LSTMCell), None),
    "gru": (recurrent(tc.nn.GRUCell), None),
}

def attempt(call, like, placement, nth, lasting):
    binding = placement.bind()
    out = like and [np.full_like(array, 7) for array in like]
    tc.release_memory()
    fail_allocation(nth, lasting)
    try:
        result = call(out)
    except MemoryError:
        result = None
    failed = fail_allocation(0, False)
    if result is None:
        assert failed and all((array == 7).all() for array in out or [])
    else:
        np.testing.assert_equal(result, expected)
    np.testing.assert_equal(call(out), expected)
    binding.restore()
    return failed, result is None

points = refusals = 0
for name, (call, shapes) in CALLS.items():
    expected, before = call(None), points
    ways = [None, shapes] if shapes else [None], [(-1, 1), (0, 2)], [False, True]
    for like, (node, team), lasting in itertools.product(*ways):
        for nth in itertools.count(1):
            # A new thread has to allocate its own helpers.
            with ThreadPoolExecutor(1) as thread:
                placement = runtime.Placement((), node, False, team)
                outcome = thread.submit(attempt, call, like, placement, nth, lasting)
            failed, refused = outcome.result()
            if not failed:
                break
            points, refusals = points + 1, refusals + refused
    assert points > before, name
assert 0 < refusals < points
print(points, "points, of which", refusals, "raised MemoryError")
"""


@pytest.mark.slow
def test_a_call_is_right_or_writes_nothing_and_the_next_one_works(tmp_path):
    shim, source = tmp_path / "shim.so", Path(__file__).with_name("failing_allocations.c")
    command = ["cc", "-O1", "-D_GNU_SOURCE", "-shared", "-fPIC", source, "-ldl", "-o", shim]
    subprocess.run(command, check=True, timeout=100)
    print(run_python(PROGRAM, LD_PRELOAD=str(shim)))
