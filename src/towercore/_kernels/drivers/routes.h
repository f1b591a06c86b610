/* The schedule that moves leaves between towers, under every collective that adds nothing. */
#ifndef TC_ROUTES_H
#define TC_ROUTES_H

#include "link.h"

/* A route with no target goes to `peer`, one with no source comes from it, and one with both is a
 * copy within this process. Two ranks list the routes between them in the same order. */
typedef struct tc_route {
    const tc_layout *layout;
    const tc_site *target, *source;
    int peer;
    struct tc_route *next; /* set by tc_run_routes */
} tc_route;

/* Agrees on `ballot`, and then runs the routes. The copies come last, in their order. With
 * `to_all`, what a rank sends goes to all others. `link` is NULL in one process. */
tc_status tc_run_routes(const tc_team *team, tc_link *link, tc_ballot ballot, bool to_all,
                        tc_route *routes, size_t count);

#endif
