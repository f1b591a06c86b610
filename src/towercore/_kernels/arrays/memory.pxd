cimport numpy as cnp

from towercore._kernels.library cimport tc_place


cdef extern from "system/allocator.h" nogil:
    ctypedef struct tc_allocation:
        char *data


cdef enum:
    LINE_BYTES = 64


cdef class Block:
    cdef tc_allocation memory
    cdef bint holds_aggregates


cdef class Allocator:
    cdef tc_place place
    cdef object placement
    cdef bint aligned

    cdef Block block(self, size_t nbytes)
    cdef cnp.ndarray new(self, cnp.dtype dtype, int ndim, const cnp.npy_intp *shape,
                         const cnp.npy_intp *strides)


cdef Allocator allocator_for(placement)
cdef cnp.ndarray view_of(base, char *data, cnp.dtype dtype, int ndim, const cnp.npy_intp *shape,
                         const cnp.npy_intp *strides, bint writable)
