"""The binary layout of the C API, which compiled extensions rely on.

Each version's declarations are those of its release, and must never follow a change to towercore.h.
"""

import ctypes
import os
from ctypes import CFUNCTYPE, POINTER, Structure, c_double, c_int, c_size_t, c_void_p

import ml_dtypes
import numpy as np

OK, INVALID_ARGUMENT, SHAPE_MISMATCH, UNSUPPORTED = range(4)
TOO_LARGE, NO_MEMORY, NOT_IN_TOWER, TOWER_MISMATCH, CANCELLED = range(4, 9)
UNREADABLE_FILE, DAMAGED_FILE, NEWER_FILE = range(9, 12)
OPS = [np.sum, np.mean, np.min, np.max, np.prod]
DTYPES = [
    *(np.bool_, np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64),
    *(np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.longdouble),
    *(np.complex64, np.complex128, np.clongdouble),
]


class Array(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("shape", POINTER(ctypes.c_ssize_t)),
        ("strides", POINTER(ctypes.c_ssize_t)),
        ("itemsize", c_size_t),
        ("ndim", c_int),
        ("swap_bytes", c_int),
    )


class Team(Structure):
    _fields_ = (
        ("num_threads", c_int),
        ("num_cpus", c_int),
        ("cpus", POINTER(c_int)),
        ("run", c_void_p),
        ("pool", c_void_p),
    )


class Reduction(Structure):
    _fields_ = (
        ("op", c_int),
        ("num_leaves", c_size_t),
        ("num_inputs", c_size_t),
        ("num_outputs", c_size_t),
        ("inputs", POINTER(Array)),
        ("outputs", POINTER(Array)),
        ("input_dtypes", POINTER(c_int)),
        ("output_dtypes", POINTER(c_int)),
        ("weights", POINTER(c_double)),
        ("divisor", c_double),
    )


Pack = CFUNCTYPE(c_int, c_void_p, c_size_t, c_void_p, c_void_p, c_size_t, c_void_p)
Partition = CFUNCTYPE(c_int, c_void_p, c_void_p, c_int, c_void_p, c_void_p, c_void_p)


class Table(Structure):
    _fields_ = (
        ("version", ctypes.c_uint),
        ("status_message", CFUNCTYPE(ctypes.c_char_p, c_int)),
        ("current_team", CFUNCTYPE(Team)),
        ("pack", Pack),
        ("unpack", Pack),
        ("partition", Partition),
        ("unpartition", Partition),
        ("reduce", CFUNCTYPE(c_int, c_void_p, c_void_p)),
    )


class Table2(Table):
    _fields_ = (
        ("tower_id", CFUNCTYPE(c_int)),
        ("num_towers", CFUNCTYPE(c_int)),
        ("barrier", CFUNCTYPE(c_int)),
        ("all_reduce", CFUNCTYPE(c_int, c_int, c_int, c_void_p, c_void_p)),
        ("shift", CFUNCTYPE(c_int, c_void_p, c_void_p, c_int, c_int)),
    )


class Halo(Structure):
    _fields_ = (
        ("axis", c_int),
        ("num_splits", c_int),
        ("width", ctypes.c_ssize_t),
        ("boundary", c_int),
        ("value", c_void_p),
    )


class Table3(Table2):
    _fields_ = (("exchange_halo", CFUNCTYPE(c_int, c_void_p, c_int, c_void_p)),)


Fill = CFUNCTYPE(c_int, c_void_p, c_size_t, c_void_p, c_void_p)


class Table4(Table3):
    _fields_ = tuple((name, Fill) for name in ("fill", "add_back", "begin_fill", "end_fill"))


class StreamInfo(Structure):
    _fields_ = (
        *((name, c_size_t) for name in ("num_slots", "input_size", "output_size")),
        *((name, c_int) for name in ("input_dtype", "output_dtype")),
    )


class Table5(Table4):
    _fields_ = (
        ("stream_open", CFUNCTYPE(c_int, ctypes.c_char_p, c_size_t, c_void_p)),
        ("stream_describe", CFUNCTYPE(StreamInfo, c_void_p)),
        ("stream_step", CFUNCTYPE(c_int, c_void_p, c_size_t, c_void_p, c_void_p, c_void_p)),
        ("stream_reset", CFUNCTYPE(c_int, c_void_p, c_size_t, c_void_p)),
        ("stream_close", CFUNCTYPE(None, c_void_p)),
    )


def import_table(version):
    kind = [Table, Table2, Table3, Table4, Table5][version - 1]
    signature = ctypes.PYFUNCTYPE(POINTER(kind), ctypes.c_char_p, c_int)
    table = signature(("PyCapsule_Import", ctypes.pythonapi))(b"towercore._C_API", 0).contents
    assert table.version >= version
    return table


def describe(*arrays):
    return (Array * len(arrays))(
        *(
            Array(a.ctypes.data, a.ctypes.shape, a.ctypes.strides, a.itemsize, a.ndim)
            for a in arrays
        )
    )


class CStream:
    """A saved stream, through the capsule. Unless `status` is OK, it did not open."""

    def __init__(self, path, slots):
        self.api, self.handle = import_table(5), c_void_p()
        self.status = self.api.stream_open(os.fsencode(path), slots, ctypes.byref(self.handle))
        self.info = self.api.stream_describe(self.handle)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.api.stream_close(self.handle)

    def step(self, x, slots=None):
        x = np.ascontiguousarray(x, DTYPES[self.info.input_dtype])
        assert x.size == len(x) * self.info.input_size
        y = np.empty((len(x), self.info.output_size), DTYPES[self.info.output_dtype])
        chosen = None if slots is None else (c_size_t * len(x))(*slots)
        assert self.api.stream_step(self.handle, len(x), chosen, x.ctypes.data, y.ctypes.data) == OK
        return y

    def reset(self, slots):
        chosen = (c_size_t * len(slots))(*slots)
        assert self.api.stream_reset(self.handle, len(slots), chosen) == OK
