/* Runs chains of phases that do not depend on each other, with a thread for each. A thread that
 * pulls ahead trades chains with the one that is furthest behind, so that all end together though
 * a core is slower than the rest, or is shared with other work. */
#ifndef TC_RELAY_H
#define TC_RELAY_H

#include <stddef.h>

#include "system/event.h"

/* It must be all zeros before the job. */
typedef struct tc_chain {
    _Alignas(64) atomic_size_t progress; /* the phases that are done */
    atomic_size_t offer; /* whether it may be traded, or which chain is offered for it */
    tc_event traded;
} tc_chain;

/* Starts chain `own`, and returns when the chain that this thread then holds is done. */
void tc_run_relay(tc_chain *chains, size_t num_chains, size_t num_phases, size_t own,
                  void (*run)(void *context, size_t phase, size_t chain), void *context);

#endif
