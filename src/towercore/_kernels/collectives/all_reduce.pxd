cimport cython
from libc.stdint cimport int64_t

from towercore._kernels.arrays.layout cimport Layout
from towercore._kernels.arrays.leaves cimport Leaves
from towercore._kernels.collectives.roster cimport Roster
from towercore._kernels.ops.reduce cimport Reduction


cdef bint is_regular(Roster group, Reduction local, list outputs) except -1
cdef double amount_of(Roster group, Reduction local) noexcept
cdef Leaves first_stage(Roster group, Reduction local, bint must_copy=*)
cpdef bint exchange(Roster group, str call, Reduction local, int64_t digest, double amount,
                    double divisor, Leaves target, Leaves source) except -1
