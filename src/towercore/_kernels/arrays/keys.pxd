from libc.stdint cimport uint64_t


cdef class KeyOrder:
    cdef tuple keys
    cdef Py_ssize_t[::1] rank, by_rank
    cdef bint is_literal
    cdef uint64_t code


cdef KeyOrder append_sorted(dict node, list nodes)
cdef bint append_values(dict node, KeyOrder order, list nodes) except -1
cdef bint same_keys(KeyOrder a, KeyOrder b) except -1
