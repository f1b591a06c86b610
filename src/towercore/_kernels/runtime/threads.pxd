from towercore cimport tc_team
from towercore._kernels.library cimport tc_place


cdef class Placement:
    cdef tc_team team
    cdef tc_place place
    cdef const int[::1] cpus
    cdef readonly int cpu_error, memory_error
