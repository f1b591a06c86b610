# The collectives of the C API, which find the calling thread's tower.

cdef inline bint is_in_tower() noexcept nogil:
    return own_seat != NULL and not (<Seat>own_seat).tower.is_waiting


cdef int tower_id() noexcept nogil:
    if not is_in_tower():
        return -1
    return (<Seat>own_seat).meeting.group.c.first + (<Seat>own_seat).index


cdef int num_towers() noexcept nogil:
    return (<Seat>own_seat).meeting.group.c.size if is_in_tower() else -1


cdef tc_status call_from_c(const tc_call *call) noexcept nogil:
    """A caller that has the GIL gives it up meanwhile, or the other towers could never arrive."""
    if not is_in_tower():
        return TC_NOT_IN_TOWER
    cdef void *state = drop_gil() if thread_state() == (<Seat>own_seat).tower.thread_state else NULL
    cdef tc_status status = (<Seat>own_seat).meet_from_c(call)
    if state != NULL:
        take_gil(state)
    return status


cdef tc_status barrier_from_c() noexcept nogil:
    cdef tc_call call = tc_call(TC_BARRIER, 0, False, TC_BOOL, NULL, NULL, NULL, 0, 0)
    return call_from_c(&call)


cdef tc_status all_reduce_from_c(tc_op op, tc_dtype dtype, const tc_array *input,
                                 const tc_array *output) noexcept nogil:
    cdef tc_call call = tc_call(TC_ALL_REDUCE, op, False, dtype, input, output, NULL, 0, 0)
    return call_from_c(&call)


cdef tc_status shift_from_c(const tc_array *input, const tc_array *output, int offset,
                            int wrap) noexcept nogil:
    cdef tc_call call = tc_call(TC_SHIFT, offset, wrap != 0, TC_BOOL, input, output, NULL, 0, 0)
    return call_from_c(&call)


cdef tc_status exchange_halo_from_c(const tc_array *block, int num_axes,
                                    const tc_halo *halos) noexcept nogil:
    cdef tc_call call = tc_call(TC_EXCHANGE_HALO, 0, False, TC_BOOL, NULL, block, halos, num_axes,
                                0)
    return call_from_c(&call)


cdef void fill_in_tower_functions(tc_api *api) noexcept:
    api.tower_id, api.num_towers = tower_id, num_towers
    api.barrier, api.all_reduce, api.shift = barrier_from_c, all_reduce_from_c, shift_from_c
    api.exchange_halo = exchange_halo_from_c
