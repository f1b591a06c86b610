# One call of a listing: its arrays, its memory, and its loop over the chunks of time.
# It uses cache, listing, products and weights.

# Operations pass about this many rows to each other, so that each reloads its weights seldom.
CHUNK_ROWS = 1024
# Without a backward pass, a cell's records reuse a ring buffer of about this many rows. That is
# enough for two threads each to multiply most of a chunk of inputs at once.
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


cdef class ProgramRun:
    """One call of a `Listing`. It is begun, driven through its chunks, and finished.

    `first_state` has the leaves of the initial state, and `state` those of the final one. Going
    backward they are gradients.

    An operation that calls Python is given the run and the chunk's first step. Its function is its
    `detail`, or else the one in `calls` at its position. It keeps its own leaves of `state` up to
    date, and may store anything in `results`.
    """

    cdef tc_run c
    cdef readonly Listing listing
    cdef readonly object program, course
    cdef cnp.dtype dtype
    cdef tc_room room
    cdef Block workspace
    cdef size_t workspace_bytes
    cdef list held, kept, copies, weights
    cdef dict sums
    cdef readonly list state, first_state
    cdef public dict results, calls

    cdef int attach(self, Listing listing) except -1:
        if self.listing is not None:
            raise ValueError("the run has begun already")
        self.listing, self.c = listing, listing.c
        self.c.operations = NULL
        return make_tables(&self.c)

    def __dealloc__(self):
        PyMem_Free(self.c.operations)
        tc_free_room(&self.room)

    @property
    def cost(self):
        """About how many multiply-adds would take as long as one row's step."""
        return self.row_cost()

    cdef size_t row_cost(self) noexcept:
        cdef size_t i, total = 0
        for i in range(self.c.num_operations):
            total += tc_cost_of_operation(&self.c, self.c.operations + i)
        return total

    cdef int clear(self, size_t steps, size_t batch, cnp.dtype dtype, list weights) except -1:
        """Begin a call with the present weights, or with those of an earlier time."""
        cdef size_t i
        memcpy(self.c.operations, self.listing.c.operations, bytes_of(&self.c))
        self.c.steps, self.c.batch, self.dtype = steps, batch, dtype
        self.c.is_odd_call = self.listing.c.is_odd_call = not self.listing.c.is_odd_call
        for i in range(self.c.num_values):
            self.c.values[i].itemsize = self.c.values[i].itemsize or dtype.itemsize
        self.weights = [None] * len(self.listing.operations)
        for i, packing, origin in self.listing.weighted:
            self.weights[i] = (<Packing>packing).get() if weights is None else weights[origin or i]
            give_weights(&self.c, i, self.weights[i], self.listing.placements[i])
        self.held, self.copies, self.state = [], [], [None] * <Py_ssize_t>self.c.num_carried
        set_lengths(&self.c)
        return 0

    cdef int bind(self, size_t number, cnp.ndarray array, int axes) except -1:
        """Make `array` a value's memory. Its first `axes` axes are time and batch, or the batch."""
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
        """Give the run its input. The copying operation is skipped if the rows are contiguous."""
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
        """Give an output its memory.

        If it `is_late`, or its rows are not contiguous, the kernels write to a buffer, and
        `write_late` copies that to the target.
        """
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

    def begin(self, program, course, cnp.ndarray source not None,
              list targets not None, int axes, state, list weights=None, ProgramRun forward=None,
              bint gives_state=True):
        """Check the state, and give the run its input, its outputs and its weights.

        The arrays' first `axes` axes are time and batch, or only the batch. `weights` is from the
        listing's `present_weights`, or None for the latest. A backward run is given its `forward`
        one, and uses that one's weights.
        """
        cdef cnp.npy_intp sizes[TC_MAX_DIMS]
        cdef Allocator allocator
        cdef tc_carried *carried
        cdef size_t i
        cdef Py_ssize_t d
        steps, batch, dtype, keep, active, resets, _fields = course
        cdef Listing listing = <Listing?>(program.forward if forward is None else program.backward)
        cdef list leaves = listing.leaves_of(state, course, batch)
        self.program, self.course = program, course
        self.attach(listing)
        self.clear(steps, batch, dtype, weights if forward is None else forward.weights)
        if active is not None or resets is not None:
            self.held += [active, resets]
            self.c.active = mask_data(active, steps, batch)
            self.c.resets = mask_data(resets, steps, batch)
        for i in range(self.c.num_operations if keep else 0):
            if self.c.operations[i].kind == TC_CELL_FORWARD:
                self.keep_records(i)
            elif self.c.operations[i].kind == TC_CELL_BACKWARD:
                self.follow(i, forward, gives_state)
        self.read(source, axes)
        for d in range(len(listing.outputs)):
            self.write(listing.outputs[d], <cnp.ndarray?>targets[d], axes, False)
        self.first_state, sizes[0] = leaves, batch
        for i in range(self.c.num_carried):
            carried, leaf = self.c.carried + i, listing.leaves[i]
            if not carried.bytes:
                self.state[i] = leaves[i]
                continue
            carried.before = self.rows_of_state(i, leaves[i], self.c.batch)
            if gives_state:
                shape = leaf.shape
                for d in range(len(shape)):
                    sizes[1 + d] = shape[d]
                allocator = allocator_for(placement_of(leaf))
                self.state[i] = allocator.new(leaf.dtype, 1 + len(shape), sizes, NULL)
                carried.after = self.rows_of_state(i, self.state[i], self.c.batch)

    cdef int keep_records(self, size_t position) except -1:
        """Give a cell's inputs and records arrays for all steps, which the backward pass reads."""
        cdef tc_operation *op = self.c.operations + position
        cdef const tc_cell *cell = op.detail.cell_pass.cell
        cdef size_t steps = self.c.steps, batch = self.c.batch
        dtype, placement = self.weights[position].dtype, self.listing.placements[position]
        inputs = new_array(dtype, 3, steps, batch, cell.inputs, True, placement)
        records = new_array(dtype, 3, steps, batch, cell.at.record_size, True, placement)
        self.kept = (self.kept or []) + [inputs, records]
        self.bind(op.source, inputs, 2)
        op.detail.cell_pass.keeps_records = True
        op.detail.cell_pass.whole.records = sequence_of(records, steps, batch, cell.at.record_size,
                                                        cell.itemsize)
        return 0

    cdef int follow(self, size_t position, ProgramRun forward, bint gives_state) except -1:
        """Give a cell's backward pass what its forward pass kept, and room for its gradients."""
        cdef size_t number = self.listing.operations[position].origin
        cdef const tc_cell_pass *origin = &forward.c.operations[number].detail.cell_pass
        cdef tc_cell_pass *own = &self.c.operations[position].detail.cell_pass
        if not origin.keeps_records:
            raise ValueError("the forward run has kept no records")
        self.held.append(forward)
        own.whole.x = forward.c.values[forward.c.operations[number].source].rows
        own.whole.records = origin.whole.records
        own.whole.starts_at_zero = origin.whole.starts_at_zero
        own.whole.drops_d_state = not gives_state
        self.sums = self.sums or {}
        self.sums[position] = (<Weights>self.weights[position]).new_gradients(
            &own.sums, self.listing.placements[position])
        return 0

    def give(self, value, cnp.ndarray array not None):
        """Provide a value that no operation makes, such as a mask of dropout."""
        self.bind(self.listing.numbers[value], cnp.PyArray_GETCONTIGUOUS(array), 2)

    def restart_from(self, list starts not None):
        """Provide the leaves of the state that a reset gives. None stands for zeros."""
        cdef size_t i
        for i in range(self.c.num_carried):
            if self.c.carried[i].bytes:
                self.c.carried[i].start = self.rows_of_state(i, starts[i], self.c.batch)

    cpdef cnp.ndarray view(self, value, size_t start):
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
        if self.listing.last_layer_call:  # A user's layer is called once, for all steps.
            chunk_steps = steps
        elif not chunk_steps and self.c.is_backward:
            chunk_steps = self.c.segment_steps
        elif not chunk_steps and steps > 1:
            chunk_steps = <size_t>CHUNK_PRODUCTS // (self.row_cost() or 1) // rows
            for i in range(self.c.num_values):
                if not self.c.values[i].is_given:
                    chunk_steps = min(chunk_steps, <size_t>CHUNK_ROWS // rows)
        self.c.chunk_steps = min(chunk_steps, steps) or 1
        self.c.buffer_steps = min(depth, (steps - 1) // self.c.chunk_steps + 1) * self.c.chunk_steps
        self.c.tile_rows = self.c.batch
        return self.c.chunk_steps

    cdef Block room_for(self, size_t first, size_t end, placement):
        """Give the operations from `first` up to `end` their buffers, in one block of memory."""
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
        """A stream overrides this, to take its rows through the operations in tiles."""
        return 0

    cdef int store_python_state(self) except -1:
        """A stream overrides this, to store the state of users' cells in its slots."""
        return 0

    cdef int run_chunk(self, size_t first, size_t end, size_t start, tc_room *room) except -1:
        """Run some operations on one chunk. Those between two calls of Python are one call of C."""
        cdef tc_team team = tc_current_team()
        cdef tc_status status
        cdef size_t stop, store = self.c.num_operations - 1
        while first < end:
            stop = first + 1 if self.listing.calls_python else end
            if self.c.operations[first].kind == TC_CALL:
                call = self.listing.operations[first].detail
                (self.calls[first] if call is None else call)(self, start)
            else:
                while stop < min(end, store) and self.c.operations[stop].kind != TC_CALL:
                    stop += 1
                # No signal handler runs between this and the kernels' storing of their state, so
                # either all of the state is stored or none.
                if first == store and start + self.c.chunk_steps >= self.c.steps:
                    self.store_python_state()
                with nogil:
                    status = tc_run_chunk(&team, &self.c, first, stop, start, room)
                check_status(status)
            first = stop
        return 0

    def advance(self, size_t first, size_t end, size_t start):
        """After `lay_out`, run some of the operations on one chunk."""
        self.run_chunk(first, end, start, NULL)

    cpdef complete(self):
        """Run all operations on all chunks, on this thread."""
        cdef size_t i, length = self.cut(0, 1)
        cdef size_t count = ((self.c.steps or 1) - 1) // length + 1
        self.choose_tiles()
        self.room_for(0, self.c.num_operations, None)
        for i in range(count):
            if i:
                self.listing.schedule.between_chunks()
            self.run_chunk(0, self.c.num_operations,
                           (count - 1 - i if self.c.is_backward else i) * length, &self.room)

    cpdef drive(self):
        """Take a run that has begun through all of its operations and chunks, on their devices."""
        if self.listing.runs_here():
            self.complete()
        else:
            self.listing.schedule.drive(self, self.c.steps, self.c.batch)

    cdef int write_late(self) except -1:
        """Copy buffered outputs to their targets, and release the caller's arrays."""
        for target, rows in self.copies:
            cnp.PyArray_CopyInto(target, rows)
        self.held = self.copies = self.results = self.calls = self.first_state = None
        return 0

    def finish(self):
        """Return the final state, and let go of all that a backward run will not read."""
        state, self.state, self.workspace = self.state, None, None
        self.write_late()
        return self.listing.tree_of(state)

    def gradients(self, size_t position):
        """The gradients of the weights of the built-in cell at this position, by name."""
        cdef Weights weights = self.weights[position]
        return {name: self.sums[position][name] for name in weights.values}
