/* One copy between two arrays of any layout, on one thread. */
#ifndef TC_STRIDED_H
#define TC_STRIDED_H

#include "arrays.h"

/* The two sides do not overlap. The axes may come in any order, and the copy rearranges them. */
typedef struct tc_strided {
    char *dst;
    const char *src; /* NULL writes zeros */
    size_t itemsize;
    int swap_bytes, ndim;
    bool stream;
    tc_axis axes[TC_MAX_DIMS];
} tc_strided;

/* Sets up a copy with no axes yet. An initializer would clear all of them, which takes longer than
 * a small copy. */
static inline void tc_begin_strided(tc_strided *copy, char *dst, const char *src, size_t itemsize,
                                    int swap_bytes, bool stream) {
    copy->dst = dst;
    copy->src = src;
    copy->itemsize = itemsize;
    copy->swap_bytes = swap_bytes;
    copy->ndim = 0;
    copy->stream = stream;
}

/* Does the fraction of the copy from begin / total to end / total. */
void tc_copy_strided(tc_strided *copy, size_t begin, size_t end, size_t total);

#endif
