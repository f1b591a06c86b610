cpdef bint is_column(node) except -1
