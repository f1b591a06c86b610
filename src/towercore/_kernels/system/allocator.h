/* malloc and its kin for a thread that has a memory node. The C library's would hand out recycled
 * pages, which are already on some other node. The signatures are those of a NumPy allocator. */
#ifndef TC_ALLOCATOR_H
#define TC_ALLOCATOR_H

#include "pool.h"

/* Where the calling thread's memory goes. */
tc_place *tc_current_place(void);

void *tc_placed_malloc(void *unused, size_t bytes);
void *tc_placed_calloc(void *unused, size_t count, size_t size);
void *tc_placed_realloc(void *unused, void *data, size_t bytes);
void tc_placed_free(void *unused, void *data, size_t bytes);

#endif
