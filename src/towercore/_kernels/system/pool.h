/* Whole pages on a chosen node. Returned pages are kept for later requests on that node, since
 * faulting in fresh ones costs several times the copy that fills them. While many are kept, a
 * thread of the pool's unmaps those that have grown old. */
#ifndef TC_POOL_H
#define TC_POOL_H

#include <stdbool.h>
#include <stddef.h>

/* Where memory should go. A strict place never spills to another node. */
typedef struct tc_place {
    int node; /* A node of -1 means any node. */
    bool strict;
    int num_cpus; /* New pages are first written from these CPUs, if Linux will not bind them. */
    const int *cpus;
} tc_place;

typedef struct tc_pages {
    char *data; /* It is NULL if there was no memory. */
    size_t bytes;
    const char *mapping; /* This is the start of the mapping that they were cut from. */
    int node;
    bool strict;
    bool fresh; /* The pages are newly mapped, and so hold zeros. */
} tc_pages;

tc_pages tc_pool_take(size_t bytes, const tc_place *place);
void tc_pool_give(tc_pages pages);

/* Unmaps all that the pool keeps, and returns its size. */
size_t tc_pool_release(void);

typedef struct tc_pool_limits {
    size_t max_bytes;
    size_t max_firm_bytes; /* Linux may reclaim what is kept beyond this. */
    double idle_seconds;   /* Unused pages are kept for this long. */
} tc_pool_limits;

/* Sets the limits and empties the pool. The pool keeps nothing until this has been called. */
void tc_pool_set_limits(tc_pool_limits limits);

#endif
