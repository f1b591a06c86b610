# Every tower gets a copy of the root's tree. Each other host receives it once.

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

    cdef bint guess(self, Exchange exchange) except -1:
        return exchange.guess_layouts(self.name, False)

    cdef bint attempt(self, Exchange exchange) except -1:
        cdef Roster group = exchange.group
        cdef Layout layout = exchange.layouts[self.root]
        cdef Leaves source, target
        if layout.has_sparse:
            everyones = exchange.gather_objects()
            if everyones is None:
                return False
            for i in range(group.c.count):
                exchange.give_objects(
                    i, dict(zip(exchange.objects_of(self.root), everyones[self.root])))
        exchange.make_targets([layout] * group.c.count, True)
        if not group.is_here(self.root):
            source = exchange.targets[0]
            exchange.add(layout, source, None, self.root, self.root)
        else:
            source = exchange.sources[self.root - group.c.first]
            if group.link is not None:
                exchange.add(layout, None, source, self.root, self.root)
        for target in exchange.targets:
            if target is not source:
                exchange.add(layout, target, source, self.root, self.root)
        return exchange.run(True)
