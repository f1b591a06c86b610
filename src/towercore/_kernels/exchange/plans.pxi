# What the plans of halos and of ghosts share: their agreement, and the `Exchange` that fills them.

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
    """One tower's plan. Until the towers have agreed, it holds the leaves that it was made from.

    Keys that have no order of their own may sort differently on each tower. The plan is then for a
    list of the tree's leaves, in the first tower's order.
    """

    cdef Leaves leaves
    cdef Layout layout, given  # of those, and of the tree that the user gave
    cdef list order  # the position in that tree of each of the list's leaves, or None
    cdef object label
    cdef str given_label
    cdef Py_ssize_t position, num_arrays
    cdef tc_array *arrays
    cdef tc_verdict verdict
    cdef tc_plan *copying
    cdef const tc_plan *adding  # NULL for halos

    cdef int read(self, Roster group, int index, tree, str label) except -1:
        self.label, self.given_label, self.position = label, label, group.c.first + index
        self.hold(read(tree, label, self.position))
        self.given = self.layout
        for leaf, value in enumerate(self.leaves.values):
            if self.layout.kind_at(leaf) == SPARSE or not self.num_arrays:
                as_array(value, self.name(leaf))  # which says what is wrong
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
        """The names of those of each leaf that has any, such as an xarray."""
        meanings = self.leaves.meanings() if self.leaves.converted is not None else {}
        return {leaf: tuple([axis.names[0] for axis in meanings[leaf].axes])
                for leaf in sorted(meanings) if meanings[leaf].axes}

    cdef uint64_t digest_of_meanings(self) except? 1:
        if self.leaves.converted is None:
            return 0
        names = self.dimensions()
        return digest_of_units(self.leaves) + (<int64_t>digest_of(repr(names)) if names else 0)


cdef bint order_alike(Roster group, list plans) except -1:
    """Whether any tower's keys need it. If so, the plans' leaves are put in one order."""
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


cdef int raise_any(list plans) except -1:
    for i in range(len(plans)):
        if isinstance(plans[i], Exception):
            raise plans.pop(i)
    return 0


cdef tc_status agree_on_plans(Roster group, list plans, Run run) except? TC_CANCELLED:
    """`plans` has one for each tower here, or else an exception, which all towers then raise. If
    they agree, their towers are connected, unless there is no `run`."""
    cdef TowerPlan plan
    cdef OverlapSearch search
    raise_any(plans)
    if len(plans) > 1 or (<TowerPlan>plans[0]).num_arrays > 1:
        search = overlap_search(overlaps_of((<TowerPlan>plans[0]).leaves.layout), len(plans))
        for plan in plans:
            search.add(plan.leaves, True, plan.label, plan.position)
        search.run()
    cdef tc_record record = NO_RECORD if group.link is None else group.link.begin(0, 0)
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
        status = tc_agree_on_plans(&group.c, record, calls)
    else:
        with nogil:
            status = tc_agree_on_plans(&group.c, record, calls)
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
    return [(own, plan.partners[i].tower) for i in range(plan.num_partners)
            if plan.partners[i].tower != own]


cdef Plan overlaps_of(Layout layout):
    return layout.find("fill") or layout.keep("fill", Plan(), 0)


cdef enum:
    BEGIN = 1
    END = 2


cdef tc_status take_steps(Tower tower, const tc_plan *plan, const tc_array *arrays, uint64_t digest,
                          int steps) noexcept nogil:
    cdef tc_status status = TC_OK
    if steps & BEGIN:
        status = tc_begin_fill(&tower.port, plan, arrays, digest)
    if status == TC_OK and steps & END:
        status = tc_end_fill(&tower.port, plan, arrays)
        tower.num_tasks += 1
    elif status == TC_OK:
        hand_over(tower)
    return status


cdef int fill_leaves(Tower tower, const tc_plan *plan, const tc_array *arrays, uint64_t digest,
                     int steps) except -1:
    """Handing over the GIL takes longer than a small fill, so that is done only for a wait."""
    cdef tc_status status
    cdef size_t nbytes = 0
    for i in range(plan.num_partners):
        nbytes += plan.partners[i].sent_bytes + plan.partners[i].received_bytes
    if nbytes < GIL_BYTES and steps & BEGIN:
        conclude_wait(tower, tc_begin_fill(&tower.port, plan, arrays, digest))
        steps &= END
    if nbytes < GIL_BYTES and not (steps and tower.port.is_pending):
        return conclude_wait(tower, take_steps(tower, plan, arrays, digest, steps))
    with nogil:
        tc_leave_queue()
        status = take_steps(tower, plan, arrays, digest, steps)
        tc_join_queue_in_loop(tower.run.spin_seconds if HAS_GIL else 0)
    tc_note_gil_taken()
    return conclude_wait(tower, status)


@cython.final
cdef class Exchange:
    """One tower's plan of what it sends to its neighbours, and of what it receives from them.

    `ctx.plan_halos` and `ctx.plan_ghosts` make one. Only that tower can use it: in any
    `for_each_tower` of its strategy, or if a group made it, for as long as the group lasts.

    Its methods take any tree with the planned containers, shapes and dtypes, in any memory layout.
    They wait only for the towers that this one exchanges with, which must make the same calls in
    the same order. If they do not, `for_each_tower` raises `TowerMismatchError`.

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
    cdef object token  # of its strategy's wiring
    cdef uint64_t digest
    cdef uint64_t cleared[2]  # the fingerprint of the last arrays that did not overlap
    cdef int tower
    cdef bint is_of_group
    cdef uint32_t run  # the number of the one that made it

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
            search = overlap_search(overlaps_of(plan.layout), 1)
            search.add(leaves, True, self.plan.label, self.plan.position)
            search.run()
            self.cleared = leaves.fingerprint
        return leaves

    cdef int move(self, Leaves leaves, const tc_plan *plan, int steps) except -1:
        cdef Tower tower = (<Seat>own_seat).tower
        cdef Py_ssize_t count
        cdef double start = tower.begin_trace()
        cdef uint64_t digest = self.digest + (plan == self.plan.adding) + digest_of_units(leaves)
        fill_leaves(tower, plan, arrays_in(leaves, &count), digest, steps)
        return tower.end_trace("fill" if plan == self.plan.copying else "add_back", start)

    def fill(self, tree):
        """Copy the owners' values into this tower's halos or ghosts, in place."""
        self.move(self.read(tree, "fill"), self.plan.copying, BEGIN | END)

    def filling(self, tree):
        """A context manager that is a `fill`, and lets its body work while the values travel.

        The tower sends the values that it has when the body begins, and its halos or ghosts are
        written when the body ends. If the body raises, they are not written.
        """
        cdef Filling filling = Filling.__new__(Filling)
        filling.exchange, filling.tree = self, tree
        return filling

    def add_back(self, tree):
        """Add each ghost to its owner's row, in place, and leave the ghosts as they are.

        A row takes them in order of tower and then of ghost, with the bits of ``np.add.at``. Plans
        of halos refuse this.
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
        """The planned tree, for the array or the tuple of arrays that compiled code would give."""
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
    """For a plan on which the towers have agreed at the meeting that has just ended."""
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
