# Refuses a call that would write to memory that it also uses in another way.
# It uses layout and leaves.

cdef enum:
    MAX_CLEARED = 256
    FEW_LEAVES = 16  # Comparing the ranges of so few is as quick as looking them up.


@cython.final
@cython.freelist(4)
@cython.no_gc
cdef class OverlapSearch:
    """Collects a call's operands, and looks for a written leaf that overlaps another.

    The search costs more than moving small arrays does. Its answer depends only on layouts and
    sites, and a loop passes the same ones again and again, so the plan remembers those that passed.
    """

    def __dealloc__(self):
        PyMem_Free(self.operands)

    cdef int add(self, Leaves leaves, bint written, label, Py_ssize_t number,
                 Leaves twin=None) except -1:
        """Add an operand. `label` and `number` name its leaves in messages.

        A leaf with the same site in `twin` is left out, since another operand covers it.
        The caller keeps the arguments alive until the search has run.
        """
        if twin is leaves:
            return 0
        if self.num_operands == self.room:
            raise AssertionError("the search was made for fewer operands")
        self.operands[self.num_operands] = Operand(
            <PyObject *>leaves, <PyObject *>twin, <PyObject *>label, number, self.num_leaves,
            written)
        self.num_operands += 1
        self.num_leaves += leaves.layout.count
        self.fingerprint[0] = mix(mix(self.fingerprint[0], leaves.fingerprint[0]), written)
        self.fingerprint[1] = mix(mix(self.fingerprint[1], leaves.fingerprint[1]),
                                  leaves.layout.code)
        return 0

    cdef int run(self) except -1:
        names = self.search(True)
        if names is not None:
            raise InvalidArgumentError(" overlaps ".join(names))
        return 0

    cdef bint finds_overlap(self, bint is_exact) except -1:
        """Unless it `is_exact`, leaves whose ranges of addresses meet count as overlapping."""
        return self.search(is_exact) is not None

    cdef list search(self, bint is_exact):
        """None if nothing overlaps. Otherwise a list, with two leaves' names if it `is_exact`."""
        cdef dict cleared = self.plan.cleared
        if cleared and cleared.get(self.fingerprint[0]) == self.fingerprint[1]:
            return None
        if self.num_leaves > INT32_MAX:
            raise InvalidArgumentError(f"the trees have more than {INT32_MAX} leaves together")
        cdef tc_span *spans = <tc_span *>PyMem_Malloc(
            self.num_leaves * (sizeof(tc_span) + 2 * sizeof(uint64_t)))
        if spans == NULL:
            raise MemoryError()
        cdef size_t num_met = tc_keep_overlapping(spans, self.list_spans(spans),
                                                  <uint64_t *>(spans + self.num_leaves))
        try:
            names = self.settle(spans, num_met) if num_met and is_exact else []
            if num_met and (names or not is_exact):
                return names
        finally:
            PyMem_Free(spans)
        if num_met or self.num_leaves > FEW_LEAVES:
            if len(cleared) >= MAX_CLEARED:
                cleared.clear()
            cleared[self.fingerprint[0]] = self.fingerprint[1]
        return None

    cdef size_t list_spans(self, tc_span *spans) noexcept:
        cdef size_t count = 0
        cdef Py_ssize_t i
        for i in range(self.num_operands):
            count += spans_of(self.operands + i, <Leaves>self.operands[i].leaves, spans + count)
        return count

    cdef list settle(self, const tc_span *spans, size_t count):
        """Of leaves whose ranges of addresses meet, the names of two that share a value, if any."""
        cdef const Operand *operand = self.operands
        cdef size_t i
        uses, places = [], []
        for i in range(count):
            while spans[i].id >= operand.first + (<Leaves>operand.leaves).layout.count:
                operand += 1
            leaf = spans[i].id - operand.first
            uses.append(Use((<Leaves>operand.leaves).array(leaf), spans[i].written,
                            leaf if self.by_leaf else -1, i))
            places.append((operand - self.operands, leaf))
        names = []
        for use in find_conflict(uses) or ():
            i, leaf = places[use.position]
            operand = self.operands + i
            names.append((<Leaves>operand.leaves).name(<object>operand.label, operand.number, leaf))
        return names


cdef size_t spans_of(const Operand *operand, Leaves leaves, tc_span *spans) noexcept:
    cdef ptrdiff_t strides[TC_MAX_DIMS]
    cdef const tc_layout *layout = &leaves.layout.tables
    cdef const tc_site *sites = leaves.sites
    cdef Leaves twin = <Leaves>operand.twin
    cdef tc_array view
    cdef size_t leaf, nbytes, count = 0
    for leaf in range(layout.count):
        nbytes = layout.ends[leaf] - tc_start_of(layout, leaf)
        if not nbytes or (
                twin is not None and twin.sites[leaf].data == sites[leaf].data
                and twin.layout.tables.itemsizes[leaf] == layout.itemsizes[leaf]
                and tc_same_site(layout, leaf, sites[leaf], twin.sites[leaf])):
            continue
        spans[count].low = <size_t>sites[leaf].data
        spans[count].high = spans[count].low + nbytes
        if sites[leaf].steps != NULL:
            view = tc_array_at(layout, leaf, sites[leaf], strides)
            tc_span_of(&view, spans + count)
        spans[count].id = <uint32_t>(operand.first + leaf)
        spans[count].written = operand.written and not leaves.doubts[leaf] & UNTOUCHED
        count += 1
    return count


cdef OverlapSearch overlap_search(Plan plan, Py_ssize_t num_operands, bint by_leaf=False):
    """With `by_leaf`, leaves at one position of several trees may be the very same view."""
    cdef OverlapSearch search = OverlapSearch.__new__(OverlapSearch)
    search.operands = <Operand *>PyMem_Malloc(num_operands * sizeof(Operand))
    if search.operands == NULL:
        raise MemoryError()
    search.plan, search.room, search.by_leaf = plan, num_operands, by_leaf
    return search


cpdef bint might_overlap(list targets, list sources) except -1:
    """Whether the range of one of these arrays or `Leaves` that is written meets any other's."""
    cdef list operands = [each if type(each) is Leaves else read_array(each, "an array")
                          for each in targets + sources]
    cdef OverlapSearch search = overlap_search(Plan.__new__(Plan), len(operands))
    for i in range(len(operands)):
        search.add(operands[i], i < len(targets), None, 0)
    return search.finds_overlap(False)
