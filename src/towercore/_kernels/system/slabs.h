/* Small pieces of memory on a node. Linux allows a process about 65,000 mappings, so small pieces
 * are pieces in slabs from the pool. A slab has pieces of one size, and returns to the pool when
 * its last piece is freed. */
#ifndef TC_SLABS_H
#define TC_SLABS_H

#include "pool.h"

#define TC_CACHE_LINE_BYTES 64
#define TC_MAX_PIECE_BYTES ((size_t)128 << 10)

typedef struct tc_slab tc_slab;

/* Returns a piece of whole cache lines and sets `slab`, or returns NULL if there is no memory. */
void *tc_piece_take(size_t bytes, const tc_place *place, tc_slab **slab);
void tc_piece_give(tc_slab *slab, void *piece);

#endif
