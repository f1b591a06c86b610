"""Reductions over trees."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.object cimport PyObject
from libc.math cimport fabs, floor, isfinite
from libc.stdlib cimport labs

from towercore cimport (
    TC_BFLOAT16, TC_BOOL, TC_CLONGDOUBLE, TC_COMPLEX64, TC_COMPLEX128, TC_FLOAT16, TC_FLOAT32,
    TC_FLOAT64, TC_INT8, TC_LONGDOUBLE, TC_MAX, TC_MAX_DIMS, TC_MAX_INPUTS, TC_MEAN, TC_MIN, TC_SUM,
    TC_UINT8, TC_UINT64, tc_array, tc_dtype, tc_op, tc_reduction, tc_status, tc_team
)
from towercore._kernels.arrays cimport (
    GIL_BYTES, Table, check_fit, check_status, find_overlap, new_table, read, same_dtype, same_view,
    writable
)
from towercore._kernels.library cimport tc_current_team, tc_reduce
from towercore._kernels.memory cimport Allocator, allocator_for
from towercore._kernels.plain cimport (
    TC_MAX_PLAIN_OPERANDS, cleared_twin, item_at, new_words, plain_data, remember_cleared,
    tc_leaves_apart, tc_reduce_plain, tc_word
)
from towercore._kernels.survey cimport Extent, Survey, next_extent
from towercore._kernels.trees cimport Structure, walk_tree

from collections.abc import Mapping, Sequence, Set

import numpy as np

from towercore._kernels.sparse import IndexedSlices, densify
from towercore.errors import InvalidArgumentError

cnp.import_array()

OPS = ("sum", "mean", "min", "max", "prod")  # in the order of tc_op

cdef tuple OP_NAMES = OPS
# The placements of results that stay on the calling thread's node, by their number.
cdef list HERE = [[None] * count for count in range(9)]
cdef cnp.dtype float32 = np.dtype(np.float32), float64 = np.dtype(np.float64)


cdef extern from *:
    int log2_of "__builtin_ctzl"(unsigned long)
    bint is_native "PyArray_ISNBO"(char byteorder)


cpdef int check_op(op) except -1:
    """Returns its number."""
    cdef int code
    for code in range(len(OP_NAMES) if isinstance(op, str) else 0):
        if op == OP_NAMES[code]:
            return code
    raise InvalidArgumentError(f"op must be one of {', '.join(map(repr, OPS))}, got {op!r}")


def as_weight(weight, name):
    """One finite real number."""
    cdef double number
    try:
        if isinstance(weight, (str, bytes, complex, np.complexfloating)) or np.ndim(weight):
            raise TypeError
        number = float(weight)
    except (TypeError, ValueError, OverflowError):
        number = np.nan
    if not isfinite(number):
        raise InvalidArgumentError(f"{name} must be a finite real number, got {weight!r}")
    return number


cdef tc_dtype code_of(cnp.dtype dtype) except *:
    cdef Py_ssize_t size = dtype.itemsize
    if cnp.PyDataType_ISFLOAT(dtype):
        return (TC_FLOAT32 if size == 4 else TC_FLOAT64 if size == 8 else
                TC_FLOAT16 if size == 2 else TC_LONGDOUBLE)
    if cnp.PyDataType_ISINTEGER(dtype):
        return <tc_dtype>((TC_INT8 if dtype.kind == b"i" else TC_UINT8) + log2_of(size))
    if cnp.PyDataType_ISCOMPLEX(dtype):
        return TC_COMPLEX64 if size == 8 else TC_COMPLEX128 if size == 16 else TC_CLONGDOUBLE
    if dtype.kind == b"b":
        return TC_BOOL
    if dtype.name == "bfloat16":
        return TC_BFLOAT16
    raise InvalidArgumentError(f"expected numbers or bools, got dtype {dtype}")


cdef bint memory_order(cnp.ndarray model, Py_ssize_t itemsize, cnp.npy_intp *strides) noexcept:
    """Dense strides with the axes in `model`'s order, unless it is broadcast."""
    cdef int d, other
    for d in range(model.ndim):
        if model.strides[d] == 0 and model.shape[d] > 1:
            return False
        strides[d] = itemsize
        for other in range(model.ndim):
            if (labs(model.strides[other]) < labs(model.strides[d])
                    or labs(model.strides[other]) == labs(model.strides[d]) and other > d):
                strides[d] *= model.shape[other]
    return True


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Reduction:
    """One reduction. Call `run` once.

    Input i is called `label` and `first + i` in messages, and a disagreement among the inputs
    raises `mismatch`. A `partial` reduction is the first stage of a longer one: it keeps half types
    in float32 and does not divide a mean.
    """

    cdef tc_reduction r
    cdef Structure structure
    cdef Table inputs, outputs
    cdef list columns, targets, placements, results, allocators, positions, rebinds
    cdef cnp.ndarray weights
    cdef tc_dtype *codes
    cdef char *harmless
    cdef bint whole_weights, partial, has_sparse
    cdef object label, mismatch
    cdef Py_ssize_t first
    # The last dtype that was checked, and what follows from it.
    cdef cnp.dtype dtype, result_dtype
    cdef tc_dtype code, result_code

    def __init__(self, op, weights, Py_ssize_t num_inputs, *, label="input", Py_ssize_t first=0,
                 mismatch=InvalidArgumentError, bint partial=False):
        self.set_up(op, weights, num_inputs, label, first, mismatch, partial)

    cdef int set_up(self, op, weights, Py_ssize_t num_inputs, label, Py_ssize_t first, mismatch,
                    bint partial) except -1:
        self.r.op = <tc_op>check_op(op)
        if not 1 <= num_inputs <= TC_MAX_INPUTS:
            raise InvalidArgumentError(f"expected 1 to {TC_MAX_INPUTS} inputs, got {num_inputs}")
        self.r.num_inputs = num_inputs
        self.r.divisor = 1 if partial else 0
        self.label, self.first, self.mismatch, self.partial = label, first, mismatch, partial
        self.whole_weights = True
        return 0 if weights is None else self.read_weights(weights)

    def __dealloc__(self):
        PyMem_Free(self.codes)

    cdef int read_weights(self, weights) except -1:
        cdef double total = 0, weight
        if self.r.op > TC_MEAN:
            raise InvalidArgumentError(
                f"only a sum or a mean takes weights, not {OPS[self.r.op]!r}")
        # These can be iterated too, but would give keys, bytes, or numbers in no order.
        cdef bint misleads = (not isinstance(weights, (list, tuple))
                              and isinstance(weights, (Mapping, Set, bytes, bytearray)))
        try:
            listed = None if misleads else list(weights)
        except TypeError:
            listed = None
        if listed is None or len(listed) != <Py_ssize_t>self.r.num_inputs:
            raise InvalidArgumentError(
                f"weights: expected {self.r.num_inputs} numbers, one for each {self.label}, "
                f"got {weights!r}")
        self.weights = np.array([as_weight(value, f"the weight of {self.input_name(i)}")
                                 for i, value in enumerate(listed)])
        self.r.weights = <double *>self.weights.data
        for weight in self.r.weights[:self.r.num_inputs]:
            total += weight
            self.whole_weights &= weight == floor(weight) and fabs(weight) <= 2.0 ** 53
        if self.r.op == TC_MEAN and not self.partial and (total == 0 or not isfinite(total)):
            raise InvalidArgumentError(
                f"the weights of a mean must not be all 0 or sum to {total:g}, got {listed}")
        return 0

    cdef str input_name(self, Py_ssize_t index):
        return f"{self.label} {self.first + index}"

    cdef str output_name(self, Py_ssize_t index):
        return "out" if self.r.num_outputs == 1 else f"the out of {self.input_name(index)}"

    cdef int adopt_dtype(self, cnp.dtype dtype) except -1:
        cdef tc_dtype code = code_of(dtype)
        if code == TC_BOOL and self.r.op == TC_SUM:
            raise InvalidArgumentError(
                "a sum of bools is ambiguous; convert them to integers, or use 'max' for any")
        if code >= TC_COMPLEX64 and (self.r.op == TC_MIN or self.r.op == TC_MAX):
            raise InvalidArgumentError(f"complex numbers have no {OPS[self.r.op]}")
        if code <= TC_UINT64 and self.r.op == TC_SUM and not self.whole_weights:
            raise InvalidArgumentError(
                f"a sum keeps its dtype, {dtype}, so its weights must be whole numbers up to 2**53")
        if code <= TC_UINT64 and self.r.op == TC_MEAN:
            self.result_dtype = float64
        elif self.partial and (code == TC_FLOAT16 or code == TC_BFLOAT16):
            self.result_dtype = float32
        else:
            self.result_dtype = dtype if is_native(dtype.byteorder) else dtype.newbyteorder("=")
        self.dtype, self.code, self.result_code = dtype, code, code_of(self.result_dtype)
        return 0

    cdef refusal(self, kind, str label, Py_ssize_t leaf, problem):
        return kind(f"{self.structure.name(label, leaf)}: {problem}")

    cdef cnp.ndarray add_inputs(self, Py_ssize_t leaf):
        """Returns the first array, which the others fit."""
        cdef cnp.ndarray model = None, array
        cdef Py_ssize_t i
        for i in range(<Py_ssize_t>self.r.num_inputs):
            value = (<list>self.columns[i])[leaf]
            kind = InvalidArgumentError
            try:
                if value is None and self.r.op > TC_MEAN:
                    raise InvalidArgumentError(
                        f"None counts as zeros only in a sum or a mean, not in {OPS[self.r.op]!r}")
                if value is None:
                    self.inputs.add_absent()
                    continue
                array = read(value)
                if model is None:
                    model = array
                    if cnp.PyArray_DESCR(array) != <cnp.PyArray_Descr *>self.dtype:
                        self.adopt_dtype(array.descr)
                else:
                    kind = self.mismatch
                    check_fit(array, self.dtype, model.ndim, model.shape)
            except InvalidArgumentError as error:
                raise self.refusal(kind, self.input_name(i), leaf, error) from error.__cause__
            self.inputs.add(array)
        return model

    cdef int add_outputs(self, Py_ssize_t leaf, cnp.ndarray model, bint fresh) except -1:
        cdef cnp.npy_intp strides[TC_MAX_DIMS]
        cdef cnp.ndarray array
        cdef Py_ssize_t i
        cdef bint reorder = (fresh and not cnp.PyArray_IS_C_CONTIGUOUS(model)
                             and memory_order(model, self.result_dtype.itemsize, strides))
        for i in range(<Py_ssize_t>self.r.num_outputs):
            if fresh:
                array = (<Allocator>self.allocators[i]).new(
                    self.result_dtype, model.ndim, model.shape, strides if reorder else NULL)
                self.results[i][leaf] = array
            else:
                try:
                    array = writable((<list>self.targets[i])[leaf])
                    check_fit(array, self.result_dtype, model.ndim, model.shape)
                except InvalidArgumentError as error:
                    raise self.refusal(InvalidArgumentError, self.output_name(i), leaf,
                                       error) from error.__cause__
            self.outputs.add(array)
        self.codes[self.r.num_leaves] = self.code
        self.codes[self.structure.num_leaves + self.r.num_leaves] = self.result_code
        self.r.num_leaves += 1
        return 0

    cdef int add_sparse(self, Py_ssize_t leaf) except -1:
        cdef Py_ssize_t i
        cdef list values = [column[leaf] for column in self.columns]
        shape = dtype = None
        for i, value in enumerate(values):
            kind = InvalidArgumentError
            try:
                if isinstance(value, IndexedSlices):
                    value._check()
                    found = value.dense_shape, value.values.dtype
                elif value is not None:
                    values[i] = value = read(value)
                    found = value.shape, value.dtype
                else:
                    continue
                if shape is None:
                    shape, dtype = found
                    self.adopt_dtype(dtype)
                elif found[0] != shape or not same_dtype(found[1], dtype):
                    kind = self.mismatch
                    raise InvalidArgumentError(
                        f"expected shape {shape} and dtype {dtype}, got {found[0]} and {found[1]}")
            except InvalidArgumentError as error:
                raise self.refusal(kind, self.input_name(i), leaf, error) from error.__cause__
        result_dtype, result_code = self.result_dtype, self.result_code
        values, rows = densify(values)
        if self.targets is not None and not self.has_sparse:  # they may be the columns themselves
            self.targets, self.has_sparse = [list(leaves) for leaves in self.targets], True
        for i, value in enumerate(values):
            self.columns[i][leaf] = value
        model = self.add_inputs(leaf)
        self.result_dtype, self.result_code, self.dtype = result_dtype, result_code, None
        self.add_outputs(leaf, model, rows is not None or self.targets is None)
        for i in range(<Py_ssize_t>self.r.num_outputs if rows is not None else 0):
            result = IndexedSlices._of(rows.copy(), self.results[i][leaf], shape)
            self.results[i][leaf] = result
            if self.targets is not None:
                self.expect_target(i, leaf, IndexedSlices, "IndexedSlices")
                self.rebinds.append((self.targets[i][leaf], result))
        return 0

    cdef int expect_target(self, Py_ssize_t i, Py_ssize_t leaf, kind, str name) except -1:
        target = self.targets[i][leaf]
        if not isinstance(target, kind):
            raise self.refusal(InvalidArgumentError, self.output_name(i), leaf,
                               f"expected {name}, got a {type(target).__name__}")
        return 0

    cdef int add_leaf(self, Py_ssize_t leaf) except -1:
        cdef bint present = False
        cdef Py_ssize_t i
        for i in range(<Py_ssize_t>self.r.num_inputs):
            value = (<list>self.columns[i])[leaf]
            if not cnp.PyArray_CheckExact(value) and isinstance(value, IndexedSlices):
                return self.add_sparse(leaf)
            present |= value is not None
        if present:
            return self.add_outputs(leaf, self.add_inputs(leaf), self.targets is None)
        self.positions.append(leaf)
        for i in range(<Py_ssize_t>self.r.num_outputs if self.targets is not None else 0):
            self.expect_target(i, leaf, type(None), "None")
        return 0

    cdef int check_overlap(self) except -1:
        """An input that is also an output of its leaf is read before it is written."""
        cdef size_t leaf, i, n = self.r.num_inputs, m = self.r.num_outputs
        cdef char *marks = self.harmless + self.outputs.count
        cdef const tc_array *item
        for leaf in range(self.r.num_leaves):
            for i in range(n):
                item = self.inputs.items + leaf * n + i
                marks[leaf * n + i] = item.ndim >= 0 and same_view(
                    item, self.outputs.items + leaf * m + min(i, m - 1))
        found = find_overlap(self.outputs, self.inputs, self.harmless, m, n)
        if found is None:
            return 0
        empty = set(self.positions)
        leaves = [index for index in range(self.structure.num_leaves) if index not in empty]
        names = []
        for position in found:
            if position < self.outputs.count:
                label, leaf = self.output_name(position % m), position // m
            else:
                position -= self.outputs.count
                label, leaf = self.input_name(position % n), position // n
            names.append(self.structure.name(label, leaves[leaf]))
        raise InvalidArgumentError(f"{names[0]} overlaps {names[1]}")

    cdef list leaves_of(self, tree, Py_ssize_t i, bint is_out):
        cdef list leaves = self.structure.match(tree, is_out)
        if leaves is not None:
            return leaves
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
            self.run_general()
            remember_cleared(table)
        if outs is not None:
            return outs
        return [self.structure.rebuild(leaves) for leaves in self.results]

    cdef int make_room(self) except -1:
        """With `targets`, only sparse results are new."""
        cdef Py_ssize_t count = self.structure.num_leaves
        self.results = [[None] * count if self.targets is None else {} for _ in self.placements]
        self.allocators = [allocator_for(placement) for placement in self.placements]
        return 0

    def run_surveyed(self, list inputs not None, list outputs not None):
        """Like `run` with `outs`, for their surveys. False, with nothing done, unless all match."""
        cdef Py_ssize_t i, leaf, n = self.r.num_inputs, m = len(outputs)
        cdef list surveys = inputs + outputs
        if len(inputs) != n or not m or n + m > TC_MAX_PLAIN_OPERANDS or None in surveys:
            return False
        cdef Survey other, model = surveys[0]
        cdef char **columns[TC_MAX_PLAIN_OPERANDS]
        for i, other in enumerate(surveys):
            if (other.layout != model.layout or not model.structure.matches(other.structure)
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

    cdef int run_general(self) except -1:
        cdef Py_ssize_t leaf, count = self.structure.num_leaves
        cdef Py_ssize_t n = self.r.num_inputs, m = self.r.num_outputs
        self.inputs, self.outputs = new_table(count * n), new_table(count * m)
        self.positions, self.rebinds = [], []
        if self.targets is not None:
            self.make_room()
        self.codes = <tc_dtype *>PyMem_Calloc(count, 2 * sizeof(tc_dtype) + n + m)
        if self.codes == NULL:
            raise MemoryError()
        self.harmless = <char *>(self.codes + 2 * count)
        for leaf in range(count):
            self.add_leaf(leaf)
        if self.targets is not None:
            self.check_overlap()
        self.r.input_dtypes, self.r.output_dtypes = self.codes, self.codes + count
        execute(&self.r, self.inputs, self.outputs)
        for target, result in self.rebinds:
            vars(target).update(vars(result))
        return 0


cdef int execute(tc_reduction *r, Table inputs, Table outputs) except -1:
    cdef tc_team team = tc_current_team()
    cdef tc_status status
    r.inputs, r.outputs = inputs.items, outputs.items
    if inputs.nbytes < GIL_BYTES:
        status = tc_reduce(&team, r)
    else:
        with nogil:
            status = tc_reduce(&team, r)
    return check_status(status)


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
