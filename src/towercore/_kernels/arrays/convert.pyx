"""Single arguments as NumPy arrays, and the C library's statuses as exceptions."""

from towercore cimport TC_NO_MEMORY, TC_OK
from towercore._kernels.arrays.dlpack cimport Tensor, describe_tensor
from towercore._kernels.library cimport tc_status_message

import numpy as np

from towercore._kernels.arrays.foreign import check_fixed_size, to_array
from towercore.errors import InvalidArgumentError

cnp.import_array()


cdef cnp.ndarray to_ndarray(value):
    """Any array as a NumPy array. The caller adds its name to the error."""
    cdef Tensor tensor
    cdef cnp.ndarray array
    cdef cnp.dtype dtype
    if cnp.PyArray_CheckExact(value):
        array = <cnp.ndarray>value
    elif cnp.PyArray_IsAnyScalar(value) and not isinstance(value, (str, bytes)):
        array = cnp.PyArray_FROM_O(value)
    else:
        dtype = describe_tensor(value, &tensor)
        if dtype is None or not tensor.is_writable or not cnp.PyDataType_ISNUMBER(dtype):
            return to_array(value)
        array = value.numpy()  # which, unlike a bare view, keeps PyTorch from moving the memory
    if not cnp.PyArray_ISNUMBER(array):
        check_fixed_size(array.descr)
    return array


cpdef cnp.ndarray as_array(value, str name):
    """A single array argument, for which nested lists of numbers will also do."""
    try:
        return to_ndarray(np.asarray(value) if isinstance(value, (list, tuple, range)) else value)
    except ValueError as error:
        raise InvalidArgumentError(f"{name}: {error}") from error.__cause__


cdef int check_status(tc_status status) except -1:
    if status == TC_NO_MEMORY:
        raise MemoryError()
    if status != TC_OK:
        raise InvalidArgumentError(tc_status_message(status).decode())
    return 0
