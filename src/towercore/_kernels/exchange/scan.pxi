# scan: each tower gets the reduction of the trees up to its own.
# It uses all_reduce, blocks, delivery and roster.
#
# A reduction adds pairwise, so one tower's result cannot be built on the previous tower's. Small
# trees, and trees whose layouts differ, go whole to every rank. Large ones are sliced: each rank
# gets one slice of every tree, works out that slice of every result, and sends those back.

cdef enum:
    MAX_WHOLE_BYTES = 64 << 10  # If a rank would receive more than this, the trees are sliced.


cdef list add_slices(Delivery delivery, Cut cut, list own, Py_ssize_t begin, Py_ssize_t end,
                     bint are_results):
    """Add the routes that take the slices of trees to their ranks, or bring results back.

    `own` has the trees or the results of this process's towers. It returns this rank's slice for
    each tower from `begin` to `end`.
    """
    cdef Roster group = delivery.group
    cdef Py_ssize_t position, other
    cdef Leaves leaves
    cdef list slices = []
    for position in range(begin, end):
        if not group.is_here(position):
            leaves = allocate_scratch(cut.blocks[group.link.c.rank])
            slices.append(leaves)
            delivery.add(leaves.layout, None if are_results else leaves,
                         leaves if are_results else None, position, position)
            continue
        for other in range(group.c.size):
            if other and group.c.ranks[other] == group.c.ranks[other - 1]:
                continue  # A rank's first tower stands for the rank.
            leaves = cut.block(own[position - group.c.first], group.c.ranks[other])
            if group.is_here(other):
                slices.append(leaves)
            else:
                delivery.add(leaves.layout, leaves if are_results else None,
                             None if are_results else leaves, other, other)
    return slices


@cython.final
cdef class Scan(Reducing):
    cdef Py_ssize_t skipped  # 1 if a tower's own tree is left out
    title = "scan"

    def __init__(self, str where, op, inclusive):
        self.op, inclusive = _checks.one_of(op, OPS, "op"), _checks.flag(inclusive, "inclusive")
        if not inclusive and self.op not in ("sum", "prod"):
            raise InvalidArgumentError(
                f"with inclusive=False, op must be 'sum' or 'prod', since the first tower would "
                f"get the {self.op!r} of nothing")
        self.name, self.skipped = f"scan({self.op!r}, inclusive={inclusive}){where}", not inclusive

    cdef bint guess(self, Delivery delivery) except -1:
        delivery.packer = None
        return Reducing.guess(self, delivery) and is_plain(delivery.local, True)

    cdef int reconcile(self, Delivery delivery) except -1:
        """Each prefix has a reduction of its own, since it may lack a leaf that others have."""
        cdef Roster group = delivery.group
        cdef Reduction prefix
        cdef list trees = self.read_all_towers(delivery, True)
        # This also checks the last tower's tree, which no prefix of an exclusive scan includes.
        of_all = extras_of(delivery.whole, self.op)
        delivery.local, delivery.prefixes, delivery.extras = None, [], []
        for count in range(group.c.first + 1, group.c.first + group.c.count + 1):
            if count == self.skipped:
                prefix, extras = None, of_all and of_all._replace(
                    objects={}, units=of_all.units if self.op == "sum" else None)
            else:
                prefix = group.reduction(self.op, None, 0, count - self.skipped, False)
                prefix.read_inputs(trees[:count - self.skipped])
                extras = extras_of(prefix, self.op)
            delivery.prefixes.append(prefix)
            delivery.extras.append(extras)
        return 0

    cdef bint send_whole(self, Delivery delivery) except -1:
        cdef Roster group = delivery.group
        cdef Reduction prefix, whole = delivery.whole
        cdef Py_ssize_t position, first = group.c.first
        cdef Leaves source, target
        cdef list inputs = []
        for position in range(group.c.size):
            source = delivery.sources[position - first] if group.is_here(position) else None
            if delivery.prefixes is not None:
                target = (whole.given or whole.inputs)[position]
            else:
                target = source or allocate_scratch(whole.plan.common)
            inputs.append(target)
            if target is not source and (source is not None or position < group.c.size - 1):
                delivery.add(target.layout, target, source, position, position)
            if source is not None and group.link is not None and position < group.c.size - 1:
                delivery.add(target.layout, None, source, position, position)
        if not delivery.run(True):
            return False
        group.finish(delivery.is_last)
        for i in range(group.c.count):
            prefix = whole if delivery.prefixes is None else delivery.prefixes[i]
            if first + i >= self.skipped:
                reduce_leaves(whole.op, NULL, 0, prefix.plan.common,
                              prefix.inputs if delivery.prefixes is not None else
                              inputs[:first + i + 1 - self.skipped], delivery.targets[i:i + 1])
        return True

    cdef bint send_slices(self, Delivery delivery) except -1:
        cdef Reduction local = delivery.local
        cdef Py_ssize_t size = delivery.group.c.size, num_ranks = delivery.link.c.size
        cdef Delivery back = new_delivery(delivery.group, [], None, None, None)
        cdef list inputs = add_slices(delivery, balanced(local.plan.common, None, num_ranks),
                                      delivery.sources, 0, size - self.skipped, False)
        cdef list results = add_slices(back, balanced(local.plan.result, None, num_ranks),
                                       delivery.targets, self.skipped, size, True)
        if not delivery.run():
            return False
        for i in range(len(results)):
            reduce_leaves(local.op, NULL, 0, (<Leaves>inputs[0]).layout, inputs[:i + 1],
                          results[i:i + 1])
        return back.run()

    cdef bint attempt(self, Delivery delivery) except -1:
        cdef Roster group = delivery.group
        cdef Layout layout = delivery.whole.plan.result
        cdef Reduction prefix
        if delivery.prefixes is None:
            delivery.make_targets([layout] * group.c.count)
        else:
            delivery.make_targets([stand_ins.without_sparse(layout) if prefix is None else
                                   prefix.plan.result for prefix in delivery.prefixes])
        cdef bint is_sliced = (delivery.prefixes is None and group.link is not None
                               and layout.nbytes > MAX_WHOLE_BYTES // max(group.c.size - 1, 1))
        if not (self.send_slices(delivery) if is_sliced else self.send_whole(delivery)):
            return False
        for leaf in range(layout.count if self.skipped and group.is_here(0) else 0):
            if layout.kind_at(leaf) == DENSE:
                (<Leaves>delivery.targets[0]).array(leaf).fill(self.op == "prod")
        return True
