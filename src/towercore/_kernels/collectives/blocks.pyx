"""Cuts every leaf of a tree along one axis, into blocks that are trees themselves."""

cimport cython
cimport numpy as cnp
from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.string cimport memcpy

from towercore cimport TC_MAX_DIMS, tc_array
from towercore._kernels.arrays.layout cimport ABSENT, DENSE, Draft, new_draft
from towercore._kernels.arrays.leaves cimport places_in
from towercore._kernels.arrays.trees cimport Structure
from towercore._kernels.library cimport tc_array_at, tc_site

import numpy as np

from towercore.errors import InvalidArgumentError

cnp.import_array()


cdef extern from "drivers/arrays.h" nogil:
    void tc_fill_strides(ptrdiff_t *, const ptrdiff_t *, int, const ptrdiff_t *, ptrdiff_t)


@cython.final
cdef class Cut(Plan):
    cdef Leaves block(self, Leaves whole, Py_ssize_t number):
        """Where a block is in leaves that have the shapes of the whole, or are None."""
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


cdef axes_for(Layout layout, axis):
    """An integer for all leaves, or a tuple with an entry for each; or None if it is neither."""
    if type(axis) is int:
        return axis
    try:
        entries = layout.structure.spread(axis, "axis")
    except InvalidArgumentError:
        return None
    return tuple([int(entry) if type(entry) is int or isinstance(entry, np.integer) else None
                  for entry in entries])


cdef bint has_empty_container(Structure structure) except -1:
    """Such a one may be a shard of a column, or SciPy's DOK."""
    if structure.children is None:
        return structure.num_leaves == 0
    return any([has_empty_container(child) for child in structure.children])


cdef Cut new_cut(Layout model, axes, Py_ssize_t count):
    """With only its axes filled in, or None if some leaf cannot be cut. Without `axes`, each leaf
    is cut along its longest."""
    cdef Cut cut = Cut.__new__(Cut)
    cdef Py_ssize_t leaf, d, ndim
    cut.axes = np.full(model.count + 1, -1, np.intp)
    cut.starts = np.zeros((count, model.count + 1), np.intp)
    if axes is not None and has_empty_container(model.structure):
        return None
    for leaf in range(model.count):
        ndim = model.ndim_at(leaf)
        if model.kind_at(leaf) == ABSENT:
            continue
        if model.kind_at(leaf) != DENSE:
            return None
        if axes is None:
            for d in reversed(range(ndim)):
                if d == ndim - 1 or model.shape_at(leaf)[d] >= model.shape_at(leaf)[cut.axes[leaf]]:
                    cut.axes[leaf] = d
            continue
        axis = axes if type(axes) is int else axes[leaf]
        if axis is None or not -ndim <= axis < ndim:
            return None
        cut.axes[leaf] = axis + ndim if axis < 0 else axis
    return cut


cdef int add_resized(Draft draft, Layout model, Py_ssize_t leaf, Py_ssize_t axis,
                     Py_ssize_t length) except -1:
    cdef cnp.npy_intp shape[TC_MAX_DIMS]
    memcpy(shape, model.shape_at(leaf), model.ndim_at(leaf) * sizeof(cnp.npy_intp))
    shape[axis] = length
    dtype = model.dtype_at(leaf)
    return draft.add(DENSE, <void *>dtype, model.ndim_at(leaf), shape)


cdef Cut balanced(Layout whole, axes, Py_ssize_t count):
    """`count` blocks, of which the first ones are the longer; or None."""
    key = ("balanced", axes, count)
    cdef Cut cut = <Cut>whole.find(key)
    if cut is not None:
        return cut
    cut = new_cut(whole, axes, count)
    if cut is None:
        return None
    cdef Py_ssize_t number, leaf, axis, length
    cdef Draft draft
    cut.whole, cut.blocks = whole, []
    for number in range(count):
        draft = new_draft()
        for leaf in range(whole.count):
            axis = cut.axes[leaf]
            if axis < 0:
                if number:
                    draft.add_absent()
                else:
                    draft.add_same(whole, leaf)
                continue
            length = whole.shape_at(leaf)[axis]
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
        if own.kind_at(leaf) != model.kind_at(leaf) or own.ndim_at(leaf) != model.ndim_at(leaf):
            return False
        if own.kind_at(leaf) != ABSENT and own.dtype_at(leaf) != model.dtype_at(leaf):
            return False
        for d in range(model.ndim_at(leaf)):
            if d != axes[leaf] and own.shape_at(leaf)[d] != model.shape_at(leaf)[d]:
                return False
    return True


cdef Cut joined(list blocks, Py_ssize_t model, axes):
    """The whole of these layouts, with the containers of number `model`; or None."""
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
                return None
            cut.starts[number, leaf] = length
            length += block.shape_at(leaf)[axis]
        if axis < 0:
            draft.add_absent()
        else:
            add_resized(draft, own, leaf, axis, length)
    cut.whole, cut.blocks = draft.finish(own.structure), blocks
    return <Cut>own.keep(key, cut, len(blocks) * own.count)
