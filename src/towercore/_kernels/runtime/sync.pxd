cimport cython


cdef extern from "system/event.h" nogil:
    ctypedef struct tc_event:
        pass


@cython.final
cdef class Event:
    cdef tc_event event

    cdef unsigned read(self) noexcept
    cpdef void post(self) noexcept
    cpdef bint wait(self, unsigned seen, double spin_seconds, double timeout=*) noexcept
