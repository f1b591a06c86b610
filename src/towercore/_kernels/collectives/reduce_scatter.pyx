"""Each tower gets its block of the reduction, with the bits that `all_reduce` would give.

Each rank reduces its own towers, and sends every block of that to the rank that will keep it.
"""

from libc.stdint cimport int64_t

from towercore cimport TC_MEAN
from towercore._kernels.arrays.leaves cimport Leaves
from towercore._kernels.arrays.results cimport allocate_scratch, blank
from towercore._kernels.collectives.all_reduce cimport amount_of, first_stage, is_regular
from towercore._kernels.collectives.blocks cimport Cut, axes_for, balanced
from towercore._kernels.collectives.delivery cimport Delivery, new_delivery
from towercore._kernels.collectives.drivers cimport tc_sum_of_amounts
from towercore._kernels.collectives.link cimport Link
from towercore._kernels.collectives.roster cimport Roster, column, given
from towercore._kernels.ops.reduce cimport Reduction, reduce_leaves


cdef list add_partials(Delivery delivery, Cut cut, Leaves stage):
    """For each tower here, every rank's part of its block, with the routes that bring those."""
    cdef Roster group = delivery.group
    cdef Link link = group.link
    cdef Py_ssize_t to, other
    cdef list partials = []
    cdef Leaves leaves
    for to in range(group.c.size):
        if not group.is_here(to):
            if link.c.records[link.c.rank].amount != 0:
                delivery.add(cut.blocks[to], None, cut.block(stage, to), to)
            continue
        partials.append([])
        for other in range(group.c.size):
            if other and group.c.ranks[other] == group.c.ranks[other - 1]:
                continue
            if link.c.records[group.c.ranks[other]].amount == 0:
                leaves = blank(cut.blocks[to])
            elif group.is_here(other):
                leaves = cut.block(stage, to)
            else:
                leaves = allocate_scratch(cut.blocks[to])
                delivery.add(leaves.layout, leaves, None, other)
            partials[len(partials) - 1].append(leaves)
    return partials


def reduce_scatter(Roster group not None, str call not None, list payloads not None,
                   tuple option not None):
    op, axis = option
    cdef Delivery delivery = new_delivery(group, call, payloads)
    cdef Link link = group.link
    cdef Py_ssize_t i, first = group.c.first, size = group.c.size
    cdef list weights = given(column(payloads, 1)), partials
    cdef int64_t digest = 0
    cdef double divisor = 0
    cdef Reduction local
    cdef Leaves stage
    cdef Cut cut = None, shards
    with group.preparing(call):
        local = group.reduction(op, weights, link is not None)
        local.read_inputs(delivery.trees)
        axes = axes_for(local.plan.common, axis)
        if axes is not None and is_regular(group, local, None) and not delivery.has_meant_outs():
            cut = balanced(local.plan.common, axes, size)
        if cut is not None and link is not None:
            digest = <int64_t>local.plan.common.digest | 1
    if link is not None:
        if not link.agree(call, digest, amount_of(group, local)):
            cut = None
        divisor = tc_sum_of_amounts(&link.c)
    if cut is None or link is not None and local.op == TC_MEAN and divisor == 0:
        return delivery.hand_over("reduce_scatter_irregular", (op, weights, axis))
    with group.preparing(call):
        shards = balanced(local.plan.result, axes, size)
        delivery.sources = local.inputs
        delivery.make_targets(shards.blocks[first:first + group.c.count])
        if link is None:
            partials = [[cut.block(leaves, i) for leaves in local.inputs] for i in range(size)]
        else:
            stage = first_stage(group, local)
            cut = balanced(stage.layout, axes, size)
            partials = add_partials(delivery, cut, stage)
    delivery.run()
    for i in range(group.c.count):
        reduce_leaves(local.op, &local.factors[0] if weights and link is None else NULL, divisor,
                      cut.blocks[first + i], partials[i], delivery.targets[i:i + 1])
    return delivery.results()
