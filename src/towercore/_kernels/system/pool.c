#include "pool.h"

#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "affinity.h"

#define MAX_KEPT 1024
#define HUGE_PAGE_BYTES ((size_t)2 << 20)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static tc_pages kept[MAX_KEPT]; /* oldest first */
static size_t num_kept, kept_bytes, max_kept_bytes;

static void acquire(void) { pthread_mutex_lock(&lock); }

static void release(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void survive_fork(void) {
    pthread_atfork(acquire, release, release);
}

static size_t page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }

/* Eight sizes for each power of two, so that near misses share a block. */
static size_t size_class(size_t bytes) {
    size_t step = page_bytes();
    while (step * 16 <= bytes)
        step *= 2;
    return bytes ? (bytes + step - 1) / step * step : step;
}

static tc_pages remove_kept(size_t index) {
    tc_pages pages = kept[index];
    memmove(kept + index, kept + index + 1, (--num_kept - index) * sizeof *kept);
    kept_bytes -= pages.bytes;
    return pages;
}

static void shrink_to(size_t bytes, size_t count) {
    while (kept_bytes > bytes || num_kept > count) {
        tc_pages oldest = remove_kept(0);
        munmap(oldest.data, oldest.bytes);
    }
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

tc_pages tc_pool_take(size_t bytes, const tc_place *place) {
    if (bytes > SIZE_MAX / 32)
        return (tc_pages){0};
    tc_pages pages = {NULL, size_class(bytes), place->node, place->strict, true};
    acquire();
    for (size_t i = num_kept; i-- > 0 && !pages.data;)
        if (kept[i].bytes == pages.bytes && kept[i].node == pages.node &&
            kept[i].strict == pages.strict)
            pages = remove_kept(i);
    release();
    if (pages.data)
        return pages;
    if (!(pages.data = map(pages.bytes))) {
        acquire();
        shrink_to(0, 0);
        release();
        pages.data = map(pages.bytes);
    }
    if (pages.data && place->node >= 0)
        place_pages(pages.data, pages.bytes, place);
    return pages;
}

void tc_pool_give(tc_pages pages) {
    pages.fresh = false;
    acquire();
    bool keep = pages.bytes <= max_kept_bytes;
    if (keep) {
        shrink_to(max_kept_bytes - pages.bytes, MAX_KEPT - 1);
        kept[num_kept++] = pages;
        kept_bytes += pages.bytes;
    }
    release();
    if (!keep)
        munmap(pages.data, pages.bytes);
}

size_t tc_pool_limit(size_t max_bytes) {
    acquire();
    size_t before = max_kept_bytes;
    max_kept_bytes = max_bytes;
    shrink_to(max_bytes, MAX_KEPT);
    release();
    return before;
}

size_t tc_pool_kept_bytes(void) {
    acquire();
    size_t bytes = kept_bytes;
    release();
    return bytes;
}
