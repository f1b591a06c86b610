"""Each tower cuts its tree, and block j goes from where it is to its place in tower j's result."""

from towercore._kernels.arrays.leaves cimport Leaves
from towercore._kernels.collectives.blocks cimport Cut, axes_for, balanced, joined
from towercore._kernels.collectives.delivery cimport Delivery, new_delivery
from towercore._kernels.collectives.roster cimport Roster


def all_to_all(Roster group not None, str call not None, list payloads not None,
               tuple option not None):
    cdef Delivery delivery = new_delivery(group, call, payloads)
    cdef Py_ssize_t sender, to, first = group.c.first, size = group.c.size
    cdef Leaves source, target
    cdef list cuts = [None], joins
    cdef Cut cut
    split_axes = concat_axes = None
    with group.preparing(call):
        if delivery.read_sources(True):
            source = delivery.sources[0]
            split_axes = axes_for(source.layout, option[0])
            concat_axes = axes_for(source.layout, option[1])
    if delivery.learn_layouts(split_axes is not None and concat_axes is not None):
        with group.preparing(call):
            if joined(delivery.layouts, first, concat_axes) is not None:
                cuts = [balanced(layout, split_axes, size) for layout in delivery.layouts]
    if cuts[0] is None:
        return delivery.hand_over("all_to_all_irregular", option)
    with group.preparing(call):
        joins = [joined([cut.blocks[to] for cut in cuts], to, concat_axes)
                 for to in range(first, first + group.c.count)]
        delivery.make_targets([cut.whole for cut in joins])
        for sender, cut in enumerate(cuts):
            for to in range(size) if group.is_here(sender) else range(first, first + len(joins)):
                source = target = None
                if group.is_here(sender):
                    source = cut.block(delivery.sources[sender - first], to)
                if group.is_here(to):
                    target = (<Cut>joins[to - first]).block(delivery.targets[to - first], sender)
                delivery.add(cut.blocks[to], target, source, to if target is None else sender)
    delivery.run()
    return delivery.results()
