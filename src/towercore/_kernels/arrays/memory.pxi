# Allocates arrays. Large ones come from towercore's pool, and may be put on a memory node.


cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(PyTypeObject *, cnp.dtype, int, const cnp.npy_intp *,
                                const cnp.npy_intp *, void *, int, void *)

cdef extern from *:
    bint product_overflows "__builtin_mul_overflow"(ptrdiff_t, ptrdiff_t, ptrdiff_t *)

cdef extern from "system/affinity.h" nogil:
    int tc_page_nodes(size_t count, void **pages, int *nodes)

cdef extern from "system/allocator.h" nogil:
    const size_t TC_POOL_BYTES
    tc_allocation tc_allocate(size_t bytes, const tc_place *place)
    void tc_deallocate(tc_allocation memory)

cdef extern from "system/pool.h" nogil:
    ctypedef struct tc_pool_limits:
        size_t max_bytes
        size_t max_firm_bytes
        double idle_seconds
    void tc_pool_set_limits(tc_pool_limits limits)
    size_t tc_pool_release()


@cython.final
cdef class Block:
    """Memory that arrays are views of. It is given back with the last of them."""

    def __dealloc__(self):
        tc_deallocate(self.memory)

    def __getbuffer__(self, Py_buffer *view, int flags):
        """Export an empty buffer. Without one, NumPy would not make a view writable again."""
        PyBuffer_FillInfo(view, self, self.memory.data, 0, False, flags)


cdef cnp.ndarray view_of(base, char *data, cnp.dtype dtype, int ndim, const cnp.npy_intp *shape,
                         const cnp.npy_intp *strides, bint writable):
    """An array at `data`, which keeps `base` alive. NULL `strides` means C order."""
    Py_INCREF(dtype)
    view = PyArray_NewFromDescr(<PyTypeObject *>cnp.ndarray, dtype, ndim, shape, strides, data,
                                cnp.NPY_ARRAY_WRITEABLE if writable else 0, NULL)
    cnp.set_array_base(<cnp.ndarray>view, base)
    return <cnp.ndarray>view


@cython.final
@cython.freelist(8)
cdef class Allocator:
    """Allocates the results of one call, all in one place."""

    cdef Block block(self, size_t nbytes):
        cdef Block block = Block.__new__(Block)
        block.memory = tc_allocate(nbytes, &self.place)
        if block.memory.data == NULL:
            raise MemoryError(f"cannot allocate {nbytes} bytes")
        return block

    cdef cnp.ndarray new(self, cnp.dtype dtype, int ndim, const cnp.npy_intp *shape,
                         const cnp.npy_intp *strides):
        """An uninitialised array. `strides`, unless NULL, is C order with the axes permuted."""
        cdef ptrdiff_t nbytes = dtype.itemsize
        cdef Block block
        cdef int d
        for d in range(ndim):
            if shape[d] < 0 or product_overflows(nbytes, shape[d], &nbytes):
                raise InvalidArgumentError(
                    f"no array can have the shape {tuple([shape[d] for d in range(ndim)])}")
        cdef bint placed = self.place.node >= 0 and nbytes > 0
        # If NumPy allocated an array of the dtype "S0", it would change that to "S1".
        if placed or self.aligned or <size_t>nbytes >= TC_POOL_BYTES or dtype.itemsize == 0:
            block = self.block(max(nbytes, 1))
            return view_of(block, block.memory.data, dtype, ndim, shape, strides, True)
        Py_INCREF(dtype)
        return <cnp.ndarray>PyArray_NewFromDescr(<PyTypeObject *>cnp.ndarray, dtype, ndim, shape,
                                                 strides, NULL, 0, NULL)


cdef Allocator allocator_for(placement):
    """An allocator on the node of a `Placement`, if it has one, or else on this thread's."""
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


def page_nodes(const uintptr_t[::1] addresses, int[::1] nodes):
    """Ask the kernel for the node of each page. Returns 0 or an errno."""
    if addresses.shape[0] != nodes.shape[0] or not nodes.shape[0]:
        raise ValueError("expected one node for each of one or more addresses")
    cdef int error
    with nogil:
        error = tc_page_nodes(nodes.shape[0], <void **>&addresses[0], &nodes[0])
    return error


def limit_pool(size_t max_bytes, size_t max_firm_bytes, double idle_seconds):
    """Empty the pool and set its limits, which system/pool.h explains."""
    tc_pool_set_limits(tc_pool_limits(max_bytes, max_firm_bytes, idle_seconds))


def release_pool():
    """Give the pool's idle memory back to the system, and return its size in bytes."""
    cdef size_t nbytes
    with nogil:
        nbytes = tc_pool_release()
    return nbytes
