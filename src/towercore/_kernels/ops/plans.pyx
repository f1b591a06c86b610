"""The plan of a pack: which value goes where."""

cimport cython
from cpython.object cimport PyObject
from cpython.mem cimport PyMem_Free, PyMem_Malloc, PyMem_Realloc

from towercore cimport TC_MAX_DIMS
from towercore._kernels.ops.plain cimport fetch_ahead, item_at

import zlib

from towercore.errors import InvalidArgumentError

cnp.import_array()


cdef extern from *:
    bint product_overflows "__builtin_mul_overflow"(Py_ssize_t, Py_ssize_t, Py_ssize_t *)
    bint sum_overflows "__builtin_add_overflow"(Py_ssize_t, Py_ssize_t, Py_ssize_t *)


cdef struct Group:
    Py_ssize_t members, size, buffer
    int dtype


@cython.final
cdef class PackInformation:
    """What `unpack` needs to undo a `pack`: immutable, comparable and picklable.

    It holds shapes and dtypes and no data, so it serves every later pack of the same shapes.
    """

    def __init__(self, *args, **kwargs):
        raise InvalidArgumentError("a PackInformation comes from pack, and cannot be made by hand")

    def __cinit__(self, *args, **kwargs):
        self.dtypes, self.buffer_dtypes, self.buffer_sizes = [], [], []

    def __dealloc__(self):
        PyMem_Free(self.entries)
        PyMem_Free(self.shapes)

    cdef int add(self, cnp.dtype dtype, int ndim, const cnp.npy_intp *shape) except -1:
        """Append a value. With an `ndim` of -1, it is not dense."""
        cdef Entry *entry = self.entries + self.num_values
        cdef void *grown
        cdef int d
        entry[0] = Entry(-1, 0, 1, self.shapes_used, ndim,
                         (entry - 1).dtype if self.num_values else 0)
        self.num_values += 1
        if ndim < 0:
            return 0
        if not self.dtypes or self.dtypes[entry.dtype] is not dtype:
            if self.dtypes:
                if self.dtype_numbers is None:
                    self.dtype_numbers = {self.dtypes[0]: 0}
                entry.dtype = self.dtype_numbers.setdefault(dtype, len(self.dtypes))
            if entry.dtype == len(self.dtypes):
                self.dtypes.append(dtype)
        if self.shapes_used + ndim > self.shapes_capacity:
            self.shapes_capacity = 2 * self.shapes_capacity + ndim
            grown = PyMem_Realloc(self.shapes, self.shapes_capacity * sizeof(cnp.npy_intp))
            if grown == NULL:
                raise MemoryError()
            self.shapes = <cnp.npy_intp *>grown
        for d in range(ndim):
            self.shapes[self.shapes_used + d] = shape[d]
            if shape[d] < 0 or product_overflows(entry.count, shape[d], &entry.count):
                raise InvalidArgumentError("a value's shape is negative or too large")
        self.shapes_used += ndim
        return 0

    cdef Py_ssize_t add_like_last(self, list values) noexcept:
        """Append values while they are NumPy arrays of the last dtype, and return the total."""
        cdef Py_ssize_t count, index = self.num_values, used = self.shapes_used
        cdef Py_ssize_t capacity = self.shapes_capacity, stop = len(values)
        cdef Entry *entries = self.entries
        cdef cnp.npy_intp *shapes = self.shapes
        cdef const cnp.npy_intp *shape
        cdef PyObject *value
        if not index or not self.dtypes:
            return index
        cdef int d, ndim, number = entries[index - 1].dtype
        cdef void *dtype = item_at(self.dtypes, number)
        while index < stop:
            fetch_ahead(values, index)
            value = item_at(values, index)
            if (not cnp.PyArray_CheckExact(<object>value)
                    or <void *>cnp.PyArray_DESCR(<cnp.ndarray>value) != dtype):
                break
            ndim, shape = cnp.PyArray_NDIM(<cnp.ndarray>value), cnp.PyArray_DIMS(<cnp.ndarray>value)
            if used + ndim > capacity:
                break
            count = 1
            for d in range(ndim):
                shapes[used + d] = shape[d]
                count *= shape[d]
            entries[index].buffer, entries[index].offset, entries[index].count = -1, 0, count
            entries[index].shape_at, entries[index].ndim, entries[index].dtype = used, ndim, number
            used += ndim
            index += 1
        self.num_values, self.shapes_used = index, used
        return index

    cdef int assign_buffers(self) except -1:
        """A tree gets a buffer for each dtype. A packer's lone small value gets none."""
        cdef Py_ssize_t i, nbytes, num_groups = 0, num_dtypes = len(self.dtypes)
        if num_dtypes == 1 and self.structure is not None:
            return self.assign_one_buffer()
        cdef Group *groups = <Group *>PyMem_Malloc(
            self.num_values * sizeof(Group) + 2 * num_dtypes * sizeof(Py_ssize_t))
        if groups == NULL:
            raise MemoryError()
        cdef Py_ssize_t *open_group = <Py_ssize_t *>(groups + self.num_values)
        cdef Py_ssize_t *itemsizes = open_group + num_dtypes
        cdef Entry *entry
        cdef Group *group
        try:
            for i in range(num_dtypes):
                open_group[i], itemsizes[i] = -1, (<cnp.dtype>self.dtypes[i]).itemsize
            for i in range(self.num_values):
                entry = self.entries + i
                if entry.ndim < 0:
                    continue
                if product_overflows(entry.count, itemsizes[entry.dtype], &nbytes):
                    raise InvalidArgumentError("a value is too large")
                if nbytes > self.max_bytes:
                    continue
                entry.buffer = open_group[entry.dtype]
                if entry.buffer < 0 or groups[entry.buffer].members == self.max_groups:
                    entry.buffer = open_group[entry.dtype] = num_groups
                    groups[num_groups] = Group(0, 0, -1, entry.dtype)
                    num_groups += 1
                group = groups + entry.buffer
                group.members += 1
                entry.offset = group.size
                if (sum_overflows(group.size, entry.count, &group.size)
                        or product_overflows(group.size, itemsizes[entry.dtype], &nbytes)):
                    raise InvalidArgumentError("the values are too large for one buffer")
            for i in range(num_groups):
                if groups[i].members > 1 or self.structure is not None:
                    groups[i].buffer = len(self.buffer_sizes)
                    self.buffer_sizes.append(groups[i].size)
                    self.buffer_dtypes.append(self.dtypes[groups[i].dtype])
            for i in range(self.num_values):
                if self.entries[i].buffer >= 0:
                    self.entries[i].buffer = groups[self.entries[i].buffer].buffer
        finally:
            PyMem_Free(groups)
        return 0

    cdef int assign_one_buffer(self) except -1:
        cdef Py_ssize_t i, nbytes, size = 0
        cdef Entry *entries = self.entries
        cdef bint too_large = False
        for i in range(self.num_values):
            if entries[i].ndim >= 0:
                entries[i].buffer, entries[i].offset = 0, size
                too_large |= sum_overflows(size, entries[i].count, &size)
        if too_large or product_overflows(size, (<cnp.dtype>self.dtypes[0]).itemsize, &nbytes):
            raise InvalidArgumentError("the values are too large for one buffer")
        self.buffer_sizes.append(size)
        self.buffer_dtypes.append(self.dtypes[0])
        return 0

    cdef tuple shape_of(self, Py_ssize_t index):
        cdef Entry *entry = self.entries + index
        return tuple([self.shapes[entry.shape_at + d] for d in range(entry.ndim)])

    cdef tuple state(self):
        values = tuple([
            None if self.entries[i].ndim < 0 else (self.entries[i].dtype, self.shape_of(i))
            for i in range(self.num_values)
        ])
        return (self.max_bytes, self.max_groups, tuple(self.dtypes), values)

    def __eq__(self, other):
        if not isinstance(other, PackInformation):
            return NotImplemented
        cdef PackInformation that = other
        return self.state() == that.state() and outline(self.structure) == outline(that.structure)

    def __hash__(self):
        return hash(self.state())

    def __reduce__(self):
        state = self.state()
        return _restore, (state, self.structure, checksum(state))

    def __repr__(self):
        cdef Py_ssize_t i
        members = [[] for _ in range(len(self.buffer_sizes) + 1)]
        for i in range(self.num_values):
            if self.entries[i].ndim >= 0 or self.structure is None:
                members[self.entries[i].buffer + 1].append(i)
        parts = []
        for i in range(len(self.buffer_sizes)):
            values = [
                f"{at if self.structure is None else self.structure.path(at)} {self.shape_of(at)}"
                for at in members[i + 1][:SHOWN]
            ]
            parts.append(f"{self.buffer_dtypes[i]}[{self.buffer_sizes[i]}] <- "
                         + shorten(values, len(members[i + 1]), ", "))
        plan = shorten(parts[:SHOWN], len(parts), "; ")
        if members[0]:
            passed = shorten([str(at) for at in members[0][:SHOWN]], len(members[0]), ", ")
            plan += f"; passed through: {passed}"
        return f"PackInformation({self.num_values} values: {plan})"


cdef enum:
    SHOWN = 8


cdef str shorten(list shown, Py_ssize_t total, str separator):
    return separator.join(shown + [f"... {total - len(shown)} more"] * (total > len(shown)))


cdef outline(Structure structure):
    return None if structure is None else structure.outline()


@cython.boundscheck(True)
cdef checksum(tuple state):
    dtypes = [dtype.str for dtype in state[2]]
    return zlib.crc32(repr((state[0], state[1], dtypes, state[3])).encode())


cdef PackInformation new_plan(Py_ssize_t capacity, Structure structure, Py_ssize_t max_bytes,
                              Py_ssize_t max_groups):
    cdef PackInformation plan = PackInformation.__new__(PackInformation)
    plan.entries = <Entry *>PyMem_Malloc(capacity * sizeof(Entry))
    plan.shapes_capacity = 2 * capacity
    plan.shapes = <cnp.npy_intp *>PyMem_Malloc(plan.shapes_capacity * sizeof(cnp.npy_intp))
    if plan.entries == NULL or plan.shapes == NULL:
        raise MemoryError()
    plan.structure, plan.max_bytes, plan.max_groups = structure, max_bytes, max_groups
    return plan


def _restore(state, structure, expected_checksum):
    """Unpickle. Offsets are worked out afresh, so no pickle can point outside a buffer."""
    cdef cnp.npy_intp shape[TC_MAX_DIMS]
    cdef PackInformation plan
    cdef int d
    try:
        if checksum(state) != expected_checksum:
            raise ValueError("its checksum is wrong")
        max_bytes, max_groups, dtypes, values = state
        values = tuple(values)
        plan = new_plan(len(values), structure, max_bytes, max_groups)
        if structure is not None and plan.structure.num_leaves != len(values):
            raise ValueError("its tree does not fit its values")
        for value in values:
            if value is None:
                plan.add(None, -1, NULL)
                continue
            dtype, dims = dtypes[value[0]], tuple(value[1])
            if len(dims) > TC_MAX_DIMS or dtype.hasobject or dtype.shape:
                raise ValueError("it describes no array")
            for d in range(len(dims)):
                shape[d] = dims[d]
            plan.add(<cnp.dtype?>dtype, <int>len(dims), shape)
        plan.assign_buffers()
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"the pickled PackInformation is damaged: {error}") from None
    return plan
