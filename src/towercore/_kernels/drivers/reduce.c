/* Checks a reduction, chooses each leaf's loops, and shares the leaves out by bytes. */
#include <stdlib.h>

#include "ranges.h"
#include "reduce_rules.h"

typedef struct job {
    const tc_reduction *r;
    tc_weighing weighing;
    size_t *ends, *counts; /* [leaf]; the ends count the bytes of all outputs so far */
    bool stream;
} job;

static tc_status describe(const job *j, size_t index, tc_leaf *leaf) {
    const tc_reduction *r = j->r;
    const tc_dtype *output = r->output_dtypes ? r->output_dtypes + index : NULL;
    tc_status status = tc_choose_loops(r, &j->weighing, r->input_dtypes[index], output, leaf);
    leaf->inputs = r->inputs + index * r->num_inputs;
    leaf->outputs = r->outputs + index * r->num_outputs;
    return status;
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

static tc_status check_leaves(const job *j) {
    const tc_reduction *r = j->r;
    for (size_t index = 0, bytes = 0, more; index < r->num_leaves; index++) {
        tc_leaf leaf;
        tc_status status = describe(j, index, &leaf);
        if (status || (status = tc_count(leaf.outputs, &j->counts[index])))
            return status;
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

static void reduce_range(const void *argument, size_t begin, size_t end) {
    const job *j = argument;
    size_t count = j->r->num_leaves, i = tc_find_item(j->ends, sizeof *j->ends, count, begin);
    for (size_t start = i ? j->ends[i - 1] : 0; i < count && start < end; start = j->ends[i++]) {
        tc_leaf leaf;
        if (start == j->ends[i] || describe(j, i, &leaf) != TC_OK)
            continue;
        leaf.count = j->counts[i];
        leaf.stream = j->stream && !tc_is_in_place(&leaf);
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
    tc_status status = tc_weigh(r, weights, &j.weighing);
    if (!status && !(status = check_leaves(&j)) && r->num_leaves) {
        size_t bytes = j.ends[r->num_leaves - 1];
        j.stream = tc_streams(bytes);
        tc_run_ranges(team, bytes, reduce_range, &j);
    }
    free(weights);
    return status;
}
