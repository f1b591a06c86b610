# A run, which is one call of for_each_tower. It starts the towers, handles their failures, and has
# the caller, which is the thread that made the call, wait for them.
# It uses guard, link, meeting, ports and roster.

# How long the caller waits for towers that are busy in user code, before it leaves them behind.
GRACE_AFTER_FAILURE_SECONDS = 5.0
GRACE_AFTER_INTERRUPT_SECONDS = 0.3
cdef double MIN_PAUSE_SECONDS = 100e-6  # Each time the caller wakes, it takes the towers' GIL.
cdef double POLL_SECONDS = 0.05  # Python runs signal handlers only between native waits.

current = ContextVar("context", default=None)  # the current DistributionContext
running = ContextVar("run", default=None)  # the running tower's context, and its run
cdef object new_object = object.__new__


@cython.final
cdef class Status:
    """Whether a run has failed. A tower's context holds this, so as not to keep the run alive."""

    cdef public bint has_failed
    cdef readonly bint is_abandoned  # whether the caller has gone on without some tower
    cdef object lock

    def __cinit__(self):
        self.lock = threading.RLock()

    def unless_abandoned(self, action, *args):
        """Call `action`, which changes lasting state. A tower that was left behind ends instead."""
        with self.lock:
            if self.is_abandoned:
                raise Released
            return action(*args)


@cython.final
cdef class Tower:
    """One tower of one run. A worker thread calls this object to run the tower's function."""

    cdef readonly Run run  # None once it has ended
    cdef readonly Py_ssize_t local
    cdef readonly unsigned long thread  # 0 until it has begun
    cdef readonly bint is_waiting
    cdef bint is_watched  # whether a trace or `sequential` makes its calls from C take the GIL
    cdef readonly Seat seat  # at the meeting of all towers
    cdef tuple args
    cdef dict kwargs
    cdef dict seats  # its seat at each of its meetings; this keeps `last` alive
    cdef void *last  # the seat of its last arrival
    cdef void *thread_state
    cdef Py_ssize_t num_tasks, seen_progress
    cdef double progress_time
    cdef Wiring wiring
    cdef tc_port port

    def __dealloc__(self):
        tc_close_port(&self.port)

    cdef void open_port(self, Run run) noexcept:
        self.wiring, self.port.station = run.wiring, run.wiring.stations + self.local
        self.port.tower, self.port.may_spin = run.group.c.first + self.local, run.spin_seconds > 0
        self.port.has_failed, self.port.run = <int *>&run.status.has_failed, <uint32_t>run.number
        self.port.owner, self.port.carry = <void *>self, carry
        if run.turns is not None:
            self.port.pass_turn = pass_turn

    cdef double begin_trace(self) except -1:
        self.port.waited_seconds = 0
        return perf_counter() if self.run.group.traces else 0

    cdef int end_trace(self, str call, double start) except -1:
        if start:
            self.run.group.record(call, start, self.port.waited_seconds, self.port.tower)
        return 0

    @property
    def is_running(self):
        return self.run is not None

    def __call__(self):
        global own_seat
        cdef Run run
        cdef void *outer_seat = own_seat
        with cython.critical_section(self):
            run, self.thread = self.run, PyThread_get_thread_ident()
        if run is None:
            return
        try:
            if run.turns is None or run.turns.wait(self.local):
                self.thread_state, own_seat = thread_state(), <void *>self.seat
                run.results[self.local] = run.outer.copy().run(self.call_function, run)
                self.seat.depart()
        except Released:
            pass
        except BaseException as error:
            run.fail(error, self.local)
        finally:
            own_seat = outer_seat
            run.end(self)

    def call_function(self, Run run):
        """Set up the tower's copy of the caller's Python context, and call the user's function."""
        place_new_arrays()
        if run.prepare is not None:
            run.prepare()
        # A strategy that kept its contexts would be in a cycle, and its threads would outlive it.
        context = new_object(run.context_type)
        tower_id = run.group.c.first + self.local
        context.__dict__.update({"strategy": run.strategy, "tower_id": tower_id,
                                 "_status": run.status, "_seat": self.seat})
        PyContextVar_Set(current, context)
        PyContextVar_Set(running, (context, run))
        return run.function(*self.args) if self.kwargs is None else run.function(
            *self.args, **self.kwargs)

    cpdef Seat seat_at(self, Meeting meeting, int index):
        if not 0 <= index < meeting.count:
            raise IndexError(index)
        cdef Seat seat = Seat.__new__(Seat)
        seat.tower, seat.meeting, seat.index = self, meeting, index
        return self.seats.setdefault(meeting, seat)

    cdef int forget(self) except -1:
        """Once the tower has ended, drop its seats, which refer to it, and any trees left there."""
        cdef Seat seat
        if self.run is None:
            for seat in self.seats.values():
                seat.meeting.payloads[seat.index] = seat.meeting.identities[seat.index] = None
                seat.meeting.results[seat.index] = None
                delivery = seat.meeting.delivery
                delivery.sources[seat.index] = delivery.outs[seat.index] = None
            tc_leave_spare(&self.port)
            tc_close_port(&self.port)
            self.last, self.seats, self.seat, self.args, self.kwargs = NULL, {}, None, None, None
        return 0

    def note_progress(self):
        """Restart the tower's timeout, as getting through a collective would."""
        self.num_tasks += 1

    cdef double stalled_seconds(self, double now, bint restarts) except -1:
        """The time since it was last released from any of its meetings, or noted progress."""
        cdef Py_ssize_t progress = self.num_tasks
        for meeting in list(self.seats):
            progress += (<Meeting>meeting).num_held
        if restarts or progress != self.seen_progress:
            self.seen_progress, self.progress_time = progress, now
        return now - self.progress_time

    def position(self):
        """Its last seat, its number of arrivals there, and then that number for every seat."""
        cdef Seat seat = None if self.last == NULL else <Seat>self.last
        count = 0 if seat is None else seat.meeting.num_arrivals(seat.index)
        return seat, count, {each: (<Seat>each).meeting.num_arrivals((<Seat>each).index)
                             for each in list(self.seats.values())}

    @property
    def awaited(self):
        """The partner for which it waits in a fill, and the number of that fill; or None."""
        cdef uint64_t awaited = self.port.awaited
        return (awaited >> 32, <uint32_t>awaited) if awaited else None

    def fills(self):
        """How many fills it has begun with each partner."""
        if self.port.station.pipes == NULL:
            return {}
        return {other: tc_num_begun(&self.port, other) for other in range(self.wiring.size)
                if self.port.station.pipes[other] != NULL}


@cython.final
cdef class Run:
    """One call of `for_each_tower`.

    Inside its `with` block, the caller also calls `attend` whenever it waits for other ranks.

    `turns`, unless None, runs the towers one at a time. Under MPI, `courier` carries the messages
    that are not part of the whole group's collectives. `splits` has the groups that towers have
    made.
    """

    cdef readonly Roster group
    cdef readonly list towers, results, meetings
    cdef readonly list last_words  # what each tower was doing when another rank left, or None
    cdef readonly Status status
    cdef readonly object strategy, error, courier
    cdef readonly object outer  # the caller's Python context
    cdef readonly object lengths  # of the shards of each batch among the arguments
    cdef public object differs  # whether the ranks differ in each part of their results
    cdef public object splits
    cdef Wiring wiring
    cdef set unattended  # the towers whose messages to other hosts the caller moves
    cdef uint64_t number  # tells this run's messages from those of the strategy's other runs
    cdef object watch
    cdef double next_look  # the time at which to look for a deadlock again
    cdef object function, context_type, prepare, turns, request, outer_attendant
    cdef tuple to_wake  # the `Jobs` that have been given towers
    cdef Event event
    cdef double spin_seconds
    cdef int max_threads
    cdef Py_ssize_t num_running
    cdef unsigned long caller

    def __init__(self, strategy, Roster group not None, lengths, Event event not None,
                 double spin_seconds, int max_threads, turns, courier):
        cdef Tower tower
        self.group, self.event, self.turns, self.courier = group, event, turns, courier
        self.strategy, self.lengths = strategy, lengths
        self.spin_seconds, self.max_threads = spin_seconds, max_threads
        self.status, self.caller = Status.__new__(Status), PyThread_get_thread_ident()
        self.results, self.towers, self.meetings = [None] * group.c.count, [], []
        if group.wiring is None:
            group.wiring = Wiring.__new__(Wiring, group.c.count, group.c.size)
        self.wiring = group.wiring
        self.wiring.num_runs += 1
        self.number = self.wiring.num_runs if courier is None else group.link.c.num_agreements
        self.unattended, self.next_look = set(), tc_now() + POLL_SECONDS
        meeting = self.new_meeting(group)
        for local in range(group.c.count):
            tower = Tower.__new__(Tower)
            tower.local, tower.seats = local, {}
            tower.is_watched = turns is not None or bool(group.traces)
            tower.seat = tower.seat_at(meeting, local)
            tower.open_port(self)
            self.towers.append(tower)

    def __enter__(self):
        if self.group.link is not None:
            self.outer_attendant, self.group.link.attendant = self.group.link.attendant, self
        return self

    def __exit__(self, kind, error, trace):
        """Report any failure, for which other ranks wait, and only then leave any groups."""
        cdef Link link = self.group.link
        try:
            if link is not None and error is not None:
                link.report(error)
            if self.splits is not None and link is not None:
                with Unbroken(link):
                    self.courier.close()
        finally:  # The traceback refers to this run, and a cycle would keep its arrays alive.
            if link is not None:
                link.attendant = self.outer_attendant
                link.set_ending(None if link.attendant is None else link.ending)
            self.error = None if self.error is None else Released()
            self.splits = None
            for tower in self.towers:
                (<Tower>tower).forget()

    cpdef Meeting new_meeting(self, Roster group):
        cdef Meeting meeting = Meeting.__new__(Meeting, group, self.spin_seconds, self.max_threads)
        self.meetings.append(meeting)
        if self.error is not None:
            tc_meeting_abort(meeting.barrier)
        return meeting

    def execute(self, function, list columns not None, dict named not None, context_type, prepare,
                tuple workers, timeout):
        """Call `function` on every tower, with its own item of each column, and raise any failure.

        `workers` has the `Jobs` of each tower's thread, which first calls `prepare`. Without them,
        the one tower runs on this thread.
        """
        cdef Tower tower
        self.function, self.context_type, self.prepare = function, context_type, prepare
        self.outer, self.to_wake = copy_context(), workers or ()
        for tower in self.towers:
            tower.args = tuple([column[tower.local] for column in columns]) if columns else ()
            if named:
                tower.kwargs = {key: column[tower.local] for key, column in named.items()}
        for tower in self.towers:
            tower.run = self
        self.num_running = len(self.towers)
        try:
            for tower in self.towers:
                tower() if workers is None else (<Jobs?>workers[tower.local]).put(tower)
            self.wait(-1 if timeout is None else timeout)
        except BaseException as error:
            self.call_off(error)
        if self.error is not None:
            self.raise_failure()

    cdef int end(self, Tower tower) except -1:
        with cython.critical_section(self):
            self.num_running -= tower.run is not None
            tower.run = None
        try:
            if self.turns is not None:
                self.turns.leave(tower.local)
        except BaseException as error:
            self.fail(error, tower.local)
        if not self.num_running:
            self.event.post()
        return 0

    def commit(self, list assignments, digest):
        """Make all of the assignments, or none if the caller has been told of a failure."""
        with self.status.lock:
            if self.error is not None:
                raise Released
            return self.group.commit(assignments, digest, last=True)

    cpdef int fail(self, error, local=None) except -1:
        """Release every tower. Only the first failure counts."""
        with self.status.lock:
            is_first = self.error is None
            if is_first:
                self.status.has_failed, self.error = True, error
            try:
                if is_first and local is not None:
                    add_note(error, f"Raised in {failures.name_of(self, local)}.")
            finally:
                for meeting in self.meetings:
                    tc_meeting_abort((<Meeting>meeting).barrier)
                self.event.post()
                if self.turns is not None:
                    self.turns.stop()
        return 0

    cdef int refuse(self, Meeting meeting) except -1:
        """Fail because the towers at this meeting have made different calls."""
        calls = [meeting.call_of(index) for index in range(meeting.count)]
        self.fail(failures.different_calls(self, calls))
        raise Released

    def desert(self):
        """Fail because another rank has left a group or a fill. Its reason arrives at the end."""
        with self.status.lock:
            if self.error is None:
                self.last_words = failures.describe(self)
                self.fail(TowerMismatchError("a rank left while towers waited for it"))
        raise Released

    cdef int on_caller(self, function) except -1:
        """Have the caller's thread call `function`, and wait until it has."""
        if self.caller == PyThread_get_thread_ident():
            function()
            return 0
        self.request = function
        self.event.post()
        while True:
            seen = self.event.read()
            if self.error is not None:
                raise Released
            if self.request is None:
                return 0
            self.event.wait(seen, self.spin_seconds)

    def wake(self):
        """Have the caller `attend`."""
        self.event.post()

    cdef int hand_over(self, tower) except -1:
        self.unattended.add(tower)
        self.event.post()
        return 0

    cpdef double attend(self) except -1:
        """Serve the courier, and look for deadlocks. Returns the seconds until it is due again."""
        cdef double pause = POLL_SECONDS
        cdef bint is_over = self.error is not None or not self.num_running
        if self.courier is not None and self.group.link.broken is not None:
            return pause
        if self.courier is not None:
            pause = self.courier.serve(self, is_over)
        if self.unattended:
            quiet = tc_now() - self.wiring.freight.last_news
            pause = min(pause, max(quiet / 32, MIN_PAUSE_SECONDS), 20 * MIN_PAUSE_SECONDS)
        may_deadlock = self.splits is not None or self.wiring.has_pipes
        if may_deadlock and self.error is None and tc_now() >= self.next_look:
            self.next_look, self.watch = tc_now() + POLL_SECONDS, self.watch or deadlock.Watch()
            if self.watch.finds_deadlock(self):
                self.fail(failures.deadlocked(self))
        return pause

    cdef int pause(self, unsigned seen, double spin_seconds) except -1:
        cdef double pause = self.attend()
        cdef bint is_brief = pause < self.spin_seconds / 2
        to_wake, self.to_wake = self.to_wake, ()
        self.event.wait(seen, pause if is_brief else min(pause, spin_seconds), pause, to_wake)
        return PyErr_CheckSignals()

    cdef int wait(self, double timeout) except -1:
        """Serve the towers until they end or fail.

        Each tower has its own timer, so that a busy group cannot hide a stuck one.
        """
        cdef Link link = self.group.link
        cdef double spin_seconds = self.spin_seconds
        cdef bint restarts = True
        cdef Tower tower
        while True:
            seen = self.event.read()
            if not self.num_running or self.error is not None:
                return 0
            if self.request is not None:
                self.request()
                self.request, spin_seconds, restarts = None, self.spin_seconds, True
                self.event.post()
                continue
            restarts |= link is not None and link.delegate != 0  # The link has its own timeout.
            for tower in self.towers if timeout >= 0 else ():
                if tower.stalled_seconds(tc_now(), restarts) > timeout and tower.run is not None:
                    cause = f"the timeout of {timeout:g} s expired"
                    raise TowerTimeoutError(failures.listing(self, cause))
            self.pause(seen, spin_seconds)
            spin_seconds, restarts = 0, False

    cdef int call_off(self, error) except -1:
        """Fail because of an exception in the caller. A tower that has not begun never will."""
        cdef Tower tower
        try:
            self.fail(error)
        finally:
            for tower in self.towers:
                with cython.critical_section(tower):
                    if not tower.thread:
                        self.end(tower)
        return 0

    def abandon(self):
        """Leave behind the towers that are still running, and return their positions."""
        if not self.num_running:
            return []
        self.fail(TowerTimeoutError("the call was abandoned"))
        with self.status.lock:
            self.status.is_abandoned = True
        return [tower.local for tower in self.towers if tower.is_running]

    cdef list busy_towers(self):
        """Those that still run, except any that waits for other ranks to leave its group."""
        links = [(<Meeting>meeting).group.link for meeting in self.meetings[1:]]
        waiting = {(<Link>link).delegate for link in links if link is not None}
        return [tower.local for tower in self.towers
                if tower.is_running and not (tower.thread and tower.thread in waiting)]

    cdef int raise_failure(self) except -1:
        """Give the other towers a while to end, and then raise the run's failure."""
        cdef Link link = self.group.link
        cdef bint is_hurried = isinstance(self.error, (KeyboardInterrupt, TowerTimeoutError))
        cdef double deadline = tc_now() + (
            GRACE_AFTER_INTERRUPT_SECONDS if is_hurried else GRACE_AFTER_FAILURE_SECONDS)
        try:
            while tc_now() < deadline:
                seen = self.event.read()
                if not self.busy_towers():
                    break
                self.pause(seen, self.spin_seconds)
            for local in self.busy_towers():
                name = failures.name_of(self, local)
                add_note(self.error, f"Left behind, still running: {name}.")
        finally:
            if link is not None:
                # The other ranks must hear of this even if a collective raised it on all of them,
                # since their towers may have caught it.
                link.progress = AWAITED
                if link.delegate:
                    link.stop(self.error)
        if link is not None and self.last_words is not None:
            link.name = "a collective of a group"
            link.agree(0, 0)
        if link is not None and not link.c.is_stopped:
            self.courier.send_notices()
        raise self.error
