cimport numpy as cnp

from towercore._kernels.arrays.trees cimport Structure


cdef struct Entry:
    Py_ssize_t buffer  # -1 for a value that passes through
    Py_ssize_t offset, count  # in values
    Py_ssize_t shape_at
    int ndim  # -1 for None and IndexedSlices
    int dtype


cdef class PackInformation:
    cdef Entry *entries
    cdef cnp.npy_intp *shapes
    cdef Py_ssize_t num_values, shapes_used, shapes_capacity
    cdef Py_ssize_t max_bytes, max_groups
    cdef list dtypes, buffer_dtypes, buffer_sizes
    cdef dict dtype_numbers
    cdef Structure structure

    cdef int add(self, cnp.dtype dtype, int ndim, const cnp.npy_intp *shape) except -1
    cdef Py_ssize_t add_like_last(self, list values) noexcept
    cdef int assign_buffers(self) except -1
    cdef int assign_one_buffer(self) except -1
    cdef tuple shape_of(self, Py_ssize_t index)
    cdef tuple state(self)


cdef PackInformation new_plan(Py_ssize_t capacity, Structure structure, Py_ssize_t max_bytes,
                              Py_ssize_t max_groups)
