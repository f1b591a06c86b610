# Connects towers with pipes, and handles a tower's waits on them. drivers/pipes.h explains both.
# It uses freight, roster and run.

RING_BYTES, BELL_BYTES = sizeof(tc_ring), sizeof(tc_bell)

cdef enum:
    MAX_EAGER_BYTES = 8 << 10  # MPI delivers this much with no further call from either side.


def clear_ring(uintptr_t address):
    """Initialize a ring in shared memory. False if the system has no pages for it."""
    if not tc_populate(<char *>address, sizeof(tc_ring)):
        return False
    tc_clear_ring(<tc_ring *>address)
    return True


def clear_bells(uintptr_t address, int count):
    if not tc_populate(<char *>address, count * sizeof(tc_bell)):
        return False
    tc_clear_bells(<tc_bell *>address, count)
    return True


@cython.final
cdef class Wiring:
    """The pipes of a strategy's towers in this process, which last from run to run."""

    cdef tc_station *stations
    cdef int count, size
    cdef uint32_t num_runs
    cdef bint has_pipes
    cdef object token  # identifies the strategy to a plan, without keeping the pipes alive
    cdef list memory  # the arrays that hold the rings and bells that no other process shares
    cdef dict rings  # the addresses of those rings, by (sender, receiver)
    cdef dict offers  # for the same keys, the offset of a ring in shared memory, or None
    cdef Freight freight  # None until some pipe leads to another rank
    cdef bint may_call  # whether MPI lets the towers' threads call it
    cdef object __weakref__

    def __cinit__(self, int count, int size):
        self.stations = <tc_station *>PyMem_Calloc(count, sizeof(tc_station))
        if self.stations == NULL:
            raise MemoryError()
        self.count, self.size, self.token = count, size, object()
        self.memory, self.rings, self.offers = [], {}, {}

    def __dealloc__(self):
        for local in range(self.count):
            tc_close_station(self.stations + local, self.size)
        PyMem_Free(self.stations)

    cdef uintptr_t allocate(self, size_t nbytes) except 0:
        cdef cnp.ndarray memory = np.empty(nbytes + sizeof(tc_bell), np.uint8)
        self.memory.append(memory)
        return (<uintptr_t>memory.data // sizeof(tc_bell) + 1) * sizeof(tc_bell)

    cdef tc_bell *bell_of(self, Run run, int tower) except NULL:
        """The bell of a tower in this process. It is in shared memory if the host's ranks have any.
        """
        cdef tc_station *station = self.stations + (tower - run.group.c.first)
        if station.bell == NULL and run.courier is not None:
            station.bell = <tc_bell *><uintptr_t>run.courier.bell_of(run.group, tower)
        if station.bell == NULL:
            station.bell = <tc_bell *>self.allocate(sizeof(tc_bell))
            tc_clear_bells(station.bell, 1)
        return station.bell

    cdef uintptr_t ring_between(self, sender, receiver) except 0:
        cdef uintptr_t address = self.rings.get((sender, receiver), 0)
        if not address:
            address = self.allocate(sizeof(tc_ring))
            tc_clear_ring(<tc_ring *>address)
            self.rings[sender, receiver] = address
        return address

    cdef int connect(self, Run run, Roster group, list pairs) except -1:
        """Give the first tower of each pair, which is in this process, a pipe to the second. All
        ranks of the group must call this together."""
        cdef Roster whole = run.group
        cdef uintptr_t out, back, bell
        cdef tc_station *station
        far = [pair for pair in pairs if not whole.is_here(pair[1])]
        if far:
            self.freight, self.may_call = run.courier.freight, run.courier.is_threaded
        for pair in far:
            if pair not in self.offers:
                self.offers[pair] = run.courier.offer_ring(whole.c.ranks[<int>pair[1]], self)
        offers = dict(group.all_values([(pair, self.offers[pair]) for pair in far]))
        self.has_pipes = True
        for own, other in pairs:
            self.bell_of(run, own)
            station = self.stations + (<int>own - whole.c.first)
            if station.pipes != NULL and station.pipes[<int>other] != NULL:
                continue
            if whole.is_here(other):
                out, back = self.ring_between(own, other), self.ring_between(other, own)
                bell = <uintptr_t>self.bell_of(run, other)
            else:
                out, back = run.courier.rings(whole.c.ranks[<int>other], offers[own, other],
                                              offers[other, own])
                bell = run.courier.bell_of(whole, other)
            if not tc_connect(station, self.size, other, <tc_ring *>out, <tc_ring *>back,
                              <tc_bell *>bell):
                raise MemoryError()
        return 0


cdef int carry_messages(Tower tower) except -1:
    """Send the messages that have no ring, and collect those that have come. Returns whether all of
    this tower's have left."""
    cdef Roster group = tower.run.group
    cdef Freight freight = tower.wiring.freight
    cdef tc_swap *swap = tower.port.swaps
    cdef tc_boxes *b
    cdef size_t nbytes
    cdef int own = tower.port.tower
    while swap != NULL:
        for b in swap.boxes[:swap.count]:
            if b.pipe != NULL and b.pipe.out == NULL and not b.sent:
                freight.ship(Envelope(tower.run.number, own, b.pipe.tower),
                             group.c.ranks[b.pipe.tower], b.outbox, b.out_bytes,
                             tower.wiring.may_call)
                b.sent = b.out_bytes
        swap = swap.next
    if tower.wiring.may_call:
        tower.run.unattended.discard(own)
        freight.serve()
    else:
        tower.run.hand_over(own)
    swap = tower.port.swaps
    while swap != NULL:
        for b in swap.boxes[:swap.count]:
            while b.pipe != NULL and b.pipe.out == NULL and b.pipe.num_received == b.number:
                nbytes = freight.collect(Envelope(tower.run.number, b.pipe.tower, own),
                                         b.inbox + b.received, b.in_bytes - b.received)
                if not nbytes:
                    break
                b.received += nbytes
                b.pipe.num_received += b.received == b.in_bytes
        swap = swap.next
    return freight.has_sent(own)


cdef int carry(void *owner) noexcept with gil:
    try:
        return carry_messages(<Tower>owner)
    except BaseException as error:
        (<Tower>owner).run.fail(error, (<Tower>owner).local)
        return -1


cdef c_bool pass_turn(void *owner) noexcept with gil:
    cdef Tower tower = <Tower>owner
    try:
        tower.run.turns.pass_on(tower.local)
        return tower.run.turns.wait(tower.local)
    except BaseException as error:
        tower.run.fail(error, tower.local)
        return False


# Cython takes the GIL at the end of any function that has a Python variable, even one for an
# exception. So the rare parts of the next functions, and of `use_plan` in c_api.pxi, are functions
# of their own.
cdef void hand_to_caller(Tower tower) noexcept with gil:
    try:
        tower.run.hand_over(tower.port.tower)
    except BaseException as error:
        tower.run.fail(error, tower.local)


cdef void delegate_large_messages(Tower tower) noexcept nogil:
    """Have the caller of `for_each_tower` keep large messages moving, while the tower runs the body
    of a `filling`."""
    cdef tc_swap *swap = tower.port.swaps if tower.port.is_pending else NULL
    cdef tc_boxes *b
    cdef size_t nbytes = 0
    while swap != NULL:
        for b in swap.boxes[:swap.count]:
            if b.pipe != NULL and b.pipe.out == NULL:
                nbytes = max(nbytes, b.out_bytes, b.in_bytes)
        swap = swap.next
    if nbytes > MAX_EAGER_BYTES:
        hand_to_caller(tower)


cdef int conclude_wait(Tower tower, tc_status status) except -1:
    """Raise the error for the status of a wait on pipes, if it has one."""
    if status == TC_TOWER_MISMATCH:
        tower.run.fail(failures.different_fills(tower.run, tower.local, tower.port.odd_tower))
    if status == TC_TOWER_MISMATCH or status == TC_CANCELLED:
        tower.run.desert()
    return check_status(status)


cdef void fail_after_wait(Tower tower, tc_status status) noexcept with gil:
    try:
        conclude_wait(tower, status)
    except BaseException as error:
        tower.run.fail(error, tower.local)


cdef tc_status conclude_for_c(Tower tower, tc_status status) noexcept nogil:
    """Like `conclude_wait`, for a caller that needs a status in place of an exception."""
    if status != TC_TOWER_MISMATCH and status != TC_CANCELLED:
        return status
    fail_after_wait(tower, status)
    return TC_CANCELLED


cdef inline int settle(Tower tower) except -1:
    """Finish the tower's pending messages. It does so before any meeting, since a partner that
    still waited for them would never arrive there."""
    cdef tc_status status
    if not tower.port.is_pending:
        return 0
    with nogil:
        tc_leave_queue()
        status = tc_settle(&tower.port)
    return conclude_wait(tower, status)
