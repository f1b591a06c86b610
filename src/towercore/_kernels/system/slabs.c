/* Cuts slabs from the pool into pieces of one size, and keeps lists of those with a free piece. */
#include "slabs.h"

#include <pthread.h>
#include <stdlib.h>

#define SLAB_BYTES ((size_t)1 << 20)
#define HEADER_BYTES (2 * TC_CACHE_LINE_BYTES)
/* Pieces have 1 to 8 cache lines, and then four sizes for each of the 8 doublings to the largest.
 */
#define NUM_SIZES (8 + 4 * 8)
_Static_assert(TC_MAX_PIECE_BYTES == 8 * TC_CACHE_LINE_BYTES << 8, "NUM_SIZES covers every piece");

/* This lies at the start of the slab's own pages. */
struct tc_slab {
    tc_pages pages;
    tc_slab **list, *previous, *next; /* It is on the list while it has a free piece. */
    void *returned;                   /* Freed pieces form a linked list. */
    char *untouched;                  /* No piece from here on has been used yet. */
    size_t piece_bytes, num_pieces, num_taken;
};
_Static_assert(sizeof(tc_slab) <= HEADER_BYTES, "the pieces start after the header");

/* The slabs of one place that have a free piece. A shelf lasts as long as the process. */
typedef struct shelf {
    struct shelf *next;
    int node;
    bool strict;
    tc_slab *lists[NUM_SIZES];
} shelf;

/* This lock is never held during a call to the pool, so a fork can take the two locks in either
 * order. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static shelf *shelves;

static void acquire(void) { pthread_mutex_lock(&lock); }

static void release(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void survive_fork(void) {
    pthread_atfork(acquire, release, release);
}

/* Rounds `bytes` up to the size of a piece, and returns that size's index. */
static size_t round_to_piece(size_t *bytes) {
    size_t step = TC_CACHE_LINE_BYTES, doublings = 0;
    for (; *bytes > 8 * step; step *= 2)
        doublings++;
    const size_t steps = *bytes ? (*bytes + step - 1) / step : 1;
    *bytes = steps * step;
    return 4 * doublings + steps - 1;
}

static shelf *shelf_for(const tc_place *place) {
    shelf *s = shelves;
    while (s && (s->node != place->node || s->strict != place->strict))
        s = s->next;
    if (!s && (s = malloc(sizeof *s))) {
        *s = (shelf){.next = shelves, .node = place->node, .strict = place->strict};
        shelves = s;
    }
    return s;
}

static void enlist(tc_slab *slab) {
    slab->previous = NULL;
    if ((slab->next = *slab->list))
        slab->next->previous = slab;
    *slab->list = slab;
}

static void delist(tc_slab *slab) {
    *(slab->previous ? &slab->previous->next : slab->list) = slab->next;
    if (slab->next)
        slab->next->previous = slab->previous;
}

static tc_slab *new_slab(size_t piece_bytes, const tc_place *place, tc_slab **list) {
    const tc_pages pages = tc_pool_take(SLAB_BYTES, place);
    tc_slab *slab = (tc_slab *)pages.data;
    if (slab)
        *slab = (tc_slab){.pages = pages,
                          .list = list,
                          .untouched = pages.data + HEADER_BYTES,
                          .piece_bytes = piece_bytes,
                          .num_pieces = (SLAB_BYTES - HEADER_BYTES) / piece_bytes};
    return slab;
}

static void *take_from(tc_slab *slab) {
    void *piece = slab->returned ? slab->returned : slab->untouched;
    if (slab->returned)
        slab->returned = *(void **)piece;
    else
        slab->untouched += slab->piece_bytes;
    if (++slab->num_taken == slab->num_pieces)
        delist(slab);
    return piece;
}

void *tc_piece_take(size_t bytes, const tc_place *place, tc_slab **slab) {
    const size_t size = round_to_piece(&bytes);
    acquire();
    shelf *s = shelf_for(place);
    *slab = s ? s->lists[size] : NULL;
    if (s && !*slab) {
        release();
        *slab = new_slab(bytes, place, &s->lists[size]);
        acquire();
        if (*slab)
            enlist(*slab);
    }
    void *piece = *slab ? take_from(*slab) : NULL;
    release();
    return piece;
}

void tc_piece_give(tc_slab *slab, void *piece) {
    acquire();
    *(void **)piece = slab->returned;
    slab->returned = piece;
    if (slab->num_taken-- == slab->num_pieces)
        enlist(slab);
    const bool empty = slab->num_taken == 0;
    if (empty)
        delist(slab);
    release();
    if (empty)
        tc_pool_give(slab->pages);
}
