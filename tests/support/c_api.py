"""The binary layout of the C API, which compiled extensions rely on.

Each version's declarations are those of its release, and must never follow a change to towercore.h.
"""

import ctypes
from ctypes import CFUNCTYPE, POINTER, Structure, c_double, c_int, c_size_t, c_void_p

import ml_dtypes
import numpy as np

OK, INVALID_ARGUMENT, SHAPE_MISMATCH, UNSUPPORTED = range(4)
NOT_IN_TOWER, TOWER_MISMATCH, CANCELLED = range(6, 9)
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


def import_table(version):
    kind = [Table, Table2, Table3, Table4][version - 1]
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
