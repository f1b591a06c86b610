# The C API's collectives and fills. Each finds the calling thread's tower, and needs no GIL.
# It uses meeting, plans, ports, roster and run.

cdef PyTypeObject *EXCHANGE_TYPE = <PyTypeObject *>Exchange


cdef inline tc_call new_call(tc_call_kind kind, int option, bint wrap, tc_dtype dtype,
                             const tc_array *input, const tc_array *output) noexcept nogil:
    cdef tc_call call
    call.kind, call.option, call.wrap, call.dtype = kind, option, wrap, dtype
    call.input, call.output, call.verdict = input, output, tc_verdict(TC_OK, 0, 0)
    return call


cdef int tower_id() noexcept nogil:
    if not is_in_tower():
        return -1
    return (<Seat>own_seat).meeting.group.c.first + (<Seat>own_seat).index


cdef int num_towers() noexcept nogil:
    return (<Seat>own_seat).meeting.group.c.size if is_in_tower() else -1


cdef tc_status call_from_c(const tc_call *call) noexcept nogil:
    """Meet the other towers. A caller that holds the GIL releases it meanwhile, or the others could
    never arrive."""
    if not is_in_tower():
        return TC_NOT_IN_TOWER
    cdef void *state = drop_gil() if thread_state() == (<Seat>own_seat).tower.thread_state else NULL
    cdef tc_status status = (<Seat>own_seat).meet_from_c(call)
    if state != NULL:
        take_gil(state)
    return status


cdef tc_status barrier_from_c() noexcept nogil:
    cdef tc_call call = new_call(TC_BARRIER, 0, False, TC_BOOL, NULL, NULL)
    return call_from_c(&call)


cdef tc_status all_reduce_from_c(tc_op op, tc_dtype dtype, const tc_array *input,
                                 const tc_array *output) noexcept nogil:
    cdef tc_call call = new_call(TC_ALL_REDUCE, op, False, dtype, input, output)
    return call_from_c(&call)


cdef tc_status shift_from_c(const tc_array *input, const tc_array *output, int offset,
                            int wrap) noexcept nogil:
    cdef tc_call call = new_call(TC_SHIFT, offset, wrap != 0, TC_BOOL, input, output)
    return call_from_c(&call)


def connect_for_c(Roster group not None, list pairs not None, Run run not None):
    """Create the pipes that the towers here lack. The tower that leads the meeting calls it."""
    run.wiring.connect(run, group, [pair for own in pairs for pair in own])
    return pairs


cdef tc_status connect_from_c(const tc_plan *plan) noexcept with gil:
    cdef Seat seat = <Seat>own_seat
    try:
        seat.meet("exchange_halo(...) from C", connect_for_c, seat.tower.run,
                  pairs_in(plan, seat.tower.port.tower))
    except BaseException as error:
        seat.tower.run.fail(error, seat.tower.local)
        return TC_CANCELLED
    return TC_OK


cdef tc_status fill_for_c(const tc_plan *plan, const tc_array *arrays, uint64_t digest,
                          int halves) noexcept nogil:
    cdef void *state = drop_gil() if thread_state() == (<Seat>own_seat).tower.thread_state else NULL
    tc_leave_queue()
    cdef tc_status status = run_fill((<Seat>own_seat).tower, plan, arrays, digest, halves)
    if state != NULL:
        take_gil(state)
    return conclude_for_c((<Seat>own_seat).tower, status)


cdef tc_status exchange_halo_from_c(const tc_array *block, int num_axes,
                                    const tc_halo *halos) noexcept nogil:
    cdef tc_call call = new_call(TC_EXCHANGE_HALO, 0, False, TC_BOOL, NULL, NULL)
    cdef tc_halo_axis axes[TC_MAX_DIMS]
    cdef tc_halo_plan plan
    cdef int k
    if not is_in_tower():
        return TC_NOT_IN_TOWER
    if num_axes > TC_MAX_DIMS or num_axes and halos == NULL:
        num_axes = -1
    for k in range(num_axes):
        axes[k].axis, axes[k].num_splits = halos[k].axis, halos[k].num_splits
        axes[k].width = halos[k].width
        axes[k].boundaries[0] = axes[k].boundaries[1] = halos[k].boundary
        axes[k].values[0] = axes[k].values[1] = halos[k].value
    call.verdict = tc_plan_halos(&plan, tower_id(), num_towers(), NULL, 1, block, num_axes, axes)
    if not call.verdict.status:
        call.verdict.status = tc_prepare_fill(&(<Seat>own_seat).tower.port, &plan.base)
    cdef tc_status status = call_from_c(&call)
    if status == TC_UNCONNECTED:
        status = connect_from_c(&plan.base)
    if status == TC_OK:
        status = fill_for_c(&plan.base, block, call.verdict.digest, BEGIN | END)
    tc_drop_fill(&(<Seat>own_seat).tower.port, &plan.base)
    tc_close_halo_plan(&plan)
    return status


cdef tc_status check_arrays(Layout layout, size_t count, const tc_array *arrays,
                            const tc_dtype *dtypes, bint must_add) noexcept nogil:
    """Check a C caller's arrays against the dense leaves of the planned layout."""
    cdef const tc_layout *planned = &layout.tables
    cdef const tc_array *a = arrays
    cdef size_t leaf, size, earlier, number = 0
    cdef int d
    for leaf in range(planned.count):
        if layout.kind_at(leaf) != DENSE:
            continue
        if number == count or a == NULL or tc_count(a, &size):
            return TC_INVALID_ARGUMENT
        if (a.ndim != planned.ndims[leaf] or <ptrdiff_t>a.itemsize != planned.itemsizes[leaf]
                or dtypes != NULL and <ptrdiff_t>dtypes[number] != layout.codes[leaf]):
            return TC_SHAPE_MISMATCH
        for d in range(a.ndim):
            if a.shape[d] != planned.shapes[planned.shape_at[leaf] + d]:
                return TC_SHAPE_MISMATCH
        if must_add and layout.codes[leaf] < 0:
            return TC_UNSUPPORTED
        for earlier in range(number if must_add and size else 0):
            if arrays[earlier].data == a.data:
                return TC_INVALID_ARGUMENT
        a, number = a + 1, number + 1
    return TC_OK if number == count else TC_INVALID_ARGUMENT


cdef tc_status watched_fill(const tc_plan *plan, const tc_array *arrays, uint64_t digest,
                            int halves, bint adds) noexcept with gil:
    """A fill under a trace or `sequential=True`, which need the GIL."""
    tower = (<Seat>own_seat).tower
    try:
        start = tower.begin_trace()
        status = fill_for_c(plan, arrays, digest, halves)
        tower.end_trace("add_back" if adds else "fill", start)
        return status
    except BaseException as error:
        tower.run.fail(error, tower.local)
        return TC_CANCELLED


cdef tc_status use_plan(void *exchange, size_t count, const tc_array *arrays,
                        const tc_dtype *dtypes, bint adds, int halves) noexcept nogil:
    if exchange == NULL or (<PyObject *>exchange).ob_type != EXCHANGE_TYPE:
        return TC_INVALID_ARGUMENT
    if not (<Exchange>exchange).is_mine():
        return TC_NOT_IN_TOWER
    if (<Exchange>exchange).is_filling() != (halves == END):
        return TC_INVALID_ARGUMENT
    cdef uint64_t digest = (<Exchange>exchange).digest + adds
    cdef const tc_plan *plan = ((<Exchange>exchange).plan.adding if adds else
                                (<Exchange>exchange).plan.copying)
    cdef tc_status status = TC_UNSUPPORTED if plan == NULL else check_arrays(
        (<Exchange>exchange).plan.layout, count, arrays, dtypes, adds)
    if status:
        return status
    if (<Seat>own_seat).tower.is_watched:
        return watched_fill(plan, arrays, digest, halves, adds)
    return fill_for_c(plan, arrays, digest, halves)


cdef tc_status fill_from_c(void *exchange, size_t count, const tc_array *arrays,
                           const tc_dtype *dtypes) noexcept nogil:
    return use_plan(exchange, count, arrays, dtypes, False, BEGIN | END)


cdef tc_status add_back_from_c(void *exchange, size_t count, const tc_array *arrays,
                               const tc_dtype *dtypes) noexcept nogil:
    return use_plan(exchange, count, arrays, dtypes, True, BEGIN | END)


cdef tc_status begin_fill_from_c(void *exchange, size_t count, const tc_array *arrays,
                                 const tc_dtype *dtypes) noexcept nogil:
    return use_plan(exchange, count, arrays, dtypes, False, BEGIN)


cdef tc_status end_fill_from_c(void *exchange, size_t count, const tc_array *arrays,
                               const tc_dtype *dtypes) noexcept nogil:
    return use_plan(exchange, count, arrays, dtypes, False, END)
