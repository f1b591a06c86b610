# Allocates uninitialised leaves for a layout. Those that are not dense start as None.
# It uses dtypes, layout, leaves and memory.

cdef enum:
    LINE_BYTES = 64  # of a cache line


cdef Leaves blank(Layout layout):
    """Leaves that have no arrays yet."""
    cdef Leaves leaves = places_in(None, layout)
    cdef Py_ssize_t leaf
    leaves.values = [None] * layout.count
    for leaf in range(layout.count):
        leaves.sites[leaf] = tc_site(NULL, NULL)
    return leaves


cdef inline int set_leaf(Leaves leaves, Py_ssize_t leaf, cnp.ndarray array) except -1:
    leaves.values[leaf] = array
    leaves.sites[leaf].data = array.data
    if not cnp.PyArray_IS_C_CONTIGUOUS(array) or cnp.PyArray_ISBYTESWAPPED(array):
        leaves.place_strided(leaf, array.data, array.ndim, array.strides,
                             cnp.PyArray_ITEMSIZE(array), swap_bytes(array.descr))
    return 0


cdef cnp.npy_intp *order_like(list models, Layout layout, Py_ssize_t leaf,
                              cnp.npy_intp *strides) noexcept:
    """Write dense strides whose axes are in the order of the first model that has the leaf.

    Returns `strides`, or NULL for C order if that model is contiguous or broadcast.
    """
    cdef tc_site site = tc_site(NULL, NULL)
    cdef Py_ssize_t i
    cdef int d, other, ndim = layout.ndim_at(leaf)
    for i in range(len(models)):
        site = (<Leaves>models[i]).sites[leaf]
        if site.data != NULL:
            break
    if site.steps == NULL or site.steps.strides == NULL:
        return NULL
    cdef const ptrdiff_t *given = site.steps.strides
    cdef const cnp.npy_intp *shape = layout.shape_at(leaf)
    for d in range(ndim):
        if given[d] == 0 and shape[d] > 1:
            return NULL
        strides[d] = layout.tables.itemsizes[leaf]
        for other in range(ndim):
            if (labs(given[other]) < labs(given[d])
                    or labs(given[other]) == labs(given[d]) and other > d):
                strides[d] *= shape[other]
    return strides


cpdef Leaves allocate(Layout layout, placement=None, list models=None):
    """An array for each leaf, in C order or else laid out as it is in `models`."""
    cdef Allocator allocator = allocator_for(placement)
    cdef Leaves leaves = blank(layout)
    cdef cnp.npy_intp strides[TC_MAX_DIMS]
    cdef Py_ssize_t leaf
    for leaf in range(layout.count):
        if layout.kind_at(leaf) == DENSE:
            set_leaf(leaves, leaf, allocator.new(
                layout.dtype_at(leaf), layout.ndim_at(leaf), layout.shape_at(leaf),
                NULL if models is None else order_like(models, layout, leaf, strides)))
    return leaves


cdef Leaves allocate_each(Layout layout, list placements):
    """An array for each leaf of a dense layout, with leaf i on `placements[i]`."""
    cdef Leaves leaves = blank(layout)
    cdef Py_ssize_t leaf
    for leaf in range(layout.count):
        set_leaf(leaves, leaf, allocator_for(placements[leaf]).new(
            layout.dtype_at(leaf), layout.ndim_at(leaf), layout.shape_at(leaf), NULL))
    return leaves


cdef inline size_t lines_of(Layout layout, Py_ssize_t leaf) noexcept:
    cdef size_t nbytes = layout.tables.ends[leaf] - tc_start_of(&layout.tables, leaf)
    return (nbytes + LINE_BYTES - 1) // LINE_BYTES


cdef Leaves allocate_together(Layout layout, Py_ssize_t count, bint holds_aggregates=False):
    """The first `count` leaves, which are dense, as views of one block, on cache lines."""
    cdef Leaves leaves = blank(layout)
    cdef Py_ssize_t leaf
    cdef size_t lines = 0
    for leaf in range(count):
        lines += lines_of(layout, leaf)
    if lines > <size_t>PY_SSIZE_T_MAX // LINE_BYTES:
        raise InvalidArgumentError("the values are too large for one allocation")
    cdef Block block = allocator_for(None).block(lines * LINE_BYTES)
    cdef char *data = block.memory.data
    block.holds_aggregates = holds_aggregates
    for leaf in range(count):
        set_leaf(leaves, leaf, view_of(block, data, layout.dtype_at(leaf), layout.ndim_at(leaf),
                                       layout.shape_at(leaf), NULL, True))
        data += lines_of(layout, leaf) * LINE_BYTES
    return leaves


cdef Leaves allocate_scratch(Layout layout):
    """Room for the dense leaves, in native byte order, with no array for any."""
    cdef Leaves leaves = places_in(None, layout)
    cdef Py_ssize_t leaf
    cdef size_t nbytes = layout.nbytes + layout.count * <size_t>LINE_BYTES
    cdef Block block = allocator_for(None).block(nbytes + 1)
    cdef char *data = block.memory.data
    leaves.storages = [block]
    for leaf in range(layout.count):
        leaves.sites[leaf] = tc_site(data, NULL)
        if layout.kind_at(leaf) != DENSE:
            leaves.sites[leaf].data = NULL
        data += lines_of(layout, leaf) * LINE_BYTES
    return leaves
