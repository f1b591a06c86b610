from towercore._kernels.arrays.layout cimport Layout
from towercore._kernels.arrays.leaves cimport Leaves


cpdef Leaves allocate(Layout layout, placement=*, list models=*)
cdef Leaves allocate_together(Layout layout, Py_ssize_t count, bint holds_aggregates=*)
cdef Leaves allocate_each(Layout layout, list placements)
cdef Leaves allocate_scratch(Layout layout)
cdef Leaves blank(Layout layout)
