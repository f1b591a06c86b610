/* The plan that copies listed rows to other towers, or adds them to rows there. */
#ifndef TC_GHOSTS_H
#define TC_GHOSTS_H

#include "plans.h"

typedef struct tc_ghost_plan {
    tc_plan base;
    size_t num_leaves;
    const ptrdiff_t *sent, *received; /* the numbers of the rows, for each partner in turn */
    const ptrdiff_t *dtypes;          /* [leaf] to add what arrives, or NULL to copy it */
} tc_ghost_plan;

/* The plan keeps these pointers, so what they point to must outlive it. */
tc_ghost_plan tc_plan_ghosts(int num_partners, tc_partner *partners, size_t num_leaves,
                             const ptrdiff_t *sent, const ptrdiff_t *received,
                             const ptrdiff_t *dtypes);

#endif
