# shift: each tower gets a copy of the tree of the tower that is some places before it.
# It uses collective, delivery and roster.

@cython.final
cdef class Shift(Copying):
    cdef int64_t offset
    cdef bint wrap
    title = "shift"

    def __init__(self, str where, offset, wrap, int size):
        offset, self.wrap = _checks.integer(offset, "offset"), _checks.flag(wrap, "wrap")
        self.name, self.needs_keys = f"shift(offset={offset}, wrap={self.wrap}){where}", True
        self.offset = offset % size if self.wrap else max(-size, min(offset, size))

    cdef int sender_to(self, int position, int size) noexcept:
        return tc_sender_to(position, self.offset, self.wrap, size)

    cdef bint attempt(self, Delivery delivery) except -1:
        cdef Roster group = delivery.group
        cdef int sender, to, first = group.c.first, size = group.c.size
        cdef list layouts = [None] * group.c.count
        cdef bint has_objects = False
        for to in range(size):
            sender = self.sender_to(to, size)
            has_objects |= (<Layout>delivery.layouts[to]).has_sparse
            if sender >= 0 and group.is_here(to):
                layouts[to - first] = delivery.layouts[sender]
        if has_objects:
            pairs = [(self.sender_to(to, size), to) for to in range(size)]
            received = delivery.swap_objects({
                pair: delivery.own_objects(pair[0]) for pair in pairs if group.is_here(pair[0])})
            if received is None:
                return False
            for (sender, to), values in received.items():
                delivery.give_objects(to - first, dict(zip(delivery.objects_of(sender), values)))
        delivery.make_targets(layouts)
        for to in range(size):
            sender = self.sender_to(to, size)
            if sender >= 0 and (group.is_here(to) or group.is_here(sender)):
                delivery.add(delivery.layouts[sender],
                             delivery.targets[to - first] if group.is_here(to) else None,
                             delivery.sources[sender - first] if group.is_here(sender) else None,
                             sender, to)
        return delivery.run()
