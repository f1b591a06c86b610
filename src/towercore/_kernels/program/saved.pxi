# A program that the C library has read from the bytes of a saved stream.
# It uses no other file.

from towercore cimport TC_DAMAGED_FILE

FILE_VERSION, MAX_FILE_BYTES = TC_FILE_VERSION, TC_MAX_FILE_BYTES
MAX_OPERATIONS, MAX_ITEMS = TC_MAX_OPERATIONS, TC_MAX_ITEMS


@cython.final
cdef class Saved:
    """Checks the bytes of a saved stream, and owns the program and the packed weights in them.

    `values` has each value's size and item size. `operations` has, for each one that makes a value,
    its kind, the positions of its two operands and the number of its leaves of state.
    """

    cdef tc_saved_program c
    cdef const void *loops  # of the instruction set that the weights are packed for
    cdef readonly list values, operations, outputs, leaf_bytes
    cdef readonly bytes description
    cdef readonly size_t num_ids

    def __cinit__(self, bytes contents not None):
        cdef const char *problem = NULL
        cdef const char *data = contents
        cdef size_t i, nbytes = len(contents)
        cdef tc_status status
        with nogil:
            status = tc_read_program(data, nbytes, &self.c, &problem)
        if status == TC_NO_MEMORY:
            raise MemoryError()
        if status == TC_DAMAGED_FILE:
            raise InvalidArgumentError(f"it is damaged, or is no saved stream: {problem.decode()}")
        if status:
            raise InvalidArgumentError(problem.decode())
        cdef const tc_run *run = &self.c.run
        self.loops, self.num_ids = tc_active, self.c.num_ids
        self.values = [(run.values[i].size, run.values[i].itemsize) for i in range(run.num_values)]
        self.operations = []
        for i in range(1, run.num_operations - 1):
            op = run.operations + i
            self.operations.append((<int>op.kind, op.source, op.other, op.num_carried))
        self.outputs = [self.c.outputs[i] for i in range(self.c.num_outputs)]
        self.leaf_bytes = [run.carried[i].bytes for i in range(run.num_carried)]
        self.description = data[self.c.description_at:
                                self.c.description_at + self.c.description_bytes]

    def __dealloc__(self):
        tc_free_program(&self.c)

    def detail(self, size_t index):
        """What an `Operation` needs to stand for the one at `index` in `operations`."""
        cdef SavedDetail detail = SavedDetail.__new__(SavedDetail)
        if index + 2 >= self.c.run.num_operations:
            raise IndexError(index)
        detail.saved, detail.c = self, &self.c.run.operations[index + 1].detail
        return detail


@cython.final
cdef class SavedDetail:
    """The details of one operation, which keep their `Saved` alive."""

    cdef Saved saved
    cdef const tc_detail *c
