# all_gather: every tower gets all trees, joined. Each process joins them once, into its first
# tower's result, and copies that for its other towers.
# It uses blocks, collective, delivery and roster.

@cython.final
cdef class AllGather(Joining):
    title = "all_gather"

    def __init__(self, str where, axis):
        self.axis, text = headers.checked_axis(axis, "axis")
        self.name, self.split_axis = f"all_gather(axis={text}){where}", self.axis

    cdef bint attempt(self, Delivery delivery) except -1:
        cdef Roster group = delivery.group
        cdef Py_ssize_t sender, first = group.c.first
        cdef Leaves source
        axes = axes_in((<Leaves>delivery.sources[0]).layout.structure, self.axis)
        cdef Cut cut = joined(delivery.layouts, first, axes)
        if cut is None:
            return False
        if cut.whole.has_sparse:
            by_sender = delivery.gather_objects()
            if by_sender is None:
                return False
            joins = self.join_objects(delivery, axes, by_sender)
            for i in range(len(delivery.outs)):
                delivery.give_objects(i, joins)
        delivery.make_targets([cut.whole] * len(delivery.outs), True)
        cdef Leaves whole = delivery.targets[0]
        for sender, layout in enumerate(cut.blocks):
            source = delivery.sources[sender - first] if group.is_here(sender) else None
            delivery.add(layout, cut.block(whole, sender), source, sender, sender)
            if source is not None and group.link is not None:
                delivery.add(layout, None, source, sender, sender)
        for target in delivery.targets[1:]:
            delivery.add(cut.whole, target, whole, first, first)
        return delivery.run(True)
