#include "plain.h"

#include <stdlib.h>

#include "overlap.h"
#include "ranges.h"
#include "reduce_rules.h"

/* A pair's result stays in L1 while it is divided and copied. */
#define PAIR_STEP_BYTES 4096
#define LEAVES_AHEAD 16
#define SPANS_ON_STACK 32

typedef struct copy_job {
    const tc_run *runs;
    size_t count;
    bool stream;
} copy_job;

static void copy_range(const void *argument, size_t begin, size_t end) {
    const copy_job j = *(const copy_job *)argument;
    void (*copy)(char *, const char *, size_t, bool) = tc_active->copy->run;
    size_t i = tc_find_item(&j.runs->end, sizeof *j.runs, j.count, begin);
    for (size_t start = i ? j.runs[i - 1].end : 0; i < j.count && start < end; i++) {
        const tc_run run = j.runs[i];
        size_t from = TC_MAX(begin, start) - start, to = TC_MIN(end, run.end) - start;
        if (i + LEAVES_AHEAD < j.count) {
            __builtin_prefetch(j.runs[i + LEAVES_AHEAD].src);
            __builtin_prefetch(j.runs[i + LEAVES_AHEAD].dst, 1);
        }
        if (run.dst != run.src)
            copy(run.dst + from, run.src + from, to - from, j.stream);
        start = run.end;
    }
}

void tc_copy_runs(const tc_team *team, size_t count, const tc_run *runs) {
    size_t bytes = count ? runs[count - 1].end : 0;
    tc_run_ranges(team, bytes, copy_range, &(copy_job){runs, count, tc_streams(bytes)});
}

void tc_copy_past_cache(char *dst, const char *src, size_t bytes) {
    tc_active->copy->run(dst, src, bytes, true);
    tc_active->copy->fence();
}

void tc_split_plain(char *whole, size_t rows, size_t num_parts, size_t part_bytes,
                    char *const *parts) {
    size_t widths[TC_MAX_PLAIN_OPERANDS];
    for (size_t p = 0; p < num_parts; p++)
        widths[p] = part_bytes;
    tc_active->copy->split(
        &(tc_columns){whole, parts, widths, num_parts, num_parts * part_bytes, 0, rows, false});
}

typedef struct reduce_job {
    const tc_reduction *r;
    const tc_word *leaves;
    tc_weighing weighing;
    bool stream;
} reduce_job;

static bool is_pair_sum(const tc_leaf *leaf) {
    return leaf->num_outputs == 2 && leaf->combine == leaf->work->add && leaf->divisor == 1;
}

/* Two inputs that need no conversion need none of the tree and buffers of the general walk. */
static inline void reduce_pair(const tc_leaf *leaf, const tc_word *data, size_t from, size_t to) {
    const int shift = __builtin_ctzl(leaf->input->itemsize);
    if (is_pair_sum(leaf)) {
        leaf->input->add_twice(data[2].data + from, data[3].data + from, data[0].data + from,
                               data[1].data + from, (to - from) >> shift);
        return;
    }
    for (; from < to; from += PAIR_STEP_BYTES) {
        const size_t bytes = TC_MIN(PAIR_STEP_BYTES, to - from);
        char *result = data[2].data + from;
        leaf->combine(result, data[0].data + from, data[1].data + from, bytes >> shift);
        if (leaf->divisor != 1)
            leaf->work->divide(result, result, leaf->divisor, bytes >> shift);
        for (size_t i = 3; i < 2 + leaf->num_outputs; i++)
            if (data[i].data != data[2].data)
                tc_active->copy->run(data[i].data + from, result, bytes, false);
    }
}

/* The hardware cannot guess where the next small leaf is, and another core may have its lines. */
static inline void fetch_ends(const tc_word *leaf, size_t width, size_t num_inputs) {
    const size_t last = leaf->number - (leaf - width)->number - 1;
    for (size_t i = 2; i < 2 + num_inputs; i++) {
        __builtin_prefetch(leaf[i].data, 1);
        __builtin_prefetch((const void *)((uintptr_t)leaf[i].data + last), 1);
    }
}

static void reduce_range(const void *argument, size_t begin, size_t end) {
    const reduce_job j = *(const reduce_job *)argument;
    const size_t n = j.r->num_inputs, m = j.r->num_outputs, width = 2 + n + m;
    const size_t first =
        tc_find_item(&j.leaves->number, width * sizeof *j.leaves, j.r->num_leaves, begin / n);
    const tc_word *at = j.leaves + first * width, *stop = j.leaves + j.r->num_leaves * width;
    tc_array arrays[TC_MAX_PLAIN_OPERANDS];
    tc_leaf leaf = {0};
    size_t dtype = SIZE_MAX;
    bool is_pair = false;
    for (size_t before = first ? (at - width)->number : 0; at < stop && before * n < end;
         before = at->number, at += width) {
        const size_t bytes = at->number - before, start = before * n, total = bytes * n;
        const size_t from = TC_MAX(begin, start) - start, to = TC_MIN(end - start, total);
        const tc_word *data = at + 2;
        if (bytes < PAIR_STEP_BYTES && (size_t)(stop - at) > LEAVES_AHEAD * width)
            fetch_ends(at + LEAVES_AHEAD * width, width, n);
        if (dtype != at[1].number) {
            dtype = at[1].number;
            tc_choose_loops(j.r, &j.weighing, (tc_dtype)dtype, NULL, &leaf);
            is_pair = n == 2 && !leaf.weights && (leaf.input == leaf.work || is_pair_sum(&leaf));
        }
        if (is_pair && (!j.stream || data[0].data == data[2].data)) {
            /* Neighbouring ranges round alike, to a multiple of every itemsize. */
            const size_t lines = ~(size_t)(TC_LINE_BYTES - 1);
            reduce_pair(&leaf, data, from / 2 & lines, to == total ? bytes : to / 2 & lines);
            continue;
        }
        bool is_done = n == 1 && m == 1 && data[0].data == data[1].data;
        if (!bytes || (is_done && !leaf.weights && leaf.divisor == 1))
            continue;
        const ptrdiff_t count = (ptrdiff_t)(bytes >> __builtin_ctzl(leaf.input->itemsize));
        for (size_t i = 0; i < n + m; i++)
            arrays[i] = (tc_array){data[i].data, &count, NULL, leaf.input->itemsize, 1, 0};
        leaf.inputs = arrays, leaf.outputs = arrays + n, leaf.count = (size_t)count;
        leaf.stream = j.stream && !tc_is_in_place(&leaf);
        tc_reduce_leaf(&leaf, from, to, total);
    }
}

tc_status tc_reduce_plain(const tc_team *team, const tc_reduction *r, const tc_word *leaves) {
    double weights[TC_MAX_PLAIN_OPERANDS];
    reduce_job j = {.r = r, .leaves = leaves};
    tc_status status = tc_weigh(r, weights, &j.weighing);
    if (!status && r->num_leaves) {
        size_t width = 2 + r->num_inputs + r->num_outputs;
        size_t bytes = leaves[(r->num_leaves - 1) * width].number * r->num_inputs;
        j.stream = tc_streams(bytes);
        tc_run_ranges(team, bytes, reduce_range, &j);
    }
    return status;
}

typedef struct span_list {
    tc_span *spans, nearby[SPANS_ON_STACK];
    uint64_t *scratch, nearby_scratch[2 * SPANS_ON_STACK];
    size_t count;
} span_list;

static bool open_list(span_list *list, size_t most) {
    list->count = 0;
    list->spans = list->nearby;
    list->scratch = list->nearby_scratch;
    if (most <= SPANS_ON_STACK)
        return true;
    if (most > INT32_MAX ||
        !(list->spans = malloc(most * (sizeof(tc_span) + 2 * sizeof(uint64_t)))))
        return false;
    list->scratch = (uint64_t *)(list->spans + most);
    return true;
}

/* A span that continues the last one is merged with it, so a buffer's slots count as one. */
static inline void add_span(span_list *list, const char *data, size_t bytes, bool written) {
    tc_span *next = list->spans + list->count;
    if (!bytes)
        return;
    if (list->count && next[-1].high == (uintptr_t)data && next[-1].written == written) {
        next[-1].high += bytes;
        return;
    }
    *next = (tc_span){(uintptr_t)data, (uintptr_t)data + bytes, 0, written};
    list->count++;
}

static bool close_list(span_list *list) {
    bool apart = !tc_keep_overlapping(list->spans, list->count, list->scratch);
    if (list->spans != list->nearby)
        free(list->spans);
    return apart;
}

bool tc_runs_apart(size_t count, const tc_run *runs) {
    span_list list;
    if (!open_list(&list, 2 * count))
        return false;
    for (size_t i = 0, start = 0; i < count; start = runs[i++].end)
        add_span(&list, runs[i].dst, runs[i].end - start, true);
    for (size_t i = 0, start = 0; i < count; start = runs[i++].end)
        if (runs[i].src != runs[i].dst)
            add_span(&list, runs[i].src, runs[i].end - start, false);
    return close_list(&list);
}

bool tc_leaves_apart(const tc_reduction *r, const tc_word *leaves) {
    const size_t n = r->num_inputs, m = r->num_outputs, width = 2 + n + m;
    const tc_word *stop = leaves + r->num_leaves * width;
    span_list list;
    if (!open_list(&list, r->num_leaves * (n + m)))
        return false;
    for (size_t i = 0; i < n + m; i++) {
        size_t start = 0;
        for (const tc_word *at = leaves; at < stop; start = at->number, at += width)
            if (i >= n || at[2 + i].data != at[2 + n + TC_MIN(i, m - 1)].data)
                add_span(&list, at[2 + i].data, at->number - start, i >= n);
    }
    return close_list(&list);
}
