"""The capsule through which other extensions reach the C API."""

from cpython.pycapsule cimport PyCapsule_New

from towercore cimport (
    TC_API_VERSION, TC_CAPSULE_NAME, tc_api, tc_status, tc_stream, tc_stream_info
)
from towercore._kernels.exchange.core cimport fill_in_tower_functions
from towercore._kernels.library cimport (
    tc_exported_team, tc_pack, tc_partition, tc_reduce, tc_status_message, tc_unpack, tc_unpartition
)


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
fill_in_tower_functions(&api)
api.stream_open, api.stream_describe = tc_stream_open, tc_stream_describe
api.stream_step, api.stream_reset = tc_stream_step, tc_stream_reset
api.stream_close = tc_stream_close

capsule = PyCapsule_New(&api, TC_CAPSULE_NAME, NULL)

# For a compiler that links to functions by name.
addresses = {
    "tower_id": <size_t>api.tower_id, "num_towers": <size_t>api.num_towers,
    "barrier": <size_t>api.barrier, "all_reduce": <size_t>api.all_reduce,
    "fill": <size_t>api.fill, "add_back": <size_t>api.add_back,
}
