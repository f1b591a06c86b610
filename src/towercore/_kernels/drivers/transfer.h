/* The copy engine under pack and partition: many copies of any layout, as one job. */
#ifndef TC_TRANSFER_H
#define TC_TRANSFER_H

#include "arrays.h"

typedef struct tc_transfer {
    char *dst;
    const char *src; /* NULL writes zeros */
    const ptrdiff_t *shape;
    const ptrdiff_t *dst_strides,
        *src_strides; /* NULL for C order, with this step between values */
    ptrdiff_t dst_step, src_step;
    size_t itemsize;
    size_t end; /* the bytes of this transfer and of all before it */
    int ndim, swap_bytes;
} tc_transfer;

void tc_transfer_all(const tc_team *team, size_t count, const tc_transfer *transfers);

#endif
