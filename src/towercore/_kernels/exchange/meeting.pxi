# The meeting of a group's towers in one process, for calls from Python and from C.
# It uses broadcast, collective, delivery, guard, link, ports, roster, run and shift.
#
# The last tower to arrive leads: it compares the calls, performs the collective with the others as
# its team, and releases them.

cdef extern from *:
    """
    static _Thread_local void *tc_own_seat;
    #define tc_store_count(place, value) __atomic_store_n(place, value, __ATOMIC_RELEASE)
    #define tc_load_count(place) __atomic_load_n(place, __ATOMIC_ACQUIRE)
    #define tc_publish(place, value) __atomic_store_n(place, value, __ATOMIC_SEQ_CST)
    #define tc_thread_state() ((void *)__Pyx_PyThreadState_Current)
    """
    const bint HAS_GIL "(!CYTHON_COMPILING_IN_CPYTHON_FREETHREADING)"
    void *own_seat "tc_own_seat"  # this thread's seat at the meeting of all towers, or NULL
    void store "tc_store_count"(Py_ssize_t *, Py_ssize_t) nogil
    Py_ssize_t load "tc_load_count"(Py_ssize_t *) nogil
    void publish "tc_publish"(unsigned long *, unsigned long) nogil
    void *thread_state "tc_thread_state"() nogil  # the calling thread's only if it has the GIL
    void *drop_gil "PyEval_SaveThread"() nogil
    void take_gil "PyEval_RestoreThread"(void *) nogil

cdef enum:
    WORDS_APART = 8  # Each tower counts its arrivals in a cache line of its own.


cdef inline bint is_in_tower() noexcept nogil:
    return own_seat != NULL and not (<Seat>own_seat).tower.is_waiting


class Released(BaseException):
    """Unwinds a tower whose run has failed. `except Exception` does not stop it."""


@cython.final
cdef class Meeting:
    """Where the towers of `group` that are in this process wait for each other."""

    cdef tc_meeting *barrier
    cdef tc_call *calls  # each tower's call, if it has come through the C API
    cdef Py_ssize_t *arrivals  # how often each tower has arrived
    cdef list names, identities, payloads, results  # one of each for every tower
    cdef Delivery delivery  # where the towers put their trees for the next collective
    cdef readonly Roster group
    cdef Py_ssize_t num_held  # how often the towers have met and been released
    cdef int count, max_threads
    cdef double spin_seconds, began
    cdef bint has_failed  # whether `results` holds an exception for each tower to raise
    cdef tc_status status

    def __cinit__(self, Roster group not None, double spin_seconds, int max_threads):
        self.group, self.count = group, group.c.count
        self.spin_seconds, self.max_threads = spin_seconds, max_threads
        self.names, self.identities = [None] * self.count, [None] * self.count
        self.payloads, self.results = [None] * self.count, [None] * self.count
        self.delivery = empty_delivery(group)
        self.barrier = tc_meeting_new(self.count, spin_seconds)
        self.calls = tc_new_calls(self.count, self.count * WORDS_APART * sizeof(Py_ssize_t))
        if self.barrier == NULL or self.calls == NULL:
            raise MemoryError()
        self.arrivals = <Py_ssize_t *>(self.calls + self.count)

    def __dealloc__(self):
        tc_meeting_free(self.barrier)
        free(self.calls)

    def num_arrivals(self, Py_ssize_t index):
        return load(self.arrivals + index % self.count * WORDS_APART)

    def call_of(self, Py_ssize_t index):
        """The name of the call at which a tower waits."""
        cdef const tc_call *call = self.calls + index % self.count
        if call.kind == TC_NO_CALL:
            return self.names[index]
        if call.kind == TC_EXCHANGE_HALO:
            return "exchange_halo(...) from C"
        if call.kind == TC_SHIFT:
            return f"shift(offset={call.option}, wrap={bool(call.wrap)}) from C"
        op = OPS[call.option] if 0 <= call.option <= TC_PROD else call.option
        return "barrier() from C" if call.kind == TC_BARRIER else f"all_reduce({op!r}) from C"

    cdef bint calls_agree(self) except -1:
        cdef Py_ssize_t i
        name, identity = self.names[0], self.identities[0]
        for i in range(self.count):
            if (self.calls[i].kind != self.calls[0].kind or self.names[i] != name
                    or self.identities[i] is not identity and self.identities[i] != identity):
                return False
        return True

    cdef bint calls_from_c_agree(self) noexcept nogil:
        cdef Py_ssize_t i
        cdef int64_t name = tc_name_of(self.calls)
        for i in range(self.count):
            if tc_name_of(self.calls + i) != name:
                return False
        return True

    cdef tc_team team(self) noexcept nogil:
        if self.count == 1:
            return tc_current_team()
        return tc_team(min(self.count, self.max_threads), 0, NULL, tc_meeting_run, self.barrier)

    cdef list do(self, work, option):
        """Run `work` on the towers' arguments, which the meeting then no longer keeps alive."""
        if not isinstance(work, Collective):
            payloads, self.payloads = self.payloads, [None] * self.count
            return work(self.group, payloads, option)
        delivery, self.delivery = self.delivery, empty_delivery(self.group)
        return (<Collective>work).perform(delivery, True)

    cpdef int perform(self, work, str name, option) except -1:
        cdef Guard guard = new_guard(self.group.link, name, None)
        cdef Link link = self.group.link
        cdef tc_team before = tc_current_team()
        cdef unsigned long thread = PyThread_get_thread_ident()
        cdef bint is_delegate = link is not None and link.owner != thread
        if is_delegate:
            publish(&link.delegate, thread)
        tc_set_current_team(self.team())
        try:
            # No work may begin once the run has failed. The caller of `for_each_tower` then uses
            # the link itself, unless it has already seen that there is a delegate.
            if not tc_meeting_begin_work(self.barrier):
                raise Released
            guard.begin()
            try:
                self.results, self.has_failed = self.do(work, option), False
            except BaseException as error:
                # Anything but an `Exception` fails the whole run, which then reports it.
                if link is not None and not isinstance(error, Exception):
                    link.progress = DONE
                guard.end(error, True)
                raise
            guard.end(None, True)
        except Exception as error:  # Every tower raises it, and so may catch it.
            self.delivery = empty_delivery(self.group)
            self.results, self.has_failed = [error] * self.count, True
        finally:
            tc_meeting_end_work(self.barrier)
            tc_set_current_team(before)
            if is_delegate:
                publish(&link.delegate, 0)
        return 0

    cdef bint run_calls(self) noexcept nogil:
        """Perform the calls from C. Returns False if the link has an error to raise."""
        cdef tc_team team = self.team()
        if self.group.link is not None:
            self.group.link.is_from_c = True
        self.status = tc_perform_calls(&team, &self.group.c, self.calls)
        return self.status == TC_OK or self.group.link is None or (
            self.status != TC_CANCELLED and tc_calls_agree(self.group.c.link))


def perform_calls(Roster group not None, list payloads, Meeting meeting not None):
    cdef bint has_ended
    with nogil:
        has_ended = meeting.run_calls()
    if not has_ended:
        group.link.conclude(meeting.status)
    group.finish(True)
    return [meeting.status] * meeting.count


@cython.final
cdef class Seat:
    """A tower's place at one meeting."""

    cdef readonly Tower tower
    cdef readonly Meeting meeting
    cdef readonly int index

    cpdef bint is_mine(self) noexcept:
        """Whether the calling thread is the tower, and is not in a collective already."""
        return (self.tower.run is not None and not self.tower.is_waiting
                and self.tower.thread == <unsigned long>PyThread_get_thread_ident())

    cdef bint arrive(self, unsigned *round) noexcept nogil:
        cdef Py_ssize_t *count = self.meeting.arrivals + self.index * WORDS_APART
        store(count, count[0] + 1)
        self.tower.last, self.tower.is_waiting = <void *>self, True
        return tc_meeting_arrive(self.meeting.barrier, self.index, round)

    cdef void release(self) noexcept nogil:
        self.meeting.num_held += 1
        tc_meeting_release(self.meeting.barrier)

    cpdef meet(self, str name, work, option, payload, identity=None, bint on_caller=False):
        """Wait for all towers, and return this one's item of ``work(group, payloads, option)``.

        `work` is called once, inside a guard; it may also be a `Collective`. With `on_caller` it
        runs on the thread that called `for_each_tower`. All towers must give the same `name` and
        `identity`.
        """
        cdef Meeting meeting = self.meeting
        cdef Tower tower = self.tower
        cdef unsigned round
        cdef bint is_released = True
        cdef double arrived = perf_counter() if meeting.group.traces else 0
        turns = tower.run.turns
        settle(tower)
        if tc_meeting_is_aborted(meeting.barrier):
            raise Released
        meeting.names[self.index], meeting.identities[self.index] = name, identity
        meeting.payloads[self.index] = payload
        try:
            if self.arrive(&round):
                self.lead(name, work, option, on_caller)
            else:
                if turns is not None:
                    turns.leave(tower.local)
                with nogil:
                    tc_leave_queue()
                    is_released = tc_meeting_wait(meeting.barrier, self.index, round)
                    tc_join_queue_in_loop(meeting.spin_seconds if HAS_GIL else 0)
                tc_note_gil_taken()
            if not is_released or turns is not None and not turns.wait(tower.local):
                raise Released
        finally:
            tower.is_waiting = False
        if arrived:
            meeting.group.record(name, arrived, max(0, meeting.began - arrived),
                                 tower.run.group.c.first + tower.local)
        result, meeting.results[self.index] = meeting.results[self.index], None
        if not meeting.has_failed:
            return result
        try:
            raise result
        finally:
            result = None

    cdef int lead(self, str name, work, option, bint on_caller) except -1:
        cdef Meeting meeting = self.meeting
        cdef Link link = meeting.group.link
        cdef Run run = self.tower.run
        turns = run.turns
        if not meeting.calls_agree():
            run.refuse(meeting)
        if meeting.group.traces:
            meeting.began = perf_counter()
        if turns is not None and link is not None:  # Other ranks may need this one's other towers.
            turns.leave(self.tower.local)
        if on_caller:
            run.on_caller(partial(meeting.perform, work, name, option))
        else:
            meeting.perform(work, name, option)
        if turns is not None:
            turns.admit(self.tower.local, meeting.group)
        tc_join_queue(0)  # This thread has the GIL, so the others queue behind it.
        self.release()
        return 0

    cdef int depart(self) except -1:
        """Arrive for the last time, because the tower's function has returned.

        If other towers are in a collective instead, the last to arrive fails the run.
        """
        cdef unsigned round
        settle(self.tower)
        self.meeting.names[self.index] = failures.RETURNED
        self.meeting.identities[self.index] = None
        if (self.arrive(&round) and not tc_meeting_is_aborted(self.meeting.barrier)
                and not self.meeting.calls_agree()):
            self.tower.run.refuse(self.meeting)
        return 0

    cdef tc_status meet_from_c(self, const tc_call *call) noexcept nogil:
        cdef unsigned round
        cdef bint is_released
        if tc_meeting_is_aborted(self.meeting.barrier) or (
                self.tower.port.is_pending
                and conclude_for_c(self.tower, tc_settle(&self.tower.port))):
            return TC_CANCELLED
        self.meeting.calls[self.index] = call[0]
        if self.tower.is_watched:
            is_released = self.meet_with_gil()
        else:
            tc_leave_queue()
            is_released = (self.lead_from_c() if self.arrive(&round) else
                           tc_meeting_wait(self.meeting.barrier, self.index, round))
            self.tower.is_waiting = False
        if not is_released:
            tc_meeting_outwait_work(self.meeting.barrier)
            return TC_CANCELLED
        self.meeting.calls[self.index].kind = TC_NO_CALL
        return self.meeting.status

    cdef bint meet_with_gil(self) noexcept with gil:
        try:
            self.meet(self.meeting.call_of(self.index), perform_calls, self.meeting, None)
        except BaseException as error:
            self.tower.run.fail(error, self.tower.local)
            return False
        return True

    cdef bint lead_from_c(self) noexcept nogil:
        cdef bint has_ended = False
        if not self.meeting.calls_from_c_agree():
            return self.fail_from_c(False)
        if self.meeting.group.link is not None:
            publish(&self.meeting.group.link.delegate, self.tower.thread)
        if tc_meeting_begin_work(self.meeting.barrier):
            has_ended = self.meeting.run_calls() or self.fail_from_c(True)
        tc_meeting_end_work(self.meeting.barrier)
        if self.meeting.group.link is not None:
            publish(&self.meeting.group.link.delegate, 0)
        if has_ended:
            self.release()
        return has_ended

    cdef bint fail_from_c(self, bint is_in_link) noexcept with gil:
        try:
            if is_in_link:
                self.meeting.group.link.conclude(self.meeting.status)
            self.tower.run.refuse(self.meeting)
        except BaseException as error:
            self.tower.run.fail(error, self.tower.local)
        return False


def bring(towers, kind, tuple options not None, tree, weight, out):
    """Make one tower's call of a collective of trees. `towers` is its context or a group."""
    cdef Seat seat = towers._seat
    if seat is None or not seat.is_mine():
        seat = towers._seat_for(kind.title)
    if kind is Broadcast or kind is Shift:  # These check positions against the group's size.
        options += (seat.meeting.group.size,)
    cdef Collective collective = collective_of(kind, towers._where, options)
    collective.read_early(seat.meeting.delivery, seat.index, tree, weight, out)
    return seat.meet(collective.name, collective, None, None)
