cimport cython
from libc.stdint cimport uint64_t

from towercore._kernels.arrays.layout cimport Layout
from towercore._kernels.arrays.leaves cimport Leaves
from towercore._kernels.collectives.drivers cimport tc_route
from towercore._kernels.collectives.roster cimport Roster


@cython.final
cdef class Delivery:
    cdef Roster group
    cdef str call
    cdef list trees, outs  # as this process's towers brought them
    cdef list sources, targets  # their leaves
    cdef list layouts  # of all towers
    cdef list kept  # what the routes point to
    cdef tc_route *routes
    cdef Py_ssize_t num_routes, room

    cdef bint has_meant_outs(self) except -1
    cdef bint read_sources(self, bint are_joined) except -1
    cdef bint learn_layouts(self, bint is_regular) except -1
    cdef int make_targets(self, list layouts, bint are_equal=*) except -1
    cdef int add(self, Layout layout, Leaves target, Leaves source, Py_ssize_t position) except -1
    cdef bint run(self, bint to_all=*, uint64_t balance=*) except -1
    cdef list results(self)
    cdef list hand_over(self, str method, tuple options)


cdef Delivery new_delivery(Roster group, str call, list payloads)
cdef tree_of(brought)
