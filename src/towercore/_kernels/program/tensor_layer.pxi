# One layer of a recurrent module of PyTorch, in one or both directions, on that module's tensors.
# It uses products and run.
#
# Nothing can tell when a tensor has been written to, so no packed weights are kept from one pass to
# the next. The backward pass is given all that it reads, so that autograd can hold it meanwhile.

# With no more steps than this, or no more rows in all, packing the weights would cost more than it
# saves.
UNPACKED_STEPS, UNPACKED_ROWS = 2, 16

cdef dict kinds = {"RNN_TANH": <int>TC_BASIC_CELL, "RNN_RELU": <int>TC_BASIC_CELL,
                   "LSTM": <int>TC_LSTM_CELL, "GRU": <int>TC_GRU_AFTER_CELL}


class Uncovered(Exception):
    """The kernels do not take these arguments, so PyTorch's own code is to get the call."""


cdef cnp.ndarray array_of(tensor):
    cdef cnp.ndarray array = view_of_tensor(tensor)
    if array is None:
        raise Uncovered
    return array


cdef tc_team limited_team(int max_threads) noexcept:
    cdef tc_team team = tc_current_team()
    team.num_threads = 1 if max_threads == 1 else min(max_threads, tc_team_size(&team))
    return team


cdef struct OneCell:  # a program that loads the state, runs a cell and stores the state
    tc_run run
    tc_cell cell
    tc_operation operations[3]
    tc_value values[2]
    tc_carried carried[2]


cdef inline char *part_of(cnp.ndarray state, int direction) noexcept:
    if state is None:
        return NULL
    return state.data + direction * (cnp.PyArray_NBYTES(state) // state.shape[0])


@cython.final
cdef class TensorLayer:
    """One call of the layer, forward and perhaps backward. Results are NumPy arrays.

    Sequences are (steps, batch, features), or with `batch_sizes` (rows, features). States are
    (directions, batch, features), and None stands for zeros. `weights` has those of each direction
    in turn, in PyTorch's order.
    """

    cdef tc_cell cell
    cdef cnp.dtype dtype
    cdef bint has_bias
    cdef Py_ssize_t directions, steps, batch, rows
    cdef bint starts_at_zero[2]
    # These two are for ragged sequences, and have each direction's steps in the order of running.
    cdef const ptrdiff_t[:, ::1] first_rows
    cdef const unsigned char[:, :, ::1] active
    cdef bint is_ragged

    def __cinit__(self, str mode, size_t inputs, size_t units, size_t projected, bint has_bias,
                  bint is_bidirectional, batch_sizes):
        cdef tc_cell *cell = &self.cell
        if mode not in kinds or not inputs or not units or (projected and mode != "LSTM"):
            raise Uncovered
        cell.kind, cell.is_transposed = <tc_cell_kind><int>kinds[mode], True
        cell.uses_relu = mode == "RNN_RELU"
        cell.inputs, cell.units, cell.outputs = inputs, units, projected or units
        cell.projected, cell.cell_clip, cell.projection_clip = projected > 0, INFINITY, INFINITY
        self.has_bias, self.directions = has_bias, 1 + is_bidirectional
        if batch_sizes is not None:
            self.lay_out_ragged(array_of(batch_sizes))

    cdef int lay_out_ragged(self, sizes) except -1:
        if sizes.dtype != np.int64 or sizes.ndim != 1 or not len(sizes):
            raise Uncovered
        if sizes[len(sizes) - 1] < 1 or sizes[0] >= 1 << 31 or (np.diff(sizes) > 0).any():
            raise Uncovered
        ends = sizes.cumsum()
        self.is_ragged, self.steps, self.batch, self.rows = True, len(sizes), sizes[0], ends.max()
        starts, active = ends - sizes, np.arange(self.batch) < sizes[:, None]
        self.first_rows = np.array([starts, starts[::-1]][:self.directions])
        self.active = np.array([active, active[::-1]][:self.directions]).view(np.uint8)
        return 0

    cdef cnp.ndarray checked(self, tensor, int ndim, Py_ssize_t first, Py_ssize_t second=0,
                             Py_ssize_t third=0):
        cdef cnp.ndarray array = array_of(tensor)
        if (array.descr is not self.dtype or array.ndim != ndim or array.shape[0] != first
                or ndim > 1 and array.shape[1] != second or ndim > 2 and array.shape[2] != third):
            raise Uncovered
        return array

    cdef cnp.ndarray contiguous(self, tensor, int ndim, Py_ssize_t first, Py_ssize_t second=0,
                                Py_ssize_t third=0):
        cdef cnp.ndarray array = self.checked(tensor, ndim, first, second, third)
        return array if cnp.PyArray_ISCARRAY_RO(array) else array.copy()

    cdef cnp.ndarray read_sequence(self, tensor, Py_ssize_t width):
        cdef cnp.ndarray array = (self.checked(tensor, 2, self.rows, width) if self.is_ragged else
                                  self.checked(tensor, 3, self.steps, self.batch, width))
        if has_dense_rows(array, array.ndim - 1):
            return array
        if not any([array.strides[d] for d in range(array.ndim)]):  # the gradient of a sum
            return np.broadcast_to(np.full(width, array.flat[0]), (<object>array).shape)
        return array.copy()

    cdef cnp.ndarray new_sequence(self, Py_ssize_t width):
        if self.is_ragged:
            return new_array(self.dtype, 2, self.rows, width, 1, True)
        return new_array(self.dtype, 3, self.steps, self.batch, width, True)

    cdef tc_sequence in_order(self, cnp.ndarray array, int direction, size_t column=0) noexcept:
        """A sequence's steps as one direction runs them, from one column on."""
        cdef char *data = array.data + column * self.cell.itemsize
        if self.is_ragged:
            return tc_sequence(data, 0, array.strides[0], &self.first_rows[direction, 0])
        cdef ptrdiff_t step = array.strides[0]
        return tc_sequence(data + direction * (self.steps - 1) * step, -step if direction else step,
                           array.strides[1], NULL)

    cdef list read_state(self, h, c):
        cdef Py_ssize_t count = self.directions, batch = self.batch
        return [None if h is None else self.contiguous(h, 3, count, batch, self.cell.outputs),
                None if c is None else self.contiguous(c, 3, count, batch, self.cell.units)]

    cdef list new_state(self):
        cdef Py_ssize_t count = self.directions, batch = self.batch
        return [new_array(self.dtype, 3, count, batch, self.cell.outputs),
                None if self.cell.kind != TC_LSTM_CELL else
                new_array(self.dtype, 3, count, batch, self.cell.units)]

    cdef list read_weights(self, weights):
        """For each direction: the two kernels, the two biases and the projection, or None."""
        cdef const tc_cell *cell = &self.cell
        cdef Py_ssize_t gates = cell.at.num_gates * cell.units, _bias, _direction
        cdef list arrays = []
        if len(weights) != self.directions * (2 + 2 * self.has_bias + cell.projected):
            raise Uncovered
        given = iter(weights)
        for _direction in range(self.directions):
            arrays.append(self.contiguous(next(given), 2, gates, cell.inputs))
            arrays.append(self.contiguous(next(given), 2, gates, cell.outputs))
            for _bias in range(2):
                arrays.append(self.contiguous(next(given), 1, gates) if self.has_bias else None)
            arrays.append(self.contiguous(next(given), 2, cell.outputs, cell.units)
                          if cell.projected else None)
        return arrays

    cdef tc_cell_parameters parameters(self, list arrays, int direction) noexcept:
        cdef char *data[5]
        cdef int i
        for i in range(5):
            array = arrays[5 * direction + i]
            data[i] = NULL if array is None else (<cnp.ndarray>array).data
        return tc_cell_parameters(data[0], data[1], data[2], data[3], NULL, data[4], NULL, NULL,
                                  NULL)

    cdef cnp.ndarray prepare(self, OneCell *p, bint is_backward, bint keep):
        """Fill in `p` for a pass, and return its memory: the packed weights, and then buffers."""
        memset(p, 0, sizeof(OneCell))
        p.cell = self.cell
        p.cell.is_unpacked = self.steps <= UNPACKED_STEPS or self.rows <= UNPACKED_ROWS
        p.run.operations, p.run.values, p.run.carried = p.operations, p.values, p.carried
        p.run.num_operations, p.run.num_values = 3, 2
        p.run.steps = p.run.chunk_steps = p.run.buffer_steps = self.steps
        p.run.batch = p.run.tile_rows = self.batch
        p.run.is_backward = is_backward
        set_lengths(&p.run)
        p.operations[0].kind, p.operations[2].kind = TC_LOAD_STATE, TC_STORE_STATE
        p.operations[1].kind = TC_CELL_BACKWARD if is_backward else TC_CELL_FORWARD
        p.operations[1].target, p.operations[1].detail.cell_pass.cell = 1, &p.cell
        p.operations[1].detail.cell_pass.keeps_records = keep
        p.values[0].is_given = p.values[1].is_given = True
        p.operations[1].num_carried = p.run.num_carried = 1 + (p.cell.kind == TC_LSTM_CELL)
        p.carried[0].bytes = p.cell.outputs * p.cell.itemsize
        p.carried[1].bytes = p.cell.units * p.cell.itemsize
        cdef size_t size = p.cell.itemsize, packed = tc_packed_size(&p.cell, is_backward)
        cdef cnp.ndarray memory = new_array(
            self.dtype, 1, packed + tc_lay_out_run(&p.run, 0, 3, NULL) // size, 1, 1, True)
        tc_lay_out_run(&p.run, 0, 3, memory.data + packed * size)
        return memory

    cdef int run(self, OneCell *p, cnp.ndarray memory, list weights, list before, list after,
                 int direction, int max_threads) except -1:
        cdef tc_cell_parameters values = self.parameters(weights, direction)
        cdef tc_team team = limited_team(max_threads)
        cdef tc_status status
        cdef size_t i
        for i in range(p.run.num_carried):
            p.carried[i].before = part_of(before[i], direction)
            p.carried[i].after = part_of(after[i], direction)
        p.run.active = &self.active[direction, 0, 0] if self.is_ragged else NULL
        with nogil:
            tc_pack_cell(&team, &p.cell, &values, p.run.is_backward, memory.data)
            status = tc_run_chunk(&team, &p.run, 0, 3, 0, NULL)
        return check_status(status)

    def forward(self, x, h, c, weights, bint keep, int max_threads):
        """The output, h, c or None, and if it is to `keep` them, the records for `backward`."""
        cdef cnp.ndarray inputs = array_of(x)
        cdef int direction, kind = cnp.PyArray_TYPE(inputs)
        if (kind != cnp.NPY_FLOAT and kind != cnp.NPY_DOUBLE or inputs.ndim != 3 - self.is_ragged
                or not cnp.PyArray_SIZE(inputs)):
            raise Uncovered
        if not self.is_ragged:
            self.steps, self.batch = inputs.shape[0], inputs.shape[1]
            self.rows = self.steps * self.batch
        self.dtype, self.cell.itemsize = inputs.descr, cnp.PyArray_ITEMSIZE(inputs)
        tc_lay_out_cell(&self.cell)
        inputs = self.read_sequence(x, self.cell.inputs)
        cdef list given = self.read_state(h, c), arrays = self.read_weights(weights)
        cdef list state = self.new_state()
        cdef size_t record_size = self.cell.at.record_size
        cdef cnp.ndarray y = self.new_sequence(self.directions * self.cell.outputs)
        records = self.new_sequence(self.directions * record_size) if keep else None
        cdef OneCell p
        cdef cnp.ndarray memory = self.prepare(&p, False, keep)
        cdef tc_unroll *whole = &p.operations[1].detail.cell_pass.whole
        for direction in range(self.directions):
            p.values[0].rows = self.in_order(inputs, direction)
            p.values[1].rows = self.in_order(y, direction, direction * self.cell.outputs)
            if keep:
                whole.records = self.in_order(records, direction, direction * record_size)
            self.run(&p, memory, arrays, given, state, direction, max_threads)
            self.starts_at_zero[direction] = whole.starts_at_zero
        return y, state[0], state[1], records

    cdef list new_gradients(self, list arrays):
        """Room for the gradients. The kernels sum those of the biases even if there are none."""
        cdef Py_ssize_t i, gates = self.cell.at.num_gates * self.cell.units
        cdef cnp.ndarray array
        return [new_array(self.dtype, 1, gates) if i % 5 in (2, 3) else
                None if array is None else new_array(self.dtype, 2, array.shape[0], array.shape[1])
                for i, array in enumerate(arrays)]

    def backward(self, x, weights, records, dy, dh, dc, bint wrt_x, bint wrt_state,
                 bint wrt_weights, int max_threads):
        """The gradients of x, h, c and each weight. Those that are not wanted are None."""
        if self.dtype is None:
            raise ValueError("the forward pass has not run")
        cdef size_t record_size = self.cell.at.record_size
        cdef cnp.ndarray inputs = self.read_sequence(x, self.cell.inputs)
        cdef cnp.ndarray kept = self.read_sequence(records, self.directions * record_size)
        cdef cnp.ndarray d_output = self.read_sequence(dy, self.directions * self.cell.outputs)
        cdef list given = self.read_state(dh, dc), arrays = self.read_weights(weights)
        cdef cnp.ndarray dx = self.new_sequence(self.cell.inputs) if wrt_x else None
        cdef list state = self.new_state() if wrt_state else [None, None]
        cdef list grads = self.new_gradients(arrays) if wrt_weights else [None] * len(arrays)
        cdef OneCell p
        cdef cnp.ndarray memory = self.prepare(&p, True, False)
        cdef tc_cell_pass *own = &p.operations[1].detail.cell_pass
        cdef int direction
        for direction in range(self.directions):
            p.values[0].rows = self.in_order(d_output, direction, direction * self.cell.outputs)
            if wrt_x:
                p.values[1].rows, p.values[1].size = self.in_order(dx, direction), self.cell.inputs
            own.sums, own.adds_to_target = self.parameters(grads, direction), direction
            own.whole.x = self.in_order(inputs, direction)
            own.whole.records = self.in_order(kept, direction, direction * record_size)
            own.whole.starts_at_zero = self.starts_at_zero[direction]
            own.whole.drops_d_state = not wrt_state
            self.run(&p, memory, arrays, given, state, direction, max_threads)
        return [dx, *state, *[grad for grad, array in zip(grads, arrays) if array is not None]]
