from towercore._kernels.arrays.trees cimport Structure


# A leaf's entry in a layout. Its shape follows it.
cdef struct Extent:
    size_t end  # the bytes of this leaf and of all before it
    int type_number, ndim


cdef class Survey:
    cdef readonly Structure structure
    cdef readonly list leaves
    cdef readonly bytes layout
    cdef readonly bint is_writable
    cdef char **data

    cdef bint read_leaves(self) except -1


cdef inline const Extent *next_extent(const Extent *extent) noexcept:
    return <const Extent *>(<const size_t *>(extent + 1) + extent.ndim)
