cimport numpy as cnp

from towercore cimport tc_dtype, tc_reduction
from towercore._kernels.arrays.trees cimport Structure


cdef class Operands:
    cdef tc_reduction r
    cdef Structure structure
    # Lists of leaves: one for each input, for each `out` if there are any, and for each result.
    cdef list columns, targets, results
    cdef list placements, allocators
    cdef cnp.ndarray weights
    cdef bint whole_weights, partial
    cdef object label, mismatch
    cdef Py_ssize_t first
    # The last dtype that was checked, and what follows from it.
    cdef cnp.dtype dtype, result_dtype
    cdef tc_dtype code, result_code

    cdef int set_up(self, op, weights, Py_ssize_t num_inputs, label, Py_ssize_t first, mismatch,
                    bint partial) except -1
    cdef int read_weights(self, weights) except -1
    cdef str input_name(self, Py_ssize_t index)
    cdef str output_name(self, Py_ssize_t index)
    cdef int adopt_dtype(self, cnp.dtype dtype) except -1
    cdef int make_room(self) except -1


cpdef int check_op(op) except -1
cdef tc_dtype code_of(cnp.dtype dtype) except *
