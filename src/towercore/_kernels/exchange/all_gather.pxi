# Every tower gets all trees, joined. A process puts them together once, and then copies that.

@cython.final
cdef class AllGather(Joining):
    title = "all_gather"

    def __init__(self, str where, axis):
        self.axis, text = headers.checked_axis(axis, "axis")
        self.name, self.split_axis = f"all_gather(axis={text}){where}", self.axis

    cdef bint attempt(self, Exchange exchange) except -1:
        cdef Roster group = exchange.group
        cdef Py_ssize_t sender, first = group.c.first
        cdef Leaves source
        axes = axes_in((<Leaves>exchange.sources[0]).layout.structure, self.axis)
        cdef Cut cut = joined(exchange.layouts, first, axes)
        if cut is None:
            return False
        if cut.whole.has_sparse:
            everyones = exchange.gather_objects()
            if everyones is None:
                return False
            joins = self.join_objects(exchange, axes, everyones)
            for i in range(len(exchange.outs)):
                exchange.give_objects(i, joins)
        exchange.make_targets([cut.whole] * len(exchange.outs), True)
        cdef Leaves whole = exchange.targets[0]
        for sender, layout in enumerate(cut.blocks):
            source = exchange.sources[sender - first] if group.is_here(sender) else None
            exchange.add(layout, cut.block(whole, sender), source, sender, sender)
            if source is not None and group.link is not None:
                exchange.add(layout, None, source, sender, sender)
        for target in exchange.targets[1:]:
            exchange.add(cut.whole, target, whole, first, first)
        return exchange.run(True)
