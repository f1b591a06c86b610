# One call of a listing: its arrays, its memory, and its way through the chunks of time.

# Operations pass this many rows to each other, which pays for reloading each one's weights.
CHUNK_ROWS = 1024
# Without a backward pass, records go round a ring of about this many rows: enough for two threads
# each to project most of a chunk of inputs.
RING_ROWS = 160
# Going backward, the weights' gradients are summed after about this many rows, which frees the
# deltas for the next.
SEGMENT_ROWS = 1024
# A chunk has at most about this many multiply-adds, so that a signal waits for a few tenths of a
# second on the slowest CPU.
CHUNK_PRODUCTS = 1 << 31


cdef void set_lengths(tc_run *run):
    cdef size_t rows = run.batch or 1
    run.ring_steps = max(<size_t>2, <size_t>RING_ROWS // rows)
    run.segment_steps = <size_t>SEGMENT_ROWS // rows or 1


cdef bint has_dense_rows(cnp.ndarray array, int axes) noexcept:
    """Whether what follows the first `axes` axes is contiguous and aligned."""
    cdef Py_ssize_t stride = cnp.PyArray_ITEMSIZE(array)
    cdef int d
    for d in range(array.ndim - 1, axes - 1, -1):
        if array.shape[d] != 1 and array.strides[d] != stride:
            return cnp.PyArray_SIZE(array) == 0
        stride *= array.shape[d]
    return cnp.PyArray_ISALIGNED(array)


cdef class Run:
    """`state` has the leaves of the final state, or going backward those of its gradient.

    Python's operations keep theirs up to date. Each is called with the run and the chunk's first
    step: the one in `calls` at its position, or else its `detail`. `results` is theirs to use.
    """

    cdef tc_run c
    cdef Listing listing
    cdef cnp.dtype dtype
    cdef tc_scratch scratch
    cdef Block workspace
    cdef size_t workspace_bytes
    cdef list held, kept, copies
    cdef dict sums
    cdef readonly list state
    cdef public list results
    cdef public dict calls

    def __cinit__(self, Listing listing not None, *rest):
        self.listing, self.c = listing, listing.c
        self.c.operations = NULL
        make_tables(&self.c)

    def __dealloc__(self):
        PyMem_Free(self.c.operations)
        free(self.scratch.data)

    @property
    def batch(self):
        return self.c.batch

    cdef int clear(self, size_t steps, size_t batch, cnp.dtype dtype) except -1:
        cdef size_t i
        memcpy(self.c.operations, self.listing.c.operations, bytes_of(&self.c))
        self.c.steps, self.c.batch, self.dtype = steps, batch, dtype
        self.c.is_odd_call = self.listing.c.is_odd_call = not self.listing.c.is_odd_call
        for i in range(self.c.num_values):
            self.c.values[i].itemsize = self.c.values[i].itemsize or dtype.itemsize
        for i in range(self.c.num_operations):
            cell = self.c.operations[i].cell_pass.cell
            if cell and cell.itemsize != self.c.values[self.c.operations[i].source].itemsize:
                raise ValueError("the weights are of another dtype")
        self.held, self.copies, self.state = [], [], [None] * <Py_ssize_t>self.c.num_carried
        set_lengths(&self.c)
        return 0

    cdef int bind(self, size_t number, cnp.ndarray array, int axes) except -1:
        """The array's first `axes` axes are time and batch, or else only the batch."""
        cdef tc_value *value = self.c.values + number
        if (array.ndim < axes or <size_t>array.shape[axes - 1] != self.c.batch
                or <size_t>(array.shape[0] if axes == 2 else 1) != self.c.steps
                or <size_t>cnp.PyArray_SIZE(array) != self.c.steps * self.c.batch * value.size
                or <size_t>cnp.PyArray_ITEMSIZE(array) != value.itemsize):
            raise ValueError(f"an array of {(<object>array).shape} does not fit the program")
        value.is_given, value.item_stride = True, value.itemsize
        value.rows = tc_sequence(array.data, array.strides[0], array.strides[axes - 1], NULL)
        self.held.append(array)
        return 0

    cdef int read(self, cnp.ndarray x, int axes) except -1:
        """An input that the kernels can read where it is needs no copy."""
        cdef bint is_dense = has_dense_rows(x, axes)
        if not is_dense and x.ndim > axes + 1:
            x, is_dense = x.copy(), True
        self.bind(0, x, axes)
        if not is_dense and x.ndim > axes:
            self.c.values[0].item_stride = x.strides[axes]
        elif is_dense and not self.c.values[1].is_given:
            self.c.values[1].is_given, self.c.values[1].rows = True, self.c.values[0].rows
        return 0

    cdef int write(self, size_t number, cnp.ndarray target, int axes, bint is_late) except -1:
        """A target that is late, or that the kernels cannot write, is filled in by `finish`."""
        if is_late or not has_dense_rows(target, axes):
            rows = allocator_for(None).new(target.descr, target.ndim, target.shape, NULL)
            self.copies.append((target, rows))
            target = rows
        return self.bind(number, target, axes)

    cdef char *rows_of_state(self, size_t leaf, cnp.ndarray array, size_t rows) except? NULL:
        if array is None:
            return NULL
        if <size_t>cnp.PyArray_NBYTES(array) != rows * self.c.carried[leaf].bytes:
            raise ValueError("the state does not fit the program")
        array = array if cnp.PyArray_ISCARRAY_RO(array) else array.copy()
        self.held.append(array)
        return array.data

    def begin(self, course, cnp.ndarray source not None, list targets not None,
              list state not None, Run forward=None, bint gives_state=True):
        """A backward run has its `forward` one. None among the `state` stands for zeros."""
        cdef Listing listing = self.listing
        cdef tc_carried *carried
        cdef size_t i
        steps, batch, dtype, keep, active, resets = course
        self.clear(steps, batch, dtype)
        if active is not None or resets is not None:
            self.held += [active, resets]
            self.c.active = mask_data(active, steps, batch)
            self.c.resets = mask_data(resets, steps, batch)
        for i in range(self.c.num_operations if keep else 0):
            if self.c.operations[i].kind == TC_CELL_FORWARD:
                self.keep_records(i)
            elif self.c.operations[i].kind == TC_CELL_BACKWARD:
                self.follow(i, forward, gives_state)
        self.read(source, 2)
        for number, target in zip(listing.outputs, targets):
            self.write(number, <cnp.ndarray?>target, 2, False)
        for i in range(self.c.num_carried):
            carried, dtype = self.c.carried + i, listing.leaf_dtypes[i]
            if not carried.bytes:
                self.state[i] = state[i]
                continue
            carried.before = self.rows_of_state(i, state[i], self.c.batch)
            if gives_state:
                width = carried.bytes // <size_t>(<cnp.dtype>dtype).itemsize
                self.state[i] = new_array(dtype, 2, batch, width, 1, False,
                                          listing.leaf_placements[i])
                carried.after = self.rows_of_state(i, self.state[i], self.c.batch)

    cdef int keep_records(self, size_t position) except -1:
        """Give a cell's inputs and records arrays for all steps, which the backward pass reads."""
        cdef tc_operation *op = self.c.operations + position
        cdef const tc_cell *cell = op.cell_pass.cell
        cdef size_t steps = self.c.steps, batch = self.c.batch
        dtype = self.listing.operations[position].detail.dtype
        placement = self.listing.placements[position]
        inputs = new_array(dtype, 3, steps, batch, cell.inputs, True, placement)
        records = new_array(dtype, 3, steps, batch, cell.at.record_size, True, placement)
        self.kept = (self.kept or []) + [inputs, records]
        self.bind(op.source, inputs, 2)
        op.cell_pass.keeps_records = True
        op.cell_pass.whole.records = sequence_of(records, steps, batch, cell.at.record_size,
                                                 cell.itemsize)
        return 0

    cdef int follow(self, size_t position, Run forward, bint gives_state) except -1:
        """Give a cell's backward pass what its forward pass kept, and room for its gradients."""
        operation = self.listing.operations[position]
        cdef const tc_operation *origin = forward.c.operations + <size_t>operation.origin
        cdef tc_cell_pass *own = &self.c.operations[position].cell_pass
        if not origin.cell_pass.keeps_records:
            raise ValueError("the forward run has kept no records")
        self.held.append(forward)
        own.whole.x = forward.c.values[origin.source].rows
        own.whole.records = origin.cell_pass.whole.records
        own.whole.starts_at_zero = origin.cell_pass.whole.starts_at_zero
        own.whole.drops_d_state = not gives_state
        self.sums = self.sums or {}
        self.sums[position] = (<Weights>operation.detail).new_gradients(
            &own.sums, self.listing.placements[position])
        return 0

    def give(self, value, cnp.ndarray array not None):
        """Provide a value that no operation makes, such as a mask of dropout."""
        self.bind(self.listing.numbers[value], cnp.PyArray_GETCONTIGUOUS(array), 2)

    def restart_from(self, list starts not None):
        """Provide the leaves of the state that a reset gives. None stands for zeros."""
        cdef tc_cell_pass *each
        cdef size_t i, h
        for i in range(self.c.num_operations):
            each = &self.c.operations[i].cell_pass
            if each.cell:
                h = each.first_carried
                each.whole.h_start = self.rows_of_state(h, starts[h], self.c.batch)
                if each.cell.kind == TC_LSTM_CELL:
                    each.whole.c_start = self.rows_of_state(h + 1, starts[h + 1], self.c.batch)

    def view(self, value, size_t start):
        """The rows of a value in the chunk that begins at `start`, as (steps, batch, ...)."""
        cdef tc_sequence rows = tc_rows_from(
            &self.c, self.c.values + <size_t>self.listing.numbers[value], start)
        cdef cnp.dtype dtype = self.dtype if value.dtype is None else value.dtype
        cdef tuple shape = value.shape
        cdef cnp.npy_intp sizes[TC_MAX_DIMS]
        cdef cnp.npy_intp strides[TC_MAX_DIMS]
        cdef Py_ssize_t d, stride = dtype.itemsize, ndim = 2 + len(shape)
        if ndim > TC_MAX_DIMS:
            raise InvalidArgumentError(f"an array has at most {TC_MAX_DIMS} dimensions")
        sizes[0], sizes[1] = min(self.c.chunk_steps, self.c.steps - start), self.c.batch
        strides[0], strides[1] = rows.step, rows.row
        for d in range(ndim - 1, 1, -1):
            sizes[d], strides[d] = shape[d - 2], stride
            stride *= sizes[d]
        return view_of((self.held, self.workspace), rows.data, dtype, ndim, sizes, strides, True)

    cdef size_t cut(self, size_t chunk_steps, size_t depth):
        """Set the length of a chunk, or with 0 choose it. Buffers hold `depth` chunks."""
        cdef size_t i, rows = self.c.batch or 1, steps = self.c.steps or 1
        if self.listing.takes_all_steps:
            chunk_steps = steps
        elif not chunk_steps and self.c.is_backward:
            chunk_steps = self.c.segment_steps
        elif not chunk_steps and steps > 1:
            chunk_steps = <size_t>CHUNK_PRODUCTS // (self.listing.products or 1) // rows
            for i in range(self.c.num_values):
                if not self.c.values[i].is_given:
                    chunk_steps = min(chunk_steps, <size_t>CHUNK_ROWS // rows)
        self.c.chunk_steps = min(chunk_steps, steps) or 1
        self.c.buffer_steps = min(depth, (steps - 1) // self.c.chunk_steps + 1) * self.c.chunk_steps
        self.c.tile_rows = self.c.batch
        return self.c.chunk_steps

    cdef Block room_for(self, size_t first, size_t end, placement):
        cdef size_t nbytes = tc_lay_out_run(&self.c, first, end, NULL)
        if nbytes > <size_t>PY_SSIZE_T_MAX // 2:
            raise MemoryError()
        if self.workspace is None or nbytes > self.workspace_bytes:
            self.workspace, self.workspace_bytes = None, nbytes
            self.workspace = allocator_for(placement).block(nbytes + 1)
        tc_lay_out_run(&self.c, first, end, self.workspace.memory.data)
        return self.workspace

    def lay_out(self, list stages not None, size_t chunk_steps, size_t depth):
        """Give each stage memory on its device, and return the chunks' starts, in their order."""
        starts = range(0, self.c.steps or 1, self.cut(chunk_steps, depth))
        for stage in stages:
            self.workspace = None
            self.held.append(self.room_for(stage.first, stage.end, placement_of(stage)))
        self.workspace = None
        return starts[::-1] if self.c.is_backward else starts

    cdef int choose_tiles(self) except -1:
        return 0

    cdef int store_python_state(self) except -1:
        return 0

    cdef int run_chunk(self, size_t first, size_t end, size_t start, tc_scratch *scratch) except -1:
        cdef tc_team team = tc_current_team()
        cdef tc_status status
        cdef size_t stop, store = self.c.num_operations - 1
        while first < end:
            stop = first + 1 if self.listing.calls_python else end
            if self.c.operations[first].kind == TC_CALL:
                call = self.calls and self.calls.get(first) or self.listing.operations[first].detail
                call(self, start)
            else:
                while stop < min(end, store) and self.c.operations[stop].kind != TC_CALL:
                    stop += 1
                # No signal's handler runs between this and the kernels' part of the state.
                if first == store and start + self.c.chunk_steps >= self.c.steps:
                    self.store_python_state()
                with nogil:
                    status = tc_run_chunk(&team, &self.c, first, stop, start, scratch)
                check_status(status)
            first = stop
        return 0

    def advance(self, size_t first, size_t end, size_t start):
        """After `lay_out`, run some of the operations on one chunk."""
        self.run_chunk(first, end, start, NULL)

    def complete(self):
        """Run all operations on all chunks, on this thread."""
        cdef size_t i, length = self.cut(0, 1)
        cdef size_t count = ((self.c.steps or 1) - 1) // length + 1
        self.choose_tiles()
        self.room_for(0, self.c.num_operations, None)
        for i in range(count):
            if i:
                self.listing.between_chunks()
            self.run_chunk(0, self.c.num_operations,
                           (count - 1 - i if self.c.is_backward else i) * length, &self.scratch)

    cdef int write_late(self) except -1:
        for target, rows in self.copies:
            cnp.PyArray_CopyInto(target, rows)
        self.held = self.copies = self.results = self.calls = None
        return 0

    def finish(self):
        """Return `state`, and let go of all that a backward run will not read."""
        state, self.state, self.workspace = self.state, None, None
        self.write_late()
        return state

    def gradients(self, size_t position):
        """Those of the built-in cell at this position."""
        cdef Weights weights = self.listing.operations[position].detail
        return {name: self.sums[position][name] for name in weights.values}
