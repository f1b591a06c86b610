# The run that a stream uses again for each call, on the chosen rows of its tables of state.
# It uses cache, calls, listing, run and slots.

TILE_ROWS = TC_STEP_ROWS

cdef enum:
    MAX_KEPT_BYTES = 16 << 20  # A larger workspace is freed after each call.


@cython.final
cdef class StreamRun(ProgramRun):
    """Runs a `StreamPlan`, whose attributes nn/serving/_planning.py describes."""

    cdef Slots slots
    cdef object plan, device, fields, bind_again
    cdef Stamp stamp
    cdef Structure structure
    cdef Layout layout  # of the last `out`
    cdef Plan overlaps
    cdef list outputs, tables, is_users
    cdef tuple row_shape
    cdef cnp.dtype input_dtype
    cdef int64_t num_ids

    def __cinit__(self, Slots slots not None, plan):
        self.attach(plan.program.forward)
        self.slots, self.plan, self.overlaps = slots, plan, Plan.__new__(Plan)
        self.structure, self.stamp, self.device = plan.structure, plan.stamp, plan.device
        self.outputs = [value and (self.listing.numbers[value], value.shape, value.dtype)
                        for value in plan.outputs]
        self.row_shape, self.input_dtype = plan.source.shape, plan.source.dtype
        self.fields, self.num_ids = plan.source.fields, plan.num_ids
        self.bind_again = plan.bind_again if plan.program.parts.bindings else None
        self.is_users = [not self.listing.c.carried[i].bytes for i in range(self.c.num_carried)]

    cdef bint fits(self, cnp.ndarray array, int axes, tuple shape, cnp.dtype dtype) except -1:
        cdef int d
        if array.ndim != axes + len(shape) or array.shape[axes - 1] != self.slots.count:
            return False
        for d in range(axes, array.ndim):
            if array.shape[d] != <Py_ssize_t>shape[d - axes]:
                return False
        return array.descr is dtype or array.descr == dtype

    cdef bint takes(self, cnp.ndarray x, int axes) except -1:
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

    cdef list cells_for(self, model, cnp.ndarray x, int axes, fields):
        """The users' bound cells for a call on `x`, or None if that needs another plan."""
        cdef list frame = frame_in(self.listing.scopes)
        if frame[2] or not (frame[0] is self.device or frame[0] == self.device):
            return None
        if not (fields == self.fields and self.takes(x, axes) and self.stamp.holds(model)):
            return None
        return [] if self.bind_again is None else self.bind_again()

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

    cdef call(self, cnp.ndarray x, int axes, out, list cells, dict results):
        """Advance the chosen slots. Return `out`, or else the new outputs."""
        cdef size_t i
        cdef list tables = self.slots.tables
        self.clear(x.shape[0] if axes == 2 else 1, self.slots.count, self.input_dtype, None)
        self.read(x if has_dense_rows(x, axes) else x.copy(), axes)
        if out is None:
            out = self.structure.rebuild(self.new_outputs(x, axes))
        else:
            self.take_outputs(out, x, axes)
        self.c.slots, self.tables, self.results = self.slots.chosen, tables, results
        for i in range(self.c.num_carried):
            if self.c.carried[i].bytes:
                self.c.carried[i].after = self.rows_of_state(i, tables[i], self.slots.total)
                self.c.carried[i].before = self.c.carried[i].after
            else:
                self.state[i] = self.slots.rows_in(tables[i])
        if cells:
            self.plan.begin_cells(self, cells, self.c.steps, self.c.batch)
        self.drive()
        self.write_late()
        self.tables = self.state = self.weights = None
        if self.workspace_bytes > MAX_KEPT_BYTES:
            self.workspace = None
        return out

    cdef int choose_tiles(self) except -1:
        """Cut the batch into tiles only for a call that can neither fail nor be interrupted,
        since each tile stores its state before the next begins."""
        cdef size_t rows = TILE_ROWS
        cdef tc_team team = tc_current_team()
        if self.c.batch > rows and self.c.steps == 1 and not self.listing.calls_python:
            self.c.tile_rows = min(self.c.batch, rows * tc_team_size(&team))
        return 0

    cdef int store_python_state(self) except -1:
        if True in self.is_users:
            leaves = [is_own and rows for is_own, rows in zip(self.is_users, self.state)]
            self.slots.store(self.tables, leaves, self.is_users)
        return 0


@cython.final
cdef class Server:
    """Carries out a stream's `step` and `run`. It calls the `planner`, which is Python, only to
    read an input that is no plain array, to make a plan, or to fit the tables of state to one."""

    cdef Slots slots
    cdef object planner, model
    cdef StreamRun run

    def __cinit__(self, Slots slots not None, planner):
        self.slots, self.planner, self.model = slots, planner, planner.model

    def advance(self, x, int axes, slots, out):
        """With two `axes`, time comes before the rows."""
        cdef list cells
        cdef dict results = {}
        fields = None
        if type(x) is not cnp.ndarray or cnp.PyArray_ISBYTESWAPPED(<cnp.ndarray>x):
            x, fields = self.planner.read(x, axes)
        self.slots.take()
        try:
            self.slots.choose(slots)
            cells = None if self.run is None else self.run.cells_for(self.model, x, axes, fields)
            if cells is not None:
                try:
                    return self.call(x, axes, out, cells, results)
                except ReshapedError:
                    pass
            plan, cells = self.planner.plan_for(x, axes, fields, results)
            self.run = StreamRun(self.slots, plan)
            return self.call(x, axes, out, cells, results)
        finally:
            exchange(&self.slots.is_taken, False, SEQUENTIAL)

    cdef call(self, x, int axes, out, list cells, dict results):
        cdef StreamRun run = self.run
        if self.slots.form is not run.listing.form:
            self.planner.states.adopt(run.listing.form)
        try:
            return run.call(x, axes, out, cells, results)
        except BaseException:
            self.run = None  # A stage that was left behind may still use this run.
            self.run = StreamRun(self.slots, run.plan)
            raise
