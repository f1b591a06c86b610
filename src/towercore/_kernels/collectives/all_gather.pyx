"""Every tower gets all trees, joined. A process puts them together once, and then copies that."""

from towercore._kernels.arrays.leaves cimport Leaves
from towercore._kernels.collectives.blocks cimport Cut, axes_for, joined
from towercore._kernels.collectives.delivery cimport Delivery, new_delivery
from towercore._kernels.collectives.roster cimport Roster


def all_gather(Roster group not None, str call not None, list payloads not None, axis):
    cdef Delivery delivery = new_delivery(group, call, payloads)
    cdef Py_ssize_t sender, first = group.c.first
    cdef Leaves whole, source
    cdef Cut cut = None
    axes = None
    with group.preparing(call):
        if delivery.read_sources(True):
            axes = axes_for((<Leaves>delivery.sources[0]).layout, axis)
    if delivery.learn_layouts(axes is not None):
        with group.preparing(call):
            cut = joined(delivery.layouts, first, axes)
    if cut is None:
        return delivery.hand_over("all_gather_irregular", (axis,))
    with group.preparing(call):
        delivery.make_targets([cut.whole] * group.c.count, True)
        whole = delivery.targets[0]
        for sender, layout in enumerate(cut.blocks):
            source = delivery.sources[sender - first] if group.is_here(sender) else None
            delivery.add(layout, cut.block(whole, sender), source, sender)
            if source is not None and group.link is not None:
                delivery.add(layout, None, source, sender)
        for target in delivery.targets[1:]:
            delivery.add(cut.whole, target, whole, first)
    delivery.run(True)
    return delivery.results()
