#include "reduce_leaf.h"

#include <string.h>

/* A tile of each input, and one for each level of the tree, stay in L1. */
#define TILE_BYTES 4096
#define TREE_LEVELS 17
_Static_assert(TC_MAX_INPUTS <= 1 << (TREE_LEVELS - 1), "a buffer for each level");

typedef struct dim {
    size_t extent, index;
    int axis; /* whose stride it has; -1 for none */
} dim;

/* A walk over a leaf, in tiles of its last two dimensions. */
typedef struct walk {
    const tc_leaf *leaf;
    bool flat; /* everything is contiguous, aligned and native, so only `start` and `cols` count */
    size_t start, rows, cols;
    int ndim;
    dim dims[TC_MAX_DIMS + 2];
    ptrdiff_t c_order[TC_MAX_DIMS]; /* strides in values */
    _Alignas(TC_LINE_BYTES) char staging[TILE_BYTES], levels[TREE_LEVELS][TILE_BYTES];
} walk;

static bool takes_part(const tc_leaf *leaf, size_t input) {
    return leaf->inputs[input].ndim >= 0 && (!leaf->weights || leaf->weights[input] != 0);
}

static ptrdiff_t stride(const walk *w, const tc_array *a, int axis) {
    return axis < 0 ? 0 : a->strides ? a->strides[axis] : w->c_order[axis] * (ptrdiff_t)a->itemsize;
}

/* Describes a copy of the tile from `a` to `buffer`. Returns whether it can be used where it is. */
static bool locate(const walk *w, const tc_array *a, size_t alignment, char *buffer, tc_block *b) {
    const char *corner = a->data;
    for (int d = 0; d < w->ndim; d++)
        corner += (ptrdiff_t)w->dims[d].index * stride(w, a, w->dims[d].axis);
    ptrdiff_t size = (ptrdiff_t)a->itemsize, row_bytes = size * (ptrdiff_t)w->cols;
    ptrdiff_t row = stride(w, a, w->dims[w->ndim - 2].axis);
    ptrdiff_t col = w->cols == 1 ? size : stride(w, a, w->dims[w->ndim - 1].axis);
    if (col == size) /* each row is one run */
        *b = (tc_block){buffer,        corner, 0, row_bytes, 0, row, 1, w->rows, (size_t)row_bytes,
                        a->swap_bytes, false};
    else
        *b = (tc_block){buffer,  corner,  row_bytes,   size,          row,  col,
                        w->rows, w->cols, a->itemsize, a->swap_bytes, false};
    return col == size && (w->rows == 1 || row == row_bytes) && !a->swap_bytes &&
           !((uintptr_t)corner & (alignment - 1));
}

/* The tile of one input, widened and weighted: in place if possible, and otherwise in `buffer`. */
static const char *load(walk *w, size_t input, char *buffer) {
    const tc_leaf *leaf = w->leaf;
    const tc_array *a = leaf->inputs + input;
    bool widen = leaf->input != leaf->work;
    const char *values;
    tc_block b;
    if (w->flat) {
        values = (const char *)a->data + w->start * a->itemsize;
    } else if (locate(w, a, leaf->input->alignment, widen ? w->staging : buffer, &b)) {
        values = b.src;
    } else {
        tc_active->copy->block(&b);
        values = b.dst;
    }
    if (widen) {
        leaf->input->widen(buffer, values, w->rows * w->cols);
        values = buffer;
    }
    if (leaf->weights && leaf->weights[input] != 1) {
        leaf->work->scale(buffer, values, leaf->weights[input], w->rows * w->cols);
        values = buffer;
    }
    return values;
}

/* Reduces the inputs [first, first + span), where span is a power of two; NULL if none takes part.
 * Only the last operation writes to `target`, once every input has been read. */
static const char *subtree(walk *w, size_t first, size_t span, int level, char *target) {
    if (first >= w->leaf->num_inputs)
        return NULL;
    if (span == 1)
        return takes_part(w->leaf, first) ? load(w, first, w->levels[level]) : NULL;
    const char *left = subtree(w, first, span / 2, level, w->levels[level]);
    level += left != NULL;
    const char *right = subtree(w, first + span / 2, span / 2, level, w->levels[level]);
    if (!left || !right)
        return left ? left : right;
    w->leaf->combine(target, left, right, w->rows * w->cols);
    return target;
}

static void store(const walk *w, const tc_array *a, const char *result) {
    tc_block b;
    char *to;
    if (w->flat) {
        to = (char *)a->data + w->start * a->itemsize;
    } else if (locate(w, a, 1, (char *)result, &b)) {
        to = (char *)b.src;
    } else {
        if (b.src == result) /* an input's own memory, which only the same view can share */
            return;
        tc_active->copy->block(&(tc_block){(char *)b.src, result, b.src_row, b.src_col, b.dst_row,
                                           b.dst_col, b.rows, b.cols, b.size, b.swap_bytes, false});
        return;
    }
    if (to != result)
        tc_active->copy->run(to, result, w->rows * w->cols * a->itemsize, w->leaf->stream);
}

static void reduce_tile(walk *w, size_t span) {
    const tc_leaf *leaf = w->leaf;
    const size_t n = w->rows * w->cols;
    const bool narrow = leaf->output != leaf->work;
    char *target = w->levels[0];
    char *rounded = w->staging;
    if (w->flat && !leaf->stream)
        *(narrow ? &rounded : &target) =
            (char *)leaf->outputs->data + w->start * leaf->outputs->itemsize;
    const char *result = subtree(w, 0, span, 0, target);
    if (!result) {
        result = memset(target, 0, n * leaf->work->itemsize);
    } else if (leaf->divisor != 1) {
        leaf->work->divide(target, result, leaf->divisor, n);
        result = target;
    }
    if (narrow) {
        leaf->output->narrow(rounded, result, n);
        result = rounded;
    }
    for (size_t i = 0; i < leaf->num_outputs; i++)
        store(w, leaf->outputs + i, result);
}

/* The outputs, and then the inputs; NULL for an input that takes no part. */
static const tc_array *operand(const tc_leaf *leaf, size_t i) {
    if (i < leaf->num_outputs)
        return leaf->outputs + i;
    i -= leaf->num_outputs;
    return takes_part(leaf, i) ? leaf->inputs + i : NULL;
}

static bool is_flat(const tc_leaf *leaf) {
    for (size_t i = 0; i < leaf->num_outputs + leaf->num_inputs; i++) {
        const tc_array *a = operand(leaf, i);
        size_t alignment = (i < leaf->num_outputs ? leaf->output : leaf->input)->alignment;
        if (a && (a->strides || a->swap_bytes || (uintptr_t)a->data & (alignment - 1)))
            return false;
    }
    return true;
}

static bool continues(const walk *w, dim outer, dim inner) {
    for (size_t i = 0; i < w->leaf->num_outputs + w->leaf->num_inputs; i++) {
        const tc_array *a = operand(w->leaf, i);
        if (a && stride(w, a, outer.axis) != (ptrdiff_t)inner.extent * stride(w, a, inner.axis))
            return false;
    }
    return true;
}

/* Orders the dimensions as the first output's memory, and merges those that every operand allows.
 */
static void order_dims(walk *w) {
    const tc_array *out = w->leaf->outputs;
    dim sorted[TC_MAX_DIMS];
    int count = 0;
    tc_fill_strides(w->c_order, NULL, out->ndim, out->shape, 1);
    for (int axis = 0; axis < out->ndim; axis++) {
        if (out->shape[axis] == 1)
            continue;
        int at = count++;
        for (; at && tc_abs(stride(w, out, sorted[at - 1].axis)) < tc_abs(stride(w, out, axis));
             at--)
            sorted[at] = sorted[at - 1];
        sorted[at] = (dim){(size_t)out->shape[axis], 0, axis};
    }
    w->dims[0] = w->dims[1] = (dim){1, 0, -1};
    w->ndim = count ? 1 : 2;
    for (int d = 0; d < count; d++) {
        dim *last = &w->dims[w->ndim - 1];
        if (d && continues(w, *last, sorted[d]))
            *last = (dim){last->extent * sorted[d].extent, 0, sorted[d].axis};
        else
            w->dims[w->ndim++] = sorted[d];
    }
}

/* If some operand runs fastest along another dimension, makes that the rows and returns true. */
static bool find_transpose(walk *w) {
    int last = w->ndim - 1;
    for (size_t i = 0; i < w->leaf->num_outputs + w->leaf->num_inputs; i++) {
        const tc_array *a = operand(w->leaf, i);
        int fastest = last;
        for (int d = 1; a && d < last; d++) {
            ptrdiff_t step = tc_abs(stride(w, a, w->dims[d].axis));
            if (step && step < tc_abs(stride(w, a, w->dims[fastest].axis)))
                fastest = d;
        }
        if (fastest != last) {
            dim rows = w->dims[fastest];
            w->dims[fastest] = w->dims[last - 1];
            w->dims[last - 1] = rows;
            return true;
        }
    }
    return false;
}

static void walk_strided(walk *w, size_t span, size_t begin, size_t end, size_t total) {
    order_dims(w);
    size_t values = TILE_BYTES / w->leaf->work->itemsize;
    bool transposed = find_transpose(w);
    dim *rows = &w->dims[w->ndim - 2], *cols = rows + 1;
    size_t tile_cols =
        TC_MIN(cols->extent, transposed ? values / TC_MIN(rows->extent, 32) : values);
    size_t tile_rows = TC_MIN(rows->extent, values / tile_cols);
    size_t across = tc_ceil_div(cols->extent, tile_cols),
           down = tc_ceil_div(rows->extent, tile_rows);
    size_t num_tiles = w->leaf->count / cols->extent / rows->extent * across * down;
    size_t last = tc_slice_at(end, total, num_tiles);
    for (size_t tile = tc_slice_at(begin, total, num_tiles); tile < last; tile++) {
        cols->index = tile % across * tile_cols;
        rows->index = tile / across % down * tile_rows;
        size_t rest = tile / across / down;
        for (int d = w->ndim - 3; d > 0; rest /= w->dims[d--].extent)
            w->dims[d].index = rest % w->dims[d].extent;
        w->cols = TC_MIN(tile_cols, cols->extent - cols->index);
        w->rows = TC_MIN(tile_rows, rows->extent - rows->index);
        reduce_tile(w, span);
    }
}

static void walk_flat(walk *w, size_t span, size_t begin, size_t end, size_t total) {
    const tc_leaf *leaf = w->leaf;
    const int shift = __builtin_ctzl(leaf->output->itemsize);
    /* Tiles are whole cache lines of the first output, and the same for any number of threads. */
    size_t step = TILE_BYTES >> __builtin_ctzl(leaf->work->itemsize);
    size_t first = 0, last = leaf->count;
    size_t lead =
        leaf->count <= step ? 0 : ((uintptr_t)leaf->outputs->data % TC_LINE_BYTES) >> shift;
    if (end - begin < total) {
        size_t num_tiles = tc_ceil_div(leaf->count + lead, step);
        first = tc_slice_at(begin, total, num_tiles) * step;
        last = tc_slice_at(end, total, num_tiles) * step;
    } else {
        last += lead;
    }
    w->rows = 1;
    for (size_t at = first; at < last; at += step) {
        w->start = TC_MAX(at, lead) - lead;
        w->cols = TC_MIN(at + step - lead, leaf->count) - w->start;
        reduce_tile(w, span);
    }
}

void tc_reduce_leaf(const tc_leaf *leaf, size_t begin, size_t end, size_t total) {
    walk w;
    size_t span = 1;
    while (span < leaf->num_inputs)
        span *= 2;
    w.leaf = leaf;
    w.flat = is_flat(leaf);
    (w.flat ? walk_flat : walk_strided)(&w, span, begin, end, total);
}
