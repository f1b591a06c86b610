# Parses the arguments that describe a grid of blocks with halos, and finds the blocks' places in
# the whole array. Each parser returns a tuple with an item for each axis.
# It uses none of the other files.

WORDS = ("wrap", "edge", "reflect", "symmetric")  # in the order of tc_boundary


cdef tuple for_each_axis(value, tuple axes, str name):
    if type(value) is int or not isinstance(value, (tuple, list)):
        return (value,) * len(axes)
    if len(value) != len(axes):
        raise InvalidArgumentError(
            f"{name}: expected an item for each of the axes {axes}, got {quoted(value)}")
    return tuple(value)


cdef at_least(value, int least, str name):
    if type(value) is int and least <= value < 1 << 30:
        return value
    return _checks.at_least(value, least, name)


cpdef tuple parse_axes(axis, int ndim, str name):
    """Distinct axes of the array `name`, counted from the front."""
    cdef list axes = []
    for each in axis if isinstance(axis, (tuple, list)) else (axis,):
        if type(each) is not int or not 0 <= each < ndim:
            each = _checks.axis(each, ndim, name)
        if each in axes:
            raise InvalidArgumentError(f"axis {each} is repeated in {quoted(axis)}")
        axes.append(each)
    if not axes:
        raise InvalidArgumentError(f"axis: expected one or more axes, got {quoted(axis)}")
    return tuple(axes)


cpdef tuple parse_splits(num_splits, tuple axes, int num_towers):
    if num_splits is None:
        if len(axes) > 1:
            raise InvalidArgumentError(f"a grid over the axes {axes} needs num_splits")
        return (num_towers,)
    if not isinstance(num_splits, (tuple, list)):
        num_splits = (num_splits,)
    cdef tuple counts = tuple([at_least(count, 1, "num_splits")
                               for count in for_each_axis(num_splits, axes, "num_splits")])
    if prod(counts) != num_towers:
        raise InvalidArgumentError(
            f"num_splits={counts} along the axes {axes} makes {prod(counts)} blocks, "
            f"but there must be one for each of the {num_towers} towers")
    return counts


cpdef tuple parse_widths(width, tuple axes, str name):
    return tuple([at_least(each, 0, name) for each in for_each_axis(width, axes, name)])


cdef one_boundary(given, cnp.dtype dtype):
    if given is None or isinstance(given, str) and given in WORDS:
        return given
    return constant_of(given, dtype, WORDS)


cpdef tuple parse_boundaries(boundary, tuple axes, cnp.dtype dtype):
    """For each axis, a pair of what lies past its low and its high end. Each is None, one of the
    `WORDS`, or a `Constant`."""
    cdef list boundaries = []
    for each in for_each_axis(boundary, axes, "boundary"):
        if each is None or isinstance(each, (str, int, float)) or not isinstance(each, Mapping):
            boundaries.append((one_boundary(each, dtype),) * 2)
            continue
        if set(each) != {"low", "high"}:
            raise InvalidArgumentError(
                f"boundary: expected the keys 'low' and 'high', got {quoted(list(each))}")
        low, high = one_boundary(each["low"], dtype), one_boundary(each["high"], dtype)
        if (low == "wrap") != (high == "wrap"):
            raise InvalidArgumentError("boundary: an axis wraps at both of its ends, or at neither")
        boundaries.append((low, high))
    return tuple(boundaries)


def sides_text(tuple sides not None):
    """One axis's pair of boundaries, with each constant replaced by its text."""
    return tuple([each if each is None else str(each) for each in sides])


def block_slices(shape, tuple axes not None, tuple num_splits not None):
    """The place of each part that a balanced `tc.partition` would cut, as a tuple of slices."""
    cdef Draft draft = new_draft()
    draft.add_shaped(DENSE, np.dtype(np.uint8), shape)
    cdef Grid grid = cutting_plan(draft.finish(leaf_structure()), num_splits, axes, "balanced")
    cdef Py_ssize_t part, k, start
    cdef list blocks = [], slices = [slice(0, length) for length in shape]
    for part in range(grid.num_parts):
        for k in range(len(axes)):
            start = grid.corners[part, k]
            slices[grid.axes[k]] = slice(start, start + grid.parts.shape_at(part)[grid.axes[k]])
        blocks.append(tuple(slices))
    return blocks
