"""The capsule through which other extensions reach the C API."""

from cpython.pycapsule cimport PyCapsule_New

from towercore cimport TC_API_VERSION, TC_CAPSULE_NAME, tc_api
from towercore._kernels.exchange.core cimport fill_in_tower_functions
from towercore._kernels.library cimport (
    tc_exported_team, tc_pack, tc_partition, tc_reduce, tc_status_message, tc_unpack, tc_unpartition
)

cdef tc_api api
api.version = TC_API_VERSION
api.status_message = tc_status_message
api.current_team = tc_exported_team
api.pack, api.unpack = tc_pack, tc_unpack
api.partition, api.unpartition = tc_partition, tc_unpartition
api.reduce = tc_reduce
fill_in_tower_functions(&api)

capsule = PyCapsule_New(&api, TC_CAPSULE_NAME, NULL)

# For a compiler that links to functions by name.
addresses = {
    "tower_id": <size_t>api.tower_id, "num_towers": <size_t>api.num_towers,
    "barrier": <size_t>api.barrier, "all_reduce": <size_t>api.all_reduce,
    "fill": <size_t>api.fill, "add_back": <size_t>api.add_back,
}
