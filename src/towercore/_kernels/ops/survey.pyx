"""Reads a tree of plain arrays once, for a collective that would otherwise do so at every stage.

A tower surveys its own tree, whose objects are in its core's cache. The tower that leads the
collective then needs only a list of addresses from each.
"""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Malloc, PyMem_Realloc
from cpython.object cimport PyObject
from libc.string cimport memcmp

from towercore._kernels.ops.plain cimport (
    copy_runs, fetch_ahead, item_at, new_words, plain_data, tc_run
)
from towercore._kernels.ops.plans cimport Entry, PackInformation
from towercore._kernels.arrays.trees cimport walk_tree

from towercore.errors import InvalidArgumentError

cnp.import_array()

cdef enum:
    NUM_SHARED = 8
    MAX_SHARED_BYTES = 4 << 20

cdef list layouts = []


cdef bytes shared_layout(const char *start, Py_ssize_t nbytes):
    """Equal layouts are mostly one object, which makes comparing them free."""
    cdef bytes layout
    for layout in layouts:
        if len(layout) == nbytes and not memcmp(<char *>layout, start, nbytes):
            return layout
    layout = PyBytes_FromStringAndSize(start, nbytes)
    if nbytes <= MAX_SHARED_BYTES:
        layouts.insert(0, layout)
        del layouts[NUM_SHARED:]
    return layout


cdef inline bint is_native_number(cnp.dtype dtype) except -1:
    """If so, the type's number says all about it."""
    return ((cnp.PyDataType_ISNUMBER(dtype) or dtype.name == "bfloat16")
            and cnp.PyArray_IsNativeByteOrder(dtype.byteorder))


@cython.final
@cython.no_gc
cdef class Survey:
    """Trees with equal `layout` have leaves of the same shapes and dtypes."""

    def __dealloc__(self):
        PyMem_Free(self.data)

    cdef bint read_leaves(self) except -1:
        cdef list leaves = self.leaves
        cdef Py_ssize_t index, count = len(leaves)
        cdef size_t nbytes, end = 0, itemsize = 0, used = 0, room = 32 * count + 1024
        cdef int d, ndim, number = 0, flags = -1
        cdef const cnp.npy_intp *shape
        cdef PyObject *leaf
        cdef void *dtype = NULL
        cdef char **data = <char **>PyMem_Malloc(count * sizeof(char *))
        cdef char *layout = <char *>PyMem_Malloc(room)
        cdef char *grown
        self.data = data
        try:
            if data == NULL or layout == NULL:
                raise MemoryError()
            for index in range(count):
                fetch_ahead(leaves, index)
                leaf = item_at(leaves, index)
                if not cnp.PyArray_CheckExact(<object>leaf):
                    return False
                if <void *>cnp.PyArray_DESCR(<cnp.ndarray>leaf) != dtype:
                    held = (<cnp.ndarray>leaf).descr
                    if not is_native_number(held):
                        return False
                    dtype, itemsize, number = <void *>held, held.itemsize, held.type_num
                ndim = cnp.PyArray_NDIM(<cnp.ndarray>leaf)
                if used + sizeof(Extent) + ndim * sizeof(size_t) > room:
                    room *= 2
                    grown = <char *>PyMem_Realloc(layout, room)
                    if grown == NULL:
                        raise MemoryError()
                    layout = grown
                shape, nbytes = cnp.PyArray_DIMS(<cnp.ndarray>leaf), itemsize
                for d in range(ndim):
                    (<size_t *>(layout + used + sizeof(Extent)))[d] = shape[d]
                    nbytes *= shape[d]
                end += nbytes
                (<Extent *>(layout + used))[0] = Extent(end, number, ndim)
                used += sizeof(Extent) + ndim * sizeof(size_t)
                flags &= cnp.PyArray_FLAGS(<cnp.ndarray>leaf)
                data[index] = <char *>cnp.PyArray_DATA(<cnp.ndarray>leaf)
            if not (flags & cnp.NPY_ARRAY_C_CONTIGUOUS and flags & cnp.NPY_ARRAY_ALIGNED):
                return False
            self.is_writable = flags & cnp.NPY_ARRAY_WRITEABLE != 0
            self.layout = shared_layout(layout, used)
        finally:
            PyMem_Free(layout)
        return True

    def move(self, PackInformation plan not None, list aggregates not None, bint packing):
        """Pack into `aggregates`, or unpack from them. They overlap nothing, and `plan` is a
        packer's for this layout. What passes through it is left alone."""
        cdef Py_ssize_t index, current = -1, count = len(self.leaves)
        cdef bytes table = new_words(count * sizeof(tc_run))
        cdef tc_run *runs = <tc_run *><char *>table
        cdef const Extent *extent = <const Extent *><char *>self.layout
        cdef const Entry *entry = plan.entries
        cdef size_t before = 0, end = 0, itemsize = 0
        cdef cnp.npy_intp size
        cdef char **data = self.data
        cdef char *start = NULL
        cdef char *slot
        cdef bint fits = (count == plan.num_values and len(aggregates) >= len(plan.buffer_sizes)
                          and (packing or self.is_writable))
        for index in range(count if fits else 0):
            slot = data[index]
            if entry.buffer >= 0:
                if entry.buffer != current:
                    current = entry.buffer
                    size, dtype = plan.buffer_sizes[current], plan.buffer_dtypes[current]
                    itemsize = (<cnp.dtype>dtype).itemsize
                    start = plain_data(item_at(aggregates, current), <void *>dtype, 1, &size,
                                       cnp.NPY_ARRAY_CARRAY)
                fits &= start != NULL and extent.end - before == entry.count * itemsize
                slot = start + entry.offset * itemsize
                end += extent.end - before
            runs[index].dst = slot if packing else data[index]
            runs[index].src = data[index] if packing else slot
            runs[index].end = end
            before, extent, entry = extent.end, next_extent(extent), entry + 1
        if not fits:
            raise AssertionError("the plan is for other arrays")
        copy_runs(count, runs)


def survey(tree):
    """None unless all leaves are NumPy arrays of native numbers, C-contiguous and aligned."""
    cdef Survey found = Survey.__new__(Survey)
    found.leaves = []
    try:
        found.structure = walk_tree(tree, found.leaves, False)
    except InvalidArgumentError:
        return None
    return found if found.read_leaves() else None
