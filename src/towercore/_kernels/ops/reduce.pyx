"""Reductions over trees: the entry points, and the short way for plain arrays."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING
from cpython.object cimport PyObject

from towercore cimport tc_dtype, tc_op, tc_reduction, tc_status, tc_team
from towercore._kernels.arrays.convert cimport GIL_BYTES, Table, check_status, new_table, read, writable
from towercore._kernels.library cimport tc_current_team
from towercore._kernels.arrays.memory cimport Allocator
from towercore._kernels.ops.operands cimport Operands, check_op, code_of
from towercore._kernels.ops.plain cimport (
    TC_MAX_PLAIN_OPERANDS, cleared_twin, item_at, new_words, plain_data, remember_cleared,
    tc_leaves_apart, tc_reduce_plain, tc_word
)
from towercore._kernels.ops.reduce_general cimport execute, run_general
from towercore._kernels.ops.survey cimport Extent, Survey, next_extent
from towercore._kernels.arrays.trees cimport walk_tree

from collections.abc import Sequence

from towercore.errors import InvalidArgumentError

cnp.import_array()

# The placements of results that stay on the calling thread's node, by their number.
cdef list HERE = [[None] * count for count in range(9)]


@cython.final
@cython.no_gc
cdef class Reduction(Operands):
    """One reduction. Call `run` once.

    Input i is called `label` and `first + i` in messages, and a disagreement among the inputs
    raises `mismatch`. A `partial` reduction is the first stage of a longer one: it keeps half types
    in float32 and does not divide a mean.
    """

    def __init__(self, op, weights, Py_ssize_t num_inputs, *, label="input", Py_ssize_t first=0,
                 mismatch=InvalidArgumentError, bint partial=False):
        self.set_up(op, weights, num_inputs, label, first, mismatch, partial)

    cdef list leaves_of(self, tree, Py_ssize_t i, bint is_out):
        if is_out:
            return self.structure.flatten(tree, self.output_name(i), InvalidArgumentError, True)
        return self.structure.flatten(tree, self.input_name(i), self.mismatch)

    cpdef list run(self, list trees, list placements, list outs=None):
        """Returns a tree for each of `placements`: `outs`, or else new ones there."""
        cdef Py_ssize_t i, n = self.r.num_inputs, m = len(placements)
        cdef list leaves = []
        if self.structure is not None or len(trees) != n or (outs is not None and len(outs) != m):
            raise AssertionError("a Reduction runs once, on the inputs that it was made for")
        self.r.num_outputs, self.placements = m, placements
        self.structure = walk_tree(trees[0], leaves, False)
        self.columns = [leaves] * n
        for i in range(1, n):
            self.columns[i] = self.leaves_of(trees[i], i, False)
        if outs is None:
            self.make_room()
        elif outs is trees:
            self.targets = self.columns
        else:
            self.targets = [
                self.columns[i] if i < n and outs[i] is trees[i] else
                self.leaves_of(outs[i], i, True) for i in range(m)
            ]
        cdef bytes table = self.plain_table()
        if table is None or not self.run_plain(table, outs is not None):
            run_general(self)
            remember_cleared(table)
        if outs is not None:
            return outs
        return [self.structure.rebuild(leaves) for leaves in self.results]

    def run_surveyed(self, list inputs not None, list outputs not None):
        """Like `run` with `outs`, for their surveys. False, with nothing done, unless all match."""
        cdef Py_ssize_t i, leaf, n = self.r.num_inputs, m = len(outputs)
        cdef list surveys = inputs + outputs
        if len(inputs) != n or not m or n + m > TC_MAX_PLAIN_OPERANDS or None in surveys:
            return False
        cdef Survey other, model = surveys[0]
        cdef char **columns[TC_MAX_PLAIN_OPERANDS]
        for i, other in enumerate(surveys):
            if (other.layout != model.layout or not model.structure.same(other.structure)
                    or i >= n and not other.is_writable):
                return False
            columns[i] = other.data
        self.structure, self.r.num_outputs = model.structure, m
        cdef bytes table = self.new_plain_table()
        cdef tc_word *at = <tc_word *><char *>table + 2
        cdef const Extent *extent = <const Extent *><char *>model.layout
        cdef int type_number = -1
        cdef size_t code = 0
        for leaf in range(model.structure.num_leaves):
            if extent.type_number != type_number:
                type_number = extent.type_number
                if not self.keeps_dtype(cnp.PyArray_DescrFromType(type_number)):
                    return False
                code = self.code
            at[0].number, at[1].number = extent.end, code
            for i in range(n + m):
                at[2 + i].data = columns[i][leaf]
            at, extent = at + 2 + n + m, next_extent(extent)
        return self.run_plain(table, True)

    cdef bint keeps_dtype(self, cnp.dtype dtype) except -1:
        try:
            self.adopt_dtype(dtype)
        except InvalidArgumentError:
            return False
        return self.result_dtype is self.dtype

    cdef bytes new_plain_table(self):
        """The two counts, and then room for `tc_reduce_plain`'s leaves."""
        cdef size_t n = self.r.num_inputs, m = self.r.num_outputs
        cdef bytes table = new_words(
            (2 + self.structure.num_leaves * (2 + n + m)) * sizeof(tc_word))
        cdef tc_word *counts = <tc_word *><char *>table
        counts[0].number, counts[1].number = n, m
        return table

    cdef bytes plain_table(self):
        """None unless all leaves are plain."""
        cdef Py_ssize_t i, leaf, n = self.r.num_inputs, m = self.r.num_outputs
        cdef Py_ssize_t count = self.structure.num_leaves
        if n + m > TC_MAX_PLAIN_OPERANDS:
            return None
        cdef bytes table = self.new_plain_table()
        cdef tc_word *at = <tc_word *><char *>table + 2
        cdef PyObject *lists[TC_MAX_PLAIN_OPERANDS]
        cdef PyObject *model
        cdef void *dtype = NULL
        cdef const cnp.npy_intp *shape
        cdef char *data
        cdef size_t nbytes, end = 0, itemsize = 0, code = 0
        cdef int d, ndim, flags = cnp.NPY_ARRAY_C_CONTIGUOUS | cnp.NPY_ARRAY_ALIGNED
        cdef bint fresh = self.targets is None
        cdef bint in_place = not fresh and n == m
        for i in range(n + m):
            lists[i] = item_at(self.columns, i) if i < n else item_at(
                self.results if fresh else self.targets, i - n)
            in_place &= i < n or lists[i] == lists[i - n]
        for leaf in range(count):
            model = item_at(<list>lists[0], leaf)
            if not cnp.PyArray_CheckExact(<object>model):
                return None
            if <void *>cnp.PyArray_DESCR(<cnp.ndarray>model) != dtype:
                if not self.keeps_dtype((<cnp.ndarray>model).descr):
                    return None
                dtype, itemsize, code = <void *>self.dtype, self.dtype.itemsize, self.code
            ndim, shape = cnp.PyArray_NDIM(<cnp.ndarray>model), cnp.PyArray_DIMS(<cnp.ndarray>model)
            nbytes = itemsize
            for d in range(ndim):
                nbytes *= shape[d]
            end += nbytes
            at[0].number, at[1].number = end, code
            for i in range(n if fresh or in_place else n + m):
                data = plain_data(item_at(<list>lists[i], leaf), dtype, ndim, shape,
                                  flags | (cnp.NPY_ARRAY_WRITEABLE if in_place or i >= n else 0))
                if data == NULL:
                    return None
                at[2 + i].data = data
                if in_place:
                    at[2 + n + i].data = data
            for i in range(m if fresh else 0):
                result = (<Allocator>self.allocators[i]).new(self.dtype, ndim, shape, NULL)
                (<list>lists[n + i])[leaf] = result
                at[2 + n + i].data = result.data
            at += 2 + n + m
        return table

    cdef bint run_plain(self, bytes table, bint may_overlap) except -1:
        """False, with nothing done, if the general way has to look at an overlap."""
        cdef tc_team team = tc_current_team()
        cdef tc_reduction r = self.r
        cdef bytes twin = cleared_twin(table) if may_overlap else table
        cdef const tc_word *leaves = <const tc_word *>PyBytes_AS_STRING(twin or table) + 2
        cdef size_t width = 2 + r.num_inputs + r.num_outputs
        cdef tc_status status
        r.num_leaves = self.structure.num_leaves
        if twin is None:
            if not tc_leaves_apart(&r, leaves):
                return False
            remember_cleared(table)
        if not r.num_leaves or leaves[(r.num_leaves - 1) * width].number * r.num_inputs < GIL_BYTES:
            status = tc_reduce_plain(&team, &r, leaves)
        else:
            with nogil:
                status = tc_reduce_plain(&team, &r, leaves)
        check_status(status)
        return True


cdef list as_list(trees, str name):
    if type(trees) is not list and not isinstance(trees, (tuple, Sequence)):
        raise InvalidArgumentError(
            f"{name}: expected a list with one tree for each input, got a {type(trees).__name__}")
    return list(trees)


cdef Reduction reduction_of(list inputs, op, weights):
    cdef Reduction reduction = Reduction.__new__(Reduction)
    reduction.set_up(op, weights, len(inputs), "input", 0, InvalidArgumentError, False)
    return reduction


def reduce_trees(trees, op, weights, out):
    cdef list inputs = as_list(trees, "trees")
    cdef list outs = None if out is None else [out]
    return reduction_of(inputs, op, weights).run(inputs, HERE[1], outs)[0]


def all_reduce_trees(trees, op, weights, out):
    cdef list inputs = as_list(trees, "trees")
    cdef Reduction reduction = reduction_of(inputs, op, weights)
    cdef list outs = None if out is None else inputs if out is trees else as_list(out, "out")
    if outs is not None and len(outs) != len(inputs):
        raise InvalidArgumentError(
            f"out: expected {len(inputs)} trees, one for each input, got {len(outs)}")
    cdef Py_ssize_t count = len(inputs)
    outs = reduction.run(inputs, HERE[count] if count < len(HERE) else [None] * count, outs)
    return out if isinstance(out, list) else outs


def finish(op, list partials not None, double divisor, cnp.ndarray out not None):
    """The last stage after partial reductions: combine, divide and round into `out`.

    A partial may be None, or `out` itself. Nothing else may overlap.
    """
    cdef Table inputs = new_table(len(partials)), outputs = new_table(1)
    cdef tc_dtype result_code = code_of(out.descr), code = result_code
    cdef tc_reduction r = tc_reduction(<tc_op>check_op(op), 1, len(partials), 1, NULL, NULL,
                                       &code, &result_code, NULL, divisor)
    for partial in partials:
        if partial is None:
            inputs.add_absent()
        else:
            inputs.add(read(partial))
            code = code_of(partial.dtype)
    outputs.add(writable(out))
    execute(&r, inputs, outputs)
