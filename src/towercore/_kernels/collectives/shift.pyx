"""Each tower gets the tree of the one that is some places before it."""

from libc.stdint cimport int64_t

from towercore._kernels.collectives.delivery cimport Delivery, new_delivery
from towercore._kernels.collectives.drivers cimport tc_sender_to
from towercore._kernels.collectives.roster cimport Roster


def shift(Roster group not None, str call not None, list payloads not None, tuple option not None):
    cdef int64_t offset = option[0]
    cdef bint wrap = option[1]
    cdef Delivery delivery = new_delivery(group, call, payloads)
    cdef int sender, to, first = group.c.first
    cdef list senders = None
    cdef bint is_regular = False
    with group.preparing(call):
        senders = [tc_sender_to(to, offset, wrap, group.c.size) for to in range(group.c.size)]
        is_regular = delivery.read_sources(False)
    if not delivery.learn_layouts(is_regular):
        return delivery.hand_over("shift_irregular", (senders,))
    with group.preparing(call):
        delivery.make_targets([None if sender < 0 else delivery.layouts[sender]
                               for sender in senders[first:first + group.c.count]])
        for to, sender in enumerate(senders):
            target = delivery.targets[to - first] if group.is_here(to) else None
            source = delivery.sources[sender - first] if group.is_here(sender) else None
            if sender >= 0 and (target is not None or source is not None):
                delivery.add(delivery.layouts[sender], target, source,
                             to if target is None else sender)
    delivery.run()
    return delivery.results()
