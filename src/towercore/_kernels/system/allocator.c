#include "allocator.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Anything smaller would waste most of its page, and lives in the cache anyway. */
#define MIN_PLACED_BYTES 4096
#define HEADER_BYTES 64

typedef struct header {
    tc_pages pages; /* no data if it came from malloc */
    size_t bytes;
} header;

tc_place *tc_current_place(void) {
    static _Thread_local tc_place place = {.node = -1};
    return &place;
}

static header *header_of(void *data) { return (header *)((char *)data - HEADER_BYTES); }

void *tc_placed_malloc(void *unused, size_t bytes) {
    (void)unused;
    if (bytes > PTRDIFF_MAX)
        return NULL;
    header head = {.bytes = bytes};
    bool placed = bytes >= MIN_PLACED_BYTES && tc_current_place()->node >= 0;
    if (placed)
        head.pages = tc_pool_take(HEADER_BYTES + bytes, tc_current_place());
    header *start = placed ? head.pages.data : malloc(HEADER_BYTES + bytes);
    if (!start)
        return NULL;
    *start = head;
    return (char *)start + HEADER_BYTES;
}

void *tc_placed_calloc(void *unused, size_t count, size_t size) {
    size_t bytes;
    void *data =
        __builtin_mul_overflow(count, size, &bytes) ? NULL : tc_placed_malloc(unused, bytes);
    return data && !header_of(data)->pages.fresh ? memset(data, 0, bytes) : data;
}

void *tc_placed_realloc(void *unused, void *data, size_t bytes) {
    void *moved = tc_placed_malloc(unused, bytes);
    if (moved && data) {
        size_t before = header_of(data)->bytes;
        memcpy(moved, data, before < bytes ? before : bytes);
        tc_placed_free(unused, data, before);
    }
    return moved;
}

void tc_placed_free(void *unused, void *data, size_t bytes) {
    (void)unused;
    (void)bytes;
    if (data && header_of(data)->pages.data)
        tc_pool_give(header_of(data)->pages);
    else if (data)
        free(header_of(data));
}
