# The plan of a partition: the grid, and the shapes of the whole and of its parts.
# It uses dtypes, layout and trees.

cdef enum:
    MAX_PARTS = 1 << 20

cdef tuple UNEVEN = ("error", "balanced", "pad")


cdef integers(value, str name):
    """An integer, or a tuple of them, in a form that can be a plan's key."""
    if type(value) is int:
        return value
    if isinstance(value, (tuple, list)):
        return tuple([_checks.integer(each, name) for each in value])
    return _checks.integer(value, name)


cdef tuple as_tuple(value):
    return value if type(value) is tuple else (value,)


@cython.final
cdef class Grid(Plan):
    """The axes that are cut, and into how many parts."""

    cdef int parse(self, num_splits, axis, int ndim) except -1:
        """Check the user's arguments, and keep them with the axes counted from the front."""
        cdef tuple counts = as_tuple(num_splits)
        cdef list axes = list(as_tuple(axis))
        cdef Py_ssize_t k, count, given
        if len(counts) != len(axes):
            raise InvalidArgumentError(
                f"num_splits and axis must have one length, got {quoted(num_splits)} and "
                f"{quoted(axis)}")
        self.num_parts = 1
        for k in range(len(axes)):
            count = _checks.at_least(counts[k], 1, "num_splits")
            given = _checks.integer(axes[k], "axis")
            if count > MAX_PARTS // self.num_parts:
                raise InvalidArgumentError(
                    f"num_splits may make at most {MAX_PARTS} parts, got {quoted(num_splits)}")
            if not -ndim <= given < ndim:
                raise InvalidArgumentError(
                    f"axis {given} is out of range for an array of {ndim} dimensions")
            axes[k] = given + ndim if given < 0 else given
            if axes[k] in axes[:k]:
                raise InvalidArgumentError(f"axis {axes[k]} is repeated in {quoted(axis)}")
            self.num_parts *= count
        self.axes, self.num_splits = np.array(axes, np.intc), np.array(counts, np.uintp)
        return 0

    cdef int cut(self, str uneven) except -1:
        """Work out the shape and the corner of each part from the whole."""
        cdef Draft draft = new_draft()
        cdef const cnp.npy_intp *whole = self.whole.shape_at(0)
        cdef cnp.npy_intp shape[TC_MAX_DIMS]
        cdef Py_ssize_t k, part, rest, index, count, length
        cdef int ndim = self.whole.ndim_at(0)
        for k in range(self.axes.shape[0]):
            if whole[self.axes[k]] % self.num_splits[k]:
                self.is_padded = uneven == "pad"
                if uneven == "error":
                    raise InvalidArgumentError(
                        f"axis {self.axes[k]} has length {whole[self.axes[k]]}, which is not "
                        f"divisible by num_splits={self.num_splits[k]}; "
                        "pass uneven='balanced' or 'pad'")
        for k in range(ndim):
            shape[k] = whole[k]
        self.corners = np.empty((self.num_parts, self.axes.shape[0]), np.intp)
        dtype = self.whole.dtype_at(0)
        for part in range(self.num_parts):
            rest = part
            for k in reversed(range(self.axes.shape[0])):
                count, length = self.num_splits[k], whole[self.axes[k]]
                index, rest = rest % count, rest // count
                shape[self.axes[k]] = length // count + (
                    length % count > (0 if self.is_padded else index))
                self.corners[part, k] = index * (length // count) + min(index, length % count)
            draft.add(DENSE, <void *>dtype, ndim, shape)
        self.parts = draft.finish(list_structure(self.num_parts))
        return 0

    cdef int join(self, shape, label) except -1:
        """Check that the parts form a grid, and work out the whole."""
        cdef Layout parts = self.parts
        cdef Py_ssize_t k, part, step, count, model
        cdef int axis, ndim = parts.ndim_at(0)
        cdef list expected = list(parts.shape(0)), joined = list(expected)
        dtype = parts.dtype_at(0)
        for part in range(1, self.num_parts):
            step = 1
            for k in reversed(range(self.axes.shape[0])):
                axis, count = self.axes[k], self.num_splits[k]
                # The first part with this index along the axis sets the length of the others.
                model = part // step % count * step
                if parts.ndim_at(model) == ndim:
                    expected[axis] = parts.shape_at(model)[axis]
                if model == part:
                    joined[axis] += expected[axis]
                step *= count
            if parts.shape(part) != tuple(expected):
                raise InvalidArgumentError(f"{label.format(part)}: expected shape "
                                           f"{tuple(expected)}, got {parts.shape(part)}")
            if not same_values(parts.dtype_at(part), dtype):
                raise InvalidArgumentError(
                    f"{label.format(part)}: expected dtype {dtype}, got {parts.dtype_at(part)}")
        if max(joined, default=0) > PY_SSIZE_T_MAX:
            raise InvalidArgumentError("the parts are too large for one array")
        if shape is not None:
            cut, shape = list(self.axes), as_tuple(shape)
            if len(shape) != ndim or not all([
                    0 <= shape[axis] <= joined[axis] if axis in cut else shape[axis] == joined[axis]
                    for axis in range(ndim)]):
                raise InvalidArgumentError(
                    f"shape: expected {tuple(joined)}, or less along the axes {cut}, "
                    f"got {quoted(shape)}")
        cdef Draft draft = new_draft()
        draft.add_shaped(DENSE, dtype, joined if shape is None else shape)
        self.whole = draft.finish(leaf_structure())
        return 0


cdef Grid cutting_plan(Layout whole, num_splits, axis, uneven):
    if type(uneven) is not str:
        uneven = _checks.one_of(uneven, UNEVEN, "uneven")
    key = (uneven, integers(num_splits, "num_splits"), integers(axis, "axis"))
    cdef Grid grid = <Grid>whole.find(key)
    if grid is None:
        grid = Grid.__new__(Grid)
        grid.whole = whole
        grid.parse(key[1], key[2], whole.ndim_at(0))
        grid.cut(_checks.one_of(uneven, UNEVEN, "uneven"))
        whole.keep(key, grid, grid.num_parts)
    return grid


cdef Grid joining_plan(Layout parts, num_splits, axis, shape, label):
    """The plan for joining `parts`, which has one or more leaves, all of them dense."""
    axis = integers(axis, "axis")
    if num_splits is None and len(as_tuple(axis)) != 1:
        raise InvalidArgumentError(f"a grid over the axes {quoted(axis)} needs num_splits")
    num_splits = parts.count if num_splits is None else integers(num_splits, "num_splits")
    shape = None if shape is None else integers(shape, "shape")
    key = (num_splits, axis, shape, "join")
    cdef Grid grid = <Grid>parts.find(key)
    if grid is None:
        grid = Grid.__new__(Grid)
        grid.parts = parts
        grid.parse(num_splits, axis, parts.ndim_at(0))
        if grid.num_parts != parts.count:
            raise InvalidArgumentError(
                f"parts: expected {grid.num_parts} for num_splits={quoted(num_splits)}, "
                f"got {parts.count}")
        grid.join(shape, label)
        parts.keep(key, grid, 1)
    return grid


cdef Grid copying_plan(Layout whole, count):
    """The plan for `count` copies: no axis is cut, and each part is the whole."""
    key = ("copies", _checks.between(count, 1, MAX_PARTS, "num_splits"))
    cdef Grid grid = <Grid>whole.find(key)
    if grid is None:
        grid = Grid.__new__(Grid)
        grid.whole = whole
        grid.parse((), (), 0)
        grid.num_parts = count
        grid.cut("error")
        whole.keep(key, grid, count)
    return grid
