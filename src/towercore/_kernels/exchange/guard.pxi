# The guard around each call that all ranks make, which tells the others if this rank fails.
# It uses link.

@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Guard:
    """Holds the link for one call, and keeps the ranks in step however the call ends.

    An exception is reported at the other ranks' next agreement, so that all raise it. An exception
    in the middle of an exchange cannot be, and stops the link for good. The guard ends the call
    with an agreement of its own, unless one of the call's steps was marked as the last. An
    exception after that step is raised on this rank alone.

    The thread that calls `for_each_tower` holds the link. A tower that leads a meeting uses it
    meanwhile as that thread's delegate, and so does not take the lock.
    """

    cdef Link link
    cdef str name, outer_name
    cdef object timeout, outer_timeout
    cdef unsigned long outer_owner
    cdef int outer_limit, outer_progress
    cdef bint is_held

    def __enter__(self):
        self.begin()

    def __exit__(self, kind, error, trace):
        self.end(error, False)

    cdef int begin(self) except -1:
        cdef Link link = self.link
        cdef unsigned long thread = PyThread_get_thread_ident()
        if link is None:
            return 0
        if thread != link.delegate:
            if thread != link.checked_thread:
                link.transport.check_thread()
                link.checked_thread = thread
            link.lock.acquire()
            self.is_held, self.outer_limit = True, tc_thread_limit()
            self.outer_owner, self.outer_timeout, link.owner = link.owner, link.timeout, thread
            if self.timeout is not None:
                link.timeout = self.timeout
        self.outer_name, self.outer_progress = link.name, link.progress
        if not link.max_threads:
            self.open()
        link.name, link.progress = self.name, AWAITED
        if self.is_held:
            tc_limit_threads(min(self.outer_limit or link.max_threads, link.max_threads))
        return 0

    cdef int open(self) except -1:
        """Open the transport. That uses MPI's blocking calls, so a failure cannot be reported."""
        self.link.name, self.link.max_threads = "the first call", 1
        try:
            self.link.transport.open()
        except BaseException as error:
            self.link.stop(error)
            self.end(error, False)
            raise
        return 0

    cdef int end(self, error, bint may_be_caught) except -1:
        """End the call, and report `error` to the other ranks if there is one.

        A reported error also ends any enclosing guarded call, unless it `may_be_caught` by the
        user's code.
        """
        cdef Link link = self.link
        if link is None:
            return 0
        try:
            if error is not None:
                link.report(error)
            elif link.progress == AWAITED:
                link.agree(0, 0)
        finally:
            link.name, link.outlines = self.outer_name, None
            if link.progress != REPORTED or may_be_caught:
                link.progress = self.outer_progress
            if self.is_held:
                tc_limit_threads(self.outer_limit)
                link.owner, link.timeout = self.outer_owner, self.outer_timeout
                link.lock.release()
        return 0


cdef Guard new_guard(Link link, str name, timeout):
    cdef Guard guard = Guard.__new__(Guard)
    guard.link, guard.name, guard.timeout = link, name, timeout
    return guard


@cython.final
cdef class Unbroken:
    """Encloses a change that all ranks must make whole. An exception in it stops the link."""

    cdef Link link
    cdef bint after_last  # whether only an exception after the call's last step stops the link

    def __cinit__(self, Link link, bint after_last=False):
        self.link, self.after_last = link, after_last

    def __enter__(self):
        pass

    def __exit__(self, kind, error, trace):
        if error is None or self.link is None:
            return
        if self.link.progress == DONE or not self.after_last:
            self.link.stop(error)
