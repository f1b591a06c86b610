"""The general way of a reduction: any layout, None and sparse leaves, overlap, and every error."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdlib cimport labs

from towercore cimport TC_MAX_DIMS, TC_MEAN, tc_array, tc_dtype, tc_status, tc_team
from towercore._kernels.arrays.convert cimport (
    GIL_BYTES, check_fit, check_status, find_overlap, new_table, read, same_dtype, same_view,
    writable
)
from towercore._kernels.library cimport tc_current_team, tc_reduce
from towercore._kernels.arrays.memory cimport Allocator

from towercore._kernels.ops.operands import OPS
from towercore._kernels.arrays.sparse import IndexedSlices, densify
from towercore.errors import InvalidArgumentError

cnp.import_array()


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
cdef class Descriptors:
    """Checks each leaf and describes it to the C library."""

    cdef Operands call
    cdef Table inputs, outputs
    cdef list positions  # of the leaves that are None everywhere
    cdef list rebinds
    cdef tc_dtype *codes
    cdef char *harmless
    cdef bint has_sparse

    def __dealloc__(self):
        PyMem_Free(self.codes)

    cdef refusal(self, kind, str label, Py_ssize_t leaf, problem):
        cdef Operands call = self.call
        return kind(f"{call.structure.name(label, leaf)}: {problem}")

    cdef cnp.ndarray add_inputs(self, Py_ssize_t leaf):
        """Returns the first array, which the others fit."""
        cdef Operands call = self.call
        cdef cnp.ndarray model = None, array
        cdef Py_ssize_t i
        for i in range(<Py_ssize_t>call.r.num_inputs):
            value = (<list>call.columns[i])[leaf]
            kind = InvalidArgumentError
            try:
                if value is None and call.r.op > TC_MEAN:
                    raise InvalidArgumentError(
                        f"None counts as zeros only in a sum or a mean, not in {OPS[call.r.op]!r}")
                if value is None:
                    self.inputs.add_absent()
                    continue
                array = read(value)
                if model is None:
                    model = array
                    if cnp.PyArray_DESCR(array) != <cnp.PyArray_Descr *>call.dtype:
                        call.adopt_dtype(array.descr)
                else:
                    kind = call.mismatch
                    check_fit(array, call.dtype, model.ndim, model.shape)
            except InvalidArgumentError as error:
                raise self.refusal(kind, call.input_name(i), leaf, error) from error.__cause__
            self.inputs.add(array)
        return model

    cdef int add_outputs(self, Py_ssize_t leaf, cnp.ndarray model, bint fresh) except -1:
        cdef Operands call = self.call
        cdef cnp.npy_intp strides[TC_MAX_DIMS]
        cdef cnp.ndarray array
        cdef Py_ssize_t i
        cdef bint reorder = (fresh and not cnp.PyArray_IS_C_CONTIGUOUS(model)
                             and memory_order(model, call.result_dtype.itemsize, strides))
        for i in range(<Py_ssize_t>call.r.num_outputs):
            if fresh:
                array = (<Allocator>call.allocators[i]).new(
                    call.result_dtype, model.ndim, model.shape, strides if reorder else NULL)
                call.results[i][leaf] = array
            else:
                try:
                    array = writable((<list>call.targets[i])[leaf])
                    check_fit(array, call.result_dtype, model.ndim, model.shape)
                except InvalidArgumentError as error:
                    raise self.refusal(InvalidArgumentError, call.output_name(i), leaf,
                                       error) from error.__cause__
            self.outputs.add(array)
        self.codes[call.r.num_leaves] = call.code
        self.codes[call.structure.num_leaves + call.r.num_leaves] = call.result_code
        call.r.num_leaves += 1
        return 0

    cdef int add_sparse(self, Py_ssize_t leaf) except -1:
        cdef Operands call = self.call
        cdef Py_ssize_t i
        cdef list values = [column[leaf] for column in call.columns]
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
                    call.adopt_dtype(dtype)
                elif found[0] != shape or not same_dtype(found[1], dtype):
                    kind = call.mismatch
                    raise InvalidArgumentError(
                        f"expected shape {shape} and dtype {dtype}, got {found[0]} and {found[1]}")
            except InvalidArgumentError as error:
                raise self.refusal(kind, call.input_name(i), leaf, error) from error.__cause__
        result_dtype, result_code = call.result_dtype, call.result_code
        values, rows = densify(values)
        if call.targets is not None and not self.has_sparse:  # they may be the columns themselves
            call.targets, self.has_sparse = [list(leaves) for leaves in call.targets], True
        for i, value in enumerate(values):
            call.columns[i][leaf] = value
        model = self.add_inputs(leaf)
        call.result_dtype, call.result_code, call.dtype = result_dtype, result_code, None
        self.add_outputs(leaf, model, rows is not None or call.targets is None)
        for i in range(<Py_ssize_t>call.r.num_outputs if rows is not None else 0):
            result = IndexedSlices._of(rows.copy(), call.results[i][leaf], shape)
            call.results[i][leaf] = result
            if call.targets is not None:
                self.expect_target(i, leaf, IndexedSlices, "IndexedSlices")
                self.rebinds.append((call.targets[i][leaf], result))
        return 0

    cdef int expect_target(self, Py_ssize_t i, Py_ssize_t leaf, kind, str name) except -1:
        cdef Operands call = self.call
        target = call.targets[i][leaf]
        if not isinstance(target, kind):
            raise self.refusal(InvalidArgumentError, call.output_name(i), leaf,
                               f"expected {name}, got a {type(target).__name__}")
        return 0

    cdef int add_leaf(self, Py_ssize_t leaf) except -1:
        cdef Operands call = self.call
        cdef bint present = False
        cdef Py_ssize_t i
        for i in range(<Py_ssize_t>call.r.num_inputs):
            value = (<list>call.columns[i])[leaf]
            if not cnp.PyArray_CheckExact(value) and isinstance(value, IndexedSlices):
                return self.add_sparse(leaf)
            present |= value is not None
        if present:
            return self.add_outputs(leaf, self.add_inputs(leaf), call.targets is None)
        self.positions.append(leaf)
        for i in range(<Py_ssize_t>call.r.num_outputs if call.targets is not None else 0):
            self.expect_target(i, leaf, type(None), "None")
        return 0

    cdef int check_overlap(self) except -1:
        """An input that is also an output of its leaf is read before it is written."""
        cdef Operands call = self.call
        cdef size_t leaf, i, n = call.r.num_inputs, m = call.r.num_outputs
        cdef char *marks = self.harmless + self.outputs.count
        cdef const tc_array *item
        for leaf in range(call.r.num_leaves):
            for i in range(n):
                item = self.inputs.items + leaf * n + i
                marks[leaf * n + i] = item.ndim >= 0 and same_view(
                    item, self.outputs.items + leaf * m + min(i, m - 1))
        found = find_overlap(self.outputs, self.inputs, self.harmless, m, n)
        if found is None:
            return 0
        empty = set(self.positions)
        leaves = [index for index in range(call.structure.num_leaves) if index not in empty]
        names = []
        for position in found:
            if position < self.outputs.count:
                label, leaf = call.output_name(position % m), position // m
            else:
                position -= self.outputs.count
                label, leaf = call.input_name(position % n), position // n
            names.append(call.structure.name(label, leaves[leaf]))
        raise InvalidArgumentError(f"{names[0]} overlaps {names[1]}")

    cdef int run(self) except -1:
        cdef Operands call = self.call
        cdef Py_ssize_t leaf, count = call.structure.num_leaves
        cdef Py_ssize_t n = call.r.num_inputs, m = call.r.num_outputs
        self.inputs, self.outputs = new_table(count * n), new_table(count * m)
        self.positions, self.rebinds = [], []
        if call.targets is not None:
            call.make_room()
        self.codes = <tc_dtype *>PyMem_Calloc(count, 2 * sizeof(tc_dtype) + n + m)
        if self.codes == NULL:
            raise MemoryError()
        self.harmless = <char *>(self.codes + 2 * count)
        for leaf in range(count):
            self.add_leaf(leaf)
        if call.targets is not None:
            self.check_overlap()
        call.r.input_dtypes, call.r.output_dtypes = self.codes, self.codes + count
        execute(&call.r, self.inputs, self.outputs)
        for target, result in self.rebinds:
            vars(target).update(vars(result))
        return 0


cdef int run_general(Operands call) except -1:
    cdef Descriptors descriptors = Descriptors.__new__(Descriptors)
    descriptors.call = call
    return descriptors.run()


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
