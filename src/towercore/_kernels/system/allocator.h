/* Memory of any size, on a chosen node or on any. The C library's malloc cannot serve a node,
 * because it hands out recycled pages, which may already be on another. */
#ifndef TC_ALLOCATOR_H
#define TC_ALLOCATOR_H

#include "pool.h"
#include "slabs.h"

/* From this size glibc may map and unmap each allocation, and so fault in every page. */
#define TC_POOL_BYTES TC_MAX_PIECE_BYTES

/* Where the calling thread's memory goes. */
tc_place *tc_current_place(void);

typedef struct tc_allocation {
    char *data; /* It starts a cache line, or is NULL if there was no memory. */
    /* The data came from one of these three. */
    tc_pages pages;
    tc_slab *slab;
    void *heap;
} tc_allocation;

tc_allocation tc_allocate(size_t bytes, const tc_place *place);
/* Does nothing to an allocation whose fields are all zero. */
void tc_deallocate(tc_allocation memory);

/* A NumPy allocator that uses the calling thread's place. */
void *tc_placed_malloc(void *unused, size_t bytes);
void *tc_placed_calloc(void *unused, size_t count, size_t size);
void *tc_placed_realloc(void *unused, void *data, size_t bytes);
void tc_placed_free(void *unused, void *data, size_t bytes);

#endif
