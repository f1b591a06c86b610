# Cuts an array into parts, replicates it, or joins parts.
# It uses convert, copy, dtypes, layout, leaves, memory, overlap, partition_plan and results.


cdef extern from "drivers/partition.h" nogil:
    ctypedef struct tc_grid:
        int num_axes
        const int *axes
        const size_t *num_splits
        const tc_layout *whole
        const tc_layout *parts
        const tc_site *whole_site
        const tc_site *part_sites
        bint splitting

    tc_status tc_run_grid(const tc_team *, const tc_grid *)

cdef enum:
    SHARED_BLOCK_BYTES = 64 << 10  # Up to this, allocating each part costs more than copying.
    SURELY_FITS_BYTES = 64 << 20  # Under this, the size of memory is not worth looking up.


cdef int run_grid(Grid grid, Leaves whole, Leaves parts, bint splitting) except -1:
    cdef tc_team team = tc_current_team()
    cdef tc_status status
    cdef Py_ssize_t origin
    cdef const unsigned char[::1] flat = whole.flat(0, &origin)
    cdef tc_site site = tc_site(<char *>&flat[origin], whole.sites[0].steps)
    cdef tc_grid job = tc_grid(<int>grid.axes.shape[0], NULL, NULL, &grid.whole.tables,
                               &grid.parts.tables, &site, parts.sites, splitting)
    if job.num_axes:
        job.axes, job.num_splits = &grid.axes[0], &grid.num_splits[0]
    if grid.parts.nbytes < GIL_BYTES:
        status = tc_run_grid(&team, &job)
    else:
        with nogil:
            status = tc_run_grid(&team, &job)
    return check_status(status)


cdef Leaves given_parts(Grid grid, Leaves whole, out):
    """Read and check the `out` of a partition."""
    if not isinstance(out, (list, tuple)):
        raise InvalidArgumentError(f"out: expected a list of arrays, got a {type(out).__name__}")
    cdef list listed = list(out)
    if len(listed) != grid.num_parts:
        raise InvalidArgumentError(f"out: expected {grid.num_parts} arrays, got {len(listed)}")
    cdef Leaves parts = read_list(listed, "out[{0}]", 0, grid.parts)
    parts.check_writable("out[{0}]")
    parts.check_fit(grid.parts, "out[{0}]")
    cdef OverlapSearch search = overlap_search(grid, 2)
    search.add(parts, True, "out[{0}]", 0)
    search.add(whole, False, "the input", 0)
    search.run()
    if parts.converted is not None:
        for part, meaning in parts.meanings().items():
            compare([whole.meanings().get(0), meaning], ["the input", f"out[{part}]"].__getitem__,
                    joined_axes=tuple(grid.axes))
    return parts


cdef list as_quantities(list parts, whole):
    unit = None if cnp.PyArray_CheckExact(whole) else unit_in(whole)
    return parts if unit is None else list(map(unit.attach, parts))


cdef Leaves new_parts(Grid grid, list placements, memory_bytes):
    """Allocate the parts, or refuse them if they would not fit in memory.

    Padding and replicating multiply the input. Each part's allocation would succeed, and the
    process would be killed while filling them.
    """
    cdef Py_ssize_t nbytes = grid.parts.nbytes
    if nbytes > max(grid.whole.nbytes, SURELY_FITS_BYTES) and nbytes > memory_bytes():
        raise InvalidArgumentError(f"num_splits: {grid.num_parts} parts would take {nbytes} bytes, "
                                   f"and there are {memory_bytes()} bytes of memory")
    if placements is not None:
        return allocate_each(grid.parts, placements)
    if nbytes <= SHARED_BLOCK_BYTES:
        return allocate_together(grid.parts, grid.num_parts)
    return allocate(grid.parts)


cdef list views_of(Grid grid, cnp.ndarray whole):
    cdef Py_ssize_t k, part, offset
    cdef list views = []
    for part in range(grid.num_parts):
        offset = 0
        for k in range(grid.axes.shape[0]):
            offset += grid.corners[part, k] * whole.strides[grid.axes[k]]
        views.append(view_of(whole, whole.data + offset, whole.descr, whole.ndim,
                             grid.parts.shape_at(part), whole.strides,
                             cnp.PyArray_ISWRITEABLE(whole)))
    return views


def cut_array(x, num_splits, axis, uneven, copy, list placements, out, memory_bytes):
    """Do `tc.partition`. ``memory_bytes()`` gives the most that padded parts may take."""
    given = x
    if copy is not True and not _checks.flag(copy, "copy"):
        x = as_array(x, "x").view()  # No other thread can reshape a new view.
    cdef Leaves whole = read_array(x, "x")
    cdef Grid grid = cutting_plan(whole.layout, num_splits, axis, uneven)
    if grid.is_padded and not copy:
        raise InvalidArgumentError("padded parts cannot be views; pass copy=True")
    if placements is not None and len(placements) != grid.num_parts:
        raise InvalidArgumentError(
            f"devices: expected {grid.num_parts}, one for each part, got {len(placements)}")
    if (not copy) + (placements is not None) + (out is not None) > 1:
        raise InvalidArgumentError(
            "copy=False, devices= and out= each say where the parts are; pass only one")
    if not copy:
        return as_quantities(views_of(grid, x), given)
    cdef Leaves parts = (new_parts(grid, placements, memory_bytes) if out is None else
                         given_parts(grid, whole, out))
    run_grid(grid, whole, parts, True)
    return as_quantities(parts.values, given) if out is None else out


def replicate(array, count, out, memory_bytes):
    """A list of `count` copies of the array. The other arguments are as in `cut_array`."""
    cdef Leaves whole = read_array(array, "inputs")
    cdef Grid grid = copying_plan(whole.layout, count)
    cdef Leaves sources = places_in(whole, grid.parts)
    cdef Leaves parts = (new_parts(grid, None, memory_bytes) if out is None else
                         given_parts(grid, whole, out))
    cdef Py_ssize_t part
    for part in range(grid.num_parts):
        sources.sites[part] = whole.sites[0]
    transfer(grid.parts, parts, sources)
    return as_quantities(parts.values, array) if out is None else parts.values


cdef Leaves in_one_dtype(Leaves parts, label):
    """Convert empty parts to the others' dtype, and strings and times to the widest among them."""
    cdef Layout layout = parts.layout
    cdef Py_ssize_t part
    filled = [part for part in range(layout.count) if 0 not in layout.shape(part)] or [0]
    dtypes = [layout.dtype_at(part) for part in filled]
    common = widest(dtypes)
    dtype = dtypes[0] if common is None else common
    values = list(parts.values)
    for part in range(layout.count):
        if 0 in layout.shape(part):
            values[part] = np.empty(layout.shape(part), dtype)
        elif common is not None and not same_values(layout.dtype_at(part), dtype):
            values[part] = widened(parts.array(part), dtype, label.format(part))
    return read_list(values, label)


cdef unit_of_parts(Grid grid, Leaves parts, Leaves whole, label):
    """Refuse parts whose labels or units disagree, with each other or with those of `out`.

    Returns their unit.
    """
    cdef Py_ssize_t part, count = parts.layout.count
    found = parts.meanings()
    given = whole.meanings() if whole is not None else {}
    # An empty tower may give a bare array.
    known = [part for part in range(count) if part in found or 0 not in parts.layout.shape(part)]
    names = [label.format(part) for part in known] + ["out"]
    return compare([found.get(part) for part in known] + list(given.values()), names.__getitem__,
                   joined_axes=tuple(grid.axes))


def join_arrays(list values not None, axis, num_splits, shape, out, label="parts[{}]"):
    """Do `tc.unpartition`. It keeps the list `values`. `label` has a field for a part's number."""
    cdef Py_ssize_t part
    if not values:
        raise InvalidArgumentError("parts: expected at least one array, got none")
    cdef Leaves given = read_list(values, label), whole = None
    for part in range(len(values)):
        if given.layout.kind_at(part) != DENSE:
            as_array(values[part], label.format(part))  # This raises, and says what is wrong.
    cdef Leaves parts = in_one_dtype(given, label) if len(given.layout.dtypes) > 1 else given
    cdef Grid grid = joining_plan(parts.layout, num_splits, axis, shape, label)
    cdef OverlapSearch search
    if out is not None:
        whole = read_list([out], "out")
        whole.check_writable("out")
        whole.check_fit(grid.whole, "out")
        search = overlap_search(grid, 2)
        search.add(whole, True, "out", 0)
        search.add(given, False, label, 0)
        search.run()
    unit = None
    if given.converted is not None or whole is not None and whole.converted is not None:
        unit = unit_of_parts(grid, given, whole, label)
    if out is None:
        whole = allocate(grid.whole)
    run_grid(grid, whole, parts, False)
    return whole.values[0] if unit is None or out is not None else unit.attach(whole.values[0])
