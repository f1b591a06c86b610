# Each block's halo is filled from its neighbours. The schedule is in drivers/halos.c.

cdef tuple words = WORDS


@cython.final
cdef class BlockPlan(Plan):
    cdef str dtype_name
    cdef uint64_t digest


cdef BlockPlan plan_of(Leaves block):
    cdef BlockPlan plan = <BlockPlan>block.layout.find("halo")
    if plan is None:
        plan = BlockPlan.__new__(BlockPlan)
        plan.dtype_name = str(native(block.layout.dtype_at(0)))
        plan.digest = <int64_t>digest_of(plan.dtype_name)
        block.layout.keep("halo", plan, 1)
    return plan


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Request:
    """What one tower has brought. It keeps alive all that its `tc_call` points to."""

    cdef Leaves block
    cdef BlockPlan plan
    cdef object unit
    cdef tuple axes, num_splits, widths, boundaries
    cdef tc_array array
    cdef ptrdiff_t stride  # of a 1-D block, whose site has only a step
    cdef tc_halo *halos
    cdef uint64_t digest  # of the dtype, the unit and the constants

    def __dealloc__(self):
        PyMem_Free(self.halos)

    cdef int read_block(self, block, str label, Py_ssize_t position) except -1:
        self.block = read_values([block], leaf_structure(), label, position, None)
        if self.block.layout.kind_at(0) != DENSE:
            as_array(block, self.block.name(label, position, 0))  # which says what is wrong
        self.block.check_writable(label, position)
        self.plan = plan_of(self.block)
        if self.block.converted is not None:
            self.unit = getattr(self.block.meanings().get(0), "unit", None)
        self.array = tc_array_at(&self.block.layout.tables, 0, self.block.sites[0], &self.stride)
        return 0

    cdef int list_halos(self) except -1:
        cdef Py_ssize_t k, count = len(self.axes)
        cdef tc_halo *halo
        self.halos = <tc_halo *>PyMem_Malloc(count * sizeof(tc_halo))
        if self.halos == NULL:
            raise MemoryError()
        self.digest = self.plan.digest
        if self.unit is not None:
            self.digest += <int64_t>digest_of(self.unit.definition)
        for k in range(count):
            halo, boundary = self.halos + k, self.boundaries[k]
            halo[0] = tc_halo(self.axes[k], self.num_splits[k], self.widths[k], TC_KEEP, NULL)
            if isinstance(boundary, str):
                halo.boundary = <tc_boundary>(<int>TC_WRAP + <int>words.index(boundary))
            elif boundary is not None:
                halo.boundary, halo.value = TC_CONSTANT, (<cnp.ndarray?>boundary.item).data
                self.digest = self.digest * 0x9E3779B97F4A7C15UL + <int64_t>boundary.digest
        return 0

    cdef tuple describe(self):
        boundaries = tuple([each if each is None else str(each) for each in self.boundaries])
        return (self.block.layout.shape(0), self.plan.dtype_name, self.unit, self.axes,
                self.num_splits, self.widths, boundaries)


def read_request(Roster group not None, int index, block, width, axis, num_splits, boundary):
    """What the local tower `index` brings to the meeting. It may be an exception, for all to raise.
    """
    cdef Request request = Request.__new__(Request)
    try:
        request.read_block(block, group.block_label, group.c.first + index)
        request.axes = parse_axes(axis, request.array.ndim, "block")
        request.num_splits = parse_splits(num_splits, request.axes, group.c.size)
        request.widths = parse_widths(width, request.axes, "width")
        request.boundaries = parse_boundaries(boundary, request.axes,
                                              request.block.layout.dtype_at(0))
        request.list_halos()
    except Exception as error:
        return error
    return request


cdef int list_calls(Roster group, list requests, tc_call *calls) except -1:
    cdef Py_ssize_t i
    cdef Request request = None
    cdef OverlapSearch search
    if calls == NULL:
        raise MemoryError()
    for i in range(group.c.count):
        if isinstance(requests[i], Exception):
            raise requests.pop(i)
        request = <Request?>requests[i]
        calls[i].output, calls[i].digest = &request.array, request.digest
        calls[i].halos, calls[i].num_axes = request.halos, <int>len(request.axes)
    if group.c.count > 1:
        search = overlap_search(request.plan, group.c.count)
        for i, request in enumerate(requests):
            search.add(request.block, True, group.block_label, group.c.first + i)
        search.run()
    return 0


def exchange_halo(Roster group not None, list requests not None, bint last):
    cdef tc_call *calls = tc_new_calls(group.c.count, 0)
    cdef tc_record record = NO_RECORD
    cdef tc_team team = tc_current_team()
    cdef tc_status status
    try:
        list_calls(group, requests, calls)
        if group.link is not None:
            record = group.link.begin(0, 0)
        with nogil:
            status = tc_exchange_halos(&team, &group.c, record, calls)
    finally:
        free(calls)
    if status == TC_OK:
        group.finish(last)
        return [None] * len(requests)
    if group.link is not None:
        group.link.conclude(status)
    if status == TC_NO_MEMORY:
        raise MemoryError()
    everyones = group.all_values([(<Request>each).describe() for each in requests])
    halo_rules.refuse([halo_rules.Request(*each) for each in everyones], group.noun)
