cimport numpy as cnp


cdef bint interchangeable(cnp.dtype a, cnp.dtype b) except -1
cdef bint same_values(cnp.dtype a, cnp.dtype b) except -1
cpdef cnp.dtype native(cnp.dtype dtype)
cdef int swap_bytes(cnp.dtype dtype) noexcept
cpdef int code_of(cnp.dtype dtype) except -2
