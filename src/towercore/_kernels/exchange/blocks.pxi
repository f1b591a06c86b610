# Works out where the blocks of a tree lie when each leaf is cut along one axis, and the order in
# which leaves travel between ranks. It uses no other file of this module.

@cython.final
cdef class Cut(Plan):
    """How a tree of the layout `whole` divides into blocks, which are trees themselves."""

    cdef Layout whole
    cdef list blocks  # the layout of each block
    cdef ptrdiff_t[::1] axes  # [leaf]; -1 if it is not cut, and so is whole in every block
    cdef ptrdiff_t[:, ::1] starts  # [block, leaf]

    cdef Leaves block(self, Leaves whole, Py_ssize_t number):
        """The sites of one block within `whole`, whose leaves have the whole shapes or are None."""
        cdef Layout layout = self.blocks[number]
        cdef Leaves block = places_in(whole, layout)
        cdef ptrdiff_t given[TC_MAX_DIMS]
        cdef ptrdiff_t strides[TC_MAX_DIMS]
        cdef Py_ssize_t leaf, d, axis
        cdef bint is_dense
        cdef tc_site site
        cdef tc_array a
        for leaf in range(layout.count):
            block.sites[leaf] = site = whole.sites[leaf]
            axis = self.axes[leaf]
            if site.data == NULL or axis < 0:
                continue
            a = tc_array_at(&whole.layout.tables, leaf, site, given)
            tc_fill_strides(strides, a.strides, a.ndim, a.shape, a.itemsize)
            block.sites[leaf].data += self.starts[number, leaf] * strides[axis]
            is_dense = site.steps == NULL
            for d in range(axis if layout.shape_at(leaf)[axis] < a.shape[axis] else 0):
                is_dense &= a.shape[d] == 1
            if not is_dense:
                block.place_strided(leaf, block.sites[leaf].data, a.ndim,
                                    <cnp.npy_intp *>strides, a.itemsize, a.swap_bytes)
        return block


cdef axes_in(Structure structure, axis):
    """An integer for all leaves, or a tuple with an integer or None for each."""
    return axis if type(axis) is int else tuple(structure.spread(axis, "axis"))


cdef Cut new_cut(Layout model, axes, Py_ssize_t count):
    """A cut into `count` blocks with only its axes filled in, or None if a leaf lacks its axis.

    Only dense leaves are cut. If `axes` is None, each is cut along its longest axis.
    """
    cdef Cut cut = Cut.__new__(Cut)
    cdef Py_ssize_t leaf, d, ndim
    cut.axes = np.full(model.count + 1, -1, np.intp)
    cut.starts = np.zeros((count, model.count + 1), np.intp)
    for leaf in range(model.count):
        ndim = model.ndim_at(leaf) if model.kind_at(leaf) == DENSE else -1
        for d in reversed(range(ndim if axes is None else 0)):
            if d == ndim - 1 or model.shape_at(leaf)[d] >= model.shape_at(leaf)[cut.axes[leaf]]:
                cut.axes[leaf] = d
        axis = axes[leaf] if type(axes) is tuple else axes
        if axis is not None and ndim >= 0:
            if not -ndim <= axis < ndim:
                return None
            cut.axes[leaf] = axis + ndim if axis < 0 else axis
    return cut


cdef int add_resized(Draft draft, Layout model, Py_ssize_t leaf, Py_ssize_t axis,
                     Py_ssize_t length) except -1:
    cdef cnp.npy_intp shape[TC_MAX_DIMS]
    if axis < 0:
        return draft.add_same(model, leaf)
    memcpy(shape, model.shape_at(leaf), model.ndim_at(leaf) * sizeof(cnp.npy_intp))
    shape[axis] = length
    dtype = model.dtype_at(leaf)
    return draft.add(DENSE, <void *>dtype, model.ndim_at(leaf), shape)


cdef Cut balanced(Layout whole, axes, Py_ssize_t count):
    """Cut a layout into `count` blocks whose lengths differ by at most one, the longer first."""
    key = ("balanced", axes, count)
    cdef Cut cut = <Cut>whole.find(key)
    if cut is not None:
        return cut
    cut = new_cut(whole, axes, count)
    if cut is None:
        headers.refuse_axes(whole, axes)
    cdef Py_ssize_t number, leaf, axis, length
    cdef Draft draft
    cut.whole, cut.blocks = whole, []
    for number in range(count):
        draft = new_draft()
        for leaf in range(whole.count):
            axis = cut.axes[leaf]
            length = 0 if axis < 0 else whole.shape_at(leaf)[axis]
            cut.starts[number, leaf] = number * (length // count) + min(number, length % count)
            add_resized(draft, whole, leaf, axis, length // count + (number < length % count))
        cut.blocks.append(draft.finish(whole.structure))
    return <Cut>whole.keep(key, cut, count * whole.count)


cdef bint can_join(Layout own, Layout model, const ptrdiff_t[::1] axes) except -1:
    cdef Py_ssize_t leaf, d
    if own is model:
        return True
    if (not own.structure.same(model.structure)
            and own.structure.outline() != model.structure.outline()):
        return False
    for leaf in range(model.count):
        if own.kind_at(leaf) != model.kind_at(leaf):
            return False
        if own.kind_at(leaf) != DENSE:
            continue
        if (own.ndim_at(leaf) != model.ndim_at(leaf)
                or not same_values(own.dtype_at(leaf), model.dtype_at(leaf))):
            return False
        for d in range(model.ndim_at(leaf)):
            if d != axes[leaf] and own.shape_at(leaf)[d] != model.shape_at(leaf)[d]:
                return False
    return True


cdef Cut joined(list blocks, Py_ssize_t model, axes):
    """Join these layouts into a whole that has the containers of ``blocks[model]``.

    It returns None if they do not fit each other without conversion.
    """
    cdef Layout block, own = blocks[model]
    key = ("joined", axes, *blocks)
    cdef Cut cut = <Cut>own.find(key)
    if cut is not None:
        return cut
    cut = new_cut(own, axes, len(blocks))
    if cut is None or not all([can_join(block, own, cut.axes) for block in blocks]):
        return None
    cdef Py_ssize_t number, leaf, axis, length
    cdef Draft draft = new_draft()
    for leaf in range(own.count):
        axis, length = cut.axes[leaf], 0
        for number in range(len(blocks) if axis >= 0 else 0):
            block = blocks[number]
            if block.shape_at(leaf)[axis] > PY_SSIZE_T_MAX - length:
                raise InvalidArgumentError("the joined values would be too large")
            cut.starts[number, leaf] = length
            length += block.shape_at(leaf)[axis]
        add_resized(draft, own, leaf, axis, length)
    cut.whole, cut.blocks = draft.finish(own.structure), list(blocks)
    return <Cut>own.keep(key, cut, len(blocks) * own.count)


@cython.final
cdef class Order(Plan):
    """The order in which a tree's leaves travel, if it is not that in which they are listed."""

    cdef ptrdiff_t[::1] leaves
    cdef int64_t digest  # 0 if this turns out to be the order in which they are listed
    cdef dict layouts  # a cache of `of_layout`

    def __cinit__(self, leaves):
        self.leaves, self.layouts = np.array(leaves, np.intp), {}
        for i in range(self.leaves.shape[0]):
            if self.leaves[i] != i:
                self.digest = mix(mix(self.digest, i), self.leaves[i]) >> 2

    cdef Layout of_layout(self, Layout layout):
        cdef Layout ordered = self.layouts.get(layout)
        cdef Draft draft
        if ordered is None:
            draft = new_draft()
            for i in range(layout.count):
                draft.add_same(layout, self.leaves[i])
            ordered = self.layouts[layout] = draft.finish(list_structure(layout.count))
        return ordered

    cdef Leaves of_leaves(self, Leaves leaves, Layout ordered):
        cdef Leaves places = places_in(leaves, ordered)
        for i in range(ordered.count):
            places.sites[i] = leaves.sites[self.leaves[i]]
        return places
