from towercore cimport tc_api


cdef void fill_in_tower_functions(tc_api *api) noexcept
