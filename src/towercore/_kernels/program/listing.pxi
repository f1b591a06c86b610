# A list of operations, as the loop reads it. nn/program/_operations.py describes what goes in.

LOAD_STATE, STORE_STATE, CALL = <int>TC_LOAD_STATE, <int>TC_STORE_STATE, <int>TC_CALL
COPY, CONVERT, ADD = <int>TC_COPY_ROWS, <int>TC_CONVERT_ROWS, <int>TC_ADD_ROWS
MULTIPLY, LOOK_UP, PRODUCT = <int>TC_MULTIPLY_ROWS, <int>TC_LOOK_UP, <int>TC_PRODUCT
CELL, CELL_BACKWARD = <int>TC_CELL_FORWARD, <int>TC_CELL_BACKWARD


cdef size_t bytes_of(const tc_run *run) noexcept:
    return (run.num_operations * sizeof(tc_operation) + run.num_values * sizeof(tc_value)
            + run.num_carried * sizeof(tc_carried))


cdef int make_tables(tc_run *run) except -1:
    """All three are in one allocation, which `operations` starts."""
    run.operations = <tc_operation *>PyMem_Calloc(1, bytes_of(run))
    if run.operations == NULL:
        raise MemoryError()
    run.values = <tc_value *>(run.operations + run.num_operations)
    run.carried = <tc_carried *>(run.values + run.num_values)
    return 0


cdef inline placement_of(operation):
    device = operation.device
    return None if device is None else device._placement


@cython.final
cdef class Listing:
    """The second operation copies the input, which is the first value. `outputs` are the values
    that the caller gets, and `between_chunks` is called to let a long run be stopped."""

    cdef tc_run c
    cdef list operations, outputs, placements, leaf_placements, leaf_dtypes
    cdef dict numbers
    cdef object between_chunks
    cdef readonly size_t products  # multiply-adds for each row and step
    cdef bint calls_python
    cdef bint takes_all_steps  # in one chunk, so that a user's layer is called once

    def __cinit__(self, list operations not None, list outputs not None, Py_ssize_t num_leaves,
                  bint is_backward, between_chunks):
        cdef Py_ssize_t i
        cdef dict makers = {}
        self.operations, self.between_chunks, self.numbers = operations, between_chunks, {}
        for i, operation in enumerate(operations):
            for value in operation.inputs + operation.outputs:
                if value is not None and value not in makers:
                    self.numbers[value], makers[value] = len(makers), i
        self.outputs = [self.numbers[value] for value in outputs]
        self.c.num_operations, self.c.num_values = len(operations), len(makers)
        self.c.num_carried, self.c.is_backward = num_leaves, is_backward
        make_tables(&self.c)
        for i, value in enumerate(makers):
            self.c.values[i].size, self.c.values[i].made_by = value.size, makers[value]
            self.c.values[i].last_read_by = makers[value]
            self.c.values[i].itemsize = 0 if value.dtype is None else value.dtype.itemsize
        self.placements = [placement_of(operation) for operation in operations]
        self.leaf_placements, self.leaf_dtypes = [None] * num_leaves, [None] * num_leaves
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
            self.takes_all_steps |= detail is not None
        elif op.kind == TC_LOOK_UP:
            op.table = <char *>flat_data(detail, detail.size, detail.itemsize)
            op.num_ids = len(detail)
        elif op.kind == TC_PRODUCT:
            op.dense = (<Panels?>detail).dense_for(self.c.values[op.source].itemsize)
            self.products += tc_cost_of(self.c.values[op.source].size * op.dense.product.cols,
                                        op.dense.format)
        elif op.kind in (TC_CELL_FORWARD, TC_CELL_BACKWARD):
            placement, leaves = self.placements[position], operation.leaves
            op.cell_pass.cell = (<Weights?>detail).packed_for(self.c.is_backward, placement)
            op.cell_pass.first_carried = leaves.start
            carry(self.c.carried + op.cell_pass.first_carried, op.cell_pass.cell)
            self.products += (<Weights>detail).products()
            for number in range(leaves.start, leaves.stop):
                self.leaf_placements[number], self.leaf_dtypes[number] = placement, detail.dtype
        return 0
