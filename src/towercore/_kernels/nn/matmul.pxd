cimport numpy as cnp


cdef extern from "drivers/matmul.h" nogil:
    ctypedef struct tc_sequence:
        char *data
        ptrdiff_t step, row


cdef class Panels:
    cdef cnp.ndarray values
    cdef size_t panel_cols
    cdef readonly Py_ssize_t depth, cols

    cdef const void *checked(self, Py_ssize_t itemsize, Py_ssize_t depth,
                             Py_ssize_t cols) except NULL


cdef tc_sequence sequence_of(cnp.ndarray array, Py_ssize_t steps, Py_ssize_t batch,
                             Py_ssize_t features, Py_ssize_t itemsize) except *
cdef void *flat_data(cnp.ndarray array, Py_ssize_t size, Py_ssize_t itemsize) except? NULL
