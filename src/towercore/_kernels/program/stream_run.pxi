# The run that a stream uses again for each call, on the chosen rows of its tables of state.

# A step takes about this many rows for each thread through all operations. That pays for reading
# the weights, and the buffers stay in the cache however many slots there are.
TILE_ROWS = 96

cdef enum:
    MAX_KEPT_BYTES = 16 << 20  # of memory that waits for the next call


@cython.final
cdef class StreamRun(Run):
    """`outputs` has a value, or None, for each leaf of `structure`. Input ids are below `num_ids`,
    unless that is 0."""

    cdef Slots slots
    cdef Structure structure
    cdef Layout layout  # of the last `out`
    cdef Plan overlaps
    cdef list outputs, tables
    cdef tuple row_shape
    cdef cnp.dtype input_dtype
    cdef int64_t num_ids

    def __cinit__(self, Listing listing, Slots slots not None, source, list outputs not None,
                  Structure structure not None, int64_t num_ids):
        self.slots, self.structure, self.overlaps = slots, structure, Plan.__new__(Plan)
        self.outputs = [value and (listing.numbers[value], value.shape, value.dtype)
                        for value in outputs]
        self.row_shape, self.input_dtype, self.num_ids = source.shape, source.dtype, num_ids

    cdef bint fits(self, cnp.ndarray array, int axes, tuple shape, cnp.dtype dtype) except -1:
        cdef int d
        if array.ndim != axes + len(shape) or array.shape[axes - 1] != self.slots.count:
            return False
        for d in range(axes, array.ndim):
            if array.shape[d] != <Py_ssize_t>shape[d - axes]:
                return False
        return array.descr is dtype or array.descr == dtype

    def takes(self, cnp.ndarray x not None, int axes):
        """Whether `x` has a valid row for each chosen slot. With two `axes`, time comes first."""
        cdef Py_ssize_t i
        if not self.fits(x, axes, self.row_shape, self.input_dtype):
            return False
        if self.num_ids and cnp.PyArray_SIZE(x):
            if not cnp.PyArray_ISINTEGER(x):
                return False
            x = cnp.PyArray_Ravel(x, cnp.NPY_CORDER)
            x = x if cnp.PyArray_ISALIGNED(x) else x.copy()
            for i in range(x.shape[0]):
                if not 0 <= integer_at(x, i) < self.num_ids:
                    return False
        return True

    cdef list new_outputs(self, cnp.ndarray x, int axes):
        cdef cnp.npy_intp sizes[TC_MAX_DIMS]
        cdef list arrays = [None] * len(self.outputs)
        cdef Py_ssize_t i, d
        sizes[0], sizes[axes - 1] = x.shape[0], x.shape[axes - 1]
        for i in range(len(arrays)):
            if self.outputs[i] is not None:
                number, shape, dtype = self.outputs[i]
                for d in range(min(len(shape), TC_MAX_DIMS - axes)):
                    sizes[axes + d] = shape[d]
                arrays[i] = allocator_for(None).new(dtype, min(axes + len(shape), TC_MAX_DIMS),
                                                    sizes, NULL)
                self.write(number, arrays[i], axes, False)
        return arrays

    cdef int take_outputs(self, out, cnp.ndarray x, int axes) except -1:
        label = "Stream: out{at}"
        cdef Leaves leaves = read_values(
            self.structure.flatten(out, "Stream: out", InvalidArgumentError, True), self.structure,
            label, 0, self.layout)
        cdef Leaves source = read_array(x, "Stream: x")
        cdef Py_ssize_t i
        self.layout = leaves.layout
        leaves.check_writable(label)
        cdef OverlapSearch search = overlap_search(self.overlaps, 2)
        search.add(leaves, True, label, 0)
        if len(self.outputs) > 1:
            search.run()
        search.add(source, False, None, 0)
        # The user's code may yet fail, and the input must be read before it is written over.
        cdef bint is_late = self.listing.calls_python or search.finds_overlap(False)
        for i in range(len(self.outputs)):
            if self.outputs[i] is None:
                continue
            number, shape, dtype = self.outputs[i]
            target = None if leaves.values[i] is None else leaves.array(i)
            if target is None or not self.fits(target, axes, shape, dtype) or len(target) != len(x):
                shape, found = (<object>x).shape[:axes] + shape, <object>target
                found = None if found is None else f"shape {found.shape} and dtype {found.dtype}"
                raise InvalidArgumentError(f"{leaves.name(label, 0, i)}: expected shape {shape} "
                                           f"and dtype {dtype}, got {found}")
            self.write(number, target, axes, is_late)
        return 0

    def open(self, cnp.ndarray x not None, int axes, out, list tables not None):
        """Begin a call on an `x` that it `takes`. Return `out`, or else the new outputs."""
        cdef size_t i
        self.clear(x.shape[0] if axes == 2 else 1, self.slots.count, self.input_dtype)
        self.read(x if has_dense_rows(x, axes) else x.copy(), axes)
        if out is None:
            out = self.structure.rebuild(self.new_outputs(x, axes))
        else:
            self.take_outputs(out, x, axes)
        self.c.slots, self.tables = self.slots.chosen, tables
        for i in range(self.c.num_carried):
            if self.c.carried[i].bytes:
                self.c.carried[i].after = self.rows_of_state(i, tables[i], self.slots.total)
                self.c.carried[i].before = self.c.carried[i].after
            else:
                self.state[i] = self.slots.rows_in(tables[i])
        return out

    cdef int choose_tiles(self) except -1:
        """Only a call that can neither fail nor be interrupted stores one tile after another."""
        cdef size_t rows = TILE_ROWS
        cdef tc_team team = tc_current_team()
        if self.c.batch > rows and self.c.steps == 1 and not self.listing.calls_python:
            self.c.tile_rows = min(self.c.batch, rows * tc_team_size(&team))
        return 0

    cdef int store_python_state(self) except -1:
        cdef list own = [dtype is None for dtype in self.listing.leaf_dtypes]
        if True in own:
            leaves = [is_own and rows for is_own, rows in zip(own, self.state)]
            self.slots.store(self.tables, leaves, own)
        return 0

    def close(self):
        self.write_late()
        self.tables = self.state = None
        if self.workspace_bytes > MAX_KEPT_BYTES:
            self.workspace = None
