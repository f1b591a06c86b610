/* The plan that fills the halos of one tower's blocks, in a grid of towers. */
#ifndef TC_HALOS_H
#define TC_HALOS_H

#include "plans.h"

/* A tc_halo, with a boundary for each end of the axis. Either both wrap or neither does. */
typedef struct tc_halo_axis {
    int axis, num_splits;
    ptrdiff_t width;
    tc_boundary boundaries[2];
    const void *values[2];
} tc_halo_axis;

/* The direction of a neighbour, which may be diagonal. Bit k of `sides[0]` or `sides[1]` says that
 * it lies on the low or the high side along the grid's axis number k. */
typedef struct tc_direction {
    uint64_t sides[2];
    int tower;
} tc_direction;

typedef struct tc_halo_plan {
    tc_plan base;
    size_t num_leaves;
    int num_axes;
    const tc_halo_axis *axes; /* [leaf][k]; leaves differ only in `axis` and `values` */
    uint64_t joined[2];       /* for each side, a mask of the axes with a neighbour there */
    tc_direction *directions; /* those of each partner in turn */
} tc_halo_plan;

/* Makes the plan of the tower at `position` in a group of `size`. `towers` has the id of the tower
 * at each position, or is NULL if ids are positions. `axes` must outlive the plan. Only the shapes
 * of the blocks are used. Whatever the verdict, the plan must be closed. */
tc_verdict tc_plan_halos(tc_halo_plan *plan, int position, int size, const int *towers,
                         size_t num_leaves, const tc_array *blocks, int num_axes,
                         const tc_halo_axis *axes);
void tc_close_halo_plan(tc_halo_plan *plan);

#endif
