"""Trees of arrays: how they are read, allocated, copied, packed, partitioned and reduced.

This module is built from the files that it includes at its end. Each uses only those before it, and
names them at its top. arrays.pxd has the fields of the classes that other modules use.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBuffer_FillInfo, PyObject_CheckBuffer
from cpython.dict cimport PyDict_Next
from cpython.exc cimport PyErr_Clear
from cpython.list cimport PyList_GET_ITEM
from cpython.mem cimport PyMem_Free, PyMem_Malloc, PyMem_Realloc
from cpython.object cimport Py_SIZE, PyObject, PyObject_GenericSetAttr
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.pyport cimport PY_SSIZE_T_MAX
from cpython.ref cimport PyTypeObject, Py_INCREF
from cpython.tuple cimport PyTuple_GET_ITEM
from libc.math cimport fabs, floor, isfinite
from libc.stdint cimport (
    INT32_MAX, int32_t, int64_t, uint16_t, uint32_t, uint64_t, uint8_t, uintptr_t
)
from libc.stdlib cimport labs
from libc.string cimport memcmp, memcpy, memset

from towercore cimport (
    TC_BFLOAT16, TC_BOOL, TC_CLONGDOUBLE, TC_COMPLEX128, TC_COMPLEX64, TC_FLOAT16, TC_FLOAT32,
    TC_FLOAT64, TC_INT8, TC_LONGDOUBLE, TC_MAX, TC_MAX_DIMS, TC_MAX_INPUTS, TC_MEAN, TC_MIN,
    TC_NO_MEMORY, TC_OK, TC_PROD, TC_SUM, TC_UINT64, TC_UINT8, tc_array, tc_op, tc_status, tc_team
)
from towercore._kernels.library cimport (
    tc_array_at, tc_current_place, tc_current_team, tc_find_spots, tc_keep_overlapping, tc_layout,
    tc_may_overlap_itself, tc_reduce_trees, tc_same_site, tc_site, tc_span, tc_span_of, tc_start_of,
    tc_status_message, tc_steps, tc_transfer, tc_tree_reduction
)
from towercore._kernels.runtime cimport Placement

import copyreg
import datetime
import importlib
import os
import sys
import weakref
import zlib
from _blake2 import blake2b  # This is hashlib's, which would also load OpenSSL.
from bisect import bisect_right
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Mapping, Sequence, Set
from itertools import accumulate
from numbers import Integral, Number, Real
from types import NoneType, SimpleNamespace

import numpy as np

from towercore import _checks
from towercore._quoting import quoted, shortened
from towercore.errors import InvalidArgumentError
from towercore.foreign.aliasing import Use, find_conflict
from towercore.foreign.bare import bare_values, family_of
from towercore.foreign.meaning import Meaning, compare, meaning_of, unit_in
from towercore.foreign.python_numbers import SMALL_INTEGER, is_number, settled
from towercore.foreign.records import blank_record, field_names, new_record
from towercore.foreign.units import attached
from towercore.foreign.widening import widened, widest

cnp.import_array()

# Stored pickles name modules under this one, which Python looks for only in a package.
__path__ = []

include "arrays/dtypes.pxi"
include "arrays/memory.pxi"
include "arrays/dlpack.pxi"
include "arrays/others.pxi"
include "arrays/convert.pxi"
include "arrays/sparse.pxi"
include "arrays/keys.pxi"
include "arrays/trees.pxi"
include "arrays/columns.pxi"
include "arrays/search.pxi"
include "arrays/layout.pxi"
include "arrays/leaves.pxi"
include "arrays/overlap.pxi"
include "arrays/results.pxi"
include "arrays/copy.pxi"
include "arrays/pack_plan.pxi"
include "arrays/pack.pxi"
include "arrays/partition_plan.pxi"
include "arrays/partition.pxi"
include "arrays/reduce_plan.pxi"
include "arrays/reduce.pxi"
