"""The bytes of a file, the memory that writing takes, and the file that it replaces."""

import errno
import json
import os
import stat
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support.machines import run_python

import towercore as tc
from towercore.checkpoint import _file

ML_DTYPES = [
    kind
    for kind in vars(ml_dtypes).values()
    if isinstance(kind, type) and issubclass(kind, np.generic)
]
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
OTHER_DTYPES = [
    *"?bBhHiIlLqQefdgFDG",
    *[">i2", ">f8", ">c8", ">U2", "S3", "V5", "M8", ">M8[3D]", "m8[ns]"],
    BFLOAT16.newbyteorder(">"),
    [("a", BFLOAT16, (2, 3)), ("b", [("c", ml_dtypes.float8_e5m2), ("d", ">i4")])],
    [(("title", "a"), "f4"), ("b", "U1")],
    np.dtype("u1,f8", align=True),
    {"names": ["late", "early"], "formats": ["i2", "i2"], "offsets": [4, 0], "itemsize": 8},
    {"names": ["whole", "half"], "formats": ["u4", "u2"], "offsets": [0, 0]},
    ("i4", [("low", "i2"), ("high", "i2")]),
    np.dtype("i2", metadata={"unit": "m"}),
]


@pytest.mark.parametrize("dtype", [np.dtype(d) for d in ML_DTYPES + OTHER_DTYPES], ids=str)
def test_every_dtype_comes_back(path, dtype):
    array = np.random.default_rng(0).integers(2, size=6 * dtype.itemsize, dtype="u1").view(dtype)
    tc.checkpoint.save(path, None, extra=[array.reshape(2, 3), array[:0], array[1, ...]])
    whole, empty, single = tc.checkpoint.load(path, None)
    assert whole.dtype == empty.dtype == single.dtype == dtype
    assert whole.dtype.fields == dtype.fields
    assert (whole.shape, empty.shape, single.shape) == ((2, 3), (0,), ())
    assert (whole.tobytes(), single.tobytes()) == (array.tobytes(), array[1:2].tobytes())


@pytest.mark.parametrize("piece_bytes", [1, 8, 24, 100, 10_000])
def test_pieces_of_any_size_give_a_standard_aligned_file(path, monkeypatch, piece_bytes):
    monkeypatch.setattr(_file, "_PIECE_BYTES", piece_bytes)
    cube = np.arange(60.0).reshape(3, 4, 5)
    extra = [np.ones(3, bool), cube.T, cube.astype(">i2")[::-1, :, ::2], cube[:1, :1], cube[:, :0]]
    tc.checkpoint.save(path, None, extra=extra)
    tensors = safetensors.numpy.load_file(path)
    np.testing.assert_equal([tensors[f"extra[{i}]"] for i in range(len(extra))], extra)
    np.testing.assert_equal(tc.checkpoint.load(path, None), extra)
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    for name, array in tensors.items():
        assert (start + header[name]["data_offsets"][0]) % array.itemsize == 0


def test_saving_copies_no_whole_array(path):
    big = np.ones((2, 1 << 19))
    tc.checkpoint.save(path, None)
    extra = [big, big.T, big.view(">f8")]
    tracemalloc.start()
    try:
        tc.checkpoint.save(path, None, extra=extra)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < big.nbytes / 4


SHORT_OF_MEMORY = """
import os, resource
path, extra = os.environ["CHECKPOINT"], np.ones(20 << 20, np.uint8)
save, load = tc.checkpoint.save, tc.checkpoint.load

def fits(room_mib, function, *args):
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + int(room_mib * 2**20), before[1]))
    try:
        function(*args)
    except MemoryError:
        return False
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    return True

assert [fits(room, save, path, None, None, extra) for room in (0.3, 0.6, 1, 4)][-1]
load(path, None)
assert [fits(room, load, path, None) for room in (10, 30)] == [False, True]
"""


@pytest.mark.skipif(
    sys.platform != "linux" or "LD_PRELOAD" in os.environ, reason="limits the address space"
)
def test_a_first_save_or_a_load_that_is_short_of_memory_raises_memoryerror(path):
    run_python(SHORT_OF_MEMORY, CHECKPOINT=str(path), RUST_BACKTRACE="0")


@pytest.mark.parametrize("function", [tc.checkpoint.save, tc.checkpoint.load])
def test_without_safetensors_the_error_says_what_to_install(path, monkeypatch, function):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match=r"towercore\[checkpoint\]"):
        function(path, None)


def failing(error):
    def fail(*args, **options):
        raise error

    return fail


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("os.open", OSError(errno.EMFILE, "Too many open files")),
        ("towercore.checkpoint._file._pieces", MemoryError()),
        ("towercore.checkpoint._file._pieces", KeyboardInterrupt()),
        ("os.fsync", OSError(errno.ENOSPC, "No space left on device")),
        ("os.replace", OSError(errno.EIO, "Input/output error")),
    ],
)
def test_a_failed_save_leaves_only_the_old_file(path, monkeypatch, step, error):
    tc.checkpoint.save(path, None, extra=1)
    with monkeypatch.context() as patch:
        patch.setattr(step, failing(error))
        with pytest.raises(type(error)):
            tc.checkpoint.save(path, None, extra=np.ones(2))
    assert tc.checkpoint.load(path, None) == 1
    assert list(path.parent.iterdir()) == [path]


def test_no_oserror_follows_the_rename(path, monkeypatch):
    sync = "towercore._replacement._sync_folder"
    monkeypatch.setattr(sync, failing(OSError(errno.EACCES, "Permission denied")))
    tc.checkpoint.save(path, None, extra=1)
    assert tc.checkpoint.load(path, None) == 1
    monkeypatch.setattr(sync, failing(OSError(errno.EIO, "Input/output error")))
    with pytest.warns(RuntimeWarning, match="a power cut may undo"):
        tc.checkpoint.save(path, None, extra=2)
    assert tc.checkpoint.load(path, None) == 2


def test_an_alarm_while_the_folder_is_synced_reaches_the_caller(path, monkeypatch):
    monkeypatch.setattr("towercore._replacement._sync_folder", failing(TimeoutError()))
    with pytest.raises(TimeoutError):
        tc.checkpoint.save(path, None, extra=1)
    assert tc.checkpoint.load(path, None) == 1


def access(path):
    status = path.stat()
    return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
@pytest.mark.parametrize("may_give_away", [True, False])
def test_owner_group_and_mode_are_kept_where_that_is_allowed(path, monkeypatch, may_give_away):
    def fchown(descriptor, owner, group, real=os.fchown):
        if owner != -1 and not may_give_away:
            raise PermissionError(errno.EPERM, "Operation not permitted")
        real(descriptor, owner, group)

    path.touch()
    os.chown(path, 1234, 1235)
    path.chmod(0o2750)
    monkeypatch.setattr(os, "fchown", fchown)
    tc.checkpoint.save(path, None, extra=1)
    assert access(path) == (1234 if may_give_away else 0, 1235, 0o2750)


def test_a_new_file_follows_the_umask_and_a_private_one_is_never_exposed(path, monkeypatch):
    def pieces(array):
        modes.extend(access(temporary)[2] for temporary in path.parent.glob(".*.tmp"))
        yield array.tobytes()

    modes, umask = [], os.umask(0o022)
    try:
        tc.checkpoint.save(path, None)
        assert access(path)[2] == 0o644
        path.chmod(0o600)
        monkeypatch.setattr(_file, "_pieces", pieces)
        tc.checkpoint.save(path, None, extra=np.ones(1))
    finally:
        os.umask(umask)
    assert modes == [0o600]
