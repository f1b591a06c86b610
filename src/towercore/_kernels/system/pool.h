/* Whole pages on a chosen node. Returned pages are kept for later requests on that node, since
 * faulting in fresh ones costs several times the copy that fills them. While many are kept, a
 * thread of the pool's unmaps those that have grown old. */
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
    char *data; /* NULL if there was no memory */
    size_t bytes;
    const char *mapping; /* the start of the mapping that they were cut from */
    int node;
    bool strict;
    bool fresh; /* all zeros */
} tc_pages;

tc_pages tc_pool_take(size_t bytes, const tc_place *place);
void tc_pool_give(tc_pages pages);

/* Unmaps all that the pool keeps, and returns its size. */
size_t tc_pool_release(void);

typedef struct tc_pool_limits {
    size_t max_bytes;
    size_t max_firm_bytes; /* the kernel may reclaim the rest whenever it runs short */
    double idle_seconds;   /* how long unused pages are kept */
} tc_pool_limits;

/* Also empties the pool, which keeps nothing until this is called. */
void tc_pool_set_limits(tc_pool_limits limits);

#endif
