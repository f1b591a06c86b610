/* Shares a reduction's leaves out by bytes, and chooses the loops for each. */
#include "reduce.h"

#include <stdlib.h>

#include "ranges.h"
#include "reduce_rules.h"

/* Two inputs are reduced in steps of this size, so that the result stays in L1 while it is divided
 * and copied. */
#define PAIR_STEP_BYTES 4096
#define LEAVES_AHEAD 8
#define FETCHED_BYTES 512

typedef struct job {
    tc_tree_reduction r;
    tc_weighing weighing;
    size_t scale; /* a byte of the layout counts as this many bytes of work */
    bool stream;
} job;

/* Whether one loop, add_twice, can write a plain sum to both outputs. */
static bool is_pair_sum(const tc_leaf *leaf) {
    return leaf->num_outputs == 2 && leaf->combine == leaf->work->add && leaf->divisor == 1;
}

/* Two inputs that need no conversion need none of the buffers that tiles pass through. */
static bool is_pair(const tc_leaf *leaf) {
    return leaf->num_inputs == 2 && !leaf->weights && leaf->input == leaf->output &&
           (leaf->input == leaf->work || is_pair_sum(leaf));
}

static inline bool are_contiguous(const tc_site *const *sites, size_t num_trees, size_t index) {
    for (size_t tree = 0; tree < num_trees; tree++)
        if (sites[tree][index].steps || !sites[tree][index].data)
            return false;
    return true;
}

static inline void reduce_pair(const tc_leaf *leaf, size_t index, size_t from, size_t to) {
    const tc_site *const *sites = leaf->sites;
    const int shift = __builtin_ctzl(leaf->input->itemsize);
    const char *a = sites[0][index].data, *b = sites[1][index].data;
    char *result = sites[2][index].data;
    if (is_pair_sum(leaf)) {
        leaf->input->add_twice(result + from, sites[3][index].data + from, a + from, b + from,
                               (to - from) >> shift);
        return;
    }
    for (; from < to; from += PAIR_STEP_BYTES) {
        const size_t bytes = TC_MIN(PAIR_STEP_BYTES, to - from);
        leaf->combine(result + from, a + from, b + from, bytes >> shift);
        if (leaf->divisor != 1)
            leaf->work->divide(result + from, result + from, leaf->divisor, bytes >> shift);
        for (size_t tree = 3; tree < 2 + leaf->num_outputs; tree++)
            if (sites[tree][index].data != result)
                tc_active->copy->run(sites[tree][index].data + from, result + from, bytes, false);
    }
}

/* Prefetches the start of a leaf in each input. The hardware cannot guess where the next small leaf
 * is, and another core may have its lines. */
static inline void fetch_start(const tc_tree_reduction *r, const ptrdiff_t *ends, size_t index) {
    const uintptr_t bytes = TC_MIN((uintptr_t)(ends[index] - ends[index - 1]), FETCHED_BYTES);
    for (size_t tree = 0; tree < r->num_inputs; tree++) {
        const uintptr_t data = (uintptr_t)r->sites[tree][index].data;
        for (uintptr_t line = data & -TC_LINE_BYTES; line < data + bytes; line += TC_LINE_BYTES)
            __builtin_prefetch((const void *)line, 1);
    }
}

/* Whether the first output is also an input. Its lines are then in the cache already, so streaming
 * stores would gain nothing. */
static bool is_in_place(const tc_tree_reduction *r, size_t index) {
    for (size_t tree = 0; tree < r->num_inputs; tree++)
        if (r->sites[tree][index].data == r->sites[r->num_inputs][index].data)
            return true;
    return false;
}

static void reduce_range(const void *argument, size_t begin, size_t end) {
    const job j = *(const job *)argument;
    const tc_layout layout = *j.r.layout;
    tc_leaf leaf = {0};
    ptrdiff_t input = -1, output = -1;
    bool has_pair = false;
    /* Two ranges that meet round their common end alike, so no byte is missed or done twice. */
    begin /= j.scale, end /= j.scale;
    size_t index = tc_leaf_at(&layout, begin);
    for (size_t start = tc_start_of(&layout, index), stop; start < end; start = stop, index++) {
        stop = (size_t)layout.ends[index];
        const size_t from = TC_MAX(begin, start) - start, to = TC_MIN(end, stop) - start;
        const size_t bytes = stop - start, lines = ~(size_t)(TC_LINE_BYTES - 1);
        if (bytes < PAIR_STEP_BYTES && index + LEAVES_AHEAD < layout.count)
            fetch_start(&j.r, layout.ends, index + LEAVES_AHEAD);
        if (from == to)
            continue;
        if (input != j.r.input_dtypes[index] || output != j.r.output_dtypes[index]) {
            input = j.r.input_dtypes[index], output = j.r.output_dtypes[index];
            tc_choose_loops(j.r.op, &j.weighing, (tc_dtype)input, (tc_dtype)output, &leaf);
            leaf.sites = j.r.sites;
            leaf.num_inputs = j.r.num_inputs, leaf.num_outputs = j.r.num_outputs;
            has_pair = is_pair(&leaf);
        }
        const bool stream = j.stream && !is_in_place(&j.r, index);
        if (has_pair && !stream && are_contiguous(j.r.sites, 2 + j.r.num_outputs, index)) {
            reduce_pair(&leaf, index, from & lines, to == bytes ? to : to & lines);
            continue;
        }
        leaf.index = index, leaf.stream = stream;
        leaf.ndim = (int)layout.ndims[index], leaf.shape = layout.shapes + layout.shape_at[index];
        leaf.count = bytes >> __builtin_ctzl((size_t)layout.itemsizes[index]);
        tc_reduce_leaf(&leaf, from, to, bytes);
    }
}

tc_status tc_reduce_trees(const tc_team *team, const tc_tree_reduction *r) {
    job j = {.r = *r, .scale = TC_MAX(r->num_inputs, r->num_outputs)};
    size_t work;
    if (__builtin_mul_overflow(tc_total_bytes(r->layout), j.scale, &work))
        return TC_TOO_LARGE;
    double *weights = r->weights ? malloc(r->num_inputs * sizeof *weights) : NULL;
    if (r->weights && !weights)
        return TC_NO_MEMORY;
    const tc_status status =
        tc_weigh(r->op, r->weights, r->num_inputs, r->divisor, weights, &j.weighing);
    j.stream = tc_streams(work);
    if (!status)
        tc_run_ranges(team, work, reduce_range, &j);
    free(weights);
    return status;
}
