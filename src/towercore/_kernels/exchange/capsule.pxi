# The capsule through which other extensions reach the C API.
# It uses c_api.


cdef extern from "towercore.h" nogil:
    tc_status tc_stream_open(const char *, size_t, tc_stream **)
    tc_stream_info tc_stream_describe(const tc_stream *)
    tc_status tc_stream_step(tc_stream *, size_t, const size_t *, const void *, void *)
    tc_status tc_stream_reset(tc_stream *, size_t, const size_t *)
    void tc_stream_close(tc_stream *)

cdef tc_api api
api.version = TC_API_VERSION
api.status_message = tc_status_message
api.current_team = tc_exported_team
api.pack, api.unpack = tc_pack, tc_unpack
api.partition, api.unpartition = tc_partition, tc_unpartition
api.reduce = tc_reduce
api.tower_id, api.num_towers = tower_id, num_towers
api.barrier, api.all_reduce, api.shift = barrier_from_c, all_reduce_from_c, shift_from_c
api.exchange_halo = exchange_halo_from_c
api.fill, api.add_back = fill_from_c, add_back_from_c
api.begin_fill, api.end_fill = begin_fill_from_c, end_fill_from_c
api.stream_open, api.stream_describe = tc_stream_open, tc_stream_describe
api.stream_step, api.stream_reset = tc_stream_step, tc_stream_reset
api.stream_close = tc_stream_close

capsule = PyCapsule_New(&api, TC_CAPSULE_NAME, NULL)

# towercore.numba registers these with LLVM, whose code calls them by name.
addresses = {
    "tower_id": <size_t>api.tower_id, "num_towers": <size_t>api.num_towers,
    "barrier": <size_t>api.barrier, "all_reduce": <size_t>api.all_reduce,
    "fill": <size_t>api.fill, "add_back": <size_t>api.add_back,
}
