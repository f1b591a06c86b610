# The plan that fills ghost rows from their owners, and adds them back.
# It uses collective, meeting, plans, roster, route and run.

@cython.final
cdef class GhostPlan(TowerPlan):
    cdef tc_ghost_plan forward, backward
    cdef tc_partner *partners  # those of `forward`, and then those of `backward`
    cdef ptrdiff_t[::1] owned, ghosts  # the rows that are sent and received, partner by partner
    cdef ptrdiff_t[::1] dtypes  # a tc_dtype for each array
    cdef object wanted
    cdef Py_ssize_t num_own

    def __dealloc__(self):
        PyMem_Free(self.partners)

    cdef int parse(self, Roster group, wanted) except -1:
        cdef Layout layout = self.layout
        self.wanted = row_rules.numbers_in(wanted, f"{group.noun} {self.position}", "wanted")
        lengths = {leaf: layout.shape(leaf)[:1] for leaf in range(layout.count)
                   if layout.kind_at(leaf) == DENSE}
        self.num_own = row_rules.own_rows(lengths, len(self.wanted), (<object>self).name)
        return 0

    cdef int make(self, Roster group, owners, asked_rows, askers) except -1:
        """Build the plans for both directions.

        `owners` has the position of each ghost's owner. The tower at position `askers[i]` wants
        this one's row `asked_rows[i]`, and `askers` is sorted.
        """
        cdef Layout layout = self.layout
        cdef size_t num_sent, num_received, row_bytes = 0
        order = np.argsort(owners, kind="stable")
        partners, num_asked, num_wanted = row_rules.partners_among(askers, owners[order])
        cdef int position, count = len(partners)
        # Each has one item more, so that even an empty one has an address.
        self.owned = np.append(asked_rows, 0).astype(np.intp)
        self.ghosts = np.append(self.num_own + order, 0).astype(np.intp)
        self.dtypes = np.array([layout.codes[leaf] for leaf in range(layout.count)
                                if layout.kind_at(leaf) == DENSE] + [0], np.intp)
        self.partners = <tc_partner *>PyMem_Calloc(2 * count + 1, sizeof(tc_partner))
        if self.partners == NULL:
            raise MemoryError()
        for i in range(self.num_arrays):
            row_bytes += tc_row_bytes(self.arrays + i)
        for i in range(count):
            position, num_sent, num_received = partners[i], num_asked[i], num_wanted[i]
            tower = group.towers[position]
            self.partners[i] = tc_partner(tower, num_sent, num_received, num_sent * row_bytes,
                                          num_received * row_bytes)
            self.partners[count + i] = tc_partner(tower, num_received, num_sent,
                                                  num_received * row_bytes, num_sent * row_bytes)
        self.forward = tc_plan_ghosts(count, self.partners, self.num_arrays, &self.owned[0],
                                      &self.ghosts[0], NULL)
        self.backward = tc_plan_ghosts(count, self.partners + count, self.num_arrays,
                                       &self.ghosts[0], &self.owned[0], &self.dtypes[0])
        self.verdict.digest = <int64_t>rowless(layout).digest + self.digest_of_meanings()
        self.copying, self.adding, self.wanted = &self.forward.base, &self.backward.base, None
        return 0

    cdef dict describe(self):
        units, names = self.leaves.units(), self.dimensions()
        return {self.path(leaf): row_rules.describe(form, units.get(leaf), names.get(leaf))
                for leaf, form in enumerate(self.layout.forms())}


def agree_on_ghosts(Roster group not None, list plans not None, Run run not None):
    """Route each ghost's number to its owner, so that every tower learns what it must send."""
    cdef GhostPlan plan
    raise_first_error(plans)
    match_key_order(group, plans)
    counts = group.all_values([plan.num_own for plan in plans])
    places = [row_rules.owners_of(plan.wanted, counts, f"{group.noun} {plan.position}")
              for plan in plans]
    asked = group.run(collective_of(Route, "", ()),
                      [(rows, np.full(len(rows), plan.position))
                       for plan, (_, rows) in zip(plans, places)],
                      [owners for owners, _ in places])
    for plan, (owners, _), (rows, askers) in zip(plans, places, asked):
        plan.make(group, owners, rows, askers)
    if agree_on_plans(group, plans, run) != TC_OK:
        row_rules.refuse_rows(group.all_values([plan.describe() for plan in plans]), group.noun)
    return plans


cdef read_ghosts(Roster group, int index, tree, wanted):
    """Begin the plan of the local tower `index`. An exception is returned, so that all towers can
    raise it at their meeting."""
    cdef GhostPlan plan = GhostPlan.__new__(GhostPlan)
    try:
        plan.read(group, index, tree, group.label)
        plan.parse(group, wanted)
    except Exception as error:
        return error
    return plan


def plan_ghosts(Seat seat not None, str call, tree, wanted):
    return seat.meet(call, agree_on_ghosts, seat.tower.run,
                     read_ghosts(seat.meeting.group, seat.index, tree, wanted))
