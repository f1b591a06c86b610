# The C API's functions for typed memoryviews: `from towercore cimport views`.
#
# Each takes the table of functions first, needs no GIL, and returns a tc_status. Views may have any
# strides and any type in `tc_number`. Where the C API takes a list of arrays, these take one view
# whose first axis counts them. A plain name is for matrices if it also has `_1d` and `_3d` forms.
#
# Cython cannot infer the type if an argument is None or is declared contiguous. Name it then, as in
# `views.reduce[double](api, &team, tc.TC_MEAN, rows, out, None)`.
#
# These functions have a file of their own because they add much code to a module that uses it.

cimport cython
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc

from towercore cimport (
    TC_COMPLEX64, TC_COMPLEX128, TC_FLOAT32, TC_FLOAT64, TC_INT8, TC_NO_MEMORY, TC_SHAPE_MISMATCH,
    TC_UINT8, _pack_function, _partition_function, tc_api, tc_array, tc_dtype, tc_fill_function,
    tc_halo, tc_op, tc_reduction, tc_status, tc_team
)

ctypedef fused tc_number:
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t
    float
    double
    float complex
    double complex


cdef inline tc_array _array(const void *data, const Py_ssize_t *shape, const Py_ssize_t *strides,
                            size_t itemsize, int ndim) noexcept nogil:
    return tc_array(<void *>data, <const ptrdiff_t *>shape, <const ptrdiff_t *>strides, itemsize,
                    ndim, 0)


cdef inline tc_dtype _dtype(tc_number *data) noexcept nogil:
    if tc_number is float or tc_number is double:
        return TC_FLOAT32 if sizeof(tc_number) == 4 else TC_FLOAT64
    elif tc_number is cython.floatcomplex or tc_number is cython.doublecomplex:
        return TC_COMPLEX64 if sizeof(tc_number) == 8 else TC_COMPLEX128
    else:
        return <tc_dtype>((TC_INT8 if <tc_number>-1 < 1 else TC_UINT8) + (sizeof(tc_number) > 1)
                          + (sizeof(tc_number) > 2) + (sizeof(tc_number) > 4))


cdef inline tc_array *_unstack(tc_array stack) noexcept nogil:
    """Describe each array along the first axis. The caller frees the list, which is NULL if there
    is no memory."""
    cdef tc_array *arrays = <tc_array *>malloc((stack.shape[0] + 1) * sizeof(tc_array))
    cdef Py_ssize_t i
    for i in range(stack.shape[0] if arrays != NULL else 0):
        arrays[i] = tc_array(<char *>stack.data + i * stack.strides[0], stack.shape + 1,
                             stack.strides + 1, stack.itemsize, stack.ndim - 1, 0)
    return arrays


cdef inline tc_status _move_rows(_pack_function function, const tc_team *team, tc_array rows,
                                 const Py_ssize_t[::1] lengths, tc_array buffer) noexcept nogil:
    cdef Py_ssize_t i, num_lengths = 0 if lengths is None else lengths.shape[0]
    if lengths is not None and num_lengths != rows.shape[0]:
        return TC_SHAPE_MISMATCH
    for i in range(num_lengths):
        if lengths[i] > rows.shape[1]:
            return TC_SHAPE_MISMATCH
    cdef tc_array *values = _unstack(rows)
    if values == NULL:
        return TC_NO_MEMORY
    for i in range(num_lengths):
        values[i].shape = <const ptrdiff_t *>lengths._data + i
    cdef tc_status status = function(team, rows.shape[0], values, NULL, 1, &buffer)
    free(values)
    return status


cdef inline tc_status _move_parts(_partition_function function, const tc_team *team, tc_array whole,
                                  int axis, tc_array stack) noexcept nogil:
    cdef size_t count = stack.shape[0]
    cdef tc_array *parts = _unstack(stack)
    if parts == NULL:
        return TC_NO_MEMORY
    cdef tc_status status = function(team, &whole, 1, &axis, &count, parts)
    free(parts)
    return status


cdef inline tc_status pack(const tc_api *api, const tc_team *team, const tc_number[:, :] rows,
                           tc_number[:] buffer,
                           const Py_ssize_t[::1] lengths) noexcept nogil:
    """Lay the first `lengths[i]` values of each row end to end. With None, rows are whole."""
    return _move_rows(
        api.pack, team, _array(rows._data, rows.shape, rows.strides, sizeof(tc_number), 2),
        lengths, _array(buffer._data, buffer.shape, buffer.strides, sizeof(tc_number), 1))


cdef inline tc_status unpack(const tc_api *api, const tc_team *team, tc_number[:, :] rows,
                             const tc_number[:] buffer,
                             const Py_ssize_t[::1] lengths) noexcept nogil:
    """The inverse of `pack`. The rest of each row stays as it is."""
    return _move_rows(
        api.unpack, team, _array(rows._data, rows.shape, rows.strides, sizeof(tc_number), 2),
        lengths, _array(buffer._data, buffer.shape, buffer.strides, sizeof(tc_number), 1))


cdef inline tc_status partition(const tc_api *api, const tc_team *team,
                                const tc_number[:, :] whole, int axis,
                                tc_number[:, :, :] parts) noexcept nogil:
    """Cut a matrix along `axis` into `parts[0]`, `parts[1]` and so on, padded with zeros."""
    return _move_parts(
        api.partition, team, _array(whole._data, whole.shape, whole.strides, sizeof(tc_number), 2),
        axis, _array(parts._data, parts.shape, parts.strides, sizeof(tc_number), 3))


cdef inline tc_status unpartition(const tc_api *api, const tc_team *team,
                                  tc_number[:, :] whole, int axis,
                                  const tc_number[:, :, :] parts) noexcept nogil:
    """The inverse of `partition`."""
    return _move_parts(
        api.unpartition, team,
        _array(whole._data, whole.shape, whole.strides, sizeof(tc_number), 2), axis,
        _array(parts._data, parts.shape, parts.strides, sizeof(tc_number), 3))


cdef inline tc_status reduce(const tc_api *api, const tc_team *team, tc_op op,
                             const tc_number[:, :] rows, tc_number[:] out,
                             const double[::1] weights) noexcept nogil:
    """Reduce the rows into `out`, which may be one of them.

    `weights` has one for each row, or is None. A mean of integers is unsupported, since it would
    not keep their type.
    """
    cdef tc_dtype dtype = _dtype(<tc_number *>out._data)
    if weights is not None and weights.shape[0] != rows.shape[0]:
        return TC_SHAPE_MISMATCH
    cdef tc_array result = _array(out._data, out.shape, out.strides, sizeof(tc_number), 1)
    cdef tc_array *inputs = _unstack(
        _array(rows._data, rows.shape, rows.strides, sizeof(tc_number), 2))
    if inputs == NULL:
        return TC_NO_MEMORY
    cdef tc_reduction reduction = tc_reduction(op, 1, rows.shape[0], 1, inputs, &result, &dtype,
                                               &dtype, NULL, 0)
    if weights is not None:
        reduction.weights = <const double *>weights._data
    cdef tc_status status = api.reduce(team, &reduction)
    free(inputs)
    return status


cdef inline tc_status all_reduce(const tc_api *api, tc_op op, const tc_number[:] values,
                                 tc_number[:] out) noexcept nogil:
    """Reduce `values` over all towers into `out`, which may be the same view."""
    cdef tc_array source = _array(values._data, values.shape, values.strides, sizeof(tc_number), 1)
    cdef tc_array target = _array(out._data, out.shape, out.strides, sizeof(tc_number), 1)
    return api.all_reduce(op, _dtype(<tc_number *>out._data), &source, &target)


cdef inline tc_status shift(const tc_api *api, const tc_number[:] values, tc_number[:] out,
                            int offset, bint wrap) noexcept nogil:
    """Give tower i the `values` of tower i - offset in `out`, which may be the same view."""
    cdef tc_array source = _array(values._data, values.shape, values.strides, sizeof(tc_number), 1)
    cdef tc_array target = _array(out._data, out.shape, out.strides, sizeof(tc_number), 1)
    return api.shift(&source, &target, offset, wrap)


cdef inline tc_status exchange_halo(const tc_api *api, tc_number[:, :] block, int num_axes,
                                    const tc_halo *halos) noexcept nogil:
    """Fill a matrix's halos from the neighbouring towers."""
    cdef tc_array array = _array(block._data, block.shape, block.strides, sizeof(tc_number), 2)
    return api.exchange_halo(&array, num_axes, halos)


cdef inline tc_status exchange_halo_1d(const tc_api *api, tc_number[:] block, int num_axes,
                                       const tc_halo *halos) noexcept nogil:
    cdef tc_array array = _array(block._data, block.shape, block.strides, sizeof(tc_number), 1)
    return api.exchange_halo(&array, num_axes, halos)


cdef inline tc_status exchange_halo_3d(const tc_api *api, tc_number[:, :, :] block, int num_axes,
                                       const tc_halo *halos) noexcept nogil:
    cdef tc_array array = _array(block._data, block.shape, block.strides, sizeof(tc_number), 3)
    return api.exchange_halo(&array, num_axes, halos)


cdef inline tc_status _use_plan(tc_fill_function function, void *exchange, tc_number *data,
                                const Py_ssize_t *shape, const Py_ssize_t *strides,
                                int ndim) noexcept nogil:
    cdef tc_array array = _array(data, shape, strides, sizeof(tc_number), ndim)
    cdef tc_dtype dtype = _dtype(data)
    return function(exchange, 1, &array, &dtype)


cdef inline tc_status fill(const tc_api *api, object exchange,
                           tc_number[:, :] x) noexcept nogil:
    """Fill the halos or ghosts of a matrix, with a `tc.Exchange` that was planned for one."""
    return _use_plan(api.fill, <void *>exchange, <tc_number *>x._data, x.shape, x.strides, 2)


cdef inline tc_status fill_1d(const tc_api *api, object exchange,
                              tc_number[:] x) noexcept nogil:
    return _use_plan(api.fill, <void *>exchange, <tc_number *>x._data, x.shape, x.strides, 1)


cdef inline tc_status fill_3d(const tc_api *api, object exchange,
                              tc_number[:, :, :] x) noexcept nogil:
    return _use_plan(api.fill, <void *>exchange, <tc_number *>x._data, x.shape, x.strides, 3)


cdef inline tc_status add_back(const tc_api *api, object exchange,
                               tc_number[:, :] x) noexcept nogil:
    """Add a matrix's ghost rows to their owners'."""
    return _use_plan(api.add_back, <void *>exchange, <tc_number *>x._data, x.shape, x.strides, 2)


cdef inline tc_status add_back_1d(const tc_api *api, object exchange,
                                  tc_number[:] x) noexcept nogil:
    return _use_plan(api.add_back, <void *>exchange, <tc_number *>x._data, x.shape, x.strides, 1)


cdef inline tc_status add_back_3d(const tc_api *api, object exchange,
                                  tc_number[:, :, :] x) noexcept nogil:
    return _use_plan(api.add_back, <void *>exchange, <tc_number *>x._data, x.shape, x.strides, 3)
