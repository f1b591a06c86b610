"""Every tower gets a copy of the root's tree. Each other rank receives it once."""

from towercore._kernels.arrays.layout cimport Layout
from towercore._kernels.arrays.leaves cimport Leaves
from towercore._kernels.collectives.delivery cimport Delivery, new_delivery
from towercore._kernels.collectives.roster cimport Roster


def broadcast(Roster group not None, str call not None, list payloads not None, Py_ssize_t root):
    cdef Delivery delivery = new_delivery(group, call, payloads)
    cdef Layout layout
    cdef Leaves source
    cdef bint is_regular = False
    with group.preparing(call):
        is_regular = delivery.read_sources(False)
    if not delivery.learn_layouts(is_regular):
        return delivery.hand_over("broadcast_irregular", (root,))
    with group.preparing(call):
        layout = delivery.layouts[root]
        delivery.make_targets([layout] * group.c.count, True)
        if not group.is_here(root):
            source = delivery.targets[0]
            delivery.add(layout, source, None, root)
        else:
            source = delivery.sources[root - group.c.first]
            if group.link is not None:
                delivery.add(layout, None, source, root)
        for target in delivery.targets:
            if target is not source:
                delivery.add(layout, target, source, root)
    delivery.run(True)
    return delivery.results()
