"""What a reduction is given: the rules for its operation, weights and dtypes."""

cimport cython
from libc.math cimport fabs, floor, isfinite

from towercore cimport (
    TC_BFLOAT16, TC_BOOL, TC_CLONGDOUBLE, TC_COMPLEX64, TC_COMPLEX128, TC_FLOAT16, TC_FLOAT32,
    TC_FLOAT64, TC_INT8, TC_LONGDOUBLE, TC_MAX, TC_MAX_INPUTS, TC_MEAN, TC_MIN, TC_SUM, TC_UINT8,
    TC_UINT64, tc_op
)
from towercore._kernels.arrays.memory cimport allocator_for

from collections.abc import Mapping, Set

import numpy as np

from towercore.errors import InvalidArgumentError

cnp.import_array()

OPS = ("sum", "mean", "min", "max", "prod")  # in the order of tc_op

cdef tuple OP_NAMES = OPS
cdef cnp.dtype float32 = np.dtype(np.float32), float64 = np.dtype(np.float64)


cdef extern from *:
    int log2_of "__builtin_ctzl"(unsigned long)
    bint is_native "PyArray_ISNBO"(char byteorder)


cpdef int check_op(op) except -1:
    """Returns its number."""
    cdef int code
    for code in range(len(OP_NAMES) if isinstance(op, str) else 0):
        if op == OP_NAMES[code]:
            return code
    raise InvalidArgumentError(f"op must be one of {', '.join(map(repr, OPS))}, got {op!r}")


def as_weight(weight, name):
    """One finite real number."""
    cdef double number
    try:
        if isinstance(weight, (str, bytes, complex, np.complexfloating)) or np.ndim(weight):
            raise TypeError
        number = float(weight)
    except (TypeError, ValueError, OverflowError):
        number = np.nan
    if not isfinite(number):
        raise InvalidArgumentError(f"{name} must be a finite real number, got {weight!r}")
    return number


cdef tc_dtype code_of(cnp.dtype dtype) except *:
    cdef Py_ssize_t size = dtype.itemsize
    if cnp.PyDataType_ISFLOAT(dtype):
        return (TC_FLOAT32 if size == 4 else TC_FLOAT64 if size == 8 else
                TC_FLOAT16 if size == 2 else TC_LONGDOUBLE)
    if cnp.PyDataType_ISINTEGER(dtype):
        return <tc_dtype>((TC_INT8 if dtype.kind == b"i" else TC_UINT8) + log2_of(size))
    if cnp.PyDataType_ISCOMPLEX(dtype):
        return TC_COMPLEX64 if size == 8 else TC_COMPLEX128 if size == 16 else TC_CLONGDOUBLE
    if dtype.kind == b"b":
        return TC_BOOL
    if dtype.name == "bfloat16":
        return TC_BFLOAT16
    raise InvalidArgumentError(f"expected numbers or bools, got dtype {dtype}")


@cython.no_gc
cdef class Operands:
    """The state of one reduction, which its short way and its general way share."""

    cdef int set_up(self, op, weights, Py_ssize_t num_inputs, label, Py_ssize_t first, mismatch,
                    bint partial) except -1:
        self.r.op = <tc_op>check_op(op)
        if not 1 <= num_inputs <= TC_MAX_INPUTS:
            raise InvalidArgumentError(f"expected 1 to {TC_MAX_INPUTS} inputs, got {num_inputs}")
        self.r.num_inputs = num_inputs
        self.r.divisor = 1 if partial else 0
        self.label, self.first, self.mismatch, self.partial = label, first, mismatch, partial
        self.whole_weights = True
        return 0 if weights is None else self.read_weights(weights)

    cdef int read_weights(self, weights) except -1:
        cdef double total = 0, weight
        if self.r.op > TC_MEAN:
            raise InvalidArgumentError(
                f"only a sum or a mean takes weights, not {OPS[self.r.op]!r}")
        # These can be iterated too, but would give keys, bytes, or numbers in no order.
        cdef bint misleads = (not isinstance(weights, (list, tuple))
                              and isinstance(weights, (Mapping, Set, bytes, bytearray)))
        try:
            listed = None if misleads else list(weights)
        except TypeError:
            listed = None
        if listed is None or len(listed) != <Py_ssize_t>self.r.num_inputs:
            raise InvalidArgumentError(
                f"weights: expected {self.r.num_inputs} numbers, one for each {self.label}, "
                f"got {weights!r}")
        self.weights = np.array([as_weight(value, f"the weight of {self.input_name(i)}")
                                 for i, value in enumerate(listed)])
        self.r.weights = <double *>self.weights.data
        for weight in self.r.weights[:self.r.num_inputs]:
            total += weight
            self.whole_weights &= weight == floor(weight) and fabs(weight) <= 2.0 ** 53
        if self.r.op == TC_MEAN and not self.partial and (total == 0 or not isfinite(total)):
            raise InvalidArgumentError(
                f"the weights of a mean must not be all 0 or sum to {total:g}, got {listed}")
        return 0

    cdef str input_name(self, Py_ssize_t index):
        return f"{self.label} {self.first + index}"

    cdef str output_name(self, Py_ssize_t index):
        return "out" if self.r.num_outputs == 1 else f"the out of {self.input_name(index)}"

    cdef int adopt_dtype(self, cnp.dtype dtype) except -1:
        cdef tc_dtype code = code_of(dtype)
        if code == TC_BOOL and self.r.op == TC_SUM:
            raise InvalidArgumentError(
                "a sum of bools is ambiguous; convert them to integers, or use 'max' for any")
        if code >= TC_COMPLEX64 and (self.r.op == TC_MIN or self.r.op == TC_MAX):
            raise InvalidArgumentError(f"complex numbers have no {OPS[self.r.op]}")
        if code <= TC_UINT64 and self.r.op == TC_SUM and not self.whole_weights:
            raise InvalidArgumentError(
                f"a sum keeps its dtype, {dtype}, so its weights must be whole numbers up to 2**53")
        if code <= TC_UINT64 and self.r.op == TC_MEAN:
            self.result_dtype = float64
        elif self.partial and (code == TC_FLOAT16 or code == TC_BFLOAT16):
            self.result_dtype = float32
        else:
            self.result_dtype = dtype if is_native(dtype.byteorder) else dtype.newbyteorder("=")
        self.dtype, self.code, self.result_code = dtype, code, code_of(self.result_dtype)
        return 0

    cdef int make_room(self) except -1:
        """With `targets`, only sparse results are new."""
        cdef Py_ssize_t count = self.structure.num_leaves
        self.results = [[None] * count if self.targets is None else {} for _ in self.placements]
        self.allocators = [allocator_for(placement) for placement in self.placements]
        return 0
