cimport cython

from towercore._kernels.arrays.layout cimport Layout, Plan
from towercore._kernels.arrays.leaves cimport Leaves


@cython.final
cdef class PackInformation(Plan):
    cdef Layout layout
    cdef Layout packed  # a list of the buffers, and then of the values that pass through
    cdef Layout moved  # as `layout`, with None for the values that pass through
    cdef bint of_tree
    cdef Py_ssize_t max_bytes, max_groups, num_buffers
    # For each value, its position in `packed` or else -1, and where in that it starts.
    cdef ptrdiff_t[::1] buffer_of, offsets
    cdef ptrdiff_t[::1] passing  # the values that pass through
    cdef object order  # in which the values go to other ranks, once they have

    cdef int assign_buffers(self) except -1
    cdef int describe_packed(self, const ptrdiff_t[:, ::1] groups) except -1
    cdef Leaves slots_in(self, Leaves packed)
    cdef tuple state(self)


cdef PackInformation tree_plan(Layout layout)
cpdef PackInformation packer_plan(Layout layout, Py_ssize_t max_bytes, Py_ssize_t max_groups)
