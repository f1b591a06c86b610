cimport cython

from towercore._kernels.arrays.layout cimport Layout, Plan


@cython.final
cdef class ReducePlan(Plan):
    # What the inputs have in common. A leaf is sparse if it is so in any of them.
    cdef readonly Layout common
    # A leaf is sparse only if no input is dense there. For stage one, half types are float32.
    cdef readonly Layout result, first_stage
    cdef readonly list sparse  # the positions of the leaves that are sparse in `common`
    cdef Py_ssize_t first_integer  # the position of a leaf of integers, or -1


cpdef ReducePlan reduce_plan(int op, list layouts, tuple counted, name, mismatch)
