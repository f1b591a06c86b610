/* Page-aligned blocks on a chosen node. A returned block is kept for the next request of its size
 * and node, since faulting in fresh pages costs several times the copy that fills them. */
#ifndef TC_POOL_H
#define TC_POOL_H

#include <stdbool.h>
#include <stddef.h>

typedef struct tc_place {
    int node; /* -1 for anywhere */
    bool strict;
    int num_cpus; /* where to touch the pages from, if the kernel will not bind them */
    const int *cpus;
} tc_place;

typedef struct tc_pages {
    void *data; /* NULL if there was no memory */
    size_t bytes;
    int node;
    bool strict;
    bool fresh; /* all zeros */
} tc_pages;

tc_pages tc_pool_take(size_t bytes, const tc_place *place);
void tc_pool_give(tc_pages pages);

/* Sets the most that the pool keeps, frees what is over it, and returns the limit before. */
size_t tc_pool_limit(size_t max_bytes);
size_t tc_pool_kept_bytes(void);

#endif
