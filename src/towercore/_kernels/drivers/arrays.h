/* Checks and arithmetic on array descriptors. */
#ifndef TC_ARRAYS_H
#define TC_ARRAYS_H

#include <stdint.h>

#include "simd/loops.h"

/* Checks a descriptor and counts its values, whose bytes then fit in a ptrdiff_t. */
static inline tc_status tc_count(const tc_array *a, size_t *count) {
    if (a->ndim < 0 || a->ndim > TC_MAX_DIMS || (a->ndim && !a->shape) || a->swap_bytes < 0 ||
        (a->swap_bytes && a->itemsize % (size_t)a->swap_bytes))
        return TC_INVALID_ARGUMENT;
    ptrdiff_t bytes = (ptrdiff_t)TC_MAX(a->itemsize, 1);
    bool overflow = bytes < 0;
    *count = 1;
    for (int d = 0; d < a->ndim; d++) {
        if (a->shape[d] < 0)
            return TC_INVALID_ARGUMENT;
        overflow |= __builtin_mul_overflow(bytes, TC_MAX(a->shape[d], 1), &bytes);
        *count *= (size_t)a->shape[d];
    }
    if (overflow)
        return TC_TOO_LARGE;
    return *count && a->itemsize && !a->data ? TC_INVALID_ARGUMENT : TC_OK;
}

/* Copies `given`, or if it is NULL, writes the strides of C order with `step` between values. */
static inline void tc_fill_strides(ptrdiff_t *strides, const ptrdiff_t *given, int ndim,
                                   const ptrdiff_t *shape, ptrdiff_t step) {
    for (int d = ndim - 1; d >= 0; d--) {
        strides[d] = given ? given[d] : step;
        step = (ptrdiff_t)((size_t)step * (size_t)shape[d]);
    }
}

/* The `swap_bytes` of a copy, given those of its two sides: 0 if their byte orders agree. */
static inline int tc_swap_between(int a, int b) { return a == b ? 0 : TC_MAX(a, b); }

/* Maps the position `at` out of `bytes` to one out of `extent`. Two ranges that meet at `at` get
 * the same answer, so their slices neither overlap nor leave a gap. */
static inline size_t tc_slice_at(size_t at, size_t bytes, size_t extent) {
    return at >= bytes ? extent : (size_t)((double)at / (double)bytes * (double)extent);
}

#endif
