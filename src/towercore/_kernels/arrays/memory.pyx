"""New arrays, from the pool and on a node."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.ref cimport Py_INCREF, PyTypeObject
from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, malloc

from towercore cimport TC_MAX_DIMS
from towercore._kernels.library cimport (
    tc_current_place, tc_pool_give, tc_pool_kept_bytes, tc_pool_limit, tc_pool_take
)
from towercore._kernels.runtime.threads cimport Placement

from towercore.errors import InvalidArgumentError

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(PyTypeObject *, cnp.dtype, int, const cnp.npy_intp *,
                                const cnp.npy_intp *, void *, int, void *)
    bint overflows "__builtin_mul_overflow"(Py_ssize_t, Py_ssize_t, Py_ssize_t *)

cdef extern from "system/affinity.h" nogil:
    int tc_page_nodes(size_t count, void **pages, int *nodes)

cdef enum:
    # From this size glibc may map and unmap each allocation, and so fault in every page.
    POOL_BYTES = 128 << 10


@cython.final
cdef class Block:
    """Memory that arrays are views of. It goes back to the pool with the last of them."""

    def __dealloc__(self):
        if self.pages.data != NULL:
            tc_pool_give(self.pages)
        else:
            free(self.from_heap)

    def __getbuffer__(self, Py_buffer *view, int flags):
        """Empty. NumPy makes a frozen array writable again only if its base has such a buffer."""
        PyBuffer_FillInfo(view, self, self.data, 0, False, flags)


cdef cnp.ndarray view_of(base, char *data, cnp.dtype dtype, int ndim, const cnp.npy_intp *shape,
                         const cnp.npy_intp *strides, bint writable):
    Py_INCREF(dtype)
    view = PyArray_NewFromDescr(<PyTypeObject *>cnp.ndarray, dtype, ndim, shape, strides, data,
                                cnp.NPY_ARRAY_WRITEABLE if writable else 0, NULL)
    cnp.set_array_base(<cnp.ndarray>view, base)
    return <cnp.ndarray>view


@cython.final
@cython.freelist(8)
cdef class Allocator:
    """Makes the results of one call. On a node, the small ones share pages."""

    cdef Block block(self, size_t nbytes):
        cdef Block block = Block.__new__(Block)
        if nbytes < POOL_BYTES and self.place.node < 0:
            block.from_heap = malloc(nbytes + LINE_BYTES)
            block.data = <char *>((<size_t>block.from_heap + LINE_BYTES - 1) & -<size_t>LINE_BYTES)
        else:
            block.pages = tc_pool_take(nbytes, &self.place)
            block.data = <char *>block.pages.data
        if block.data == NULL:
            raise MemoryError(f"cannot allocate {nbytes} bytes")
        return block

    cdef cnp.ndarray new(self, cnp.dtype dtype, int ndim, const cnp.npy_intp *shape,
                         const cnp.npy_intp *strides):
        """An uninitialised array. `strides`, unless NULL, is C order with the axes permuted."""
        cdef Py_ssize_t nbytes = dtype.itemsize
        cdef Block block
        cdef int d
        for d in range(ndim):
            if shape[d] < 0 or overflows(nbytes, shape[d], &nbytes):
                raise InvalidArgumentError(
                    f"no array can have the shape {tuple([shape[d] for d in range(ndim)])}")
        # NumPy would make an "S0" an "S1".
        if nbytes >= POOL_BYTES or dtype.itemsize == 0 or self.aligned and self.place.node < 0:
            block = self.block(max(nbytes, 1))
            return view_of(block, block.data, dtype, ndim, shape, strides, True)
        if self.place.node < 0 or nbytes == 0:
            Py_INCREF(dtype)
            return <cnp.ndarray>PyArray_NewFromDescr(<PyTypeObject *>cnp.ndarray, dtype, ndim,
                                                     shape, strides, NULL, 0, NULL)
        if self.shared is None or self.used + nbytes > self.shared.pages.bytes:
            doubled = 0 if self.shared is None else 2 * self.shared.pages.bytes
            self.shared = self.block(max(<size_t>nbytes, min(<size_t>doubled, <size_t>POOL_BYTES)))
            self.used = 0
        cdef char *data = self.shared.data + self.used
        self.used += (nbytes + LINE_BYTES - 1) // LINE_BYTES * LINE_BYTES
        return view_of(self.shared, data, dtype, ndim, shape, strides, True)


cdef Allocator allocator_for(placement):
    """For a `Placement`; with None, or one that has no node, for the calling thread."""
    cdef Allocator allocator = Allocator.__new__(Allocator)
    allocator.place = tc_current_place()[0]
    if placement is not None and (<Placement?>placement).place.node >= 0:
        allocator.placement = placement
        allocator.place = (<Placement>placement).place
    return allocator


def empty(shape, dtype, placement=None, bint aligned=False):
    """An uninitialised C-contiguous array. `dtype` is a dtype object that holds no references.

    An `aligned` one starts a cache line, so that threads can share it out by lines.
    """
    cdef cnp.npy_intp dims[TC_MAX_DIMS]
    cdef int d, ndim = <int>min(len(shape), TC_MAX_DIMS + 1)
    if ndim > TC_MAX_DIMS:
        raise InvalidArgumentError(f"an array has at most {TC_MAX_DIMS} dimensions")
    for d in range(ndim):
        dims[d] = shape[d]
    cdef Allocator allocator = allocator_for(placement)
    allocator.aligned = aligned
    return allocator.new(<cnp.dtype?>dtype, ndim, dims, NULL)


def address_of(cnp.ndarray array not None):
    return <size_t>array.data


def page_nodes(const uintptr_t[::1] addresses, int[::1] nodes):
    """Ask the kernel for the node of each page. Returns 0 or an errno."""
    if addresses.shape[0] != nodes.shape[0] or not nodes.shape[0]:
        raise ValueError("expected one node for each of one or more addresses")
    cdef int error
    with nogil:
        error = tc_page_nodes(nodes.shape[0], <void **>&addresses[0], &nodes[0])
    return error


def limit_pool(size_t max_bytes):
    """Set the most that the pool keeps, and return the limit before."""
    return tc_pool_limit(max_bytes)


def pooled_bytes():
    return tc_pool_kept_bytes()
