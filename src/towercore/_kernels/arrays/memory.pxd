cimport numpy as cnp

from towercore._kernels.library cimport tc_pages, tc_place


cdef enum:
    LINE_BYTES = 64


cdef class Block:
    cdef tc_pages pages
    cdef char *data  # at the start of a cache line
    cdef void *from_heap
    cdef bint holds_aggregates


cdef class Allocator:
    cdef tc_place place
    cdef object placement
    cdef Block shared
    cdef size_t used
    cdef bint aligned

    cdef Block block(self, size_t nbytes)
    cdef cnp.ndarray new(self, cnp.dtype dtype, int ndim, const cnp.npy_intp *shape,
                         const cnp.npy_intp *strides)


cdef Allocator allocator_for(placement)
cdef cnp.ndarray view_of(base, char *data, cnp.dtype dtype, int ndim, const cnp.npy_intp *shape,
                         const cnp.npy_intp *strides, bint writable)
