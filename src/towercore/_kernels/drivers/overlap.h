/* Finds arrays whose address ranges meet, in time linear in their number. */
#ifndef TC_OVERLAP_H
#define TC_OVERLAP_H

#include "arrays.h"

typedef struct tc_span {
    uintptr_t low, high; /* [low, high), which is not empty */
    uint32_t id;         /* the caller's number for it, which is under 2^31 */
    bool written;
} tc_span;

/* Keeps only the spans that meet another, of which one at least is written, and returns how many
 * those are. It may keep a few more. `scratch` has room for 2 * count numbers. */
size_t tc_keep_overlapping(tc_span *spans, size_t count, uint64_t *scratch);

/* Writes the range of addresses that `a` spans, and returns false if `a` is empty. */
static inline bool tc_span_of(const tc_array *a, tc_span *span) {
    ptrdiff_t low = 0, high = (ptrdiff_t)a->itemsize;
    for (int d = 0; d < a->ndim; d++) {
        if (!a->shape[d])
            return false;
        if (!a->strides)
            high *= a->shape[d];
        else
            *(a->strides[d] < 0 ? &low : &high) += (a->shape[d] - 1) * a->strides[d];
    }
    span->low = (uintptr_t)a->data + (uintptr_t)low;
    span->high = (uintptr_t)a->data + (uintptr_t)high;
    return a->itemsize != 0;
}

/* Returns false if each stride steps past all that the smaller ones reach, as in any slice or
 * transpose of a contiguous array. */
bool tc_may_overlap_itself(const tc_array *a);

#endif
