# Which towers a group has and where they are, and the steps from which its calls are made.
# It uses collective, delivery, guard, link, parcels and ports.

cdef class Roster:
    """The towers of a group. `counts` has each rank's number of them.

    Error messages name a tower by `noun` and its position, as in "tower 2" or "member 0".

    Methods such as `agree`, `all_values` and `run` are steps, which all ranks take together inside
    a `guard`. In one process they send nothing. Marking a step as the `last` of its call saves the
    guard an agreement.
    """

    cdef tc_roster c
    cdef int[::1] rank_table, towers  # the rank and the tower's id at each position
    cdef public Wiring wiring  # only a strategy's group has one, from its first run until it closes
    cdef readonly Link link  # None in one process
    cdef readonly list placements
    cdef readonly object packer
    cdef readonly object size  # the number of all towers
    cdef readonly str noun
    cdef str label, out_label, block_label
    cdef public object timeout
    cdef public list traces  # the active traces
    cdef public object record  # the function that adds a collective to them
    cdef dict guesses, descriptions  # caches of other ranks' layouts; see delivery.pxi
    cdef Py_ssize_t known_bytes

    def __init__(self, Link link, list counts not None, list placements not None, packer,
                 str noun not None, tuple members):
        cdef int rank = 0 if link is None else link.c.rank
        if len(counts) != (1 if link is None else link.c.size) or counts[rank] != len(placements):
            raise AssertionError("the counts do not fit the link and the placements")
        self.link, self.placements, self.packer = link, placements, packer
        self.noun, self.label = noun, noun + " {n}{at}"
        self.out_label = "out{at}" if noun == "rank" else "the out of " + self.label
        self.block_label = "the block of " + self.label
        self.guesses, self.descriptions = {}, {}
        self.rank_table = np.arange(len(counts), dtype=np.intc).repeat(counts)
        self.c = tc_roster(sum(counts), sum(counts[:rank]), counts[rank], max(counts),
                           &self.rank_table[0], NULL)
        self.size, self.towers = self.c.size, np.array(members or range(self.c.size), np.intc)
        if link is not None:
            self.c.link = &link.c

    @property
    def first(self):
        """The position of this process's first tower."""
        return self.c.first

    def rank_of(self, Py_ssize_t position):
        return self.rank_table[position]

    @property
    def amounts(self):
        """What each rank brought to the last agreement."""
        return [self.link.c.ballots[rank].amount for rank in range(self.link.c.size)]

    cdef inline bint is_here(self, Py_ssize_t position) noexcept:
        return self.c.first <= position < self.c.first + self.c.count

    cdef inline void finish(self, bint last) noexcept:
        if last and self.link is not None:
            self.link.progress = DONE

    cdef Reduction reduction(self, op, weights, Py_ssize_t first, Py_ssize_t count,
                             bint is_partial):
        cdef Reduction reduction = Reduction.__new__(Reduction)
        reduction.noun, reduction.label, reduction.first = self.noun, self.label, first
        reduction.mismatch, reduction.is_partial = ValuesMismatch, is_partial
        reduction.set_up(op, weights, count)
        return reduction

    cpdef Guard guard(self, str call, timeout=None):
        """The guard for a call. An invalid `timeout` is raised on all ranks, like any error."""
        cdef Guard guard = new_guard(self.link, call, self.timeout)
        try:
            guard.timeout = self.timeout if timeout is None else _checks.timeout(timeout)
        except InvalidArgumentError:
            with guard:
                raise
        return guard

    def unbroken(self, *, bint after_last=False):
        return Unbroken(self.link, after_last)

    def name_call(self, str call not None):
        """Give the guarded call a fuller name, which all ranks must then give it."""
        if self.link is not None:
            self.link.name = call

    def compare_batches(self, list outlines not None):
        """Have the call's next agreement compare these global batches."""
        if self.link is not None:
            self.link.outlines = outlines

    def agree(self, int64_t digest=0, double amount=0, *, bint last=False):
        """Whether all ranks have this digest. If they do not, `last` is ignored."""
        cdef bint are_equal = self.link is None or self.link.agree(digest, amount)
        self.finish(last and are_equal)
        return are_equal

    def commit(self, list assignments not None, int64_t digest=0, *, bint last=False):
        """Make the assignments on every rank if all have this digest. Returns whether they did."""
        if not self.agree(digest, last=last):
            return False
        with Unbroken(self.link):
            set_attributes(assignments)
        return True

    cpdef list all_values(self, list values, bint last=False, bint is_tree=False):
        """The lists of all ranks, end to end. Only the values of other ranks are copies."""
        if self.link is None:
            return values
        return [each for own in gather_values(self.link, values, is_tree, 0, last) for each in own]

    cpdef list run(self, Collective collective, list trees, weights=None, list outs=None,
                   list placements=None, bint last=False):
        """Run a collective on the trees of this process's towers.

        It returns a result for each of those, or else one for each of `placements`.
        """
        return collective.perform(new_delivery(self, list(trees), weights, outs, placements), last)

    def move(self, routes, bint to_all=False, uint64_t balance=0, *, bint may_overlap=False,
             bint last=False):
        """Copy between arrays, within this rank and to and from others.

        `routes` gives (target, source, position). An array that is None belongs to the tower at
        that position, in another rank, which lists the routes between the two in the same order. If
        they `may_overlap`, sources that overlap the targets are copied first.

        The ranks must have agreed on the arrays' sizes, or else give balances that sum to 0 only if
        the sizes fit. It returns False, with nothing written, if the balances do not.
        """
        cdef Delivery delivery = new_delivery(self, [], None, None, None)
        delivery.add_arrays(routes, may_overlap)
        cdef bint has_run = delivery.run(to_all, balance)
        self.finish(last and has_run)
        return has_run

    def call(self, kind, tuple options not None, tree, weight, out, packer, timeout):
        """Make a whole guarded call of a collective, for a rank that stands for one tower."""
        cdef Collective collective = None
        cdef double start = perf_counter() if self.traces else 0
        cdef double before = self.link.c.waited_seconds
        cdef Guard guard = new_guard(self.link, None, self.timeout)
        cdef Delivery delivery
        failure = None
        try:
            guard.timeout = self.timeout if timeout is None else _checks.timeout(timeout)
            collective = collective_of(kind, " outside towers", options)
            guard.name = collective.name
        except BaseException as error:
            guard.name, failure = kind.title, error
        guard.begin()
        try:
            if failure is not None:
                raise failure
            delivery = empty_delivery(self)
            collective.read_early(delivery, 0, tree, weight, out)
            delivery.packer = packer
            result = collective.perform(delivery, True)[0]
        except BaseException as error:
            failure = None
            guard.end(error, False)
            raise
        guard.end(None, False)
        if start:
            self.record("mpi." + guard.name, start, self.link.c.waited_seconds - before, None)
        return result


def all_objects(Roster group not None, list values not None, option):
    """The work of `all_gather_object`.

    It is not marked as the last step, because unpickling may fail on one rank.
    """
    gathered = group.all_values(values)
    return [list(gathered) for _ in values]


def barrier(Roster group not None, list payloads not None, option):
    """The work of `barrier`. There is none, since the meeting and its guard do the waiting."""
    return payloads
