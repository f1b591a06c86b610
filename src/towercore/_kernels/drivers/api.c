/* The C API's pack, partition and reduce. Each function checks the caller's arrays, describes them
 * as a layout and sites, and calls the driver that Python's functions also use. */
#include <stdlib.h>

#include "partition.h"
#include "reduce.h"
#include "reduce_rules.h"
#include "transfer.h"

/* Opens a listing with `num_columns` columns of sites, and adds every `step`-th array to it as a
 * leaf, with its site in the first column. */
static tc_status list_arrays(tc_listing *listing, const tc_array *arrays, size_t count, size_t step,
                             size_t num_columns) {
    size_t num_dims = 0, values;
    tc_status status = TC_OK;
    for (size_t i = 0; !status && i < count; i++)
        if (!(status = tc_count(arrays + i * step, &values)))
            num_dims += (size_t)arrays[i * step].ndim;
    if (!status)
        status = tc_open_listing(listing, count, num_dims, num_columns);
    for (size_t i = 0; !status && i < count; i++)
        if (!(status = tc_list_leaf(listing, arrays + i * step)))
            tc_list_site(listing, 0, i, arrays + i * step);
    return status;
}

/* Writes each value's buffer and its offset there. `used` counts the items in each buffer, and must
 * start as zeros. */
static tc_status assign_spots(size_t num_values, const tc_array *values, const size_t *given,
                              size_t num_buffers, const tc_array *buffers, ptrdiff_t *buffer_of,
                              ptrdiff_t *offsets, ptrdiff_t *used) {
    for (size_t i = 0, count = 0; i < num_values; i++) {
        const size_t b = given ? given[i] : 0;
        if (b >= num_buffers)
            return TC_INVALID_ARGUMENT;
        tc_count(values + i, &count);
        if (buffers[b].ndim != 1 || values[i].itemsize != buffers[b].itemsize ||
            count > (size_t)(buffers[b].shape[0] - used[b]))
            return TC_SHAPE_MISMATCH;
        buffer_of[i] = (ptrdiff_t)b, offsets[i] = used[b];
        used[b] += (ptrdiff_t)count;
    }
    for (size_t b = 0; b < num_buffers; b++)
        if (buffers[b].ndim != 1 || used[b] != buffers[b].shape[0])
            return TC_SHAPE_MISMATCH;
    return TC_OK;
}

static tc_status pack_or_unpack(const tc_team *team, size_t num_values, const tc_array *values,
                                const size_t *buffer_of, size_t num_buffers,
                                const tc_array *buffers, bool packing) {
    if ((num_values && !values) || (num_buffers && !buffers))
        return TC_INVALID_ARGUMENT;
    if (num_values > PTRDIFF_MAX / 1024 || num_buffers > PTRDIFF_MAX / 1024)
        return TC_TOO_LARGE;
    tc_listing leaves = {0}, flat = {0};
    ptrdiff_t *table = calloc(2 * num_values + num_buffers + 1, sizeof *table);
    tc_status status = table ? list_arrays(&flat, buffers, num_buffers, 1, 1) : TC_NO_MEMORY;
    if (!status && !(status = list_arrays(&leaves, values, num_values, 1, 2)) &&
        !(status = assign_spots(num_values, values, buffer_of, num_buffers, buffers, table,
                                table + num_values, table + 2 * num_values))) {
        tc_find_spots(&leaves.layout, table, table + num_values, flat.sites, tc_column(&leaves, 1));
        tc_transfer(team, &leaves.layout, tc_column(&leaves, packing),
                    tc_column(&leaves, !packing));
    }
    free(table);
    free(leaves.numbers);
    free(flat.numbers);
    return status;
}

tc_status tc_pack(const tc_team *team, size_t num_values, const tc_array *values,
                  const size_t *buffer_of, size_t num_buffers, const tc_array *buffers) {
    return pack_or_unpack(team, num_values, values, buffer_of, num_buffers, buffers, true);
}

tc_status tc_unpack(const tc_team *team, size_t num_values, const tc_array *values,
                    const size_t *buffer_of, size_t num_buffers, const tc_array *buffers) {
    return pack_or_unpack(team, num_values, values, buffer_of, num_buffers, buffers, false);
}

/* Checks the axes, and counts the parts. `part_step[k]` gets the distance, in the list of parts,
 * between neighbours along axis number k. */
static tc_status count_parts(int ndim, const tc_grid *g, size_t *part_step, size_t *count) {
    uint64_t cut = 0;
    *count = 1;
    for (int k = g->num_axes - 1; k >= 0; k--) {
        const int axis = g->axes[k];
        if (axis < 0 || axis >= ndim || cut >> axis & 1 || !g->num_splits[k])
            return TC_INVALID_ARGUMENT;
        cut |= (uint64_t)1 << axis;
        part_step[k] = *count;
        if (__builtin_mul_overflow(*count, g->num_splits[k], count) || *count > PTRDIFF_MAX >> 16)
            return TC_TOO_LARGE;
    }
    return TC_OK;
}

static tc_status check_parts(const tc_array *whole, const tc_array *parts, const tc_grid *g,
                             const size_t *part_step) {
    for (size_t p = 0; p < g->parts->count; p++) {
        if (parts[p].ndim != whole->ndim || parts[p].itemsize != whole->itemsize)
            return TC_SHAPE_MISMATCH;
        /* Along a cut axis, a part is as long as the first part in its row of the grid. */
        ptrdiff_t expected[TC_MAX_DIMS];
        for (int d = 0; d < whole->ndim; d++)
            expected[d] = whole->shape[d];
        for (int k = 0; k < g->num_axes; k++)
            expected[g->axes[k]] =
                parts[p / part_step[k] % g->num_splits[k] * part_step[k]].shape[g->axes[k]];
        for (int d = 0; d < whole->ndim; d++)
            if (parts[p].shape[d] != expected[d])
                return TC_SHAPE_MISMATCH;
    }
    for (int k = 0; k < g->num_axes; k++) {
        ptrdiff_t length = 0;
        for (size_t i = 0; i < g->num_splits[k]; i++)
            if (__builtin_add_overflow(length, parts[i * part_step[k]].shape[g->axes[k]], &length))
                return TC_TOO_LARGE;
        if (length < whole->shape[g->axes[k]])
            return TC_SHAPE_MISMATCH;
    }
    return TC_OK;
}

static tc_status split_or_join(const tc_team *team, const tc_array *whole, int num_axes,
                               const int *axes, const size_t *num_splits, const tc_array *parts,
                               bool splitting) {
    if (!whole || !parts || num_axes < 0 || num_axes > TC_MAX_DIMS ||
        (num_axes && (!axes || !num_splits)))
        return TC_INVALID_ARGUMENT;
    tc_listing one = {0}, many = {0};
    tc_grid grid = {num_axes, axes, num_splits, &one.layout, &many.layout, NULL, NULL, splitting};
    size_t part_step[TC_MAX_DIMS], count;
    tc_status status = list_arrays(&one, whole, 1, 1, 1);
    if (!status && !(status = count_parts(whole->ndim, &grid, part_step, &count)) &&
        !(status = list_arrays(&many, parts, count, 1, 1)) &&
        !(status = check_parts(whole, parts, &grid, part_step))) {
        grid.whole_site = one.sites, grid.part_sites = many.sites;
        status = tc_run_grid(team, &grid);
    }
    free(one.numbers);
    free(many.numbers);
    return status;
}

tc_status tc_partition(const tc_team *team, const tc_array *whole, int num_axes, const int *axes,
                       const size_t *num_splits, const tc_array *parts) {
    return split_or_join(team, whole, num_axes, axes, num_splits, parts, true);
}

tc_status tc_unpartition(const tc_team *team, const tc_array *whole, int num_axes, const int *axes,
                         const size_t *num_splits, const tc_array *parts) {
    return split_or_join(team, whole, num_axes, axes, num_splits, parts, false);
}

static tc_status check_operand(const tc_array *a, const tc_array *model, size_t itemsize) {
    size_t count;
    if (a->ndim != model->ndim || a->itemsize != itemsize)
        return TC_SHAPE_MISMATCH;
    for (int d = 0; a->shape && d < a->ndim; d++)
        if (a->shape[d] != model->shape[d])
            return TC_SHAPE_MISMATCH;
    return tc_count(a, &count);
}

/* Checks one leaf's arrays, and lists their sites, with the outputs before the inputs. `dtypes` has
 * all leaves' input dtypes and then their output dtypes. */
static tc_status list_operands(const tc_reduction *r, const tc_weighing *weighing, size_t index,
                               tc_listing *listing, ptrdiff_t *dtypes) {
    const tc_array *outputs = r->outputs + index * r->num_outputs;
    const tc_dtype input = r->input_dtypes[index];
    const tc_dtype output =
        r->output_dtypes ? r->output_dtypes[index] : tc_usual_output(r->op, input);
    tc_leaf leaf;
    tc_status status = tc_choose_loops(r->op, weighing, input, output, &leaf);
    dtypes[index] = input, dtypes[r->num_leaves + index] = output;
    for (size_t i = 0; !status && i < r->num_outputs + r->num_inputs; i++) {
        const bool is_output = i < r->num_outputs;
        const tc_array *a =
            is_output ? outputs + i : r->inputs + index * r->num_inputs + (i - r->num_outputs);
        if (is_output || a->ndim != -1 || r->op > TC_MEAN)
            status = check_operand(a, outputs, (is_output ? leaf.output : leaf.input)->itemsize);
        if (!status)
            tc_list_site(listing, i, index, a);
    }
    return status;
}

tc_status tc_reduce(const tc_team *team, const tc_reduction *r) {
    if (!r || (unsigned)r->op > TC_PROD || !r->num_inputs || !r->num_outputs ||
        (r->num_leaves && (!r->inputs || !r->outputs || !r->input_dtypes)))
        return TC_INVALID_ARGUMENT;
    if (r->num_inputs > TC_MAX_INPUTS || (r->num_leaves | r->num_outputs) > PTRDIFF_MAX / 1024)
        return TC_TOO_LARGE;
    const size_t n = r->num_inputs, m = r->num_outputs;
    tc_listing listing = {0};
    tc_weighing weighing;
    /* One allocation holds the weights, a pointer to each tree's sites, and the dtypes. */
    double *weights = malloc(n * sizeof *weights + (n + m + 2 * r->num_leaves) * sizeof(void *));
    if (!weights)
        return TC_NO_MEMORY;
    const tc_site **sites = (const tc_site **)(weights + n);
    ptrdiff_t *dtypes = (ptrdiff_t *)(sites + n + m);
    tc_status status = tc_weigh(r->op, r->weights, n, r->divisor, weights, &weighing);
    if (!status)
        status = list_arrays(&listing, r->outputs, r->num_leaves, m, n + m);
    for (size_t index = 0; !status && index < r->num_leaves; index++)
        status = list_operands(r, &weighing, index, &listing, dtypes);
    for (size_t tree = 0; !status && tree < n + m; tree++)
        sites[tree] = tc_column(&listing, (tree + m) % (n + m));
    if (!status)
        status = tc_reduce_trees(team, &(tc_tree_reduction){r->op, r->weights, r->divisor,
                                                            &listing.layout, dtypes,
                                                            dtypes + r->num_leaves, n, m, sites});
    free(weights);
    free(listing.numbers);
    return status;
}
