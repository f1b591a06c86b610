# broadcast: every tower gets a copy of the root's tree. Each other host receives it once.
# It uses collective, delivery and roster.

@cython.final
cdef class Broadcast(Copying):
    cdef readonly int root
    title = "broadcast"

    def __init__(self, str where, root, int size):
        self.root, self.needs_keys = _checks.between(root, 0, size - 1, "root"), True
        self.name = f"broadcast(root={self.root}){where}"

    cdef int sender_to(self, int position, int size) noexcept:
        return self.root

    cdef Leaves encode(self, tree, str label, Py_ssize_t position):
        return read(tree if position == self.root else None, "tree{at}")

    cdef bint guess(self, Delivery delivery) except -1:
        return delivery.guess_layouts(self.name, False)

    cdef bint attempt(self, Delivery delivery) except -1:
        cdef Roster group = delivery.group
        cdef Layout layout = delivery.layouts[self.root]
        cdef Leaves source, target
        if layout.has_sparse:
            by_sender = delivery.gather_objects()
            if by_sender is None:
                return False
            for i in range(group.c.count):
                delivery.give_objects(
                    i, dict(zip(delivery.objects_of(self.root), by_sender[self.root])))
        delivery.make_targets([layout] * group.c.count, True)
        if not group.is_here(self.root):
            source = delivery.targets[0]
            delivery.add(layout, source, None, self.root, self.root)
        else:
            source = delivery.sources[self.root - group.c.first]
            if group.link is not None:
                delivery.add(layout, None, source, self.root, self.root)
        for target in delivery.targets:
            if target is not source:
                delivery.add(layout, target, source, self.root, self.root)
        return delivery.run(True)
