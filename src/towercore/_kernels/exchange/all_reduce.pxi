# all_reduce: every tower gets the reduction of all trees. The schedule is in drivers/all_reduce.c.
# This file also has `Reducing`, the base that reduce_scatter and scan share with it.
# It uses blocks, collective, delivery, link and roster.

cdef double amount_of(Roster group, Reduction local) noexcept:
    """The total weight of this rank's towers, which travels with the agreement.

    It is NaN if adding the ranks' totals might round differently from adding all towers' weights in
    order. The ranks then exchange the weights themselves.
    """
    cdef double weight, total = 0
    cdef Py_ssize_t i
    if local.weights is None:
        return local.num_inputs
    for i in range(local.num_inputs):
        weight = local.factors[i]
        if group.c.max_count > 1 and not (0 <= weight <= 2.0 ** 24 and weight == floor(weight)):
            return NAN
        total += weight
    return total


cdef bint is_plain(Reduction local, bint must_be_alike) except -1:
    """Whether the inputs' common layout describes them fully, so that no header need be sent."""
    for i in range(1, local.num_inputs if must_be_alike else 0):
        if (<Leaves>local.inputs[i]).layout is not (<Leaves>local.inputs[0]).layout:
            return False
    return (not local.plan.sparse and local.given is None and local.plan.common.structure.is_literal
            and not (local.has_converted(None) and local.meanings(None)))


cdef extras_of(Reduction reduction, op):
    """The totals of the sparse leaves, and the units and the labels of the result."""
    if not reduction.plan.sparse and not reduction.has_converted(None):
        return None
    meanings = reduction.meanings(None)
    units = compare_meanings(op, meanings)
    totals = {leaf: reduction.reduce_sparse(leaf, units.get(leaf))
              for leaf in reduction.plan.sparse}
    if not totals and not meanings:
        return None
    return headers.Extras(totals, units, stand_ins.first_labels(meanings, op))


cdef Leaves subtotal_for(Delivery delivery):
    """Scratch for the sum of this rank's towers, or None if their tree can be sent as it is."""
    cdef Reduction local = delivery.local
    cdef bint has_weights = local.weights is not None
    if delivery.link is None:
        return None
    cdef bint is_widened = local.plan.result is not local.plan.common or (
        local.plan.partial is not local.plan.common
        and tc_sends_sums(&delivery.group.c, has_weights))
    if is_widened or has_weights or local.num_inputs > 1:
        return allocate_scratch(local.plan.partial)
    return None


cdef const double *weights_of(Reduction reduction) noexcept:
    return NULL if reduction.weights is None else &reduction.factors[0]


cdef bint reduce_towers(Delivery delivery, Order order, list outputs) except -1:
    """Reduce the trees of all towers into each of `outputs`.

    It returns False, with nothing written, if the ranks' digests differ, or if their total weights
    give a mean no divisor.
    """
    cdef Reduction local = delivery.local
    cdef Link link = delivery.link
    cdef Leaves leaves, subtotal = subtotal_for(delivery)
    cdef Layout common = local.plan.common, result = local.plan.result
    cdef list trees = local.inputs + outputs
    if order is not None:
        result = order.of_layout(result)
        common = order.of_layout(common)
        trees = [order.of_leaves(leaves, common) for leaves in trees]
        if subtotal is not None:
            subtotal = order.of_leaves(subtotal, order.of_layout(subtotal.layout))
    cdef tc_team team = tc_current_team()
    cdef tc_tree_reduction r = tc_tree_reduction(
        local.op, weights_of(local), delivery.divisor, &common.tables, common.codes, result.codes,
        local.num_inputs, len(outputs), NULL)
    cdef tc_subtotal room = tc_subtotal(NULL, NULL, NULL)
    if subtotal is not None:
        room = tc_subtotal(&subtotal.layout.tables, subtotal.layout.codes, subtotal.sites)
    cdef tc_ballot ballot = (
        NO_BALLOT if link is None else link.begin(delivery.digest, delivery.amount))
    cdef tc_status status
    cdef const tc_site **sites = <const tc_site **>PyMem_Malloc(len(trees) * sizeof(void *))
    if sites == NULL:
        raise MemoryError()
    for i in range(len(trees)):
        sites[i] = (<Leaves>trees[i]).sites
    if link is None and common.nbytes < GIL_BYTES // local.num_inputs:
        status = tc_reduce_towers(&team, NULL, ballot, r, sites, NULL)
    else:
        with nogil:
            status = tc_reduce_towers(&team, delivery.group.c.link, ballot, r, sites,
                                      &room if room.layout != NULL else NULL)
    PyMem_Free(sites)
    if status == TC_TOWER_MISMATCH or status == TC_CANCELLED:
        return link.conclude(status)
    check_status(status)
    return True


cdef Order packed_order(Layout layout, packer):
    """The order in which the built-in packer lays out leaves: by aggregate, and then the rest.

    The link puts leaves end to end as it sends them. So sending them in this order packs them, with
    no further copy.
    """
    cdef PackInformation plan = packer_plan(layout, packer.max_bytes, packer.max_groups)
    if plan.order is None:
        plan.order = Order(np.argsort(plan.buffer_of[:layout.count], kind="stable"))
    return plan.order


cdef class Reducing(Collective):
    """The base of the collectives that reduce.

    They have the checks and rules of a reduction in one process. If the ranks have had to swap
    headers, each applies those rules to stand-ins for the others' trees. It then converts its own
    trees to dense ones with the result's layout.
    """

    cdef str op

    cdef list remarks(self, Delivery delivery):
        cdef Roster group = delivery.group
        weights = group.reduction(self.op, delivery.weights, group.c.first, group.c.count,
                                  True).weights
        cdef Layout first = (<Leaves>delivery.sources[0]).layout
        delivery.sources = [read(source, group.label, position, first, ValuesMismatch)
                            for position, source in enumerate(delivery.sources, group.c.first)]
        return list(map(stand_ins.remarks_of, delivery.sources, weights or [None] * group.c.count))

    cdef bint guess(self, Delivery delivery) except -1:
        """Guess that the other ranks' trees are like this one's."""
        cdef Roster group = delivery.group
        cdef Reduction local = group.reduction(self.op, delivery.weights, group.c.first,
                                               group.c.count, group.link is not None)
        local.read_inputs(delivery.sources)
        delivery.local, delivery.whole, delivery.sources = local, local, local.inputs
        if delivery.packer is not None and not delivery.packer._packs_in_transit:
            return False
        if group.link is None:
            extras = extras_of(local, self.op)
            delivery.extras = None if extras is None else [extras] * len(delivery.outs)
            return True
        cdef Layout common = local.plan.common
        delivery.amount = amount_of(group, local)
        delivery.digest = (common.known_digest or <int64_t>common.digest) | 1
        # A tower of weight 0 might be the only one that has some leaf.
        return not isnan(delivery.amount) and is_plain(local, local.counted is not None)

    cdef list read_all_towers(self, Delivery delivery, bint are_filled):
        """Set `delivery.whole` to the reduction over all towers, and return their trees."""
        cdef Roster group = delivery.group
        trees, weights, order = stand_ins.trees_of_all_towers(
            group, delivery.headers, delivery.sources, are_filled)
        delivery.orders = None if order is None else [Order(order)] * group.c.size
        delivery.whole = group.reduction(self.op, weights, 0, group.c.size, False)
        delivery.whole.read_inputs(trees)
        return trees

    cdef int reconcile(self, Delivery delivery) except -1:
        cdef Roster group = delivery.group
        self.read_all_towers(delivery, False)
        delivery.extras = [extras_of(delivery.whole, self.op)] * len(delivery.outs)
        trees, weights, delivery.divisor = stand_ins.dense_trees(
            delivery.whole, self.op, group.c.first, group.c.count)
        delivery.amount = weights is None or any(weights)
        delivery.local = group.reduction(self.op, weights, group.c.first, group.c.count, True)
        delivery.local.read_inputs(trees)
        delivery.sources = delivery.local.inputs
        return 0

    cdef Leaves total_by_packer(self, Delivery delivery):
        """Reduce the dense leaves through the `pack` and `unpack` of a user's own packer."""
        cdef Roster group = delivery.group
        cdef Layout layout = delivery.local.plan.result
        cdef Order order = None if delivery.orders is None else delivery.orders[0]
        cdef list leaves = list(range(layout.count) if order is None else order.leaves)
        packed, info = delivery.packer.pack(stand_ins.for_packer(delivery.local.inputs, leaves))
        cdef Reduction local = group.reduction(self.op, delivery.local.weights, group.c.first,
                                               group.c.count, True)
        local.label = "the packer's bucket{at}"
        local.read_inputs([list(buckets) for buckets in packed])
        cdef Leaves total = allocate(local.plan.result)
        delivery.local, delivery.digest = local, local.plan.common.digest
        if not reduce_towers(delivery, None, [total]):
            raise ValuesMismatch("the ranks' packers made different buckets")
        values = stand_ins.from_packer(delivery.packer.unpack([list(total.values)], info), leaves)
        total = read_values(values, layout.structure, "the packer's result{at}", 0, None)
        total.check_fit(layout, "the packer's result{at}", 0, True)
        if group.link is not None:  # No rank writes until all have unpacked.
            group.link.agree(0, 0)
        return total


@cython.final
cdef class AllReduce(Reducing):
    title = "all_reduce"

    def __init__(self, str where, op, bint has_weight, bint has_out):
        self.op = _checks.one_of(op, OPS, "op")
        given = ", weight=..." * has_weight + ", out=..." * has_out
        self.name = f"all_reduce({self.op!r}{given}){where}"

    cdef bint attempt(self, Delivery delivery) except -1:
        cdef Layout common = delivery.local.plan.common
        cdef Order order = None if delivery.orders is None else delivery.orders[0]
        packer = delivery.packer
        delivery.make_targets([delivery.whole.plan.result] * len(delivery.outs), True,
                              delivery.sources if delivery.link is None else None)
        if packer is not None and not packer._packs_in_transit:
            total = self.total_by_packer(delivery)
            for target in delivery.targets:
                transfer(common, target, total)
            return True
        if packer is not None and delivery.link is not None and order is None:
            order = packed_order(common, packer)
            delivery.digest ^= order.digest << 1
        if reduce_towers(delivery, order, delivery.targets):
            return True
        if delivery.headers is not None:
            raise ValuesMismatch("the ranks' packers made different buckets")
        return False
