"""Binds threads to devices, sizes their teams, synchronises them, and runs clean-ups safely.

This module is built from the files that it includes at its end. Each uses only those before it,
and the declarations in runtime.pxd.
"""

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject, PyObject_GenericGetAttr, PyObject_GenericSetAttr
from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport uint64_t
from libc.string cimport memcmp

from towercore._kernels.library cimport (
    tc_current_place, tc_current_team, tc_set_current_team, tc_team_size
)

from collections import deque
from functools import partial, wraps

import numpy as np

cnp.import_array()

include "runtime/threads.pxi"
include "runtime/sync.pxi"
include "runtime/guard.pxi"
include "runtime/census.pxi"
include "runtime/launcher.pxi"
