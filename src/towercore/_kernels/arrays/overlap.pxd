cimport cython
from libc.stdint cimport uint64_t

from towercore._kernels.arrays.layout cimport Plan
from towercore._kernels.arrays.leaves cimport Leaves
from towercore._kernels.library cimport tc_span


@cython.final
cdef class OverlapSearch:
    cdef Plan plan
    cdef uint64_t fingerprint[2]
    cdef list operands
    cdef Py_ssize_t num_leaves
    cdef bint by_leaf

    cdef int add(self, Leaves leaves, bint written, label, Py_ssize_t number,
                 Leaves twin=*) except -1
    cdef int run(self) except -1
    cdef size_t list_spans(self, tc_span *spans) except? 0
    cdef int settle(self, const tc_span *spans, size_t count) except -1


cdef OverlapSearch overlap_search(Plan plan, bint by_leaf=*)
