# Each tower cuts its tree, and block j goes from where it is to its place in tower j's result.

@cython.final
cdef class AllToAll(Joining):
    title = "all_to_all"

    def __init__(self, str where, split_axis, concat_axis):
        self.split_axis, split_text = headers.checked_axis(split_axis, "split_axis")
        self.axis, concat_text = headers.checked_axis(concat_axis, "concat_axis")
        self.name = f"all_to_all(split_axis={split_text}, concat_axis={concat_text}){where}"

    cdef bint send_objects(self, Exchange exchange, split_axes, axes) except -1:
        cdef Roster group = exchange.group
        cdef Leaves source
        cdef dict sent = {}
        for sender, source in enumerate(exchange.sources, group.c.first):
            pieces = [objects.cut(source.values[leaf], split_axes, group.c.size,
                                  source.layout.structure, leaf)
                      for leaf in exchange.objects_of(sender)]
            sent.update({(sender, to): own for to, own in enumerate(zip(*pieces))})
        received = exchange.swap_objects(sent)
        for i in range(0 if received is None else group.c.count):
            by_sender = [received[sender, group.c.first + i] for sender in range(group.c.size)]
            exchange.give_objects(i, self.join_objects(exchange, axes, by_sender))
        return received is not None

    cdef bint attempt(self, Exchange exchange) except -1:
        cdef Roster group = exchange.group
        cdef Py_ssize_t sender, to, first = group.c.first, size = group.c.size
        cdef Structure structure = (<Leaves>exchange.sources[0]).layout.structure
        cdef Leaves source, target
        split_axes, axes = axes_in(structure, self.split_axis), axes_in(structure, self.axis)
        cdef Cut cut = joined(exchange.layouts, first, axes)
        if cut is None:
            return False
        if cut.whole.has_sparse and not self.send_objects(exchange, split_axes, axes):
            return False
        cdef list cuts = [balanced(layout, split_axes, size) for layout in exchange.layouts]
        cdef list joins = [joined([cut.blocks[to] for cut in cuts], to, axes)
                           for to in range(first, first + group.c.count)]
        exchange.make_targets([cut.whole for cut in joins])
        for sender, cut in enumerate(cuts):
            for to in range(0 if group.is_here(sender) else first,
                            size if group.is_here(sender) else first + group.c.count):
                source = target = None
                if group.is_here(sender):
                    source = cut.block(exchange.sources[sender - first], to)
                if group.is_here(to):
                    target = (<Cut>joins[to - first]).block(exchange.targets[to - first], sender)
                exchange.add(cut.blocks[to], target, source, sender, to)
        return exchange.run()
