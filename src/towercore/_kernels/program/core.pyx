"""The one program. A model is a list of operations, which one loop runs over chunks of time.

This module is built from the files that it includes at its end. Each uses only those before it.
The layers check what users give them, so most checks here only keep the kernels within arrays.
"""

cimport cython
cimport numpy as cnp
from cpython.contextvars cimport PyContextVar_Reset, PyContextVar_Set
from cpython.object cimport PyObject, PyTypeObject
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.method cimport PyMethod_Check
from cpython.pyport cimport PY_SSIZE_T_MAX
from cpython.tuple cimport PyTuple_GET_ITEM
from libc.math cimport INFINITY
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy, memset

from towercore cimport TC_MAX_DIMS, TC_NO_MEMORY, tc_status, tc_team
from towercore._kernels.arrays.convert cimport as_array, check_status
from towercore._kernels.arrays.dlpack cimport view_of_tensor
from towercore._kernels.arrays.layout cimport Layout, Plan
from towercore._kernels.arrays.leaves cimport Leaves, read_array, read_values
from towercore._kernels.arrays.memory cimport Allocator, Block, allocator_for, view_of
from towercore._kernels.arrays.overlap cimport OverlapSearch, overlap_search
from towercore._kernels.arrays.trees cimport Structure
from towercore._kernels.library cimport tc_current_place, tc_current_team, tc_team_size
from towercore._kernels.program.drivers cimport *  # no-cython-lint

from math import prod

import numpy as np

from towercore._quoting import quoted
from towercore.errors import ContextError, InvalidArgumentError

cnp.import_array()

include "cache.pxi"
include "products.pxi"
include "weights.pxi"
include "saved.pxi"
include "listing.pxi"
include "run.pxi"
include "calls.pxi"
include "slots.pxi"
include "stream_run.pxi"
include "tensor_layer.pxi"
include "training.pxi"
