# The link between ranks, as Python sees it. drivers/link.h explains its rounds and boxes.
# It uses parcels, which is included after it, to exchange the reports of a failure.

# How far the current call has come. The other ranks will come to a further agreement (AWAITED), its
# last agreement has been made (DONE), or all ranks know that it has failed (REPORTED).
cdef enum:
    AWAITED, DONE, REPORTED

cdef enum:
    MAX_DIGESTS = 1024

BUFFER_BYTES = <size_t>TC_BUFFER_BYTES
cdef double HURRIED_SECONDS = 0.5  # how long a rank that was interrupted waits to tell the others
cdef double LONG_WAIT_SECONDS = 10e-3  # after which a waiting tower wakes the strategy's caller
cdef tc_ballot NO_BALLOT = tc_ballot(TC_READY, 0, 0, 0, 0, 0, 0)
cdef dict digests = {}


cdef int64_t digest_of_call(str call) except? -1:
    """The digest of a call's name, from a cache."""
    digest = digests.get(call)
    if digest is None:
        if len(digests) >= MAX_DIGESTS:
            digests.clear()
        digest = digests[call] = digest_of(call)
    return digest


def area_bytes(size_t buffer_bytes):
    return tc_area_bytes(buffer_bytes)


def board_bytes(list hosts not None):
    cdef int[::1] table = np.array(hosts, np.intc)
    return tc_board_size(len(hosts), &table[0])


def clear_area(uintptr_t address, size_t buffer_bytes, size_t further_bytes=0):
    """Prepare this rank's area and the memory after it. False if the system has no pages left."""
    cdef char *area = <char *>address
    return (tc_clear_area(area, buffer_bytes)
            and tc_populate(area + tc_area_bytes(buffer_bytes), further_bytes))


# These make up the `tc_carrier`, through which C calls the transport. C cannot pass an exception
# on, so each leaves it in `link.failure`.

cdef c_bool begin_gather(void *owner, char *board, const size_t *counts) noexcept with gil:
    cdef Link link = <Link>owner
    try:
        sizes = [counts[host] for host in range(link.c.num_hosts)]
        link.request = link.transport.gather(
            PyMemoryView_FromMemory(board, sum(sizes), PyBUF_WRITE), sizes)
    except BaseException as error:
        link.failure = error
    return link.failure is None


cdef tuple listed_messages(const tc_messages *side, int count):
    cdef size_t end = 0
    for peer in range(count):
        if side.counts[peer]:
            end = max(end, side.offsets[peer] + side.counts[peer])
    return (PyMemoryView_FromMemory(side.buffer, end, PyBUF_WRITE),
            [side.counts[peer] for peer in range(count)],
            [side.offsets[peer] if side.counts[peer] else 0 for peer in range(count)])


cdef c_bool begin_swap(void *owner, c_bool among_leaders, const tc_messages *sent,
                       const tc_messages *received) noexcept with gil:
    cdef Link link = <Link>owner
    cdef int count = link.c.num_hosts if among_leaders else link.c.size
    try:
        link.request = link.transport.swap(among_leaders, listed_messages(sent, count),
                                           listed_messages(received, count))
    except BaseException as error:
        link.failure = error
    return link.failure is None


cdef int test_request(void *owner) noexcept with gil:
    cdef Link link = <Link>owner
    try:
        return 1 if link.request.Test() else 0
    except BaseException as error:
        link.failure = error
        return -1


cdef c_bool idle(void *owner, double waited_seconds) noexcept with gil:
    cdef Link link = <Link>owner
    try:
        link.keep_watch(waited_seconds)
    except BaseException as error:
        link.failure = error
    return link.failure is None


cdef tc_carrier carrier = tc_carrier(begin_gather, begin_swap, test_request, idle)


@cython.final
cdef class Link:
    """One rank's connection to the others of a group.

    `numbers` has each rank's number in the whole job, for error messages.

    Every exchange starts with an agreement on one small ballot. So whatever one rank does next,
    even failing or exiting, matches whatever the others do next, and none is left waiting.
    """

    cdef tc_link c
    cdef readonly object transport, request
    cdef readonly list numbers
    cdef object failure  # what the transport raised in the middle of a schedule
    cdef readonly object broken  # why the ranks are out of step for good, or None
    cdef object ending  # an exception that the rest of the run raises, with nothing sent, or None
    cdef readonly object lock
    cdef str name, digested_name  # of the current call, and of the last that had an agreement
    cdef int64_t name_digest
    cdef int progress
    cdef bint is_from_c, is_leaving
    cdef readonly bint has_ended  # whether some rank has left, and so there are no more rounds
    # The thread that holds the link's lock, and the tower's thread that is using it on its behalf.
    cdef readonly unsigned long owner, delegate
    cdef unsigned long checked_thread  # the last thread that the transport has accepted
    cdef public int max_threads  # 0 until the transport has been opened
    cdef public object attendant  # the run of towers that is using it, or None
    cdef readonly object timeout
    # Outlines of global batches: those that were last compared, those among the current call's
    # arguments, and those that `distribute` has cut since the last agreement.
    cdef readonly list compared
    cdef list outlines, recent_outlines

    def __init__(self, transport, int rank, list numbers not None):
        self.c.rank, self.c.size = rank, len(numbers)
        self.c.carrier, self.c.owner = &carrier, <void *>self
        self.transport, self.numbers, self.lock = transport, numbers, threading.RLock()
        self.name, self.progress, self.recent_outlines = "the first call", DONE, []
        self.attach(list(range(len(numbers))), None, BUFFER_BYTES, 0)

    def __dealloc__(self):
        tc_link_detach(&self.c)

    def attach(self, list hosts not None, list areas, size_t buffer_bytes, uintptr_t board):
        """Set each rank's host, and the shared memory of this one.

        `areas` has the address of the area of each rank on this host, or is None if this rank is
        alone there.
        """
        cdef int[::1] table = np.array(hosts, np.intc)
        cdef uintptr_t[::1] addresses = np.array(areas or [0], np.uintp)
        if not tc_link_attach(&self.c, &table[0], <char **>&addresses[0] if areas else NULL,
                              buffer_bytes, <char *>board):
            raise MemoryError()

    @property
    def rank(self):
        return self.c.rank

    @property
    def num_hosts(self):
        return self.c.num_hosts

    @property
    def num_agreements(self):
        return self.c.num_agreements

    @property
    def call(self):
        if self.is_from_c:
            return "a call of the C API"
        return failures.END if self.name == failures.RETURNED else self.name

    @property
    def ballots(self):
        """Every rank's ballot, from the last agreement."""
        cdef const tc_ballot *r = self.c.ballots
        return [failures.Ballot(r[i].state == TC_FAILED, r[i].call, r[i].digest, r[i].batches,
                                r[i].batches & TC_BATCH_TAG) for i in range(self.c.size)]

    def absent(self):
        """The numbers of this host's ranks that have not come to the round that is under way."""
        return [self.numbers[self.c.members[member]] for member in range(self.c.num_members)
                if self.c.round and not tc_has_posted(&self.c, self.c.members[member])]

    @property
    def is_crowded(self):
        return self.c.is_crowded

    @is_crowded.setter
    def is_crowded(self, bint is_crowded):
        self.c.is_crowded = is_crowded

    def note_batch(self, outline):
        """Have the next agreement compare a batch, unless a prefetching thread has cut it."""
        if (PyThread_get_thread_ident() == self.checked_thread
                and len(self.recent_outlines) < TC_BATCH_TAG - 1):
            self.recent_outlines.append(outline)

    def forget_thread(self):
        """Have the next call check its thread, whichever that is."""
        self.checked_thread = 0

    cpdef int stop(self, cause) except -1:
        """Refuse all further calls. `cause` is a reason, or the exception that cut one short."""
        if not isinstance(cause, str):
            cause = f"{self.call} was cut short by {type(cause).__name__}"
        self.broken, self.c.is_stopped = self.broken or cause, True
        return 0

    cdef void set_ending(self, error) noexcept:
        self.ending, self.c.is_stopped = error, error is not None or self.broken is not None

    cpdef int check_in_step(self) except -1:
        if self.ending is not None:
            raise self.ending
        if self.broken is not None:
            raise ContextError(f"the ranks are out of step for good, because {self.broken}")
        return 0

    cpdef int keep_watch(self, double waited) except -1:
        """Check the timeout and advance other messages. A waiting rank calls this now and then."""
        if self.timeout is not None and waited > self.timeout:
            raise failures.timed_out(self)
        self.transport.idle(waited)
        if self.attendant is not None and PyThread_get_thread_ident() == self.owner:
            self.attendant.attend()
        elif self.attendant is not None and waited > LONG_WAIT_SECONDS:
            self.attendant.wake()
        return 0

    cdef tc_ballot begin(self, int64_t digest, double amount) except *:
        """This rank's ballot for an agreement.

        It also has a digest of the global batches among the call's arguments, or else of those that
        were cut since the last agreement.
        """
        if self.name is not self.digested_name:
            self.name_digest, self.digested_name = digest_of_call(self.name), self.name
        cdef tc_ballot ballot = tc_ballot(TC_READY, 0, self.name_digest, digest, amount, 0, 0)
        if self.c.is_stopped:
            self.check_in_step()
        self.is_from_c, self.progress = False, AWAITED
        if self.outlines or self.recent_outlines:
            # Only ballots of equal tags are compared. Ranks that have cut different numbers of
            # batches must have cut some for their own use.
            tag = TC_BATCH_TAG if self.outlines else len(self.recent_outlines)
            self.compared = self.outlines or self.recent_outlines
            self.outlines, self.recent_outlines = None, []
            total = sum([outline.digest for outline in self.compared])
            ballot.batches = total % (1 << 55) << 8 | tag
        return ballot

    cdef int conclude(self, tc_status status) except -1:
        """True if a schedule has run, and False if the digests differed. Anything else raises."""
        if status == TC_OK or status != TC_CANCELLED and tc_calls_agree(&self.c):
            return status == TC_OK
        failure, self.failure = self.failure, None
        if failure is not None:
            self.stop(failure)
            try:
                raise failure
            finally:
                failure = None
        self.check_in_step()
        if self.note_exit() >= 0:
            self.transport.refuse_exit(self.note_exit())
        raise self.exchange_reports(None)

    cdef bint agree(self, int64_t digest, double amount) except -1:
        cdef tc_ballot ballot = self.begin(digest, amount)
        cdef tc_status status
        with nogil:
            status = tc_link_agree(&self.c, &ballot)
        return self.conclude(status)

    cdef int note_exit(self) except -2:
        """The number of a rank that has come to the last agreement only to leave, or -1."""
        for rank in range(self.c.size):
            if self.c.ballots[rank].state == TC_EXITED:
                self.has_ended = True
                self.stop(f"rank {self.numbers[rank]} exited")
                return self.numbers[rank]
        return -1

    cdef exchange_reports(self, error):
        """After ballots that disagree, the ranks tell each other why. Returns what to raise."""
        name = self.name
        try:
            ballots = self.ballots
            report = failures.report_of(self, ballots, error)
            self.name = "the report of a failure"
            reports = gather_values(self, report, False, 0)
            error = failures.cause_in(self, ballots, reports) if error is None else error
            # Some rank has left the run, and would mistake a further call for one outside it.
            if self.attendant is not None and self.owner and failures.are_apart(ballots):
                self.set_ending(error)
        except BaseException as cause:
            self.stop(cause)
            raise
        finally:
            self.name, self.progress = name, REPORTED
        return error

    cdef int report(self, error) except -1:
        """Have the other ranks raise `error` at their next agreement, if they will come to one."""
        cdef tc_ballot ballot
        cdef tc_status status
        if self.progress != AWAITED or self.c.is_stopped:
            self.progress = REPORTED if self.c.is_stopped else self.progress
            return 0
        timeout = self.timeout
        if isinstance(error, (KeyboardInterrupt, TowerTimeoutError)):
            self.timeout = HURRIED_SECONDS
        try:
            ballot = self.begin(0, 0)
            ballot.state = TC_FAILED
            with nogil:
                status = tc_link_agree(&self.c, &ballot)
            if status == TC_CANCELLED:
                self.conclude(status)
            if self.note_exit() < 0:
                self.exchange_reports(error)
        except BaseException as cause:
            if not isinstance(cause, TowerTimeoutError):
                self.stop(cause)
                raise
            self.broken = None  # The error is why this rank stops, and not the wait to report it.
            self.stop(error)
        finally:
            self.timeout, self.progress = timeout, REPORTED
        return 0

    def leave(self, str reason not None):
        """Tell the other ranks that this one has left, at their next agreement or as they leave.

        It never waits, so call it until it returns true.
        """
        cdef tc_ballot ballot = tc_ballot(TC_EXITED, 0, 0, 0, 0, 0, 0)
        if not self.is_leaving and not self.has_ended:
            self.check_in_step()
            self.is_leaving = True
            self.stop(reason)
            tc_link_post(&self.c, &ballot)
        cdef int outcome = 1 if self.has_ended else tc_link_poll(&self.c)
        if outcome < 0:
            self.conclude(TC_CANCELLED)
        self.has_ended = outcome
        return self.has_ended
