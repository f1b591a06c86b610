from libc.stdint cimport int64_t

from towercore cimport tc_status
from towercore._kernels.collectives.drivers cimport tc_link, tc_record


cdef class Link:
    cdef tc_link c
    cdef object failure  # what a function of the subclass raised in the middle of a schedule
    cdef object why_broken, why_ended
    cdef readonly object lock, acquire, release
    cdef public list traces  # that are active, if a subclass can `_record` its calls
    cdef str last_call
    cdef bint is_from_c
    cdef readonly unsigned long owner, delegate  # the threads that have the turn, and that use it
    cdef unsigned long checked_thread
    cdef dict layouts  # of other ranks' towers, by the agreement that announced them
    cdef Py_ssize_t known_bytes  # of their descriptions
    cdef public object attendant  # the run of towers that is using it, or None
    cdef public object timeout
    cdef public list outlines, compared
    cdef list recent_outlines
    cdef public size_t reported
    cdef public int max_threads

    cdef tc_record begin(self, str call, int64_t digest, double amount) except *
    cdef void forget_layouts(self) noexcept
    cdef int conclude(self, tc_status status) except -1
    cdef bint calls_agree(self) noexcept nogil
    cpdef int cut_short(self, error) except -1
    cpdef bint is_shared(self, error) except -1
    cpdef bint agree(self, str call, int64_t digest=*, double amount=*) except -1
    cpdef int move(self, str call, list sends, list receives, bint to_all) except -1
    cpdef preparing(self, str call)
