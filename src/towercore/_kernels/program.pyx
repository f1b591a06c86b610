"""Runs models. A model is a list of operations, which one loop in C runs over chunks of time.

This module is built from the files that it includes at its end. Each uses only those before it. The
layers check what users give them, so most checks here only keep the kernels within arrays.
"""

cimport cython
cimport numpy as cnp
from cpython.contextvars cimport (
    PyContext_CopyCurrent, PyContext_Enter, PyContext_Exit, PyContextVar_Set
)
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.method cimport PyMethod_Check
from cpython.object cimport PyObject, PyTypeObject
from cpython.pyport cimport PY_SSIZE_T_MAX
from cpython.tuple cimport PyTuple_GET_ITEM
from libc.math cimport INFINITY
from libc.stdint cimport int16_t, int32_t, int64_t, int8_t, uint16_t, uint32_t, uint8_t
from libc.string cimport memcpy, memset

from towercore cimport TC_MAX_DIMS, TC_NO_MEMORY, tc_status, tc_team
from towercore._kernels.arrays cimport (
    Allocator, Block, Layout, Leaves, OverlapSearch, Plan, Structure, allocator_for, as_array,
    check_status, overlap_search, read_array, read_values, view_of, view_of_tensor
)
from towercore._kernels.library cimport tc_current_place, tc_current_team, tc_team_size
from towercore._kernels.program_drivers cimport *  # no-cython-lint

from math import prod

import numpy as np

from towercore._quoting import quoted
from towercore.errors import ContextError, InvalidArgumentError

cnp.import_array()

include "program/cache.pxi"
include "program/products.pxi"
include "program/weights.pxi"
include "program/saved.pxi"
include "program/listing.pxi"
include "program/run.pxi"
include "program/calls.pxi"
include "program/slots.pxi"
include "program/stream_run.pxi"
include "program/tensor_layer.pxi"
include "program/training.pxi"
