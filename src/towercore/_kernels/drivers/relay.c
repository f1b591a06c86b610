/* Two threads trade chains between phases, through a compare-and-swap on each chain's `offer`. */
#include "relay.h"

#include "simd/loops.h"

/* A trade costs about a phase of waiting. So a thread asks for one only if it leads by MIN_LEAD
 * phases, and by at least 1 / LEADS_PER_CHAIN of the chain's length. */
#define MIN_LEAD 3
#define LEADS_PER_CHAIN 10
/* A thread that does not answer in this many of the asker's phases has lost its core. */
#define PATIENCE_PHASES 3
#define SPIN_SECONDS 200e-6

/* The values of a chain's `offer`. */
enum { CLOSED, OPEN, ASKED /* plus the number of the asker's chain */ };

static size_t furthest_behind(tc_chain *chains, size_t num_chains, size_t own) {
    size_t found = own, least = atomic_load(&chains[own].progress);
    for (size_t i = 0; i < num_chains; i++) {
        const size_t progress = atomic_load(&chains[i].progress);
        if (progress < least && atomic_load(&chains[i].offer) == OPEN)
            found = i, least = progress;
    }
    return found;
}

/* Offers `own` for `wanted`, and returns the chain that this thread holds afterwards. */
static size_t ask(tc_chain *chains, size_t own, size_t wanted, double patience) {
    tc_chain *other = chains + wanted;
    if (!atomic_compare_exchange_strong(&chains[own].offer, &(size_t){OPEN}, CLOSED))
        return own;
    const unsigned seen = tc_event_count(&other->traded);
    if (atomic_compare_exchange_strong(&other->offer, &(size_t){OPEN}, ASKED + own)) {
        if (!tc_event_spin(&other->traded, seen, TC_MIN(patience, SPIN_SECONDS)))
            tc_event_sleep(&other->traded, seen, TC_MAX(0, patience - SPIN_SECONDS));
        if (!atomic_compare_exchange_strong(&other->offer, &(size_t){ASKED + own}, OPEN))
            own = wanted;
    }
    atomic_store(&chains[own].offer, OPEN);
    return own;
}

/* Accepts a trade if one is asked for, and returns the chain that this thread holds afterwards. */
static size_t answer(tc_chain *chains, size_t own) {
    size_t offer = atomic_load(&chains[own].offer);
    if (offer < ASKED || !atomic_compare_exchange_strong(&chains[own].offer, &offer, CLOSED))
        return own;
    tc_event_post(&chains[own].traded);
    atomic_store(&chains[offer - ASKED].offer, OPEN);
    return offer - ASKED;
}

void tc_run_relay(tc_chain *chains, size_t num_chains, size_t num_phases, size_t own,
                  void (*run)(void *context, size_t phase, size_t chain), void *context) {
    const size_t min_lead = TC_MAX(MIN_LEAD, num_phases / LEADS_PER_CHAIN);
    size_t phases_run = 0, next_look = min_lead, phase;
    size_t given_lead = 0; /* the part of its lead that came with a traded chain */
    const double start = tc_now();
    atomic_store(&chains[own].offer, OPEN);
    while ((phase = atomic_load(&chains[own].progress)) < num_phases) {
        run(context, phase, own);
        atomic_store_explicit(&chains[own].progress, ++phase, memory_order_release);
        const size_t before = own;
        if ((own = answer(chains, own)) != before) {
            given_lead = atomic_load(&chains[own].progress) -
                         TC_MIN(phase, atomic_load(&chains[own].progress));
        } else if (++phases_run >= next_look && phase + 1 < num_phases) {
            const size_t behind = furthest_behind(chains, num_chains, own);
            const size_t lead = phase - TC_MIN(phase, atomic_load(&chains[behind].progress));
            next_look = phases_run + min_lead / MIN_LEAD;
            given_lead = TC_MIN(given_lead, lead);
            if (lead >= given_lead + min_lead) {
                own = ask(chains, own, behind,
                          PATIENCE_PHASES * (tc_now() - start) / (double)phases_run);
                given_lead = own == before ? lead : 0;
            }
        }
    }
}
