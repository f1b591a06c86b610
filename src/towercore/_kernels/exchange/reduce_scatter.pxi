# reduce_scatter: each tower gets its block of the reduction, with the bits of `all_reduce`.
# It uses all_reduce, blocks, delivery and roster.
#
# Each rank reduces its own towers' trees, and sends every block of that partial result to the rank
# that will keep it, which reduces the partial results.

@cython.final
cdef class ReduceScatter(Reducing):
    cdef object axis
    title = "reduce_scatter"

    def __init__(self, str where, op, axis, bint has_weight):
        self.op = _checks.one_of(op, OPS, "op")
        self.axis, text = headers.checked_axis(axis, "axis")
        self.name = f"reduce_scatter(axis={text}, {self.op!r}{', weight=...' * has_weight}){where}"

    cdef list add_partials(self, Delivery delivery, Cut cut, Leaves subtotal):
        """Add the routes that exchange the blocks of this rank's `subtotal`.

        Returns, for each tower of this process, where every rank's version of its block will be.
        """
        cdef Roster group = delivery.group
        cdef Py_ssize_t to, other
        cdef list partials = []
        cdef Leaves leaves
        for to in range(group.c.size):
            if not group.is_here(to):
                delivery.add(cut.blocks[to], None, cut.block(subtotal, to), group.c.first, to)
                continue
            partials.append([])
            for other in range(group.c.size):
                if other and group.c.ranks[other] == group.c.ranks[other - 1]:
                    continue  # A rank's first tower stands for the rank.
                if group.is_here(other):
                    leaves = cut.block(subtotal, to)
                else:
                    leaves = allocate_scratch(cut.blocks[to])
                    delivery.add(leaves.layout, leaves, None, other, to)
                partials[len(partials) - 1].append(leaves)
        return partials

    cdef bint attempt(self, Delivery delivery) except -1:
        cdef Roster group = delivery.group
        cdef Reduction local = delivery.local
        cdef Py_ssize_t i, first = group.c.first, count = group.c.count, size = group.c.size
        cdef Leaves leaves
        axes = axes_in(local.plan.common.structure, self.axis)
        cdef Cut shards = balanced(delivery.whole.plan.result, axes, size)
        cdef Cut cut = balanced(local.plan.common, axes, size)
        if delivery.extras is not None and delivery.extras[0] is not None:
            delivery.extras = headers.scattered(delivery.extras[0], cut.whole.structure, axes,
                                                size)[first:first + count]
        delivery.make_targets(shards.blocks[first:first + count])
        if delivery.packer is not None and not delivery.packer._packs_in_transit:
            leaves = self.total_by_packer(delivery)
            for i in range(count):
                transfer(cut.blocks[first + i], delivery.targets[i], cut.block(leaves, first + i))
            return True
        if group.link is None:
            for i in range(count):
                reduce_leaves(local.op, weights_of(local), delivery.divisor, cut.blocks[i],
                              [cut.block(leaves, i) for leaves in local.inputs],
                              delivery.targets[i:i + 1])
            return True
        leaves = subtotal_for(delivery)
        if leaves is not None:
            local.write([leaves])
            cut = balanced(leaves.layout, axes, size)
        partials = self.add_partials(delivery, cut, leaves or local.inputs[0])
        if not delivery.run():
            return False
        cdef double divisor = delivery.divisor or tc_sum_of_amounts(group.c.link)
        if local.op == TC_MEAN and divisor == 0:
            return False
        group.finish(delivery.is_last)
        for i in range(count):
            for rank in range(group.link.c.size):
                if group.link.c.ballots[rank].amount == 0:
                    partials[i][rank] = blank(cut.blocks[first + i])
            reduce_leaves(local.op, NULL, divisor, cut.blocks[first + i], partials[i],
                          delivery.targets[i:i + 1])
        return True
