cimport cython

from towercore cimport tc_op
from towercore._kernels.arrays.layout cimport Layout
from towercore._kernels.arrays.leaves cimport Leaves
from towercore._kernels.ops.reduce_plan cimport ReducePlan


@cython.final
cdef class Reduction:
    cdef tc_op op
    cdef Py_ssize_t num_inputs, first
    cdef str noun, label
    cdef object mismatch
    cdef bint is_first_stage, has_whole_weights
    cdef readonly list weights, inputs
    cdef readonly ReducePlan plan
    cdef double[::1] factors  # the weights
    cdef tuple counted
    cdef list trees
    cdef list given  # the inputs as they were read, if their numbers have been settled

    cdef int set_up(self, op, weights, Py_ssize_t num_inputs) except -1
    cdef int read_weights(self, weights) except -1
    cdef str out_label(self, list outs)
    cdef int read_inputs(self, list trees) except -1
    cdef bint has_awkward_numbers(self, bint are_alike) except -1
    cdef bint is_awkward(self, integer, Py_ssize_t i) except -1
    cdef int settle_numbers(self) except -1
    cdef int check_weights(self) except -1
    cdef list read_outs(self, list outs)
    cdef bint has_converted(self, list outputs) noexcept
    cdef dict meanings(self, list outputs)
    cdef int write(self, list outputs) except -1
    cdef int check_outputs(self, list outputs) except -1
    cdef reduce_sparse(self, Py_ssize_t leaf, unit)
    cpdef list run(self, list trees, placements, list outs=*)


cdef int reduce_leaves(tc_op op, const double *weights, double divisor, Layout layout, list inputs,
                       list outputs) except -1
cdef dict compare_meanings(op, dict meanings)
