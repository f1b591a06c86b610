cdef class KeyOrder:
    cdef tuple keys
    cdef Py_ssize_t *rank
    cdef Py_ssize_t *by_rank


cdef class Structure:
    cdef int kind
    cdef object detail
    cdef KeyOrder order
    cdef tuple keys
    cdef list children
    cdef Py_ssize_t size
    cdef readonly Py_ssize_t num_leaves

    cpdef list flatten(self, tree, label, error=*, bint lenient=*)
    cdef list match(self, tree, bint lenient)
    cpdef rebuild(self, list leaves)
    cpdef str path(self, Py_ssize_t index)
    cpdef bint matches(self, Structure other) except -1
    cdef int collect(self, tree, list leaves, bint lenient) except -1
    cdef build(self, list leaves, Py_ssize_t start)
    cdef key_at(self, Py_ssize_t position)


cdef Structure walk_tree(tree, list leaves, bint open_sparse)
