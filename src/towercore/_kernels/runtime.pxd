# The classes of the runtime module that other extension modules use from C.

cimport cython

from towercore cimport tc_team
from towercore._kernels.library cimport tc_place

# threads.pxi

cdef class Placement:
    cdef tc_team team
    cdef tc_place place
    cdef const int[::1] cpus
    cdef readonly int cpu_error, memory_error


# sync.pxi

cdef extern from "system/event.h" nogil:
    ctypedef struct tc_event:
        pass


@cython.final
cdef class Event:
    cdef tc_event event

    cdef unsigned read(self) noexcept
    cpdef void post(self) noexcept
    cpdef bint wait(self, unsigned seen, double spin_seconds, double timeout=*,
                    tuple to_wake=*) noexcept


@cython.final
cdef class Jobs:
    cdef tc_event wakeups  # The serving thread waits on this.
    cdef tc_event queued  # This counts the jobs, and wakes no one.
    cdef object queue
    cdef unsigned long float_mode

    cdef int put(self, job) except -1
    cpdef void wake(self) noexcept
