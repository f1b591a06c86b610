cimport numpy as cnp

from towercore cimport tc_status


cdef enum:
    # Taking the GIL back can cost a whole switch interval, so a short call keeps it.
    GIL_BYTES = 512 << 10


cdef cnp.ndarray to_ndarray(value)
cpdef cnp.ndarray as_array(value, str name)
cdef int check_status(tc_status status) except -1
