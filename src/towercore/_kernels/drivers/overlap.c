/* Sorts address ranges and sweeps through them, to find those that meet. */
#include "overlap.h"

#include <string.h>

/* This bit of a span's id marks it during the sweep. */
#define KEPT ((uint32_t)1 << 31)
#define MIN_RADIX_SORTED 48

static void insertion_sort(uint64_t *order, size_t count, const tc_span *spans) {
    for (size_t i = 1; i < count; i++) {
        uint64_t next = order[i];
        size_t at = i;
        for (; at && spans[order[at - 1]].low > spans[next].low; at--)
            order[at] = order[at - 1];
        order[at] = next;
    }
}

/* Returns the spans' positions in order of address. Arrays cluster in a few regions of memory, so
 * the radix sort skips the bits that all addresses share. */
static const uint64_t *sort(const tc_span *spans, size_t count, uint64_t *order) {
    enum { DIGIT_BITS = 9, DIGITS = 1 << DIGIT_BITS };
    uint64_t *other = order + count, varying = 0;
    bool sorted = true;
    for (size_t i = 0; i < count; i++) {
        order[i] = i;
        varying |= spans[i].low ^ spans[0].low;
        sorted &= !i || spans[i - 1].low <= spans[i].low;
    }
    if (count < MIN_RADIX_SORTED)
        insertion_sort(order, count, spans);
    while (!sorted && count >= MIN_RADIX_SORTED && varying) {
        int shift = __builtin_ctzll(varying);
        uint32_t starts[DIGITS] = {0}, total = 0;
        for (size_t i = 0; i < count; i++)
            starts[spans[i].low >> shift & (DIGITS - 1)]++;
        for (size_t digit = 0; digit < DIGITS; digit++) {
            uint32_t n = starts[digit];
            starts[digit] = total;
            total += n;
        }
        for (size_t i = 0; i < count; i++)
            other[starts[spans[order[i]].low >> shift & (DIGITS - 1)]++] = order[i];
        uint64_t *done = other;
        other = order;
        order = done;
        varying &= ~((uint64_t)(DIGITS - 1) << shift);
    }
    return order;
}

/* With a few written spans, such as the buffers of a pack, comparing all beats sorting. */
static bool plainly_apart(const tc_span *spans, size_t count) {
    size_t num_written = 0;
    for (size_t i = 0; i < count; i++)
        num_written += spans[i].written;
    if (num_written > 4)
        return false;
    for (size_t i = 0; i < count; i++) {
        size_t met = 0;
        for (size_t j = 0; spans[i].written && j < count; j++)
            met += (spans[i].low < spans[j].high) & (spans[j].low < spans[i].high);
        if (met > 1)
            return false;
    }
    return true;
}

size_t tc_keep_overlapping(tc_span *spans, size_t count, uint64_t *scratch) {
    if (plainly_apart(spans, count))
        return 0;
    const uint64_t *order = sort(spans, count, scratch);
    size_t kept = 0;
    bool any = false;
    for (size_t first = 0, end; first < count; first = end) {
        uintptr_t high = spans[order[first]].high;
        bool written = spans[order[first]].written;
        for (end = first + 1; end < count && spans[order[end]].low < high; end++) {
            high = TC_MAX(high, spans[order[end]].high);
            written |= spans[order[end]].written;
        }
        for (size_t i = first; written && end - first > 1 && i < end; i++) {
            spans[order[i]].id |= KEPT;
            any = true;
        }
    }
    for (size_t i = 0; any && i < count; i++) {
        if (spans[i].id & KEPT) {
            spans[i].id &= ~KEPT;
            spans[kept++] = spans[i];
        }
    }
    return kept;
}

bool tc_may_overlap_itself(const tc_array *a) {
    for (int d = 0; a->strides && d < a->ndim; d++) {
        ptrdiff_t step = tc_abs(a->strides[d]), reach = (ptrdiff_t)a->itemsize;
        for (int other = 0; other < a->ndim; other++)
            if (other != d && tc_abs(a->strides[other]) <= step)
                reach += (a->shape[other] - 1) * tc_abs(a->strides[other]);
        if (a->shape[d] > 1 && step < reach)
            return true;
    }
    return false;
}
