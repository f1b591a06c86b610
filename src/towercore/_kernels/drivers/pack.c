#include <stdlib.h>

#include "transfer.h"

/* Lists the transfers, which checks everything. `used` has a zero for each buffer. */
static tc_status plan(size_t num_values, const tc_array *values, const size_t *buffer_of,
                      size_t num_buffers, const tc_array *buffers, bool packing, size_t *used,
                      tc_transfer *transfers, size_t *num_transfers) {
    size_t count, bytes = 0, n = 0;
    tc_status status;
    for (size_t b = 0; b < num_buffers; b++)
        if ((status = buffers[b].ndim == 1 ? tc_count(buffers + b, &count) : TC_SHAPE_MISMATCH))
            return status;
    for (size_t i = 0; i < num_values; i++) {
        size_t b = buffer_of ? buffer_of[i] : 0;
        if ((status = b < num_buffers ? tc_count(values + i, &count) : TC_INVALID_ARGUMENT))
            return status;
        const tc_array *value = values + i, *buffer = buffers + b;
        if (value->itemsize != buffer->itemsize || count > (size_t)buffer->shape[0] - used[b])
            return TC_SHAPE_MISMATCH;
        ptrdiff_t size = (ptrdiff_t)value->itemsize, at = (ptrdiff_t)used[b];
        ptrdiff_t step = buffer->strides ? buffer->strides[0] : size;
        used[b] += count;
        if (!count || !size)
            continue;
        char *slot = (char *)buffer->data + at * step;
        int swap = tc_swap_between(value, buffer);
        if (slot == value->data && !value->strides && step == size && !swap)
            continue;
        if (__builtin_add_overflow(bytes, count * value->itemsize, &bytes))
            return TC_TOO_LARGE;
        transfers[n++] =
            packing ? (tc_transfer){slot,           value->data, value->shape, NULL,
                                    value->strides, step,        size,         value->itemsize,
                                    bytes,          value->ndim, swap}
                    : (tc_transfer){value->data, slot,        value->shape, value->strides,
                                    NULL,        size,        step,         value->itemsize,
                                    bytes,       value->ndim, swap};
    }
    for (size_t b = 0; b < num_buffers; b++)
        if (used[b] != (size_t)buffers[b].shape[0])
            return TC_SHAPE_MISMATCH;
    *num_transfers = n;
    return TC_OK;
}

static tc_status run(const tc_team *team, size_t num_values, const tc_array *values,
                     const size_t *buffer_of, size_t num_buffers, const tc_array *buffers,
                     bool packing) {
    if ((num_values && !values) || (num_buffers && !buffers))
        return TC_INVALID_ARGUMENT;
    if (num_values >= PTRDIFF_MAX / sizeof(tc_transfer) || num_buffers >= PTRDIFF_MAX / 8)
        return TC_TOO_LARGE;
    tc_transfer *transfers = malloc((num_values + 1) * sizeof *transfers);
    size_t *used = calloc(num_buffers + 1, sizeof *used), count = 0;
    tc_status status = TC_NO_MEMORY;
    if (transfers && used)
        status = plan(num_values, values, buffer_of, num_buffers, buffers, packing, used, transfers,
                      &count);
    if (status == TC_OK)
        tc_transfer_all(team, count, transfers);
    free(transfers);
    free(used);
    return status;
}

tc_status tc_pack(const tc_team *team, size_t num_values, const tc_array *values,
                  const size_t *buffer_of, size_t num_buffers, const tc_array *buffers) {
    return run(team, num_values, values, buffer_of, num_buffers, buffers, true);
}

tc_status tc_unpack(const tc_team *team, size_t num_values, const tc_array *values,
                    const size_t *buffer_of, size_t num_buffers, const tc_array *buffers) {
    return run(team, num_values, values, buffer_of, num_buffers, buffers, false);
}
