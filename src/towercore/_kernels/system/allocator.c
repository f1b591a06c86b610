/* Chooses between the pool, a slab and the heap, and wraps that choice as an allocator for NumPy.
 */
#include "allocator.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* A smaller NumPy array lives in the cache anyway, so its node makes no difference. */
#define MIN_PLACED_BYTES 4096

/* A header takes the cache line before the data of each NumPy array. */
typedef struct header {
    tc_allocation memory;
    size_t bytes;
} header;
_Static_assert(sizeof(header) <= TC_CACHE_LINE_BYTES, "the header fits in a line");

static const tc_place anywhere = {.node = -1};

tc_place *tc_current_place(void) {
    static _Thread_local tc_place place = {.node = -1};
    return &place;
}

tc_allocation tc_allocate(size_t bytes, const tc_place *place) {
    tc_allocation memory = {0};
    if (bytes >= TC_POOL_BYTES) {
        memory.pages = tc_pool_take(bytes, place);
        memory.data = memory.pages.data;
    } else if (place->node >= 0) {
        memory.data = tc_piece_take(bytes, place, &memory.slab);
    } else if ((memory.heap = malloc(bytes + TC_CACHE_LINE_BYTES)) ||
               (tc_pool_release() && (memory.heap = malloc(bytes + TC_CACHE_LINE_BYTES)))) {
        memory.data = (char *)memory.heap + -(uintptr_t)memory.heap % TC_CACHE_LINE_BYTES;
    }
    return memory;
}

void tc_deallocate(tc_allocation memory) {
    if (memory.pages.data)
        tc_pool_give(memory.pages);
    else if (memory.slab)
        tc_piece_give(memory.slab, memory.data);
    else
        free(memory.heap);
}

static header *header_of(void *data) { return (header *)((char *)data - TC_CACHE_LINE_BYTES); }

void *tc_placed_malloc(void *unused, size_t bytes) {
    (void)unused;
    if (bytes > PTRDIFF_MAX)
        return NULL;
    const tc_place *place = bytes >= MIN_PLACED_BYTES ? tc_current_place() : &anywhere;
    const tc_allocation memory = tc_allocate(TC_CACHE_LINE_BYTES + bytes, place);
    if (!memory.data)
        return NULL;
    *(header *)memory.data = (header){memory, bytes};
    return memory.data + TC_CACHE_LINE_BYTES;
}

void *tc_placed_calloc(void *unused, size_t count, size_t size) {
    size_t bytes;
    void *data =
        __builtin_mul_overflow(count, size, &bytes) ? NULL : tc_placed_malloc(unused, bytes);
    return data && !header_of(data)->memory.pages.fresh ? memset(data, 0, bytes) : data;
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
    if (data)
        tc_deallocate(header_of(data)->memory);
}
