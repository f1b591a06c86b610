# The base classes of the collectives of trees, with the steps that every one of them takes.
# It uses blocks, delivery, link and roster.

cdef enum:
    NUM_KNOWN = 256  # the size of the cache of `collective_of`

cdef list known_collectives = [None] * NUM_KNOWN


cdef class Collective:
    """One kind of collective with its options, which the subclass's constructor checks.

    `name` describes the call in error messages, and all towers must have the same. It ends with
    `where`, which says in which group the call is made.

    Each tower encodes its tree as dense leaves and a header. Usually the header is only the layout,
    and the other ranks' layouts can be guessed. So a rank plans at once, and sends a digest of its
    guess with the first round. If the digests differ, nothing has been written yet, and the ranks
    swap headers and plan again. Headers that have labels, units or unusual keys, or that do not fit
    each other, are first reconciled in Python.
    """

    cdef readonly str name
    cdef str where
    cdef tuple options
    cdef bint needs_keys  # whether a result may have the containers of another rank's tree

    @cython.final
    cdef bint is_made_of(self, kind, str where, tuple options) noexcept:
        if type(self) is not kind or self.where is not where or len(self.options) != len(options):
            return False
        for i in range(len(options)):
            if self.options[i] is not options[i]:
                return False
        return True

    cdef Leaves encode(self, tree, str label, Py_ssize_t position):
        return read(tree, label, position)

    cdef int read_early(self, Delivery delivery, Py_ssize_t index, tree, weight, out) except -1:
        """Read one tower's tree and `out` before it meets the others, while its core has them
        cached.

        A tree that cannot be read is left as it is. The tower that leads the meeting reads it
        again, so that all towers get the error.
        """
        try:
            tree = self.encode(tree, delivery.group.label, delivery.group.c.first + index)
            if out is not None and out is not tree_of(tree):
                out = read(out, "out{at}")
        except Exception:
            pass
        delivery.sources[index], delivery.outs[index] = tree, out
        if weight is not None:
            with cython.critical_section(delivery):
                if delivery.weights is None:
                    delivery.weights = [None] * len(delivery.sources)
            delivery.weights[index] = weight
        return 0

    cdef list remarks(self, Delivery delivery):
        """For each tower of this process, what its header has besides the layout, or None."""
        found = [(<Leaves>source).meanings() for source in delivery.sources]
        return [headers.Remarks(meanings) if meanings else None for meanings in found]

    cdef bint guess(self, Delivery delivery) except -1:
        """Guess the other ranks' layouts. Returns False if the headers have to be swapped."""
        return delivery.guess_layouts(self.name, True)

    cdef bint attempt(self, Delivery delivery) except -1:
        """Plan and run. Returns False if the layouts do not fit, or the ranks' guesses differ."""
        raise NotImplementedError

    cdef int reconcile(self, Delivery delivery) except -1:
        """Make the swapped headers fit, so that the next attempt succeeds, or else raise."""
        raise NotImplementedError

    cdef list perform(self, Delivery delivery, bint last):
        """Run the whole collective, and return the results of this process's towers.

        `last` says that it is the last step of its guarded call. No agreement then follows, so a
        failure to decode is raised on this rank alone.
        """
        cdef Link link = delivery.link
        cdef uint64_t round = 0 if link is None else link.c.round
        cdef Py_ssize_t i, first = delivery.group.c.first
        cdef list sources = delivery.sources
        delivery.is_last = last
        for i in range(len(sources)):
            if type(sources[i]) is not Leaves:
                sources[i] = self.encode(sources[i], delivery.group.label, first + i)
            out = delivery.outs[i] if i < len(delivery.outs) else None
            if out is not None and out is tree_of(sources[i]):
                delivery.outs[i] = sources[i]
        try:
            if self.guess(delivery) and self.attempt(delivery):
                return delivery.decode()
        except Exception:
            # Until the ranks have agreed, the cause may be a wrong guess.
            if link is None or link.c.round != round or link.c.is_stopped:
                raise
        delivery.sources = sources
        if not (delivery.swap_headers(self.name, self.remarks(delivery), self.needs_keys)
                and self.attempt(delivery)):
            self.reconcile(delivery)
            if not self.attempt(delivery):
                raise AssertionError("the headers have been reconciled")
        return delivery.decode()


cpdef Collective collective_of(kind, str where, tuple options):
    """Return ``kind(where, *options)``, from a cache if possible.

    A loop passes the very same objects each time, so the cache is keyed by their addresses. It
    holds only collectives whose options are immutable.
    """
    cdef uint64_t code = mix(<uintptr_t><void *>kind, <uintptr_t><void *>where)
    cdef Py_ssize_t i, count = len(options)
    for i in range(count):
        code = mix(code, <uintptr_t>PyTuple_GET_ITEM(options, i))
    cdef Collective collective
    for way in range(2):
        collective = <Collective>known_collectives[code % NUM_KNOWN ^ way]
        if collective is not None and collective.is_made_of(kind, where, options):
            return collective
    collective = kind(where, *options)
    if all([type(option) in (int, str, bool) for option in options]):
        collective.where, collective.options = where, options
        known_collectives[code % NUM_KNOWN ^ 1] = known_collectives[code % NUM_KNOWN]
        known_collectives[code % NUM_KNOWN] = collective
    return collective


cdef class Copying(Collective):
    """A collective in which a result is a copy of one tower's tree."""

    cdef int sender_to(self, int position, int size) noexcept:
        """The position of the tower whose tree this position gets, or -1 for none."""
        return -1

    cdef int reconcile(self, Delivery delivery) except -1:
        cdef Roster group = delivery.group
        cdef list numbers = [None if group.is_here(position) else header[1]
                             for position, header in enumerate(delivery.headers)]
        senders = [self.sender_to(group.c.first + i, group.c.size) for i in range(group.c.count)]
        delivery.orders = [Order(np.argsort(each)) if each else None for each in numbers]
        delivery.extras = [
            None if sender < 0 else headers.extras_of(delivery.headers[sender][2], numbers[sender])
            for sender in senders]
        return 0


cdef class Joining(Collective):
    """A collective that joins leaves along `axis`.

    Columns, sparse leaves, and leaves whose axis is None travel as Python objects.
    """

    cdef object axis, split_axis

    cdef Leaves encode(self, tree, str label, Py_ssize_t position):
        cdef list values = []
        cdef Structure structure = walk_tree(tree, values, False, is_shard_leaf)
        cdef dict kept = None
        axes = axes_in(structure, self.axis)
        for leaf, value in enumerate(values):
            is_joined = type(axes) is int or axes[leaf] is not None
            if value is None or is_joined and cnp.PyArray_CheckExact(value):
                continue
            placeholder = (objects.COLUMN if is_joined and is_column(value) else
                           objects.placeholder_of(value, is_joined, structure, leaf))
            if placeholder is not None:
                kept = kept or {}
                values[leaf], kept[leaf] = placeholder, value
        cdef Leaves leaves = read_values(values, structure, label, position, None)
        for leaf, value in kept.items() if kept else ():
            values[leaf] = value
        leaves.tree = tree
        return leaves

    cdef int reconcile(self, Delivery delivery) except -1:
        cdef Roster group = delivery.group
        layouts, trees, order, extras = headers.fit_joins(
            delivery.headers, delivery.sources, group.c.first, group.noun, self.axis,
            self.split_axis)
        delivery.sources = [self.encode(tree, group.label, group.c.first + i)
                            for i, tree in enumerate(trees)]
        layouts[group.c.first:group.c.first + group.c.count] = [
            (<Leaves>source).layout for source in delivery.sources]
        delivery.layouts, delivery.extras = layouts, [extras] * len(delivery.outs)
        delivery.orders = None if order is None else [Order(order)] * group.c.size
        return 0

    cdef dict join_objects(self, Delivery delivery, axes, list by_sender):
        cdef Structure structure = (<Leaves>delivery.sources[0]).layout.structure
        cdef dict joins = {}
        cdef object items
        for i, leaf in enumerate(delivery.objects_of(delivery.group.c.first)):
            axis = axes if type(axes) is int else axes[leaf]
            parts = [theirs[i] for theirs in by_sender]
            items = []
            for part in parts:
                if type(part) is not list or axis != 0:
                    items = objects.join(parts, axis, delivery.group.noun, structure, leaf)
                    break
                items.extend(part)
            joins[leaf] = items
        return joins

    cdef list cut_object(self, Delivery delivery, Py_ssize_t index, Py_ssize_t leaf):
        """Cut one leaf of this process's tower `index` into a piece for each tower."""
        raise NotImplementedError

    cdef bint send_objects(self, Delivery delivery, axes) except -1:
        """Exchange the pieces of objects, and join them. Returns False if the guesses differ."""
        cdef Roster group = delivery.group
        cdef dict sent = {}
        for i in range(group.c.count):
            sender = group.c.first + i
            pieces = [self.cut_object(delivery, i, leaf) for leaf in delivery.objects_of(sender)]
            sent.update({(sender, to): own for to, own in enumerate(zip(*pieces))})
        received = delivery.swap_objects(sent)
        for i in range(0 if received is None else group.c.count):
            by_sender = [received[sender, group.c.first + i] for sender in range(group.c.size)]
            delivery.give_objects(i, self.join_objects(delivery, axes, by_sender))
        return received is not None
