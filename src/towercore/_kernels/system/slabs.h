/* Small pieces of memory on a node. Linux allows a process about 65,000 mappings, so small pieces
 * are slots in slabs from the pool. A slab has slots of one size, and returns to the pool when its
 * last slot is freed. */
#ifndef TC_SLABS_H
#define TC_SLABS_H

#include "pool.h"

#define TC_CACHE_LINE_BYTES 64
#define TC_MAX_SLOT_BYTES ((size_t)128 << 10)

typedef struct tc_slab tc_slab;

/* Returns a slot of whole cache lines and sets `slab`, or returns NULL if there is no memory. */
void *tc_slot_take(size_t bytes, const tc_place *place, tc_slab **slab);
void tc_slot_give(tc_slab *slab, void *slot);

#endif
