/* Keeps freed pages in a sorted table, serves requests from them, and unmaps the old ones. */
#include "pool.h"

#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "affinity.h"
#include "event.h"
#include "headroom.h"
#include "region.h"

#define MAX_PIECES 1024
/* A pool this small is not worth a thread. Its old pieces go when others are given back. */
#define MAX_UNSWEPT_BYTES ((size_t)16 << 20)
/* Reading the process's limits costs more than all the rest of giving pages back. */
#define RLIMIT_SECONDS 1e-3
#define HUGE_PAGE_BYTES ((size_t)2 << 20)

/* Pages that were given back together. A request is served from the start of a run of neighbouring
 * pieces, so batches of any size share pages. Pieces are never merged, so that the end of a run
 * grows old while its start is in use. */
typedef struct piece {
    tc_pages pages;
    double given_at;
    bool firm; /* Linux may not reclaim it. */
} piece;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static tc_pool_limits limits;
static piece kept[MAX_PIECES]; /* They are in order of address. */
static size_t num_kept, kept_bytes, firm_bytes;
static size_t lent_bytes, peak_lent_bytes;
static double oldest_given_at; /* No piece is older than this. */
static bool has_sweeper;
static tc_event emptied;

static void acquire(void) { pthread_mutex_lock(&lock); }

static void release(void) { pthread_mutex_unlock(&lock); }

static size_t page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

/* Eight sizes for each power of two, so that a slightly larger request fits the same pages. */
static size_t size_class(size_t bytes) {
    size_t step = page_bytes();
    while (step * 16 <= bytes)
        step *= 2;
    return bytes ? (bytes + step - 1) / step * step : step;
}

static bool is_on(const tc_pages *pages, const tc_place *place) {
    return pages->node == place->node && pages->strict == place->strict;
}

/* Only large mappings have huge pages, so a run stays within one mapping. */
static bool continues(const tc_pages *before, const tc_pages *after) {
    return before->data + before->bytes == after->data && before->mapping == after->mapping;
}

/* Takes the first `bytes` of a piece out of the pool. */
static void cut(size_t index, size_t bytes) {
    piece *p = &kept[index];
    kept_bytes -= bytes;
    firm_bytes -= p->firm ? bytes : 0;
    p->pages.data += bytes;
    if (!(p->pages.bytes -= bytes))
        memmove(p, p + 1, (--num_kept - index) * sizeof *p);
}

static void unmap(size_t index) {
    munmap(kept[index].pages.data, kept[index].pages.bytes);
    cut(index, kept[index].pages.bytes);
}

/* Unmaps the oldest piece on `place`, or anywhere if that is NULL. False if there is none. */
static bool unmap_oldest(const tc_place *place) {
    const piece *oldest = NULL;
    for (const piece *p = kept; p < kept + num_kept; p++)
        if ((!place || is_on(&p->pages, place)) && (!oldest || p->given_at < oldest->given_at))
            oldest = p;
    if (oldest)
        unmap((size_t)(oldest - kept));
    return oldest != NULL;
}

static void unmap_given_before(double time) {
    if (time <= oldest_given_at)
        return;
    oldest_given_at = INFINITY;
    for (size_t i = num_kept; i-- > 0;)
        if (kept[i].given_at < time)
            unmap(i);
        else if (kept[i].given_at < oldest_given_at)
            oldest_given_at = kept[i].given_at;
    peak_lent_bytes = least(peak_lent_bytes, lent_bytes + kept_bytes);
}

/* The pool's thread. It sleeps until the oldest piece is due, and ends when none is left. */
static void *sweep(void *unused) {
    tc_unpin();
    acquire();
    while (unmap_given_before(tc_now() - limits.idle_seconds), num_kept) {
        const double seconds = oldest_given_at + limits.idle_seconds - tc_now();
        const unsigned seen = tc_event_count(&emptied);
        release();
        tc_event_wait(&emptied, seen, 0, seconds > 0 ? seconds : 0);
        acquire();
    }
    has_sweeper = false;
    release();
    return unused;
}

static bool start_sweeper(void) {
    pthread_t thread;
    if (!has_sweeper && (has_sweeper = tc_start_thread(&thread, sweep, NULL)))
        pthread_detach(thread);
    return has_sweeper;
}

/* A child has no sweeper, and writing to its parent's pages would cost a fault for each anyway. */
static void empty_in_child(void) {
    has_sweeper = false;
    emptied = (tc_event){0};
    unmap_given_before(INFINITY);
    release();
}

__attribute__((constructor)) static void survive_fork(void) {
    pthread_atfork(acquire, release, empty_in_child);
}

/* The start of the shortest run that is long enough, or `num_kept`. Of equal runs it is the one
 * given last, which is the likeliest to be in the cache. */
static size_t best_run(size_t bytes, const tc_place *place) {
    size_t best = num_kept, best_bytes = SIZE_MAX;
    for (size_t first = 0, end; first < num_kept; first = end) {
        size_t run_bytes = 0;
        for (end = first; end < num_kept && is_on(&kept[end].pages, place) &&
                          (end == first || continues(&kept[end - 1].pages, &kept[end].pages));
             end++)
            run_bytes += kept[end].pages.bytes;
        end += end == first;
        if (run_bytes >= bytes &&
            (run_bytes < best_bytes ||
             (run_bytes == best_bytes && kept[first].given_at > kept[best].given_at)))
            best = first, best_bytes = run_bytes;
    }
    return best;
}

static tc_pages reuse(size_t bytes, const tc_place *place) {
    const size_t first = best_run(bytes, place);
    if (first == num_kept)
        return (tc_pages){0};
    tc_pages pages = kept[first].pages;
    pages.bytes = bytes;
    for (size_t step; bytes; bytes -= step)
        cut(first, step = least(bytes, kept[first].pages.bytes));
    return pages;
}

static void lend(size_t bytes) {
    lent_bytes += bytes;
    if (lent_bytes > peak_lent_bytes)
        peak_lent_bytes = lent_bytes;
}

static char *map(size_t bytes) {
    size_t slack = bytes >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : 0;
    char *start = mmap(NULL, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
    if (!slack)
        return start;
    size_t before = -(uintptr_t)start % HUGE_PAGE_BYTES;
    if (before)
        munmap(start, before);
    munmap(start + before + bytes, slack - before);
#ifdef MADV_HUGEPAGE
    madvise(start + before, bytes, MADV_HUGEPAGE);
#endif
    return start + before;
}

static void place_pages(char *data, size_t bytes, const tc_place *place) {
    tc_memory_policy policy;
    tc_policy_of(&policy, place->node, place->strict);
    if (tc_bind_pages(data, bytes, &policy) == 0)
        return;
    /* Containers refuse mbind. A page then lands on the node of the CPU that first writes it. */
    tc_cpu_mask before, there;
    tc_mask_of(&there, place->cpus, place->num_cpus);
    if (tc_get_affinity(&before) != 0 || tc_set_affinity(&there) != 0)
        return;
    for (size_t at = 0, step = page_bytes(); at < bytes; at += step)
        ((volatile char *)data)[at] = 0;
    tc_set_affinity(&before);
}

/* Kept pages count against a resource limit, and other allocators cannot ask for them back. */
static bool is_capped(double now) {
    static double read_at = -INFINITY;
    static bool capped;
    if (now > read_at + RLIMIT_SECONDS)
        read_at = now, capped = tc_has_memory_rlimit();
    return capped;
}

static tc_pages take_fresh(size_t bytes, const tc_place *place) {
    char *data = map(bytes);
    if (!data && tc_pool_release())
        data = map(bytes);
    if (!data)
        return (tc_pages){0};
    acquire();
    lend(bytes);
    /* The runs that are kept on this place were too short for the request. Twice the peak leaves
     * room for the gaps between live blocks, so that a loop settles. */
    while (lent_bytes + kept_bytes > 2 * peak_lent_bytes && unmap_oldest(place))
        continue;
    release();
    if (place->node >= 0)
        place_pages(data, bytes, place);
    return (tc_pages){data, bytes, data, place->node, place->strict, true};
}

tc_pages tc_pool_take(size_t bytes, const tc_place *place) {
    if (bytes > SIZE_MAX / 32)
        return (tc_pages){0};
    bytes = size_class(bytes);
    acquire();
    const tc_pages pages = reuse(bytes, place);
    lend(pages.bytes);
    release();
    return pages.data ? pages : take_fresh(bytes, place);
}

/* The pages stay mapped, and writing to them costs no fault unless the kernel has taken them. */
static bool make_reclaimable(const tc_pages *pages) {
#ifdef MADV_FREE
    return madvise(pages->data, pages->bytes, MADV_FREE) == 0;
#else
    (void)pages;
    return false;
#endif
}

static void keep(piece p) {
    size_t index = num_kept++;
    for (; index && (uintptr_t)kept[index - 1].pages.data > (uintptr_t)p.pages.data; index--)
        kept[index] = kept[index - 1];
    kept[index] = p;
    kept_bytes += p.pages.bytes;
    firm_bytes += p.firm ? p.pages.bytes : 0;
    if (p.given_at < oldest_given_at)
        oldest_given_at = p.given_at;
}

void tc_pool_give(tc_pages pages) {
    pages.fresh = false;
    const double now = tc_now();
    acquire();
    lent_bytes -= pages.bytes;
    unmap_given_before(now - limits.idle_seconds);
    const size_t max_bytes = is_capped(now) ? 0 : limits.max_bytes;
    const bool fits = pages.bytes <= max_bytes &&
                      (kept_bytes + pages.bytes <= MAX_UNSWEPT_BYTES || start_sweeper());
    while (kept_bytes + (fits ? pages.bytes : 0) > max_bytes || num_kept == MAX_PIECES)
        unmap_oldest(NULL);
    const bool firm = firm_bytes + pages.bytes <= limits.max_firm_bytes;
    const bool keeping = fits && (firm || make_reclaimable(&pages));
    if (keeping)
        keep((piece){pages, now, firm});
    release();
    if (!keeping)
        munmap(pages.data, pages.bytes);
}

size_t tc_pool_release(void) {
    acquire();
    const size_t bytes = kept_bytes;
    unmap_given_before(INFINITY);
    release();
    tc_event_post(&emptied);
    return bytes;
}

void tc_pool_set_limits(tc_pool_limits new_limits) {
    acquire();
    limits = new_limits;
    release();
    tc_pool_release();
}
