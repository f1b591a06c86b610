# Translates a list of operations, from nn/program/_operations.py, into the tables that the C loop
# reads.
# It uses cache, products, saved and weights, and the name of the class `Call` from calls.

LOAD_STATE, STORE_STATE, CALL = <int>TC_LOAD_STATE, <int>TC_STORE_STATE, <int>TC_CALL
COPY, CONVERT, ADD = <int>TC_COPY_ROWS, <int>TC_CONVERT_ROWS, <int>TC_ADD_ROWS
MULTIPLY, LOOK_UP, PRODUCT = <int>TC_MULTIPLY_ROWS, <int>TC_LOOK_UP, <int>TC_PRODUCT
CELL, CELL_BACKWARD, GRAPH = <int>TC_CELL_FORWARD, <int>TC_CELL_BACKWARD, <int>TC_GRAPH
GATHER, MAP, FOLD = <int>TC_GATHER, <int>TC_MAP, <int>TC_FOLD
INNER_SEQUENCE = <int>TC_INNER_SEQUENCE


cdef size_t bytes_of(const tc_run *run) noexcept:
    return (run.num_operations * sizeof(tc_operation) + run.num_values * sizeof(tc_value)
            + run.num_carried * sizeof(tc_carried))


cdef int make_tables(tc_run *run) except -1:
    """Allocate a run's operations, values and carried state. Freeing `operations` frees all three.
    """
    run.operations = <tc_operation *>PyMem_Calloc(1, bytes_of(run))
    if run.operations == NULL:
        raise MemoryError()
    run.values = <tc_value *>(run.operations + run.num_operations)
    run.carried = <tc_carried *>(run.values + run.num_values)
    return 0


cdef object new_tuple = tuple.__new__


cdef inline list frame_in(scopes):
    """This thread's innermost device scope. Item 0 is its device, and item 2 its functions."""
    cdef list frames = scopes.frames
    return frames[len(frames) - 1]


cdef inline placement_of(operation):
    device = operation.device
    return None if device is None else device._placement


cdef int give_weights(tc_run *run, size_t position, weights, placement) except -1:
    """Point the operation at `position` to `weights`, which its `Packing` has made."""
    cdef tc_operation *op = run.operations + position
    cdef const tc_value *source = run.values + op.source
    cdef cnp.ndarray table
    if type(weights) is SavedDetail:
        if (<SavedDetail>weights).saved.loops != tc_active:
            raise ValueError("the weights were laid out for another instruction set")
        op.detail = (<SavedDetail>weights).c[0]
    elif op.kind == TC_PRODUCT:
        op.detail.dense = (<Panels?>weights).dense_for(source.itemsize)
        op.detail.stride = op.detail.dense.product.depth
        op.detail.vectors = source.size // op.detail.stride
    elif op.kind == TC_LOOK_UP:
        table = weights
        op.detail.table = <char *>flat_data(table, cnp.PyArray_SIZE(table),
                                            run.values[op.target].itemsize)
        op.detail.num_ids = table.shape[0]
    else:
        op.detail.cell_pass.cell = (<Weights?>weights).packed_for(run.is_backward, placement)
        if op.detail.cell_pass.cell.itemsize != source.itemsize:
            raise ValueError("the weights are of another dtype")
    return 0


cdef bint add_usual_leaves(outline, state, size_t batch, list leaves) except -1:
    """Append a state's leaves, and return whether they are all None or arrays that fit exactly."""
    cdef cnp.ndarray array
    cdef Py_ssize_t i
    if isinstance(outline, tuple):
        if state is not None and not (isinstance(state, tuple) and len(state) == len(outline)):
            return False
        for i in range(len(outline)):
            if not add_usual_leaves(outline[i], None if state is None else state[i], batch, leaves):
                return False
        return True
    leaves.append(state)
    if type(state) is not cnp.ndarray:
        return state is None
    array = state
    return (array.ndim == 2 and <size_t>array.shape[0] == batch and array.descr is outline.dtype
            and array.shape[1] == <Py_ssize_t>outline.shape[0])


cdef usual_tree(outline, leaves):
    """Nested tuples like `outline`, filled from the iterator `leaves`."""
    if isinstance(outline, tuple):
        return new_tuple(type(outline), [usual_tree(part, leaves) for part in <tuple>outline])
    return next(leaves)


@cython.final
cdef class Listing:
    """One pass of a program, forward or backward, as tables that each run copies.

    The first operation loads the state, and the second copies the input, which is value 0.
    `outputs` are the values that the caller gets. `program` gives the form of the state, and is not
    kept. `schedule` drives a run that needs another device than the caller's, or is traced.
    """

    cdef tc_run c
    cdef list outputs, placements, leaves, weighted
    cdef dict numbers
    cdef object form, structure, usual_outline, device, scopes
    cdef list traces
    cdef bint is_placed, calls_python
    cdef readonly Py_ssize_t last_layer_call  # the position of the last `Call`, or else 0
    cdef readonly list operations
    cdef readonly object schedule

    def __cinit__(self, list operations not None, list outputs not None, program, schedule,
                  bint is_backward):
        cdef Py_ssize_t i
        cdef dict makers = {}
        self.operations, self.numbers, self.weighted = operations, {}, []
        self.form, self.structure, self.leaves = program.form, program.structure, program.leaves
        self.usual_outline = program.usual_outline
        self.schedule, self.device, self.is_placed = schedule, schedule.device, schedule.placements
        self.scopes, self.traces = schedule.scopes, schedule.traces
        for i, operation in enumerate(operations):
            for value in operation.inputs + operation.outputs:
                if value is not None and value not in makers:
                    self.numbers[value], makers[value] = len(makers), i
        self.outputs = [self.numbers[value] for value in outputs]
        self.c.num_operations, self.c.num_values = len(operations), len(makers)
        self.c.num_carried, self.c.is_backward = len(self.leaves), is_backward
        make_tables(&self.c)
        for i, value in enumerate(makers):
            self.c.values[i].size, self.c.values[i].made_by = value.size, makers[value]
            self.c.values[i].last_read_by = makers[value]
            self.c.values[i].itemsize = 0 if value.dtype is None else value.dtype.itemsize
        self.placements = [placement_of(operation) for operation in operations]
        for i, operation in enumerate(operations):
            self.describe(i, operation)

    def __dealloc__(self):
        PyMem_Free(self.c.operations)

    cdef int describe(self, Py_ssize_t position, operation) except -1:
        cdef tc_operation *op = self.c.operations + position
        cdef list read = [self.numbers[value] for value in operation.inputs if value is not None]
        cdef Py_ssize_t number
        op.kind, detail = <tc_operation_kind><int>operation.kind, operation.detail
        for number in read:
            self.c.values[number].last_read_by = position
        if read and operation.outputs:
            op.source, op.other = read[0], read[len(read) - 1]
            op.target = self.numbers[operation.outputs[0]]
        if op.kind == TC_CALL:
            self.calls_python = True
            if type(detail) is Call:
                self.last_layer_call = position
        elif type(detail) is Packing:
            self.weighted.append((position, detail, operation.origin))
            op.first_carried = operation.leaves.start
            op.num_carried = operation.leaves.stop - operation.leaves.start
            for number in range(operation.leaves.start, operation.leaves.stop):
                leaf = self.leaves[number]
                self.c.carried[number].bytes = prod(leaf.shape) * leaf.dtype.itemsize
        elif op.kind == TC_GATHER:
            op.detail.stretches = <tc_stretch *>(<cnp.ndarray?>detail).data
            op.detail.num_stretches = len(detail)
        return 0

    def present_weights(self):
        """Each operation's packed weights as they are now, or None if it has none."""
        cdef list weights = [None] * len(self.operations)
        for position, packing, _origin in self.weighted:
            weights[position] = packing.get()
        return weights

    cdef list leaves_of(self, state, course, size_t batch):
        cdef list leaves = []
        if self.usual_outline is not None and add_usual_leaves(self.usual_outline, state, batch,
                                                               leaves):
            return leaves
        return self.form.leaves(state, course, self.c.is_backward)

    cdef tree_of(self, list leaves):
        if self.usual_outline is None:
            return self.structure.rebuild(leaves)
        return usual_tree(self.usual_outline, iter(leaves))

    cdef bint runs_here(self) except -1:
        """Whether it needs no other device than the calling thread's, and no trace."""
        if self.traces:
            return False
        return not self.is_placed or (self.device is not None
                                      and self.device is frame_in(self.scopes)[0])
