/* Cuts an array into a grid of parts, or joins them. */
#ifndef TC_PARTITION_H
#define TC_PARTITION_H

#include "leaves.h"

/* The arguments of tc_partition, once it is known that the parts form a grid over the whole. */
typedef struct tc_grid {
    int num_axes;
    const int *axes;
    const size_t *num_splits;
    const tc_layout *whole, *parts; /* the first has one leaf */
    const tc_site *whole_site, *part_sites;
    bool splitting; /* or else joining */
} tc_grid;

tc_status tc_run_grid(const tc_team *team, const tc_grid *grid);

#endif
