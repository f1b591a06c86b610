# The operations that call a user's layer in a stream, and that take its result as arrays.
# It uses run.
#
# Only a call shows what a user's layer returns, so a stream may have to extend or rebuild its
# program in the middle of a step, and then runs it again from the start. A run's `results` has what
# each of Python's operations has given in this step, by its position, so none is done twice.


class ReshapedError(Exception):
    """A user's layer has returned something of another form than the program was built for."""


cdef inline cnp.ndarray as_layers_see(ProgramRun run, value, bint batch_first):
    cdef cnp.ndarray rows = run.view(value, 0)
    return cnp.PyArray_SwapAxes(rows, 0, 1) if batch_first else rows


@cython.final
cdef class Call:
    """Calls ``function(x, *rest)``, in a copy of the context that the step runs in.

    `frames` has pairs of a context variable and the value that it gets in that copy.

    `x` has the `structure`, and for each of the `arguments` a value or the position of an earlier
    call. Its result is a pair of an output and a state. A layer with a state has `carrying`, whose
    `call` makes the pair, and whose `keep` stores it.
    """

    cdef object function, position, carrying
    cdef tuple rest, frames
    cdef Structure structure
    cdef list arguments
    cdef bint batch_first

    def __cinit__(self, function, tuple rest not None, list arguments not None,
                  Structure structure not None, position, bint batch_first, frames, carrying):
        self.function, self.rest, self.position, self.carrying = function, rest, position, carrying
        self.arguments, self.structure, self.batch_first = arguments, structure, batch_first
        self.frames = frames

    cdef argument(self, ProgramRun run, each):
        if type(each) is int:
            return run.results[each][0]
        rows = cnp.PyArray_NewCopy(as_layers_see(run, each, self.batch_first), cnp.NPY_CORDER)
        return rows if each.fields is None else each.fields.split(rows)

    def __call__(self, ProgramRun run not None, start):
        if self.position not in run.results:
            x = self.structure.rebuild([self.argument(run, each) for each in self.arguments])
            context = PyContext_CopyCurrent()
            PyContext_Enter(context)
            try:
                for variable, value in self.frames:
                    PyContextVar_Set(variable, value)
                run.results[self.position] = (
                    (self.function(x, *self.rest), None) if self.carrying is None
                    else self.carrying.call(self.function, x, run.state))
            finally:
                PyContext_Exit(context)
        if self.carrying is not None:
            self.carrying.keep(run.results[self.position][1], run.state, run.c.batch)


@cython.final
cdef class Take:
    """Copies the arrays in the output of the `call` at an earlier position to `values`. `split`
    lists them, unless the output is one array."""

    cdef Py_ssize_t position
    cdef object call, split
    cdef list values
    cdef bint batch_first, is_one_array

    def __cinit__(self, Py_ssize_t position, call, split, list values not None, bint batch_first,
                  bint is_one_array):
        self.position, self.call, self.split, self.values = position, call, split, values
        self.batch_first, self.is_one_array = batch_first, is_one_array

    def __call__(self, ProgramRun run not None, start):
        cdef cnp.ndarray array, target
        cdef Py_ssize_t i
        cdef list arrays = run.results.get(self.position)
        if arrays is None:
            output = run.results[self.call][0]
            is_usual = self.is_one_array and type(output) is cnp.ndarray
            arrays = [output] if is_usual else self.split(output)
        for i in range(len(self.values)):
            array, value = arrays[i], self.values[i]
            if value is None and array is None:
                continue
            target = None if value is None else as_layers_see(run, value, self.batch_first)
            if (array is None or target is None or not cnp.PyArray_SAMESHAPE(array, target)
                    or array.descr is not target.descr
                    and (<object>array).dtype.newbyteorder("=") != target.descr):
                raise ReshapedError
            cnp.PyArray_CopyInto(target, array)
        # A later layer of the user's may write to these arrays before the program runs again.
        if self.position < run.listing.last_layer_call:
            run.results[self.position] = [each if each is None else each.copy() for each in arrays]
