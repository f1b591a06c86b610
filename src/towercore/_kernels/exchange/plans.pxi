# What plans of halos and of ghosts share: the towers' agreement on them, and the `Exchange` that
# fills them.
# It uses delivery, link, meeting, ports, roster and run.

cdef tc_array *arrays_in(Leaves leaves, Py_ssize_t *count) except NULL:
    """The dense leaves, as the C API describes arrays. They last as long as `leaves`."""
    cdef Layout layout = leaves.layout
    cdef tc_array *arrays = <tc_array *>leaves.take_words(
        layout.count * (sizeof(tc_array) // sizeof(ptrdiff_t)) + layout.num_words + 1)
    cdef ptrdiff_t *strides = <ptrdiff_t *>(arrays + layout.count)
    count[0] = 0
    for leaf in range(layout.count):
        if layout.kind_at(leaf) == DENSE:
            arrays[count[0]] = tc_array_at(&layout.tables, leaf, leaves.sites[leaf], strides)
            strides, count[0] = strides + layout.ndim_at(leaf), count[0] + 1
    return arrays


cdef uint64_t digest_of_units(Leaves leaves) except? 1:
    units = leaves.units() if leaves.converted is not None else None
    if not units:
        return 0
    return <int64_t>digest_of(repr([(leaf, units[leaf].definition) for leaf in sorted(units)]))


cdef class TowerPlan:
    """What one tower exchanges with its partners. It holds leaves only until the towers agree.

    A dict's keys that have no order of their own may sort differently on each tower. The plan is
    then for a flat list of the tree's leaves, in the first tower's order.
    """

    cdef Leaves leaves
    cdef Layout layout, given  # the layouts of `leaves`, and of the tree that the user gave
    cdef list order  # for a flat list, the position of each of its leaves in the tree; or None
    cdef object label
    cdef str given_label
    cdef Py_ssize_t position, num_arrays
    cdef tc_array *arrays
    cdef tc_verdict verdict
    cdef tc_plan *copying  # for `fill`
    cdef const tc_plan *adding  # for `add_back`; NULL for halos

    cdef int read(self, Roster group, int index, tree, str label) except -1:
        self.label, self.given_label, self.position = label, label, group.c.first + index
        self.hold(read(tree, label, self.position))
        self.given = self.layout
        for leaf, value in enumerate(self.leaves.values):
            if self.layout.kind_at(leaf) == SPARSE or not self.num_arrays:
                as_array(value, self.name(leaf))  # It raises for a leaf that is no dense array.
        self.leaves.check_writable(label, self.position)
        return 0

    cdef int hold(self, Leaves leaves) except -1:
        self.leaves, self.layout = leaves, leaves.layout
        self.arrays = arrays_in(leaves, &self.num_arrays)
        return 0

    cdef Leaves in_order(self, Leaves given):
        if self.order is None:
            return given
        return read_list([given.values[leaf] for leaf in self.order], self.label)

    cdef int adopt_order(self, list order) except -1:
        names = [self.name(leaf) for leaf in order]
        self.order, self.label = order, names.__getitem__
        return self.hold(self.in_order(self.leaves))

    cpdef str name(self, Py_ssize_t leaf):
        return self.leaves.name(self.label, self.position, leaf)

    cdef str path(self, Py_ssize_t leaf):
        return self.given.structure.path(leaf) if self.order is None else f"leaf {leaf}"

    cdef dict dimensions(self):
        """The names of the dimensions of each leaf that has any, as an xarray does."""
        meanings = self.leaves.meanings() if self.leaves.converted is not None else {}
        return {leaf: tuple([axis.names[0] for axis in meanings[leaf].axes])
                for leaf in sorted(meanings) if meanings[leaf].axes}

    cdef uint64_t digest_of_meanings(self) except? 1:
        if self.leaves.converted is None:
            return 0
        names = self.dimensions()
        return digest_of_units(self.leaves) + (<int64_t>digest_of(repr(names)) if names else 0)


cdef bint match_key_order(Roster group, list plans) except -1:
    """Put all towers' leaves in one order, if their keys may sort differently. Returns whether it
    did."""
    cdef TowerPlan plan
    if all(group.all_values([plan.layout.structure.is_literal for plan in plans])):
        return False
    cdef Delivery delivery = new_delivery(group, [plan.leaves for plan in plans], None, None, None)
    delivery.swap_headers("plan", [None] * len(plans), False)
    towers, order = headers.align(delivery.headers, group.c.first, group.noun)
    for plan in plans:
        places = towers[plan.position].places
        plan.adopt_order(places if order is None else [places[leaf] for leaf in order])
    return True


cdef int raise_first_error(list plans) except -1:
    for i in range(len(plans)):
        if isinstance(plans[i], Exception):
            raise plans.pop(i)
    return 0


cdef tc_status agree_on_plans(Roster group, list plans, Run run) except? TC_CANCELLED:
    """Compare the plans of all towers, and return TC_OK if they fit each other.

    `plans` has an item for each tower in this process. If one is an exception, all towers raise it.
    Towers whose plans fit get pipes to their partners, unless `run` is None.
    """
    cdef TowerPlan plan
    cdef OverlapSearch search
    raise_first_error(plans)
    if len(plans) > 1 or (<TowerPlan>plans[0]).num_arrays > 1:
        search = overlap_search(overlap_cache_of((<TowerPlan>plans[0]).leaves.layout), len(plans))
        for plan in plans:
            search.add(plan.leaves, True, plan.label, plan.position)
        search.run()
    cdef tc_ballot ballot = NO_BALLOT if group.link is None else group.link.begin(0, 0)
    cdef tc_status status
    cdef tc_call *calls = tc_new_calls(len(plans), 0)
    if calls == NULL:
        raise MemoryError()
    for i in range(len(plans)):
        plan = plans[i]
        calls[i].verdict = plan.verdict
        if run is not None and not plan.verdict.status:
            tower = run.towers[group.towers[plan.position] - run.group.c.first]
            calls[i].verdict.status = tc_prepare_fill(&(<Tower>tower).port, plan.copying)
    if group.link is None:
        status = tc_agree_on_plans(&group.c, ballot, calls)
    else:
        with nogil:
            status = tc_agree_on_plans(&group.c, ballot, calls)
    free(calls)
    if status == TC_UNCONNECTED:
        run.wiring.connect(run, group, [pair for plan in plans for pair in pairs_in(
            plan.copying, group.towers[plan.position])])
        return TC_OK
    if status == TC_OK:
        group.finish(run is not None)
    elif group.link is not None:
        group.link.conclude(status)
    if status == TC_NO_MEMORY:
        raise MemoryError()
    return status


cdef list pairs_in(const tc_plan *plan, int own):
    """The pairs of towers that need a pipe for the plan of tower `own`."""
    return [(own, plan.partners[i].tower) for i in range(plan.num_partners)
            if plan.partners[i].tower != own]


cdef Plan overlap_cache_of(Layout layout):
    """Where a layout remembers the addresses that have been found free of overlap."""
    return layout.find("fill") or layout.keep("fill", Plan(), 0)


# The halves of a fill, as bits. `fill` runs both, and `filling` runs its body between them.
cdef enum:
    BEGIN = 1
    END = 2


cdef tc_status run_fill(Tower tower, const tc_plan *plan, const tc_array *arrays, uint64_t digest,
                        int halves) noexcept nogil:
    cdef tc_status status = TC_OK
    if halves & BEGIN:
        status = tc_begin_fill(&tower.port, plan, arrays, digest)
    if status == TC_OK and halves & END:
        status = tc_end_fill(&tower.port, plan, arrays)
        tower.num_tasks += 1
    elif status == TC_OK:
        delegate_large_messages(tower)
    return status


cdef int fill_leaves(Tower tower, const tc_plan *plan, const tc_array *arrays, uint64_t digest,
                     int halves) except -1:
    """Run a fill from Python. Releasing the GIL takes longer than a small fill, so a small one
    releases it only if it must wait."""
    cdef tc_status status
    cdef size_t nbytes = 0
    for i in range(plan.num_partners):
        nbytes += plan.partners[i].sent_bytes + plan.partners[i].received_bytes
    if nbytes < GIL_BYTES and halves & BEGIN:
        conclude_wait(tower, tc_begin_fill(&tower.port, plan, arrays, digest))
        halves &= END
    if nbytes < GIL_BYTES and not (halves and tower.port.is_pending):
        return conclude_wait(tower, run_fill(tower, plan, arrays, digest, halves))
    with nogil:
        tc_leave_queue()
        status = run_fill(tower, plan, arrays, digest, halves)
        tc_join_queue_in_loop(tower.run.spin_seconds if HAS_GIL else 0)
    tc_note_gil_taken()
    return conclude_wait(tower, status)


@cython.final
cdef class Exchange:
    """One tower's plan of what it sends to its neighbours, and of what it receives from them.

    `ctx.plan_halos` and `ctx.plan_ghosts` make one. Only that tower can use it: in any
    `for_each_tower` of its strategy, or if a group made it, for as long as the group lasts. It
    cannot be copied or pickled.

    Its methods take any tree with the planned containers, shapes and dtypes, in any memory layout,
    so one plan serves both arrays of a double buffer. They wait only for the towers that this one
    exchanges with, and send each of those one message, however many arrays the tree has. Those
    towers must make their fills and their collectives in the same order.

    A tower keeps memory for a copy of what it sends and receives in a fill. Until its strategy
    closes, it also keeps from 8 to 64 KiB for each tower that it exchanges with.

    Raises
    ------
    InvalidArgumentError
        From a method, if the tree is unlike the planned one. Only this tower raises it, and it has
        sent nothing.
    ContextError
        From a method, if another tower or strategy calls it, or if the plan is already filling.
    TowerMismatchError
        From `for_each_tower`, if neighbours use different plans or one of them never fills.

    Examples
    --------
    >>> def with_neighbours():
    ...     ctx = tc.current_tower_context()
    ...     block = np.full(4, ctx.tower_id)
    ...     halos = ctx.plan_halos(block, 1, boundary=-1)
    ...     halos.fill(block)
    ...     return block.tolist()
    >>> with tc.MirroredStrategy(3) as strategy:
    ...     strategy.for_each_tower(with_neighbours).values
    ([-1, 0, 0, 1], [0, 1, 1, 2], [1, 2, 2, -1])
    """

    cdef TowerPlan plan
    cdef object token  # that of its strategy's `Wiring`
    cdef uint64_t digest
    cdef uint64_t cleared[2]  # the fingerprint of the last arrays that did not overlap
    cdef int tower
    cdef bint is_of_group
    cdef uint32_t run  # the number of the run in which it was made

    def __init__(self):
        raise ContextError("an Exchange is made by a tower, with ctx.plan_halos or ctx.plan_ghosts")

    cdef bint is_mine(self) noexcept nogil:
        """Whether the calling thread is the tower that may use it."""
        return (is_in_tower() and <void *>(<Seat>own_seat).tower.wiring.token == <void *>self.token
                and (<Seat>own_seat).tower.port.tower == self.tower
                and ((<Seat>own_seat).tower.port.run == self.run or not self.is_of_group))

    cdef bint is_filling(self) noexcept nogil:
        return tc_swap_for(&(<Seat>own_seat).tower.port, self.plan.copying.key) != NULL

    cdef Leaves read(self, tree, str call):
        if not self.is_mine():
            maker = "group" if self.is_of_group else "strategy"
            raise ContextError(
                f"a plan's {call} must be called by tower {self.tower} itself, during "
                f"{'the' if self.is_of_group else 'a'} for_each_tower of the {maker} that made it")
        if self.is_filling():
            raise ContextError(f"a plan's {call} was called while that plan is filling")
        cdef TowerPlan plan = self.plan
        cdef Leaves leaves = plan.in_order(read(tree, plan.given_label, plan.position, plan.given))
        leaves.check_fit(plan.layout, plan.label, plan.position)
        leaves.check_writable(plan.label, plan.position)
        cdef OverlapSearch search
        if self.plan.num_arrays > 1 and memcmp(self.cleared, leaves.fingerprint, 16):
            search = overlap_search(overlap_cache_of(plan.layout), 1)
            search.add(leaves, True, self.plan.label, self.plan.position)
            search.run()
            self.cleared = leaves.fingerprint
        return leaves

    cdef int move(self, Leaves leaves, const tc_plan *plan, int halves) except -1:
        cdef Tower tower = (<Seat>own_seat).tower
        cdef Py_ssize_t count
        cdef double start = tower.begin_trace()
        cdef uint64_t digest = self.digest + (plan == self.plan.adding) + digest_of_units(leaves)
        fill_leaves(tower, plan, arrays_in(leaves, &count), digest, halves)
        return tower.end_trace("fill" if plan == self.plan.copying else "add_back", start)

    def fill(self, tree):
        """Copy the owners' values into this tower's halos or ghosts, in place."""
        self.move(self.read(tree, "fill"), self.plan.copying, BEGIN | END)

    def filling(self, tree):
        """A context manager that does a `fill`, and lets its body work while the values travel.

        The tower sends the values that it has when the body begins. Its halos or ghosts are written
        when the body ends, unless the body raises, so the body should not read them. A collective
        in the body first waits for the transfer.

        Between hosts, the thread that called `for_each_tower` moves large messages meanwhile, so
        the gain is greatest if the body releases the GIL.
        """
        cdef Filling filling = Filling.__new__(Filling)
        filling.exchange, filling.tree = self, tree
        return filling

    def add_back(self, tree):
        """Add each ghost to its owner's row, in place, and leave the ghosts as they are.

        A row takes its ghosts in order of tower and then of ghost. So the sums have the bits of
        ``np.add.at`` on the whole array, on threads and on any ranks. A plan of halos refuses this.
        """
        cdef Leaves leaves = self.read(tree, "add_back")
        if self.plan.adding == NULL:
            raise InvalidArgumentError("add_back needs a plan of ghosts, and this is one of halos")
        cdef Layout layout = self.plan.layout
        for leaf in range(layout.count):
            if layout.kind_at(leaf) == DENSE and layout.codes[leaf] < 0:
                name = leaves.name(self.plan.label, self.plan.position, leaf)
                raise InvalidArgumentError(
                    f"{name}: add_back cannot add values of dtype {layout.dtype_at(leaf)}")
        self.move(leaves, self.plan.adding, BEGIN | END)

    def _tree_of(self, arrays):
        """Rebuild the planned tree from the array, or tuple of arrays, that numba's code takes."""
        cdef Layout layout = self.plan.layout
        arrays = list(arrays) if isinstance(arrays, tuple) else [arrays]
        if len(arrays) != self.plan.num_arrays:
            raise InvalidArgumentError(f"expected {self.plan.num_arrays} arrays, got {len(arrays)}")
        values = [None] * layout.count
        for leaf, place in enumerate(self.plan.order or range(layout.count)):
            values[place] = arrays.pop(0) if layout.kind_at(leaf) == DENSE else None
        return self.plan.given.structure.rebuild(values)

    @property
    def _numba_type_(self):
        from towercore.protocol.numba_type import EXCHANGE
        return EXCHANGE

    def __reduce__(self):
        raise TypeError("an Exchange cannot be pickled or copied, since it is one tower's own")

    def __repr__(self):
        cdef const tc_plan *plan = self.plan.copying
        partners = tuple([plan.partners[i].tower for i in range(plan.num_partners)])
        kind = "halos" if self.plan.adding == NULL else "ghosts"
        return f"Exchange({kind} of tower {self.tower}, with towers {partners})"


@cython.final
cdef class Filling:
    """What `Exchange.filling` returns."""

    cdef Exchange exchange
    cdef object tree
    cdef Leaves leaves  # while the body runs
    cdef Tower tower

    def __enter__(self):
        cdef Leaves leaves = self.exchange.read(self.tree, "filling")
        self.exchange.move(leaves, self.exchange.plan.copying, BEGIN)
        self.leaves, self.tower = leaves, (<Seat>own_seat).tower

    def __exit__(self, kind, error, trace):
        leaves, tower, self.leaves, self.tower = self.leaves, self.tower, None, None
        if not (self.exchange.is_mine() and (<Seat>own_seat).tower is tower
                and self.exchange.is_filling()):
            if error is None:
                raise ContextError("filling must end in the tower and the call where it began")
        elif error is None:
            self.exchange.move(leaves, self.exchange.plan.copying, END)
        else:
            tc_drop_fill(&(<Tower>tower).port, self.exchange.plan.copying)


cpdef Exchange exchange_of(Seat seat, TowerPlan plan, bint is_of_group):
    """Wrap a plan on which the towers have just agreed. Its digest tells it from all other plans of
    the strategy, so that partners notice if they fill different ones."""
    cdef Exchange exchange = Exchange.__new__(Exchange)
    cdef Roster group = seat.meeting.group
    cdef const tc_port *port = &seat.tower.port
    exchange.plan, plan.leaves = plan, None
    exchange.token, exchange.tower, exchange.run = seat.tower.wiring.token, port.tower, port.run
    exchange.is_of_group = is_of_group
    exchange.digest = mix(mix(plan.verdict.digest, port.run), seat.meeting.num_held)
    for position in range(group.c.size):
        exchange.digest = mix(exchange.digest, group.towers[position])
    plan.copying.key = exchange.digest | 2
    return exchange
