/* Scratch memory that grows on demand. A caller that keeps it saves later calls an allocation. */
#ifndef TC_SCRATCH_H
#define TC_SCRATCH_H

#include <stdlib.h>

#include "simd/loops.h"

/* Initialise it to zeros. Its owner frees `data`. */
typedef struct tc_scratch {
    char *data;
    size_t bytes;
} tc_scratch;

/* Returns at least `bytes` that start a cache line, or NULL. Growing discards the contents. */
static inline char *tc_reserve(tc_scratch *scratch, size_t bytes) {
    if (!scratch->data || bytes > scratch->bytes) {
        free(scratch->data);
        scratch->bytes = (bytes / TC_LINE_BYTES + 1) * TC_LINE_BYTES;
        scratch->data = aligned_alloc(TC_LINE_BYTES, scratch->bytes);
    }
    return scratch->data;
}

#endif
