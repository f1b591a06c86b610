cimport cython

from towercore._kernels.arrays.layout cimport Layout, Plan
from towercore._kernels.arrays.leaves cimport Leaves


@cython.final
cdef class Cut(Plan):
    cdef Layout whole
    cdef list blocks  # their layouts
    cdef ptrdiff_t[::1] axes  # [leaf]; -1 if it has none, and then it is all in block 0
    cdef ptrdiff_t[:, ::1] starts  # [block, leaf]

    cdef Leaves block(self, Leaves whole, Py_ssize_t number)


cdef axes_for(Layout layout, axis)
cdef Cut balanced(Layout whole, axes, Py_ssize_t count)
cdef Cut joined(list blocks, Py_ssize_t model, axes)
