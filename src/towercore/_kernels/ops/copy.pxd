from towercore._kernels.arrays.layout cimport Layout
from towercore._kernels.arrays.leaves cimport Leaves


cpdef int transfer(Layout layout, Leaves targets, Leaves sources) except -1
cpdef int put_leaf(Leaves target, Py_ssize_t leaf, source, placement) except -1
