# Copies arrays and trees.
# It uses layout, leaves and results.


cpdef int transfer(Layout layout, Leaves targets, Leaves sources) except -1:
    """Copy the leaves that are dense in `layout`.

    The caller has checked that both sides fit it, and that the targets can be written.
    """
    cdef tc_team team = tc_current_team()
    if layout.nbytes < GIL_BYTES:
        tc_transfer(&team, &layout.tables, targets.sites, sources.sites)
    else:
        with nogil:
            tc_transfer(&team, &layout.tables, targets.sites, sources.sites)
    return 0


cpdef int put_leaf(Leaves target, Py_ssize_t leaf, source, placement) except -1:
    """Copy an array or an IndexedSlices to a leaf that fits it.

    An IndexedSlices that is there already is given new indices and values.
    """
    if target.layout.kind_at(leaf) != SPARSE:
        copy_into(target.array(leaf), source)
        return 0
    result = source._of(copy(source.indices, placement), copy(source.values, placement),
                        source.dense_shape, source._unit)
    if target.values[leaf] is None:
        target.values[leaf] = result
    else:
        vars(target.values[leaf]).update(vars(result))
    return 0


def copy(source, placement=None):
    """A C-contiguous copy, on the node of `placement` or else of the calling thread."""
    cdef Leaves leaves = read_array(source, "the array")
    cdef Leaves target = allocate(leaves.layout, placement)
    transfer(leaves.layout, target, leaves)
    return target.values[0]


def copy_into(target, source):
    """Copy between arrays of one shape and dtype that the caller knows not to overlap."""
    cdef Leaves sources = read_array(source, "the source")
    cdef Leaves targets = read_array(target, "the target")
    targets.check_writable("the target")
    targets.check_fit(sources.layout, "the target")
    transfer(sources.layout, targets, sources)


def copy_tree(tree, placements):
    """A C-contiguous copy of the tree for each placement."""
    cdef Leaves target, leaves = read(tree, "tree{at}")
    cdef Py_ssize_t leaf
    copies, units = [], leaves.units()
    for placement in placements:
        target = allocate(leaves.layout, placement)
        transfer(leaves.layout, target, leaves)
        for leaf in range(leaves.layout.count):
            if leaves.layout.kind_at(leaf) == SPARSE:
                put_leaf(target, leaf, leaves.values[leaf], placement)
        copies.append(target.result(units))
    return copies
