# The plan that fills the halos of a tree of blocks. Its geometry is in drivers/halos.c.
# It uses grid_arguments, meeting, parcels, plans, roster and run.


@cython.final
cdef class BlockKinds(Plan):
    """The containers and dtypes that all towers' blocks must share. A layout caches this."""

    cdef list dtypes
    cdef uint64_t digest


cdef BlockKinds kinds_in(Layout layout):
    cdef BlockKinds kinds = <BlockKinds>layout.find("halos")
    if kinds is None:
        kinds = BlockKinds.__new__(BlockKinds)
        kinds.dtypes = [form and str(native(form.dtype)) for form in layout.forms()]
        kinds.digest = <int64_t>digest_of(repr((layout.structure.outline(), kinds.dtypes)))
        layout.keep("halos", kinds, layout.count)
    return kinds


@cython.final
cdef class HaloPlan(TowerPlan):
    cdef tc_halo_plan c
    cdef tc_halo_axis *axes
    cdef tuple arguments
    cdef list options  # for each array: its leaf, axes, numbers of blocks, widths and boundaries

    def __dealloc__(self):
        tc_close_halo_plan(&self.c)
        PyMem_Free(self.axes)

    cdef int parse(self, Roster group) except -1:
        cdef Layout layout = self.layout
        width, axis, num_splits, boundary = self.arguments
        self.options = []
        for leaf in range(layout.count):
            if layout.kind_at(leaf) != DENSE:
                continue
            try:
                axes = parse_axes(axis, layout.ndim_at(leaf), "block")
                self.options.append((leaf, axes, parse_splits(num_splits, axes, group.c.size),
                                     parse_widths(width, axes, "width"),
                                     parse_boundaries(boundary, axes, layout.dtype_at(leaf))))
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"{self.name(leaf)}: {error}") from None
        return 0

    cdef int make(self, Roster group) except -1:
        cdef int k, side, num_axes = len(self.options[0][1]) if self.options else 0
        cdef tuple axes, counts, widths, boundaries
        cdef uint64_t digest = kinds_in(self.layout).digest + self.digest_of_meanings()
        cdef tc_halo_axis *h = <tc_halo_axis *>PyMem_Calloc(self.num_arrays * num_axes + 1,
                                                            sizeof(tc_halo_axis))
        if h == NULL:
            raise MemoryError()
        tc_close_halo_plan(&self.c)
        PyMem_Free(self.axes)
        self.axes = h
        for _, axes, counts, widths, boundaries in self.options:
            for k in range(num_axes):
                h.axis, h.num_splits, h.width = axes[k], counts[k], widths[k]
                for side in range(2):
                    each = boundaries[k][side]
                    if isinstance(each, str):
                        h.boundaries[side] = <tc_boundary>(<int>TC_WRAP + <int>WORDS.index(each))
                    elif each is not None:
                        h.boundaries[side] = TC_CONSTANT
                        h.values[side] = (<cnp.ndarray?>each.item).data
                        digest = mix(digest, <int64_t>each.digest)
                h += 1
        self.verdict = tc_plan_halos(&self.c, self.position, group.c.size, &group.towers[0],
                                     self.num_arrays, self.arrays, num_axes, self.axes)
        self.verdict.digest = mix(self.verdict.digest, digest)
        self.copying = &self.c.base
        if not self.layout.structure.is_literal:  # The towers must first match their keys.
            self.verdict.status = TC_TOWER_MISMATCH
        return 0

    cdef list describe(self):
        units, dtypes, names = self.leaves.units(), kinds_in(self.layout).dtypes, self.dimensions()
        return [halo_rules.BlockArguments(self.path(leaf), self.layout.shape(leaf), dtypes[leaf],
                                          units.get(leaf), names.get(leaf), axes, counts, widths,
                                          tuple([sides_text(each) for each in boundaries]))
                for leaf, axes, counts, widths, boundaries in self.options]


cdef read_halos(Roster group, int index, blocks, width, axis, num_splits, boundary):
    """Make the plan of the local tower `index`. An exception is returned, so that all towers can
    raise it at their meeting."""
    cdef HaloPlan plan = HaloPlan.__new__(HaloPlan)
    try:
        plan.read(group, index, blocks, group.block_label)
        plan.arguments = width, axis, num_splits, boundary
        plan.parse(group)
        plan.make(group)
    except Exception as error:
        return error
    return plan


def agree_on_halos(Roster group not None, list plans not None, Run run):
    """Return the plans if they fit each other, and otherwise raise the reason on all towers."""
    cdef HaloPlan plan
    if agree_on_plans(group, plans, run) == TC_OK:
        return plans
    if match_key_order(group, plans):
        for plan in plans:
            plan.parse(group)
            plan.make(group)
        if agree_on_plans(group, plans, run) == TC_OK:
            return plans
    halo_rules.refuse(group.all_values([plan.describe() for plan in plans]), group.noun)


def plan_halos(Seat seat not None, str call, blocks, width, axis, num_splits, boundary):
    return seat.meet(call, agree_on_halos, seat.tower.run, read_halos(
        seat.meeting.group, seat.index, blocks, width, axis, num_splits, boundary))


def fill_once(Seat seat not None, HaloPlan plan not None):
    """Fill the blocks that a plan was made from."""
    fill_leaves(seat.tower, plan.copying, plan.arrays, plan.verdict.digest, BEGIN | END)


def fill_outside_towers(Roster group not None, blocks, width, axis, num_splits, boundary):
    """Fill the halos of one block for each tower in this process, while no towers are running.

    `shard` and `reshard` end with this. It packs the same messages as a fill, and moves them as
    routes.
    """
    cdef list plans = [read_halos(group, index, block, width, axis, num_splits, boundary)
                       for index, block in enumerate(blocks)]
    cdef HaloPlan plan
    cdef tc_partner partner
    cdef dict sent = {}, received = {}
    agree_on_halos(group, plans, None)
    for plan in plans:
        for partner in plan.copying.partners[:plan.copying.num_partners]:
            sent[plan.position, partner.tower] = empty((partner.sent_bytes + 1,), BYTE)
            received[partner.tower, plan.position] = empty((partner.received_bytes + 1,), BYTE)
        copy_messages(plan, sent, True)
    # A route names the tower at its far end: the receiver if the sender is here, or else the
    # sender.
    group.move([(received.get(pair), sent.get(pair), pair[pair in sent])
                for pair in sorted({*sent, *received})], last=True)
    for plan in plans:
        copy_messages(plan, received, False)


cdef int copy_messages(HaloPlan plan, dict messages, bint is_packing) except -1:
    cdef const tc_plan *c = plan.copying
    cdef uintptr_t[::1] places = np.zeros(c.num_partners + 1, np.uintp)
    for i in range(c.num_partners):
        pair = plan.position, c.partners[i].tower
        places[i] = <uintptr_t>(<cnp.ndarray>messages[pair if is_packing else pair[::-1]]).data
    with nogil:
        if is_packing:
            c.pack(c, plan.arrays, <char **>&places[0])
        else:
            c.unpack(c, plan.arrays, <char **>&places[0])
    return 0
