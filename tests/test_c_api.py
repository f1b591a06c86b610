"""Version 1 of the C API, and its streams, called as an extension that was built then does."""

import ctypes
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, byref, c_double, c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest
from support.c_api import (
    DTYPES,
    INVALID_ARGUMENT,
    OK,
    OPS,
    SHAPE_MISMATCH,
    TOO_LARGE,
    UNREADABLE_FILE,
    CStream,
    Reduction,
    Team,
    describe,
    import_table,
)
from support.cells import BUILT_IN
from support.saved_streams import NUM_IDS, STORED, built, end_to_end, frames, stored_cell
from threadpoolctl import ThreadpoolController, threadpool_limits

import towercore as tc
from towercore import nn
from towercore._kernels import runtime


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
    sys.platform != "linux" or tc.get_num_threads() < 2 or not runtime.openmp_version(),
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


# tests/nn/serving compares the streams' bits with Python's, and gives them damaged files.
@pytest.mark.parametrize(
    ("name", "sizes", "dtypes"),
    [
        ("cells", (1, 7), (np.int64, np.float64)),
        ("quantized", (3, 3), (np.float64, np.float64)),
        ("graph", (15, 18), (np.float32, np.float32)),
    ],
)
def test_a_stream_describes_its_rows(name, sizes, dtypes):
    with CStream(STORED / f"{name}.stream", 9) as stream:
        info = stream.info
    assert (info.num_slots, info.input_size, info.output_size) == (9, *sizes)
    assert (DTYPES[info.input_dtype], DTYPES[info.output_dtype]) == dtypes


def test_a_stream_that_cannot_be_opened(tmp_path):
    api, handle, good = import_table(5), c_void_p(8), os.fsencode(STORED / "cells.stream")
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "missing", tmp_path / "pipe"):
        assert api.stream_open(os.fsencode(path), 1, byref(handle)) == UNREADABLE_FILE
    assert api.stream_open(None, 1, byref(handle)) == INVALID_ARGUMENT
    assert api.stream_open(good, 0, byref(handle)) == INVALID_ARGUMENT
    assert api.stream_open(good, 1, None) == INVALID_ARGUMENT
    assert api.stream_open(good, 2**24 + 1, byref(handle)) == TOO_LARGE
    assert handle.value == 8
    assert api.stream_describe(None).num_slots == 0
    assert api.stream_step(None, 0, None, None, None) == INVALID_ARGUMENT
    assert api.stream_reset(None, 0, None) == INVALID_ARGUMENT
    api.stream_close(None)
    assert len({api.status_message(status) for status in range(13)}) == 13


def test_a_refused_call_on_a_stream_changes_nothing():
    path, ids, y = STORED / "cells.stream", np.zeros(8, np.int64), np.zeros((4, 7))
    x_at, y_at = ids.ctypes.data, y.ctypes.data
    with CStream(path, 3) as stream, CStream(path, 3) as untouched:
        for each in (stream, untouched):
            each.step([1, 2, 3])
        api, handle = stream.api, stream.handle
        for count, slots in [
            (4, None),
            (2**64 - 1, None),
            (2, [0, 3]),
            (2, [0, -1]),
            (3, [1, 0, 1]),
        ]:
            chosen = slots and (c_size_t * count)(*slots)
            assert api.stream_step(handle, count, chosen, x_at, y_at) == INVALID_ARGUMENT
            assert api.stream_reset(handle, count, chosen) == INVALID_ARGUMENT
        absent, unaligned = [(None, y_at), (x_at, None)], [(x_at + 4, y_at), (x_at, y_at + 4)]
        for rows in [*absent, *unaligned, (y_at, y_at + 16), (y_at + 160, y_at)]:
            assert api.stream_step(handle, 3, None, *rows) == INVALID_ARGUMENT
        for ids[2] in (NUM_IDS, -1, 2**32):
            assert api.stream_step(handle, 3, None, x_at, y_at) == INVALID_ARGUMENT
        assert api.stream_step(handle, 0, None, None, None) == OK
        assert api.stream_reset(handle, 0, None) == OK
        assert not y.any()
        np.testing.assert_array_equal(stream.step([4, 0, 2]), untouched.step([4, 0, 2]))


def test_no_list_of_slots_means_the_first_ones():
    with CStream(STORED / "cells.stream", 3) as stream:
        first = stream.step([1, 1, 1])
        assert stream.api.stream_reset(stream.handle, 2, None) == OK
        assert (stream.step([1, 1, 1]) == first).all(axis=1).tolist() == [True, True, False]


def test_each_thread_has_its_own_stream():
    def serve(_):
        with CStream(STORED / "graph.stream", 60) as stream:
            return [stream.step(x) for x in end_to_end(frames("graph", 30, 60), 2)]

    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal(list(pool.map(serve, range(2))), [serve(0)] * 2)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it wraps glibc's allocator")
def test_a_step_allocates_nothing_takes_no_lock_and_starts_no_thread(tmp_path):
    cells = [BUILT_IN[kind](kind, 130) for kind in ("lstm_full", "gru_before")]
    layers = [nn.RNN("rnn", nn.StackedCell("stack", cells)), nn.Linear("out", 200)]
    wide = built(nn.Sequential("model", layers), np.ones((1, 70), np.float32))
    paths = sorted(STORED.glob("*.stream"))
    for model in (wide, stored_cell()):
        for narrow in (None, "float16", "int16", "int8"):
            paths.append(tmp_path / f"{len(paths)}.stream")
            nn.Stream(nn.quantize(model, narrow) if narrow else model).save(paths[-1])
    maps = Path("/proc/self/maps").read_text().splitlines()
    library = next(line[line.index("/") :] for line in maps if line.endswith("/libtowercore.so"))
    source, program = Path(__file__).with_name("watch_steps.c"), tmp_path / "watch_steps"
    flags = ["-I", tc.get_include(), library, f"-Wl,-rpath,{os.path.dirname(library)}"]
    subprocess.run(["cc", source, *flags, "-o", program], check=True)
    # With 20 slots, some smaller counts need more scratch memory than all of them do.
    for num_slots in ("1", "20", "100"):
        lines = subprocess.check_output([program, num_slots, *paths], text=True).splitlines()
        counts = np.array([line.split() for line in lines], int)
        assert (counts[:, 0] > 0).all()
        assert counts[:, 1].tolist() == [0] * len(paths)
