from towercore cimport tc_reduction
from towercore._kernels.arrays.convert cimport Table
from towercore._kernels.ops.operands cimport Operands


cdef int run_general(Operands call) except -1
cdef int execute(tc_reduction *r, Table inputs, Table outputs) except -1
