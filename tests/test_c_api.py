"""Version 1 of the C API, called as an extension that was built against it does."""

import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, byref, c_double, c_int, c_size_t, c_void_p

import numpy as np
import pytest
from support.c_api import DTYPES, OK, OPS, SHAPE_MISMATCH, Reduction, Team, describe, import_table
from threadpoolctl import ThreadpoolController, threadpool_limits

import towercore as tc
from towercore._kernels.runtime import threads


@pytest.fixture
def api():
    return import_table(1)


def reduce(api, op, dtype, inputs, out, **options):
    dtypes = (c_int * 1)(DTYPES.index(dtype))
    work = Reduction(OPS.index(op), 1, len(inputs), 1, describe(*inputs), describe(out), dtypes)
    for name, value in options.items():
        setattr(work, name, value)
    assert api.reduce(byref(api.current_team()), byref(work)) == OK
    return out.tolist()


def test_the_current_team(api):
    with tc.device("/cpu:0") as core:
        team = api.current_team()
        assert (team.num_threads, tuple(team.cpus[: team.num_cpus])) == (1, core.cpus)


def test_pack_and_unpack(api):
    a, b, flat = np.array([1, 2]), np.array([3]), np.zeros(3, int)
    assert api.pack(None, 2, describe(a, b), None, 1, describe(flat)) == OK
    flat *= 10
    assert api.unpack(None, 2, describe(a, b), None, 1, describe(flat)) == OK
    assert (a.tolist(), b.tolist()) == ([10, 20], [30])
    assert api.pack(None, 1, describe(a), None, 1, describe(flat)) == SHAPE_MISMATCH
    assert b"shapes" in api.status_message(SHAPE_MISMATCH)


def test_partition_and_unpartition(api):
    whole, parts = np.array([[1, 2], [3, 4]]), np.zeros((2, 2, 1), int)
    arguments = None, describe(whole), 1, (c_int * 1)(1), (c_size_t * 1)(2), describe(*parts)
    assert api.partition(*arguments) == OK
    assert parts.ravel().tolist() == [1, 3, 2, 4]
    parts *= 10
    assert api.unpartition(*arguments) == OK
    assert whole.tolist() == [[10, 20], [30, 40]]


@pytest.mark.parametrize("op", OPS)
def test_the_numbers_of_the_ops(api, op):
    inputs = np.array([[2.0], [3.0]])
    assert reduce(api, op, np.float64, inputs, np.zeros(1)) == [op(inputs)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_numbers_of_the_dtypes(api, dtype):
    inputs = np.array([[-2], [3]]).astype(dtype)
    op = np.prod if inputs.dtype.kind == "c" else np.max  # a maximum tells signed from unsigned
    assert reduce(api, op, dtype, inputs, np.zeros(1, dtype)) == [op(inputs)]


def test_weights_and_divisor(api):
    options = {"weights": (c_double * 2)(1, 2), "divisor": 4}
    assert reduce(api, np.mean, np.float64, np.array([[2.0], [3.0]]), np.zeros(1), **options) == [2]


Task = CFUNCTYPE(None, c_void_p, c_int, c_int)
Run = CFUNCTYPE(None, c_void_p, Task, c_void_p, c_int)


def test_a_callers_pool_may_run_the_shares_in_any_order_on_any_thread(api):
    calls = []

    @Run
    def run(pool, task, job, num_shares):
        calls.append((pool, num_shares))
        with ThreadPoolExecutor(1) as other:
            for share in reversed(range(num_shares)):
                other.submit(task, job, share, num_shares).result(timeout=30)

    value, flat = np.arange(1 << 18), np.zeros(1 << 18, int)
    team = Team(3, run=ctypes.cast(run, c_void_p), pool=77)
    with threadpool_limits(1):
        assert api.pack(byref(team), 1, describe(value), None, 1, describe(flat)) == OK
    assert calls == [(77, 3)]
    assert np.array_equal(flat, value)


@pytest.mark.skipif(
    sys.platform != "linux" or tc.get_num_threads() < 2 or not threads.openmp_version(),
    reason="counts the threads that OpenMP allows",
)
def test_a_zeroed_team_stays_within_openmps_limit(api):
    value, flat = np.arange(1 << 20), np.zeros(1 << 20, int)

    def new_threads(limit):
        before = set(os.listdir("/proc/self/task"))
        with ThreadpoolController().select(internal_api="openmp").limit(limits=limit):
            assert api.pack(byref(Team()), 1, describe(value), None, 1, describe(flat)) == OK
        return len(set(os.listdir("/proc/self/task")) - before)

    with ThreadPoolExecutor(1) as fresh:
        assert list(fresh.map(new_threads, [1, 2], timeout=30)) == [0, 1]
