"""The one door through which arrays reach the C library."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.number cimport PyNumber_Index
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport uint32_t, uint64_t

from towercore cimport TC_NO_MEMORY, TC_OK, tc_team
from towercore._kernels.library cimport (
    tc_current_team, tc_keep_overlapping, tc_may_overlap_itself, tc_partition, tc_span, tc_span_of,
    tc_status_message
)
from towercore._kernels.arrays.memory cimport allocator_for

import numpy as np

from towercore._kernels.arrays.aliasing import Use, find_conflict
from towercore._kernels.arrays.foreign import to_array, to_output
from towercore.errors import InvalidArgumentError

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    bint PyDataType_REFCHK(cnp.PyArray_Descr *)


cdef cnp.ndarray read(value):
    """Any array as a NumPy array. The caller adds its name to the error."""
    if (cnp.PyArray_CheckExact(value)
            and not PyDataType_REFCHK(cnp.PyArray_DESCR(<cnp.ndarray>value))):
        return <cnp.ndarray>value
    return to_array(value)


cdef cnp.ndarray writable(value):
    cdef cnp.ndarray array = read(value) if cnp.PyArray_CheckExact(value) else to_output(value)
    cdef tc_array view
    if not cnp.PyArray_ISWRITEABLE(array):
        raise InvalidArgumentError("expected a writable array, got a read-only one")
    if not cnp.PyArray_IS_C_CONTIGUOUS(array):
        view = tc_array(NULL, <ptrdiff_t *>array.shape, <ptrdiff_t *>array.strides,
                        cnp.PyArray_ITEMSIZE(array), array.ndim, 0)
        if tc_may_overlap_itself(&view):
            raise InvalidArgumentError("the array overlaps itself, as a broadcast one does")
    return array


cpdef cnp.ndarray as_array(value, str name):
    """A single array argument, for which nested lists of numbers will also do."""
    try:
        return read(np.asarray(value) if isinstance(value, (list, tuple, range)) else value)
    except ValueError as error:
        raise InvalidArgumentError(f"{name}: {error}") from error.__cause__


cpdef Py_ssize_t as_integer(value, str name) except? -1:
    if type(value) is int or not isinstance(value, (bool, np.bool_)):
        try:
            return PyNumber_Index(value)
        except TypeError:
            pass
        except OverflowError:
            raise InvalidArgumentError(f"{name} is too large") from None
    raise InvalidArgumentError(f"{name} must be an integer, got {value!r}")


cdef int check_status(tc_status status) except -1:
    if status == TC_NO_MEMORY:
        raise MemoryError()
    if status != TC_OK:
        raise InvalidArgumentError(tc_status_message(status).decode())
    return 0


cdef bint same_dtype(cnp.dtype a, cnp.dtype b) except -1:
    """Byte order counts as layout, except among the fields of a structure."""
    if a is b or a == b:
        return True
    return a.kind != b"V" and b.kind != b"V" and a == b.newbyteorder()


cdef int check_fit(cnp.ndarray array, cnp.dtype dtype, int ndim,
                   const cnp.npy_intp *shape) except -1:
    cdef int d
    cdef bint fits = array.ndim == ndim
    for d in range(ndim if fits else 0):
        fits &= array.shape[d] == shape[d]
    if not fits:
        expected = tuple([shape[d] for d in range(ndim)])
        raise InvalidArgumentError(f"expected shape {expected}, got {(<object>array).shape}")
    if (cnp.PyArray_DESCR(array) != <cnp.PyArray_Descr *>dtype
            and not same_dtype(array.descr, dtype)):
        raise InvalidArgumentError(f"expected dtype {dtype}, got {array.descr}")
    return 0


cdef int swap_bytes(cnp.dtype dtype) noexcept:
    if dtype.kind == b"c":
        return <int>dtype.itemsize // 2
    return 4 if dtype.kind == b"U" else <int>dtype.itemsize


@cython.final
@cython.freelist(8)
cdef class Table:
    """Descriptors of arrays. It holds a reference to each, and its own copy of their shapes and
    strides, so that nothing another thread does can pull them from under a kernel."""

    def __dealloc__(self):
        cdef void *chunk
        cdef Py_ssize_t i
        for i in range(self.count):
            Py_XDECREF(self.arrays[i])
        while self.chunks != NULL:
            chunk = self.chunks
            self.chunks = (<void **>chunk)[0]
            PyMem_Free(chunk)
        PyMem_Free(self.items)

    cdef int add(self, cnp.ndarray array) except -1:
        cdef int d, ndim = array.ndim
        cdef bint contiguous = cnp.PyArray_IS_C_CONTIGUOUS(array)
        cdef Py_ssize_t needed = ndim if contiguous else 2 * ndim
        cdef tc_array *item = self.items + self.count
        cdef void **chunk
        cdef size_t nbytes = cnp.PyArray_ITEMSIZE(array)
        if self.count == self.capacity:
            raise AssertionError("the table is full")
        if needed > self.numbers_left:
            chunk = <void **>PyMem_Malloc((1 + 2 * self.capacity + needed) * sizeof(ptrdiff_t))
            if chunk == NULL:
                raise MemoryError()
            chunk[0] = self.chunks
            self.chunks = chunk
            self.numbers = <ptrdiff_t *>(chunk + 1)
            self.numbers_left = 2 * self.capacity + needed
        item[0] = tc_array(array.data, self.numbers, NULL, nbytes, ndim, 0)
        for d in range(ndim):
            self.numbers[d] = array.shape[d]
            nbytes *= array.shape[d]
        if not contiguous:
            item.strides = self.numbers + ndim
            for d in range(ndim):
                self.numbers[ndim + d] = array.strides[d]
        if cnp.PyArray_ISBYTESWAPPED(array):
            item.swap_bytes = swap_bytes(array.descr)
        self.numbers += needed
        self.numbers_left -= needed
        self.nbytes += min(nbytes, <size_t>GIL_BYTES)  # it only decides that, and cannot overflow
        Py_INCREF(array)
        self.arrays[self.count] = <PyObject *>array
        self.count += 1
        return 0

    cdef void add_absent(self) noexcept:
        self.items[self.count] = tc_array(NULL, NULL, NULL, 0, -1, 0)
        self.arrays[self.count] = NULL
        self.count += 1


cdef Table new_table(Py_ssize_t capacity):
    cdef Table table = Table.__new__(Table)
    table.items = <tc_array *>PyMem_Malloc(
        capacity * (sizeof(tc_array) + sizeof(PyObject *) + 2 * sizeof(ptrdiff_t)))
    if table.items == NULL:
        raise MemoryError()
    table.capacity = capacity
    table.arrays = <PyObject **>(table.items + capacity)
    table.numbers = <ptrdiff_t *>(table.arrays + capacity)
    table.numbers_left = 2 * capacity
    return table


cdef bint same_view(const tc_array *a, const tc_array *b) noexcept:
    """For arrays of one shape: whether each value of one is the same memory as in the other."""
    cdef int d
    if a.data != b.data or a.itemsize != b.itemsize or a.swap_bytes != b.swap_bytes:
        return False
    if a.strides == NULL or b.strides == NULL:
        return a.strides == b.strides
    for d in range(a.ndim):
        if a.shape[d] > 1 and a.strides[d] != b.strides[d]:
            return False
    return True


cdef tuple find_overlap(Table written, Table read, const char *harmless,
                        Py_ssize_t written_per_group, Py_ssize_t read_per_group):
    """The positions of a written array and of another that it overlaps, or None.

    Positions count through `written` and then `read`, and so does `harmless`, which if given marks
    arrays to leave out. With nonzero group sizes, identical views within a group are allowed.
    """
    cdef Py_ssize_t i, at, count = 0, total = written.count + read.count
    cdef tc_span *spans = <tc_span *>PyMem_Malloc(total * (sizeof(tc_span) + 2 * sizeof(uint64_t)))
    cdef const tc_array *item
    if spans == NULL:
        raise MemoryError()
    try:
        for i in range(total):
            item = written.items + i if i < written.count else read.items + (i - written.count)
            if (item.ndim >= 0 and not (harmless and harmless[i])
                    and tc_span_of(item, spans + count)):
                spans[count].id = <uint32_t>i
                spans[count].written = i < written.count
                count += 1
        count = tc_keep_overlapping(spans, count, <uint64_t *>(spans + total))
        if not count:
            return None
        uses = []
        for i in range(count):
            at = spans[i].id
            if spans[i].written:
                group = at // written_per_group if written_per_group else -1
                uses.append(Use(<object>written.arrays[at], True, group, at))
            else:
                group = (at - written.count) // read_per_group if read_per_group else -1
                uses.append(Use(<object>read.arrays[at - written.count], False, group, at))
    finally:
        PyMem_Free(spans)
    conflict = find_conflict(uses)
    return None if conflict is None else (conflict[0].position, conflict[1].position)


cdef int copy_table(Table targets, Table sources, Py_ssize_t first_target,
                    Py_ssize_t first_source) except -1:
    """Copy the rest of the sources to the rest of the targets, which fit them."""
    cdef tc_team team = tc_current_team()
    cdef tc_status status = TC_OK
    cdef Py_ssize_t i
    cdef const tc_array *source
    cdef const tc_array *target
    for i in range(targets.count - first_target):
        source, target = sources.items + first_source + i, targets.items + first_target + i
        if same_view(source, target):
            continue
        if targets.nbytes < GIL_BYTES:
            status = tc_partition(&team, source, 0, NULL, NULL, target)
        else:
            with nogil:
                status = tc_partition(&team, source, 0, NULL, NULL, target)
        check_status(status)
    return 0


def copy(cnp.ndarray source not None, placement=None):
    """A C-contiguous copy, on the node of `placement` or else of the calling thread."""
    source = read(source)
    target = allocator_for(placement).new(source.descr, source.ndim, source.shape, NULL)
    copy_into(target, source)
    return target


def copy_into(cnp.ndarray target not None, cnp.ndarray source not None):
    """Copy between arrays of one shape and dtype that the caller knows not to overlap."""
    cdef Table targets = new_table(1), sources = new_table(1)
    check_fit(source, target.descr, target.ndim, target.shape)
    targets.add(writable(target))
    sources.add(read(source))
    copy_table(targets, sources, 0, 0)
