cimport cython

from towercore._kernels.arrays.layout cimport Layout, Plan


@cython.final
cdef class Grid(Plan):
    cdef Layout whole, parts
    cdef Py_ssize_t num_parts
    cdef int[::1] axes
    cdef size_t[::1] num_splits
    cdef ptrdiff_t[:, ::1] corners  # where each part starts along each of `axes`
    cdef bint is_padded

    cdef int parse(self, num_splits, axis, int ndim) except -1
    cdef int cut(self, str uneven) except -1
    cdef int join(self, shape, label) except -1


cdef Grid cutting_plan(Layout whole, num_splits, axis, uneven)
cdef Grid joining_plan(Layout parts, num_splits, axis, shape, label)
cdef Grid copying_plan(Layout whole, count)
