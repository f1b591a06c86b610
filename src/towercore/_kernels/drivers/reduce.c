/* Checks a reduction, chooses each leaf's loops, and shares the leaves out by bytes. */
#include <math.h>
#include <stdlib.h>

#include "plain.h"
#include "ranges.h"
#include "reduce_leaf.h"

typedef struct job {
    const tc_reduction *r;
    const double *weights;
    double divisor;
    size_t *ends, *counts; /* [leaf]; the ends count the bytes of all outputs so far */
    bool stream;
    const tc_word *plain; /* in place of the two above, and of the reduction's arrays */
} job;

static bool is_half(tc_dtype dtype) { return dtype == TC_FLOAT16 || dtype == TC_BFLOAT16; }

static bool is_whole(tc_dtype dtype) { return dtype <= TC_UINT64; }

static tc_status describe(const job *j, size_t index, tc_leaf *leaf) {
    const tc_reduction *r = j->r;
    tc_dtype input = r->input_dtypes[index], work = input;
    if (is_half(input))
        work = TC_FLOAT32;
    else if (is_whole(input) && r->op == TC_MEAN)
        work = TC_FLOAT64;
    tc_dtype output = r->output_dtypes ? r->output_dtypes[index] : is_half(input) ? input : work;
    if ((unsigned)input > TC_CLONGDOUBLE || (unsigned)output > TC_CLONGDOUBLE)
        return TC_INVALID_ARGUMENT;
    const tc_reduce_loops *loops = tc_active->reduce;
    const tc_combine by_op[] = {loops[work].add, loops[work].add, loops[work].min, loops[work].max,
                                loops[work].multiply};
    *leaf = (tc_leaf){r->inputs + index * r->num_inputs,
                      r->outputs + index * r->num_outputs,
                      r->num_inputs,
                      r->num_outputs,
                      0,
                      j->weights,
                      j->divisor,
                      loops + input,
                      loops + work,
                      loops + output,
                      by_op[r->op],
                      false};
    bool converts = output == work || (is_half(output) && work == TC_FLOAT32);
    return leaf->combine && converts ? TC_OK : TC_UNSUPPORTED;
}

static tc_status check_operand(const tc_array *a, const tc_array *model, size_t itemsize) {
    if (a->ndim != model->ndim || a->itemsize != itemsize)
        return TC_SHAPE_MISMATCH;
    if ((a->ndim && !a->shape) || a->swap_bytes < 0 ||
        (a->swap_bytes && itemsize % (size_t)a->swap_bytes))
        return TC_INVALID_ARGUMENT;
    bool empty = false;
    for (int d = 0; d < a->ndim; d++) {
        if (a->shape[d] != model->shape[d])
            return TC_SHAPE_MISMATCH;
        empty |= a->shape[d] == 0;
    }
    return a->data || empty ? TC_OK : TC_INVALID_ARGUMENT;
}

static tc_status check_leaves(const job *j, bool whole_weights) {
    const tc_reduction *r = j->r;
    for (size_t index = 0, bytes = 0, more; index < r->num_leaves; index++) {
        tc_leaf leaf;
        tc_status status = describe(j, index, &leaf);
        if (status || (status = tc_count(leaf.outputs, &j->counts[index])))
            return status;
        if (!whole_weights && r->op == TC_SUM && is_whole(r->input_dtypes[index]))
            return TC_UNSUPPORTED;
        for (size_t i = 0; !status && i < r->num_outputs; i++)
            status = check_operand(leaf.outputs + i, leaf.outputs, leaf.output->itemsize);
        for (size_t i = 0; !status && i < r->num_inputs; i++)
            if (leaf.inputs[i].ndim != -1 || r->op > TC_MEAN)
                status = check_operand(leaf.inputs + i, leaf.outputs, leaf.input->itemsize);
        if (status)
            return status;
        if (__builtin_mul_overflow(j->counts[index] * leaf.output->itemsize,
                                   TC_MAX(r->num_inputs, r->num_outputs), &more) ||
            __builtin_add_overflow(bytes, more, &bytes))
            return TC_TOO_LARGE;
        j->ends[index] = bytes;
    }
    return TC_OK;
}

/* Fills in the weights and the divisor. `whole` says whether they suit a sum of integers. */
static tc_status check_weights(job *j, double *weights, bool *whole) {
    const tc_reduction *r = j->r;
    double total = r->weights ? 0 : (double)r->num_inputs;
    if (r->weights && r->op > TC_MEAN)
        return TC_UNSUPPORTED;
    for (size_t i = 0; r->weights && i < r->num_inputs; i++) {
        if (!isfinite(weights[i] = r->weights[i]))
            return TC_INVALID_ARGUMENT;
        *whole &= weights[i] == floor(weights[i]) && fabs(weights[i]) <= 0x1p53;
        total += weights[i];
    }
    j->weights = r->weights ? weights : NULL;
    j->divisor = r->op != TC_MEAN ? 1 : r->divisor != 0 ? r->divisor : total;
    if (j->divisor == 0 || !isfinite(j->divisor))
        return TC_INVALID_ARGUMENT;
    /* A mean does not depend on the weights' scale, so bring an extreme one into float32's range.
     * A power of two changes no rounding. */
    int exponent = ilogb(j->divisor);
    if (r->weights && r->divisor == 0 && abs(exponent) > 40) {
        for (size_t i = 0; i < r->num_inputs; i++)
            weights[i] = ldexp(weights[i], -exponent);
        j->divisor = ldexp(j->divisor, -exponent);
    }
    return TC_OK;
}

static bool is_in_place(const tc_leaf *leaf) {
    for (size_t i = 0; i < leaf->num_inputs; i++)
        if (leaf->inputs[i].data == leaf->outputs->data)
            return true;
    return false;
}

static void reduce_range(const void *argument, size_t begin, size_t end) {
    const job *j = argument;
    size_t count = j->r->num_leaves, i = tc_find_item(j->ends, sizeof *j->ends, count, begin);
    for (size_t start = i ? j->ends[i - 1] : 0; i < count && start < end; start = j->ends[i++]) {
        tc_leaf leaf;
        if (start == j->ends[i] || describe(j, i, &leaf) != TC_OK)
            continue;
        leaf.count = j->counts[i];
        leaf.stream = j->stream && !is_in_place(&leaf); /* its lines are in the cache already */
        tc_reduce_leaf(&leaf, TC_MAX(begin, start) - start, TC_MIN(end, j->ends[i]) - start,
                       j->ends[i] - start);
    }
}

tc_status tc_reduce(const tc_team *team, const tc_reduction *r) {
    if (!r || (unsigned)r->op > TC_PROD || !r->num_inputs || !r->num_outputs ||
        (r->num_leaves && (!r->inputs || !r->outputs || !r->input_dtypes)))
        return TC_INVALID_ARGUMENT;
    if (r->num_inputs > TC_MAX_INPUTS || r->num_leaves > PTRDIFF_MAX / 32)
        return TC_TOO_LARGE;
    double *weights = malloc(r->num_inputs * sizeof *weights + 2 * r->num_leaves * sizeof(size_t));
    if (!weights)
        return TC_NO_MEMORY;
    job j = {.r = r, .ends = (size_t *)(weights + r->num_inputs)};
    j.counts = j.ends + r->num_leaves;
    bool whole = true;
    tc_status status = check_weights(&j, weights, &whole);
    if (!status && !(status = check_leaves(&j, whole)) && r->num_leaves) {
        size_t bytes = j.ends[r->num_leaves - 1];
        j.stream = bytes >= tc_tuning.stream_bytes;
        tc_run_ranges(team, bytes, reduce_range, &j);
    }
    free(weights);
    return status;
}

/* Two small inputs need none of the tiles and buffers of the general walk. */
#define MAX_PAIR_BYTES 4096

static void reduce_plain_range(const void *argument, size_t begin, size_t end) {
    job j = *(const job *)argument;
    tc_reduction r = *j.r;
    const size_t n = r.num_inputs, m = r.num_outputs, width = 2 + n + m;
    tc_array arrays[TC_MAX_PLAIN_OPERANDS];
    tc_dtype dtype = TC_BOOL;
    tc_leaf leaf = {0};
    r.inputs = arrays, r.outputs = arrays + n, r.input_dtypes = &dtype, r.output_dtypes = NULL;
    j.r = &r;

    const size_t first =
        tc_find_item(&j.plain->number, width * sizeof *j.plain, r.num_leaves, begin / n);
    const tc_word *at = j.plain + first * width, *stop = j.plain + r.num_leaves * width;
    for (size_t start = first ? (at - width)->number * n : 0, next; at < stop && start < end;
         start = next, at += width) {
        next = at->number * n;
        const size_t bytes = at->number - (at == j.plain ? 0 : (at - width)->number);
        const tc_word *data = at + 2;
        if (!leaf.work || dtype != (tc_dtype)at[1].number) {
            dtype = (tc_dtype)at[1].number;
            describe(&j, 0, &leaf);
        }
        const ptrdiff_t count = (ptrdiff_t)(bytes >> __builtin_ctzl(leaf.input->itemsize));
        if (n == 1 && m == 1 && data[0].data == data[1].data && !j.weights && j.divisor == 1)
            continue;
        if (n == 2 && bytes <= MAX_PAIR_BYTES && !j.weights && leaf.input == leaf.work) {
            if (start < begin) /* the range in which it starts does all of it */
                continue;
            leaf.combine(data[2].data, data[0].data, data[1].data, (size_t)count);
            if (j.divisor != 1)
                leaf.work->divide(data[2].data, data[2].data, j.divisor, (size_t)count);
            for (size_t i = 3; i < 2 + m; i++)
                if (data[i].data != data[2].data)
                    tc_active->copy->run(data[i].data, data[2].data, bytes, false);
        } else if (bytes) {
            for (size_t i = 0; i < n + m; i++)
                arrays[i] = (tc_array){data[i].data, &count, NULL, leaf.input->itemsize, 1, 0};
            leaf.count = (size_t)count;
            leaf.stream = j.stream && !is_in_place(&leaf);
            tc_reduce_leaf(&leaf, TC_MAX(begin, start) - start, TC_MIN(end, next) - start,
                           next - start);
        }
    }
}

tc_status tc_reduce_plain(const tc_team *team, const tc_reduction *r, const tc_word *leaves) {
    double weights[TC_MAX_PLAIN_OPERANDS];
    job j = {.r = r, .plain = leaves};
    bool whole = true;
    tc_status status = check_weights(&j, weights, &whole);
    if (!status && r->num_leaves) {
        size_t width = 2 + r->num_inputs + r->num_outputs;
        size_t bytes = leaves[(r->num_leaves - 1) * width].number * r->num_inputs;
        j.stream = bytes >= tc_tuning.stream_bytes;
        tc_run_ranges(team, bytes, reduce_plain_range, &j);
    }
    return status;
}
