"""What threads synchronise with: events, the meeting of towers, and atomic sets of attributes."""

cimport cython
from cpython.object cimport PyObject_GenericGetAttr, PyObject_GenericSetAttr

from towercore cimport tc_task, tc_team
from towercore._kernels.library cimport tc_current_team, tc_set_current_team


cdef extern from *:
    const bint HAS_GIL "(!CYTHON_COMPILING_IN_CPYTHON_FREETHREADING)"

cdef extern from "system/event.h" nogil:
    ctypedef struct tc_event:
        pass
    unsigned tc_event_count(tc_event *event)
    void tc_event_post(tc_event *event)
    bint tc_event_wait(tc_event *event, unsigned seen, double spin_seconds, double timeout)
    bint tc_yield()
    void tc_join_queue(double spin_seconds)
    void tc_leave_queue()

cdef extern from "system/meeting.h" nogil:
    ctypedef struct tc_meeting:
        pass
    tc_meeting *tc_meeting_new(int size, double spin_seconds)
    void tc_meeting_free(tc_meeting *meeting)
    bint tc_meeting_arrive(tc_meeting *meeting, int member, unsigned *round)
    bint tc_meeting_wait(tc_meeting *meeting, int member, unsigned round)
    void tc_meeting_release(tc_meeting *meeting)
    void tc_meeting_abort(tc_meeting *meeting)
    void tc_meeting_run(void *meeting, tc_task task, void *job, int num_shares) noexcept


@cython.final
cdef class Event:
    """A counter to wait on. Read `count`, check your condition, and then `wait` with that count."""

    cdef tc_event event

    @property
    def count(self):
        return tc_event_count(&self.event)

    def post(self):
        tc_event_post(&self.event)

    def wait(self, unsigned seen, double spin_seconds, double timeout=-1):
        """False if the count is still `seen` after `timeout` seconds."""
        cdef bint changed = True
        if tc_event_count(&self.event) == seen:
            with nogil:
                tc_leave_queue()
                changed = tc_event_wait(&self.event, seen, spin_seconds, timeout)
                tc_join_queue(spin_seconds if HAS_GIL else 0)
        return changed


@cython.final
cdef class Meeting:
    """A barrier whose last arrival leads, with the others as its team. See meeting.h."""

    cdef tc_meeting *meeting
    cdef int size
    cdef double spin_seconds

    def __cinit__(self, int size, double spin_seconds):
        if size < 1:
            raise ValueError(f"a meeting needs a member, got {size}")
        self.size, self.spin_seconds = size, spin_seconds
        self.meeting = tc_meeting_new(size, spin_seconds)
        if self.meeting == NULL:
            raise MemoryError()

    def __dealloc__(self):
        tc_meeting_free(self.meeting)

    def arrive(self, int member):
        """None for the leader. The others get the round, for `wait`."""
        cdef unsigned round
        return None if tc_meeting_arrive(self.meeting, member % self.size, &round) else round

    def wait(self, int member, unsigned round):
        """False if the meeting was aborted."""
        cdef bint released
        with nogil:
            tc_leave_queue()
            released = tc_meeting_wait(self.meeting, member % self.size, round)
            tc_join_queue(self.spin_seconds if HAS_GIL else 0)
        return released

    def lead(self, function, int max_threads):
        """Call `function`, whose kernels run on the waiting members."""
        cdef tc_team before = tc_current_team()
        if self.size > 1:
            tc_set_current_team(
                tc_team(min(self.size, max_threads), 0, NULL, tc_meeting_run, self.meeting))
        try:
            return function()
        finally:
            tc_set_current_team(before)

    def release(self):
        tc_meeting_release(self.meeting)

    def abort(self):
        tc_meeting_abort(self.meeting)


def yield_core():
    """Let another thread have this core. False if that would give away a whole time slice."""
    cdef bint yielded
    with nogil:
        yielded = tc_yield()
    return yielded


# No Python code runs under this lock, so a signal handler never finds its own thread holding it.
# That is why a class's own __getattribute__ and __setattr__ are passed over.
cdef cython.pymutex attributes_lock


def set_attributes(list assignments not None):
    """Make every (object, name, value) assignment, or none, at one moment for `get_attributes`.

    Each attribute must be an ordinary one, not a property, and have a value or a class default.
    """
    cdef Py_ssize_t i
    # The old values outlive the lock, since freeing one can run a finalizer.
    cdef list replaced = [None] * len(assignments)
    with attributes_lock:
        # Storing the old value makes room for the new one, so that the second loop cannot fail.
        for i in range(len(assignments)):
            target, name, value = assignments[i]
            replaced[i] = PyObject_GenericGetAttr(target, name)
            PyObject_GenericSetAttr(target, name, replaced[i])
        for target, name, value in assignments:
            PyObject_GenericSetAttr(target, name, value)


def get_attributes(list attributes not None):
    """The value of each (object, name), with all or none of any call of `set_attributes`."""
    cdef Py_ssize_t i
    cdef list values = [None] * len(attributes)
    with attributes_lock:
        for i in range(len(attributes)):
            target, name = attributes[i]
            values[i] = PyObject_GenericGetAttr(target, name)
    return values
