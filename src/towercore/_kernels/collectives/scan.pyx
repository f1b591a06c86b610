"""Each tower gets the reduction of the trees up to its own.

The kernel's order is pairwise, so one result cannot be built on the last. Each rank therefore gets
one slice of every tree, works out that slice of every result, and sends those back.
"""

from towercore._kernels.arrays.layout cimport DENSE, Layout
from towercore._kernels.arrays.leaves cimport Leaves
from towercore._kernels.arrays.results cimport allocate_scratch
from towercore._kernels.collectives.blocks cimport Cut, balanced
from towercore._kernels.collectives.delivery cimport Delivery, new_delivery
from towercore._kernels.collectives.roster cimport Roster
from towercore._kernels.ops.reduce cimport Reduction, reduce_leaves

from towercore._kernels.arrays.python_numbers import SMALL_INTEGER


cdef list add_slices(Delivery delivery, Cut cut, list own, Py_ssize_t begin, Py_ssize_t end,
                     bint are_results):
    """This rank's slice for each tower from `begin` to `end`, with the routes that take a tree's
    slices to their ranks, or bring a result's back."""
    cdef Roster group = delivery.group
    cdef Py_ssize_t position, other, rank = group.c.ranks[group.c.first]
    cdef Leaves leaves
    cdef list slices = []
    for position in range(begin, end):
        if not group.is_here(position):
            leaves = allocate_scratch(cut.blocks[rank])
            slices.append(leaves)
            delivery.add(leaves.layout, None if are_results else leaves,
                         leaves if are_results else None, position)
            continue
        for other in range(group.c.size):
            if other and group.c.ranks[other] == group.c.ranks[other - 1]:
                continue
            leaves = cut.block(own[position - group.c.first], group.c.ranks[other])
            if group.is_here(other):
                slices.append(leaves)
            else:
                delivery.add(leaves.layout, leaves if are_results else None,
                             None if are_results else leaves, other)
    return slices


cdef bint are_alike(list layouts) except -1:
    for layout in layouts:
        if layout is not layouts[0] and layout.digest != layouts[0].digest:
            return False
    return True


def scan(Roster group not None, str call not None, list payloads not None, tuple option not None):
    op, inclusive = option
    cdef Delivery delivery = new_delivery(group, call, payloads)
    cdef Delivery back = new_delivery(group, call, payloads)
    cdef Py_ssize_t i, leaf, skipped = not inclusive, size = group.c.size
    cdef Py_ssize_t num_ranks = group.c.ranks[size - 1] + 1
    cdef Reduction local
    cdef Leaves first
    cdef list inputs, results
    cdef bint is_regular = False
    with group.preparing(call):
        is_regular = delivery.read_sources(False)
        for first in delivery.sources:
            # Each prefix may settle Python's integers in its own way.
            for leaf in first.converted or ():
                value = first.values[leaf]
                if isinstance(value, int):
                    is_regular &= type(value) is int and abs(value) < (
                        2 if op == "prod" else SMALL_INTEGER)
    if delivery.learn_layouts(is_regular):
        with group.preparing(call):
            is_regular = are_alike(delivery.layouts)
    else:
        is_regular = False
    if not is_regular:
        return delivery.hand_over("scan_irregular", option)
    with group.preparing(call):
        local = group.reduction(op, None)
        local.read_inputs(list(delivery.sources))
        delivery.make_targets([local.plan.result] * group.c.count)
        inputs = add_slices(delivery, balanced(local.plan.common, None, num_ranks),
                            delivery.sources, 0, size - skipped, False)
        results = add_slices(back, balanced(local.plan.result, None, num_ranks), delivery.targets,
                             skipped, size, True)
    delivery.run()
    with group.preparing(call):
        for i in range(len(results)):
            reduce_leaves(local.op, NULL, 0, <Layout>(<Leaves>inputs[0]).layout, inputs[:i + 1],
                          results[i:i + 1])
    back.run()
    if skipped and group.is_here(0):
        first = delivery.targets[0]
        for leaf in range(first.layout.count):
            if first.layout.kind_at(leaf) == DENSE:
                first.array(leaf).fill(op == "prod")
    return delivery.results()
