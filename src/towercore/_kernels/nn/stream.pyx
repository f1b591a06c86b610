"""One time step of a whole model of built-in layers, for some of the slots of a stream.

A plan is a list of operations on buffers of its own. A step takes its rows through all of them, a
chunk of rows at a time, so the buffers stay in the cache however many slots there are.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, memset

from towercore cimport TC_OK, tc_status, tc_team
from towercore._kernels.arrays.convert cimport as_array, check_status
from towercore._kernels.arrays.trees cimport Structure
from towercore._kernels.arrays.overlap cimport might_overlap
from towercore._kernels.library cimport tc_current_team, tc_team_size
from towercore._kernels.nn.cells cimport (
    TC_LSTM_CELL, new_array, tc_cell, tc_unroll, tc_unroll_forward
)
from towercore._kernels.nn.matmul cimport (
    Panels, tc_cost_of, tc_dense, tc_matmul, tc_rows, tc_scratch, tc_sequence
)
from towercore._kernels.nn.recurrent cimport Weights
from towercore._kernels.runtime.threads cimport Placement, bind_nearest, is_brief, move_onto

import numpy as np

from towercore._kernels.arrays.foreign import check_is_view
from towercore._quoting import quoted
from towercore.errors import ContextError, InvalidArgumentError

cnp.import_array()


cdef extern from "simd/loops.h" nogil:
    """
    static inline void tc_add_rows(size_t itemsize, void *sum, const void *a, const void *b,
                                   size_t n) {
        tc_active->reduce[itemsize == sizeof(float) ? TC_FLOAT32 : TC_FLOAT64].add(sum, a, b, n);
    }
    """
    void tc_add_rows(size_t itemsize, void *sum, const void *a, const void *b, size_t n)
    char exchange "__atomic_exchange_n"(char *flag, char value, int order)
    int SEQUENTIAL "__ATOMIC_SEQ_CST"

# A chunk has about this many rows for each thread, which pays for reading the weights.
CHUNK_ROWS = 96


@cython.final
cdef class Slots:
    """The slots that a call is for. Entering it keeps other threads from the stream."""

    cdef readonly Py_ssize_t total, count
    cdef const ptrdiff_t *chosen  # the start of one of the next two
    cdef ptrdiff_t[::1] every, listed
    cdef unsigned char[::1] seen  # all zeros between calls
    cdef char is_taken

    def __cinit__(self, Py_ssize_t total):
        self.total = total
        self.every, self.listed = np.arange(total, dtype=np.intp), np.empty(total, np.intp)
        self.seen = np.zeros(total, np.uint8)

    def __enter__(self):
        if exchange(&self.is_taken, True, SEQUENTIAL):
            raise ContextError("this Stream is in use: give each thread a Stream of its own")

    def __exit__(self, kind, error, traceback):
        exchange(&self.is_taken, False, SEQUENTIAL)

    def choose(self, slots):
        """Check and keep distinct integers, or None for all."""
        cdef Py_ssize_t i, slot, count = 0
        cdef cnp.ndarray array = None
        self.chosen, self.count = &self.every[0], self.total
        if slots is None:
            return
        if type(slots) not in (list, tuple, range):
            array = as_integers(slots)
        try:
            for i in range(len(slots if array is None else array)):
                if array is not None:
                    slot = integer_at(array, i)
                elif type(item := slots[i]) is int or isinstance(item, np.integer):
                    slot = item if 0 <= item < self.total else -1
                else:
                    raise InvalidArgumentError(f"slots: expected integers, got {quoted(item)}")
                if not 0 <= slot < self.total:
                    raise InvalidArgumentError(f"slots: expected integers from 0 to "
                                               f"{self.total - 1}, "
                                               f"got {(slots if array is None else array)[i]}")
                if self.seen[slot]:
                    raise InvalidArgumentError(f"slots: {slot} is given twice")
                self.seen[slot], self.listed[count] = True, slot
                count += 1
        finally:
            for i in range(count):
                self.seen[self.listed[i]] = False
        self.chosen, self.count = &self.listed[0], count

    @property
    def index(self):
        """The chosen rows, as NumPy takes them."""
        return slice(None) if self.chosen == &self.every[0] else np.array(self.listed[:self.count])


cdef cnp.ndarray as_integers(slots):
    cdef cnp.ndarray array = as_array(slots, "slots")
    if array.ndim > 1 or not (cnp.PyArray_ISINTEGER(array) or cnp.PyArray_SIZE(array) == 0):
        raise InvalidArgumentError("slots: expected a list of integers, "
                                   f"got shape {(<object>array).shape} of {array.descr}")
    if array.ndim and cnp.PyArray_ISBEHAVED_RO(array):
        return array
    return array.astype(np.int64).ravel()


cdef inline int64_t integer_at(cnp.ndarray array, Py_ssize_t i) noexcept nogil:
    """The largest unsigned integers come out negative."""
    cdef const char *item = array.data + i * array.strides[0]
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(array)
    if size == 8:
        return (<const int64_t *>item)[0]
    if cnp.PyArray_ISSIGNED(array):
        return ((<const int32_t *>item)[0] if size == 4 else
                (<const int16_t *>item)[0] if size == 2 else (<const int8_t *>item)[0])
    return ((<const uint32_t *>item)[0] if size == 4 else
            (<const uint16_t *>item)[0] if size == 2 else (<const uint8_t *>item)[0])


cdef enum Kind:
    READ, LOOK_UP, MULTIPLY, STEP, ADD, WRITE


cdef struct Rows:
    char *data
    Py_ssize_t row, col  # strides in bytes


cdef struct Operation:
    Kind kind
    size_t width  # of what it writes
    Rows source, other, target
    tc_dense dense
    const tc_cell *cell
    tc_unroll unroll
    const tc_team *team  # of the cell's device, if it has one


cdef inline Rows rows_of(cnp.ndarray array) noexcept:
    return Rows(array.data, array.strides[0], array.strides[1])


cdef inline tc_sequence one_step(Rows rows) noexcept nogil:
    return tc_sequence(rows.data, 0, rows.row, NULL)


cdef inline void copy_row(Rows target, Py_ssize_t to, Rows source, Py_ssize_t at, size_t width,
                          Py_ssize_t size) noexcept nogil:
    cdef char *written = target.data + to * target.row
    cdef const char *read = source.data + at * source.row
    cdef Py_ssize_t col
    if target.col == size and source.col == size:
        memcpy(written, read, width * size)
    elif size == 4:
        for col in range(<Py_ssize_t>width):
            memcpy(written + col * target.col, read + col * source.col, 4)
    else:
        for col in range(<Py_ssize_t>width):
            memcpy(written + col * target.col, read + col * source.col, 8)


@cython.final
cdef class Plan:
    """Each of the methods that add an operation returns the buffer that will hold its result.

    `state` has the cells' h and c in the order of their steps, with a row for each slot. Steps
    update these arrays in place.
    """

    cdef Slots slots
    cdef cnp.dtype dtype
    cdef Operation *operations
    cdef Py_ssize_t itemsize, count, chunk_rows, num_ids, num_results
    cdef size_t products  # multiply-adds for each row
    cdef tc_scratch scratch
    cdef readonly tuple state
    cdef list held
    cdef tuple placements

    def __cinit__(self, Slots slots not None):
        cdef tc_team team = tc_current_team()
        self.slots, self.state, self.held, self.placements = slots, (), [], ()
        self.chunk_rows = min(slots.total, CHUNK_ROWS * tc_team_size(&team))

    def __dealloc__(self):
        free(self.operations)
        free(self.scratch.data)

    cdef Operation *append(self, Kind kind, size_t width, cnp.ndarray source) except NULL:
        """The result is valid until the next call."""
        cdef void *longer = realloc(self.operations, (self.count + 1) * sizeof(Operation))
        if longer == NULL:
            raise MemoryError()
        self.operations = <Operation *>longer
        cdef Operation *op = <Operation *>memset(self.operations + self.count, 0, sizeof(Operation))
        self.count += 1
        op.kind, op.width = kind, width
        if source is not None:
            op.source = rows_of(source)
        return op

    cdef cnp.ndarray buffer(self, size_t width):
        cdef cnp.ndarray rows = new_array(self.dtype, 2, self.chunk_rows, width, 1, True)
        memset(rows.data, 0, cnp.PyArray_NBYTES(rows))
        self.held.append(rows)
        return rows

    cdef cnp.ndarray result_of(self, Operation *op):
        cdef cnp.ndarray rows = self.buffer(op.width)
        op.target = rows_of(rows)
        return rows

    cdef char *add_state(self, size_t width, size_t padded) except NULL:
        cdef cnp.ndarray rows = new_array(self.dtype, 2, self.slots.total, padded, 1, True)
        memset(rows.data, 0, cnp.PyArray_NBYTES(rows))
        self.state += (rows[:, :width],)
        return rows.data

    cdef cnp.ndarray checked(self, cnp.ndarray rows, Py_ssize_t width):
        if (<object>rows).shape != (self.chunk_rows, width) or rows.descr != self.dtype:
            raise ValueError(f"expected a buffer of {width} values of {self.dtype}")
        return rows

    def read(self, size_t features, cnp.dtype dtype not None):
        """Begin the plan, for inputs of floats."""
        self.dtype, self.itemsize = dtype, dtype.itemsize
        return self.result_of(self.append(READ, features, None))

    def look_up(self, cnp.ndarray table not None):
        """Begin the plan, for inputs of ids."""
        self.dtype, self.itemsize = table.descr, cnp.PyArray_ITEMSIZE(table)
        self.num_ids = table.shape[0]
        self.held.append(table)
        return self.result_of(self.append(LOOK_UP, table.shape[1], table))

    def multiply(self, cnp.ndarray x not None, Panels panels not None):
        cdef Operation *op = self.append(MULTIPLY, panels.cols,
                                         self.checked(x, panels.depth))
        op.dense = panels.dense_for(self.itemsize)
        op.dense.scratch = &self.scratch
        self.held.append(panels)
        self.products += tc_cost_of(panels.depth * panels.cols, op.dense.is_int8)
        return self.result_of(op)

    def add(self, cnp.ndarray x not None, cnp.ndarray y not None):
        cdef Operation *op = self.append(ADD, x.shape[1], x)
        op.other = rows_of(self.checked(y, op.width))
        return self.result_of(op)

    def recur(self, cnp.ndarray x not None, Weights weights not None, Placement placement):
        cdef const tc_cell *cell = weights.packed_for(False)
        cdef Operation *op = self.append(STEP, cell.outputs,
                                         self.checked(x, cell.inputs))
        if weights.dtype != self.dtype:
            raise ValueError(f"expected weights of {self.dtype}")
        self.held.append(weights)
        self.products += weights.products
        op.cell = cell
        op.unroll.h = self.add_state(cell.outputs, cell.at.outputs)
        if cell.kind == TC_LSTM_CELL:
            op.unroll.c = self.add_state(cell.units, cell.at.units)
        if placement is not None:
            op.team = &placement.team
            if placement not in self.placements:
                self.placements += (placement,)
        result = self.result_of(op)
        op.unroll.steps = op.unroll.num_slots = 1
        op.unroll.x, op.unroll.y = one_step(op.source), one_step(op.target)
        op.unroll.records = one_step(rows_of(self.buffer(cell.at.record_size)))
        op.unroll.scratch = &self.scratch
        return result

    def finish(self, list results):
        """End the plan with the buffers that hold the model's outputs."""
        cdef cnp.ndarray result
        for result in results:
            self.append(WRITE, result.shape[1], result)
        self.num_results = len(results)

    cpdef bint takes(self, cnp.ndarray x) except -1:
        """Whether `x` has a valid row for each chosen slot, and can be read as it is."""
        cdef Py_ssize_t row
        if not (self.count and x.ndim and x.shape[0] == self.slots.count
                and cnp.PyArray_ISBEHAVED_RO(x)):
            return False
        if not self.num_ids:
            return (x.ndim == 2 and <size_t>x.shape[1] == self.operations[0].width
                    and cnp.PyArray_TYPE(x) == self.dtype.type_num)
        if x.ndim != 1 or not cnp.PyArray_ISINTEGER(x):
            return False
        for row in range(x.shape[0]):
            if not 0 <= integer_at(x, row) < self.num_ids:
                return False
        return True

    def step(self, cnp.ndarray x not None, Structure structure not None, out):
        """Step the chosen slots, and return `out`, or else new arrays in this `structure`."""
        cdef Operation *writes = self.operations + self.count - self.num_results
        cdef Py_ssize_t rows = self.slots.count, i
        cdef list targets
        if out is None:
            targets = [new_array(self.dtype, 2, rows, writes[i].width)
                       for i in range(self.num_results)]
            out = structure.rebuild(targets)
        else:
            targets = checked_targets(out, structure, [((rows, writes[i].width), self.dtype)
                                                       for i in range(self.num_results)])
        for i in range(self.num_results):
            writes[i].target = rows_of(targets[i])
            # A later chunk must not read what an earlier one wrote.
            if rows > self.chunk_rows and might_overlap([targets[i]], [x]):
                x = x.copy()
        if not self.takes(x):
            raise ValueError("the input was changed during the call")
        if not self.num_ids:
            self.operations[0].source = rows_of(x)
        cdef bint brief = is_brief(self.placements, self.products * max(rows, 3))
        cdef bint moves = not brief and len(self.placements) > 1
        cdef tc_status status
        binding = bind_nearest(self.placements, brief) if self.placements else None
        try:
            with nogil:
                status = self.run(x, moves)
        finally:
            if binding is not None:
                binding.restore()
        check_status(status)
        return out

    cdef tc_status run(self, cnp.ndarray ids, bint moves) noexcept nogil:
        cdef Py_ssize_t rows = self.slots.count, first = 0, size, i
        cdef Py_ssize_t chunks = (rows + self.chunk_rows - 1) // self.chunk_rows
        cdef tc_team team = tc_current_team()
        cdef tc_status status
        while first < rows:
            size = (rows - first + chunks - 1) // chunks
            for i in range(self.count):
                if moves and self.operations[i].kind == STEP and self.operations[i].team != NULL:
                    team = self.operations[i].team[0]
                    move_onto(&team)
                status = self.operate(self.operations + i, &team, ids, first, size)
                if status != TC_OK:
                    return status
            first, chunks = first + size, chunks - 1
        return TC_OK

    cdef tc_status operate(self, Operation *op, const tc_team *team, cnp.ndarray ids,
                           Py_ssize_t first, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t size = self.itemsize, row, id
        cdef tc_rows rows = tc_rows(1, count, size, NULL, False)
        if op.kind == MULTIPLY:
            return tc_matmul(team, &rows, one_step(op.source), one_step(op.target), op.dense)
        if op.kind == STEP:
            op.unroll.batch, op.unroll.state_rows = count, self.slots.chosen + first
            return tc_unroll_forward(team, op.cell, &op.unroll)
        if op.kind == ADD:
            tc_add_rows(size, op.target.data, op.source.data, op.other.data, count * op.width)
            return TC_OK
        for row in range(count):
            if op.kind == READ:
                copy_row(op.target, row, op.source, first + row, op.width, size)
            elif op.kind == WRITE:
                copy_row(op.target, first + row, op.source, row, op.width, size)
            else:  # Another thread may have written to the ids since they were checked.
                id = min(max(integer_at(ids, first + row), 0), self.num_ids - 1)
                copy_row(op.target, row, op.source, id, op.width, size)
        return TC_OK


cdef cnp.ndarray writable(value):
    if type(value) is cnp.ndarray and cnp.PyArray_ISWRITEABLE(<cnp.ndarray>value):
        return value
    cdef cnp.ndarray array = as_array(value, "Stream: out")
    try:
        check_is_view(value, <size_t>array.data)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"Stream: out: {error}") from None
    return array


cpdef list checked_targets(out, Structure structure, list forms):
    """The leaves of `out` as arrays. `forms` has the shape and the dtype that each must have."""
    cdef list targets = structure.flatten(out, "Stream: out", InvalidArgumentError, True)
    cdef cnp.ndarray target
    cdef Py_ssize_t i, j
    for i in range(len(targets)):
        target = targets[i] = writable(targets[i])
        shape, dtype = forms[i]
        if (<object>target).shape != shape or (target.descr is not dtype and target.descr != dtype):
            raise InvalidArgumentError(
                f"Stream: out: expected shape {shape} and dtype {dtype}, "
                f"got shape {(<object>target).shape} and dtype {target.descr}")
        for j in range(target.ndim):
            if target.shape[j] > 1 and target.strides[j] == 0 and cnp.PyArray_SIZE(target):
                raise InvalidArgumentError("Stream: out: the items of an expanded array overlap")
        for j in range(i):
            if target.data == (<cnp.ndarray>targets[j]).data and cnp.PyArray_SIZE(target):
                raise InvalidArgumentError("Stream: out: two outputs would be written to one array")
    return targets
