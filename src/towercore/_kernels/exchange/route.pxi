# `route`, which sends each row to the tower that its sender names.
# It uses blocks, collective, delivery, parcels and roster.
#
# The numbers of rows change from call to call, so the ranks compare only the shape and dtype of a
# row. They then swap their counts, and each row is copied once: to its result, or to a message for
# its rank.

cdef Layout rowless(Layout layout):
    """The same leaves with no rows, in native byte order."""
    return with_rows(layout, 0)


cdef Layout with_rows(Layout layout, Py_ssize_t num_rows):
    cdef cnp.npy_intp shape[TC_MAX_DIMS]
    cdef Draft draft = new_draft()
    for leaf in range(layout.count):
        if layout.kind_at(leaf) != DENSE:
            draft.add_same(layout, leaf)
            continue
        memcpy(shape, layout.shape_at(leaf), layout.ndim_at(leaf) * sizeof(cnp.npy_intp))
        shape[0], dtype = num_rows, native(layout.dtype_at(leaf))
        draft.add(DENSE, <void *>dtype, layout.ndim_at(leaf), shape)
    return draft.finish(layout.structure)


@cython.final
cdef class SortedRows:
    """The numbers of one tower's rows, in order of their destinations."""

    cdef cnp.ndarray memory
    cdef Py_ssize_t count
    cdef ptrdiff_t *rows
    cdef ptrdiff_t *starts  # [destination], and then `count`
    cdef ptrdiff_t *counts  # [destination]

    cdef rows_for(self, Py_ssize_t to):
        return self.memory[self.starts[to]:self.starts[to + 1]]


cdef SortedRows sort_rows(Roster group, Py_ssize_t position, to):
    cdef SortedRows s = SortedRows.__new__(SortedRows)
    cdef size_t odd, size = group.c.size
    cdef cnp.ndarray keys
    if (cnp.PyArray_CheckExact(to) and cnp.PyArray_ISCARRAY_RO(to) and cnp.PyArray_NDIM(to) == 1
            and (<cnp.ndarray>to).descr is INT64):
        keys = to
    else:
        keys = row_rules.numbers_in(to, f"{group.noun} {position}", "to")
    cdef const int64_t *data = <const int64_t *>keys.data
    s.count = keys.shape[0]
    s.memory = empty((s.count + 2 * size + 1,), INTP)
    s.rows = <ptrdiff_t *>s.memory.data
    s.starts, s.counts = s.rows + s.count, s.rows + s.count + size + 1
    if s.count * sizeof(int64_t) < GIL_BYTES:
        odd = tc_sort_rows(data, s.count, size, s.rows, s.starts, s.counts)
    else:
        with nogil:
            odd = tc_sort_rows(data, s.count, size, s.rows, s.starts, s.counts)
    if odd < <size_t>s.count:
        raise InvalidArgumentError(
            f"{group.noun} {position}: row {odd} of to is {keys[odd]}, but a destination must be "
            f"from 0 to {size - 1}")
    for i in range(size):
        s.counts[i] = s.starts[i + 1] - s.starts[i]
    return s


@cython.final
cdef class Route(Joining):
    """A tower's `to` travels in `Delivery.weights`, where a reduction has its weight."""

    title = "route"

    def __init__(self, str where):
        self.name, self.axis, self.split_axis = f"route(...){where}", 0, 0

    cdef int read_early(self, Delivery delivery, Py_ssize_t index, tree, to, out) except -1:
        try:
            to = sort_rows(delivery.group, delivery.group.c.first + index, to)
        except Exception:
            pass  # `check_rows` tries again at the meeting, so that all towers get the error.
        return Joining.read_early(self, delivery, index, tree, to, None)

    cdef int check_rows(self, Delivery delivery) except -1:
        cdef Roster group = delivery.group
        cdef Leaves source
        cdef list tos = delivery.weights or [None] * group.c.count
        delivery.weights = tos
        for i in range(len(tos)):
            source = delivery.sources[i]
            if type(tos[i]) is not SortedRows:
                tos[i] = sort_rows(group, group.c.first + i, tos[i])
            for leaf in range(source.layout.count):
                if source.layout.kind_at(leaf) == DENSE and source.layout.ndim_at(leaf) and (
                        source.layout.shape_at(leaf)[0] == (<SortedRows>tos[i]).count):
                    continue
                value = source.array(leaf) if source.layout.kind_at(leaf) == DENSE else (
                    source.values[leaf])
                row_rules.check_rows(value, (<SortedRows>tos[i]).count,
                                     source.name(group.label, group.c.first + i, leaf))
        return 0

    cdef list remarks(self, Delivery delivery):
        self.check_rows(delivery)
        return Joining.remarks(self, delivery)

    cdef bint guess(self, Delivery delivery) except -1:
        """Guess that the other ranks' rows have the same shapes and dtypes as this one's."""
        cdef Leaves source
        cdef Layout model = None, own
        self.check_rows(delivery)
        for source in delivery.sources:
            if source.layout.has_sparse or source.converted is not None and source.meanings():
                return False
            own = rowless(source.layout)
            model = model or own
            if own is not model and own.digest != model.digest or not own.structure.is_literal:
                return False
        delivery.digest = (model.known_digest or <int64_t>model.digest) | 1
        return True

    cdef list cut_object(self, Delivery delivery, Py_ssize_t index, Py_ssize_t leaf):
        cdef SortedRows sorting = delivery.weights[index]
        return objects.take_rows((<Leaves>delivery.sources[index]).values[leaf],
                                 [sorting.rows_for(to) for to in range(delivery.group.c.size)])

    cdef bint swap_counts(self, Delivery delivery, ptrdiff_t *incoming) except -1:
        """Fill `incoming[sender][local tower]` with numbers of rows. False if the ranks' guesses
        differ."""
        cdef Roster group = delivery.group
        cdef Py_ssize_t other, end, first = group.c.first, count = group.c.count
        cdef size_t word = sizeof(ptrdiff_t)
        cdef SortedRows sorting
        for i in range(count):
            memcpy(incoming + (first + i) * count, (<SortedRows>delivery.weights[i]).counts + first,
                   count * word)
        if group.link is None:
            return True
        cdef ByteRoutes routes = ByteRoutes.__new__(ByteRoutes, group.link.c.size * (count + 1))
        other = 0
        while other < group.c.size:
            end = other + 1
            while end < group.c.size and group.c.ranks[end] == group.c.ranks[other]:
                end += 1
            if other != first:
                for sorting in delivery.weights:
                    routes.add(group.c.ranks[other], sorting.counts + other, (end - other) * word,
                               True)
                routes.add(group.c.ranks[other], incoming + other * count,
                           (end - other) * count * word, False)
            other = end
        return routes.run(group.link, delivery.digest, False)

    cdef int move_rows(self, Delivery delivery, ptrdiff_t *incoming) except -1:
        """Copy the rows to their results or to messages. Both ranks of a pair list the routes
        between them by leaf, then by receiver, and then by sender."""
        cdef Roster group = delivery.group
        cdef Py_ssize_t i, sender, to, leaf, first = group.c.first, count = group.c.count
        cdef Py_ssize_t size = group.c.size, num_pairs = 0, num_leaving = 0, num_reads = 0
        cdef Layout layout = (<Leaves>delivery.sources[0]).layout
        cdef Order order = None if delivery.orders is None else delivery.orders[0]
        cdef SortedRows sorting
        cdef Leaves source
        cdef size_t row_bytes, nbytes, all_row_bytes = 0
        cdef ptrdiff_t num_rows
        for i in range(count):
            sorting = delivery.weights[i]
            num_leaving += sorting.count - sorting.starts[first + count] + sorting.starts[first]
            for to in range(size):
                num_pairs += (sorting.counts[to] > 0) + (incoming[to * count + i] > 0)
        for leaf in range(layout.count):
            all_row_bytes += row_bytes_of(layout, leaf)
        cdef cnp.ndarray leaving = empty((num_leaving * all_row_bytes,), BYTE)
        cdef cnp.ndarray table = empty((num_pairs * layout.count * sizeof(tc_row_read),), BYTE)
        cdef tc_row_read *reads = <tc_row_read *>table.data
        cdef ByteRoutes routes = ByteRoutes.__new__(ByteRoutes, num_pairs * layout.count)
        cdef char *message = leaving.data
        cdef char *place = NULL
        for i in range(layout.count):
            leaf = i if order is None else order.leaves[i]
            row_bytes = row_bytes_of(layout, leaf)
            for to in range(size if row_bytes else 0):
                if group.is_here(to):
                    place = (<Leaves>delivery.targets[to - first]).sites[leaf].data
                for sender in range(0 if group.is_here(to) else first,
                                    size if group.is_here(to) else first + count):
                    if group.is_here(to):
                        num_rows = incoming[sender * count + to - first]
                    else:
                        num_rows = (<SortedRows>delivery.weights[sender - first]).counts[to]
                        place, message = message, message + num_rows * row_bytes
                    nbytes = num_rows * row_bytes
                    if nbytes and group.is_here(sender):
                        source = delivery.sources[sender - first]
                        sorting = delivery.weights[sender - first]
                        reads[num_reads] = tc_row_read(
                            &source.layout.tables, leaf, source.sites[leaf],
                            sorting.rows + sorting.starts[to], num_rows, place)
                        num_reads += 1
                    if nbytes and group.is_here(sender) != group.is_here(to):
                        routes.add(group.c.ranks[sender if group.is_here(to) else to], place,
                                   nbytes, group.is_here(sender))
                    place += nbytes
        cdef tc_team team = tc_current_team()
        if layout.nbytes * count < GIL_BYTES:
            tc_read_all_rows(&team, reads, num_reads)
        else:
            with nogil:
                tc_read_all_rows(&team, reads, num_reads)
        return group.link is None or routes.run(group.link, delivery.digest, False)

    cdef bint attempt(self, Delivery delivery) except -1:
        cdef Roster group = delivery.group
        cdef Py_ssize_t i, sender, total, count = group.c.count
        cdef Cut cut
        if delivery.layouts is not None:
            cut = joined(delivery.layouts, group.c.first, 0)
            if cut is None or cut.whole.has_sparse and not self.send_objects(delivery, 0):
                return False
        cdef cnp.ndarray table = empty((group.c.size * count,), INTP)
        cdef ptrdiff_t *incoming = <ptrdiff_t *>table.data
        if not self.swap_counts(delivery, incoming):
            return False
        cdef list layouts = []
        for i in range(count):
            total = 0
            for sender in range(group.c.size):
                total += incoming[sender * count + i]
            layouts.append(with_rows((<Leaves>delivery.sources[i]).layout, total))
        delivery.make_targets(layouts)
        return self.move_rows(delivery, incoming)


cdef size_t row_bytes_of(Layout layout, Py_ssize_t leaf) noexcept:
    cdef size_t nbytes = layout.tables.itemsizes[leaf] if layout.kind_at(leaf) == DENSE else 0
    for d in range(1, layout.ndim_at(leaf)):
        nbytes *= layout.shape_at(leaf)[d]
    return nbytes
