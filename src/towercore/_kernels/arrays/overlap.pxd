cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from towercore._kernels.arrays.layout cimport Plan
from towercore._kernels.arrays.leaves cimport Leaves
from towercore._kernels.library cimport tc_span


cdef struct Operand:
    PyObject *leaves
    PyObject *twin  # or None
    PyObject *label
    Py_ssize_t number
    Py_ssize_t first  # counts the leaves of the operands before it
    bint written


@cython.final
cdef class OverlapSearch:
    cdef Plan plan
    cdef uint64_t fingerprint[2]
    cdef Operand *operands
    cdef Py_ssize_t num_operands, room, num_leaves
    cdef bint by_leaf

    cdef int add(self, Leaves leaves, bint written, label, Py_ssize_t number,
                 Leaves twin=*) except -1
    cdef int run(self) except -1
    cdef bint finds_overlap(self, bint is_exact) except -1
    cdef list search(self, bint is_exact)
    cdef size_t list_spans(self, tc_span *spans) noexcept
    cdef list settle(self, const tc_span *spans, size_t count)


cdef OverlapSearch overlap_search(Plan plan, Py_ssize_t num_operands, bint by_leaf=*)
cpdef bint might_overlap(list targets, list sources) except -1
