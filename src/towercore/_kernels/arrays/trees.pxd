from libc.stdint cimport uint64_t

from towercore._kernels.arrays.keys cimport KeyOrder


cdef class Structure:
    cdef int kind
    cdef object detail
    cdef KeyOrder order
    cdef list children
    cdef list starts  # the position of each child's first leaf, once a path has needed them
    cdef Py_ssize_t size, num_nodes
    cdef readonly Py_ssize_t num_leaves
    # Whether it refers only to classes, strings and integers, so that a cache may keep it.
    cdef readonly bint is_literal
    cdef uint64_t code  # a hash, which is equal for structures that are the `same`

    cpdef list flatten(self, tree, label, error=*, bint lenient=*)
    cdef append_leaves(self, tree, list leaves, bint lenient)
    cpdef rebuild(self, list leaves)
    cpdef str path(self, Py_ssize_t index)
    cpdef str name(self, label, Py_ssize_t index)
    cdef bint same(self, Structure other) except -1
    cdef int append_matching(self, tree, list nodes, bint lenient) except -1
    cdef int collect(self, tree, list leaves, bint lenient, bint spreads) except -1
    cdef build(self, list leaves, Py_ssize_t start)
    cdef tuple locate(self, Py_ssize_t index)
    cdef key_at(self, Py_ssize_t position)


cdef inline uint64_t mix(uint64_t code, uint64_t word) noexcept nogil:
    code = (code ^ word) * 0x9E3779B97F4A7C15ULL
    return code ^ (code >> 32)


cdef Structure walk_tree(tree, list leaves, bint open_sparse, is_leaf=*)
cdef Structure list_structure(Py_ssize_t size)
cdef Structure leaf_structure()
