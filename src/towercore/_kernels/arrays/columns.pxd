cpdef bint is_column(node) except -1
cpdef bint is_batch_leaf(container) except -1
