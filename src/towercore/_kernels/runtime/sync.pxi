# Synchronises threads, with events, queues of jobs, and atomic updates of several attributes.
# It uses `FloatEnvironment` from threads.pxi.


cdef extern from *:
    const bint HAS_GIL "(!CYTHON_COMPILING_IN_CPYTHON_FREETHREADING)"
    void *item_of "PyTuple_GET_ITEM"(PyObject *, Py_ssize_t) nogil

cdef extern from "drivers/denormals.h":
    unsigned long tc_float_mode()

cdef extern from "system/event.h" nogil:
    unsigned tc_event_count(tc_event *event)
    void tc_event_post(tc_event *event)
    bint tc_event_wait(tc_event *event, unsigned seen, double spin_seconds, double timeout)
    bint tc_yield()
    bint tc_join_queue(double spin_seconds)
    const double TC_TURN_SECONDS
    void tc_leave_queue()


@cython.final
cdef class Event:
    """A counter to wait on. Read `count`, check your condition, and then `wait` with that count."""

    cdef unsigned read(self) noexcept:
        return tc_event_count(&self.event)

    @property
    def count(self):
        return self.read()

    cpdef void post(self) noexcept:
        tc_event_post(&self.event)

    cpdef bint wait(self, unsigned seen, double spin_seconds, double timeout=-1,
                    tuple to_wake=()) noexcept:
        """Wait for a post. Returns false if the count is still `seen` after `timeout` seconds.

        `to_wake` holds `Jobs`. Their threads are woken after the GIL has been released, so that
        they find it free.
        """
        cdef bint changed = True
        cdef Py_ssize_t i, count = len(to_wake)
        if count or tc_event_count(&self.event) == seen:
            with nogil:
                tc_leave_queue()
                for i in range(count):
                    tc_event_post(&(<Jobs>item_of(<PyObject *>to_wake, i)).wakeups)
                changed = tc_event_wait(&self.event, seen, spin_seconds, timeout)
                tc_join_queue(spin_seconds if HAS_GIL else 0)
        return changed


@cython.final
cdef class Jobs:
    """A queue of jobs that one thread runs, each in its submitter's floating-point mode."""

    def __cinit__(self):
        # The serving thread is started next, and inherits this mode.
        self.queue, self.float_mode = deque(), tc_float_mode()

    cdef int put(self, job) except -1:
        """Queue a job without waking the thread."""
        if self.float_mode != tc_float_mode():
            self.queue.append(FloatEnvironment().adopt)
            self.float_mode = tc_float_mode()
        self.queue.append(job)
        tc_event_post(&self.queued)
        return 0

    cpdef void wake(self) noexcept:
        """Wake the thread. That takes a while, so it is worth doing shortly before a job."""
        tc_event_post(&self.wakeups)

    def submit(self, job):
        """Queue a job and wake the thread. A job of None ends the thread."""
        self.put(job)
        self.wake()

    def serve(self, double spin_seconds, double timeout):
        """Run jobs. Returns true at a None, and false after `timeout` idle seconds."""
        cdef unsigned seen, queued
        cdef bint is_woken = True
        while is_woken:
            seen, queued = tc_event_count(&self.wakeups), tc_event_count(&self.queued)
            while self.queue:
                job = self.queue.popleft()
                if job is None:
                    return True
                job()
                job = None  # Otherwise the job would keep its strategy alive.
            with nogil:
                tc_leave_queue()
                while is_woken and tc_event_count(&self.queued) == queued:
                    is_woken = tc_event_wait(&self.wakeups, seen, spin_seconds, timeout)
                    seen = tc_event_count(&self.wakeups)
                # Even with more threads than cores, a short spin is cheaper than sleeping for
                # the GIL.
                tc_join_queue(max(spin_seconds, TC_TURN_SECONDS) if HAS_GIL else 0)
        return False


def yield_core():
    """Let another thread have this core. Returns false if that would cost a whole time slice."""
    cdef bint yielded
    with nogil:
        yielded = tc_yield()
    return yielded


# No Python code runs under this lock, so a signal handler never finds its own thread holding it.
# That is why a class's own __getattribute__ and __setattr__ are bypassed.
cdef cython.pymutex attributes_lock


def set_attributes(list assignments not None):
    """Make all the (object, name, value) assignments or none. `get_attributes` sees them at once.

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
