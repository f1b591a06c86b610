# all_to_all: each tower cuts its tree, and block j goes straight to its place in tower j's result.
# It uses blocks, collective, delivery and roster.

@cython.final
cdef class AllToAll(Joining):
    title = "all_to_all"

    def __init__(self, str where, split_axis, concat_axis):
        self.split_axis, split_text = headers.checked_axis(split_axis, "split_axis")
        self.axis, concat_text = headers.checked_axis(concat_axis, "concat_axis")
        self.name = f"all_to_all(split_axis={split_text}, concat_axis={concat_text}){where}"

    cdef list cut_object(self, Delivery delivery, Py_ssize_t index, Py_ssize_t leaf):
        cdef Leaves source = delivery.sources[index]
        cdef Structure structure = source.layout.structure
        return objects.cut(source.values[leaf], axes_in(structure, self.split_axis),
                           delivery.group.c.size, structure, leaf)

    cdef bint attempt(self, Delivery delivery) except -1:
        cdef Roster group = delivery.group
        cdef Py_ssize_t sender, to, first = group.c.first, size = group.c.size
        cdef Structure structure = (<Leaves>delivery.sources[0]).layout.structure
        cdef Leaves source, target
        split_axes, axes = axes_in(structure, self.split_axis), axes_in(structure, self.axis)
        cdef Cut cut = joined(delivery.layouts, first, axes)
        if cut is None:
            return False
        if cut.whole.has_sparse and not self.send_objects(delivery, axes):
            return False
        cdef list cuts = [balanced(layout, split_axes, size) for layout in delivery.layouts]
        cdef list joins = [joined([cut.blocks[to] for cut in cuts], to, axes)
                           for to in range(first, first + group.c.count)]
        delivery.make_targets([cut.whole for cut in joins])
        for sender, cut in enumerate(cuts):
            for to in range(0 if group.is_here(sender) else first,
                            size if group.is_here(sender) else first + group.c.count):
                source = target = None
                if group.is_here(sender):
                    source = cut.block(delivery.sources[sender - first], to)
                if group.is_here(to):
                    target = (<Cut>joins[to - first]).block(delivery.targets[to - first], sender)
                delivery.add(cut.blocks[to], target, source, sender, to)
        return delivery.run()
