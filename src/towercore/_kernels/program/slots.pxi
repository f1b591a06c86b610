# The slots of a stream that a call is for, and their rows in the tables of state.
# It uses no other file.

cdef extern from *:
    char exchange "__atomic_exchange_n"(char *flag, char value, int order)
    int SEQUENTIAL "__ATOMIC_SEQ_CST"


@cython.final
cdef class Slots:
    """The slots that a call is for. Entering it keeps other threads from the stream."""

    cdef readonly Py_ssize_t total, count
    cdef const ptrdiff_t *chosen  # the start of `every` or of `listed`
    cdef ptrdiff_t[::1] every, listed
    cdef unsigned char[::1] seen  # all zeros between calls
    cdef char is_taken
    cdef public list tables  # of the state, with a row for each slot; None before there are any
    cdef public object form  # of the state in the tables

    def __cinit__(self, Py_ssize_t total):
        self.total = total
        self.every, self.listed = np.arange(total, dtype=np.intp), np.empty(total, np.intp)
        self.seen = np.zeros(total, np.uint8)

    def __enter__(self):
        self.take()

    cdef int take(self) except -1:
        if exchange(&self.is_taken, True, SEQUENTIAL):
            raise ContextError("this Stream is in use: give each thread a Stream of its own")
        return 0

    def __exit__(self, kind, error, traceback):
        exchange(&self.is_taken, False, SEQUENTIAL)

    cpdef choose(self, slots):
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

    cdef index(self):
        return slice(None) if self.chosen == &self.every[0] else np.array(self.listed[:self.count])

    cpdef rows_in(self, table):
        """A copy of the chosen rows of a table, or None for None."""
        if table is None:
            return None
        return table.copy() if self.chosen == &self.every[0] else table.take(self.index(), 0)

    cpdef int store(self, list tables, list leaves, list widens) except -1:
        """Write the chosen rows, or zeros for None. A leaf of False is left out, and a table that
        `widens` is replaced if its dtype cannot hold its leaf's. No signal can cut this short."""
        cdef cnp.ndarray table
        cdef Py_ssize_t i, row, nbytes
        for i in range(len(tables)):
            if widens[i] and isinstance(leaves[i], cnp.ndarray):
                dtype = np.promote_types(tables[i].dtype, leaves[i].dtype)
                tables[i] = tables[i].astype(dtype, copy=False)
        for i in range(len(tables)):
            table = tables[i]
            if table is None or leaves[i] is False:
                continue
            if leaves[i] is not None or widens[i] or not cnp.PyArray_ISCARRAY(table):
                table[self.index()] = 0 if leaves[i] is None else leaves[i]
                continue
            nbytes = cnp.PyArray_NBYTES(table) // self.total
            for row in range(self.count):
                memset(table.data + self.chosen[row] * nbytes, 0, nbytes)
        return 0


cdef cnp.ndarray as_integers(slots):
    cdef cnp.ndarray array = as_array(slots, "slots")
    if array.ndim > 1 or not (cnp.PyArray_ISINTEGER(array) or cnp.PyArray_SIZE(array) == 0):
        raise InvalidArgumentError("slots: expected a list of integers, "
                                   f"got shape {(<object>array).shape} of {array.descr}")
    if array.ndim and cnp.PyArray_ISBEHAVED_RO(array):
        return array
    return array.astype(np.int64).ravel()


cdef inline int64_t integer_at(cnp.ndarray array, Py_ssize_t i) noexcept nogil:
    """An item of an integer array. A uint64 from 2^63 on comes out negative, and so is refused."""
    cdef const char *item = array.data + i * array.strides[0]
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(array)
    if size == 8:
        return (<const int64_t *>item)[0]
    if cnp.PyArray_ISSIGNED(array):
        return ((<const int32_t *>item)[0] if size == 4 else
                (<const int16_t *>item)[0] if size == 2 else (<const int8_t *>item)[0])
    return ((<const uint32_t *>item)[0] if size == 4 else
            (<const uint16_t *>item)[0] if size == 2 else (<const uint8_t *>item)[0])
