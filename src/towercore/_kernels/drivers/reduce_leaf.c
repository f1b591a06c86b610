/* Walks a leaf in tiles that fit in the cache. Each tile is loaded from all inputs, combined
 * pairwise, and stored to all outputs. */
#include "reduce_leaf.h"

#include <stdlib.h>
#include <string.h>

#include "strided.h"

/* A tile of each input, and one for each level of the pairwise tree, stay in L1. They are on the
 * stack, which may be small, so with many inputs the tiles shrink. */
#define TILE_BYTES 4096
#define STACK_BYTES (4 * TILE_BYTES)
/* A strided tile takes longer to describe, and a transposed one needs long runs in two directions.
 * Such tiles are larger, and come from the heap if it has room. */
#define STRIDED_TILE_BYTES (16 << 10)
#define TRANSPOSED_TILE_BYTES (64 << 10)

/* One dimension of a walk. */
typedef struct dim {
    size_t origin, extent; /* of the box that is walked */
    size_t step;           /* the length of a whole tile */
    size_t index, count;   /* where this tile starts, and its length */
    int axis;              /* the leaf's axis whose stride it has */
} dim;

/* A walk over a leaf in tiles, which are boxes in C order. */
typedef struct walk {
    const tc_leaf *leaf;
    size_t span; /* the number of inputs, rounded up to a power of two */
    bool flat;   /* everything is contiguous, aligned and native, so a tile is just a range */
    size_t start, values; /* the tile's first value, if `flat`, and its number of values */
    char *buffers;        /* one for conversions, and one for each level of the tree */
    size_t num_buffers, tile_bytes;
    int ndim;
    dim dims[TC_MAX_DIMS];
    ptrdiff_t c_order[TC_MAX_DIMS]; /* strides in values */
} walk;

static char *level_buffer(const walk *w, int level) {
    return w->buffers + (size_t)(level + 1) * w->tile_bytes;
}

/* One of the leaf's arrays. */
typedef struct operand {
    char *data; /* NULL for an input that takes no part */
    const tc_steps *steps;
    size_t itemsize, alignment;
} operand;

/* The inputs come first, and then the outputs. */
static inline operand operand_at(const tc_leaf *leaf, size_t tree) {
    const tc_site site = leaf->sites[tree][leaf->index];
    const bool is_input = tree < leaf->num_inputs;
    const tc_reduce_loops *type = is_input ? leaf->input : leaf->output;
    const bool is_left_out = is_input && leaf->weights && leaf->weights[tree] == 0;
    return (operand){is_left_out ? NULL : site.data, site.steps, type->itemsize, type->alignment};
}

static int swap_of(const operand *a) { return a->steps ? a->steps->swap_bytes : 0; }

static ptrdiff_t stride(const walk *w, const operand *a, int axis) {
    if (a->steps && a->steps->strides)
        return a->steps->strides[axis];
    return w->c_order[axis] * (a->steps ? a->steps->step : (ptrdiff_t)a->itemsize);
}

/* Finds the tile's corner in `a`. Returns whether the tile lies there as it would in a buffer. */
static bool locate(const walk *w, const operand *a, size_t alignment, char **corner) {
    *corner = a->data;
    if (w->flat) {
        *corner += w->start * a->itemsize;
        return true;
    }
    bool contiguous = true;
    ptrdiff_t step = (ptrdiff_t)a->itemsize;
    for (int i = w->ndim - 1; i >= 0; step *= (ptrdiff_t)w->dims[i--].count) {
        const dim *d = w->dims + i;
        *corner += (ptrdiff_t)d->index * stride(w, a, d->axis);
        contiguous &= d->count == 1 || stride(w, a, d->axis) == step;
    }
    return contiguous && !swap_of(a) && !((uintptr_t)*corner & (alignment - 1));
}

/* Copies the tile from `a` to a buffer, or if `storing`, the other way. */
static void copy_tile(const walk *w, const operand *a, char *dst, const char *src, bool storing) {
    tc_strided copy;
    tc_begin_strided(&copy, dst, src, a->itemsize, swap_of(a), storing && w->leaf->stream);
    copy.ndim = w->ndim;
    ptrdiff_t step = (ptrdiff_t)a->itemsize;
    for (int d = w->ndim - 1; d >= 0; step *= (ptrdiff_t)w->dims[d--].count) {
        const ptrdiff_t own = stride(w, a, w->dims[d].axis), count = (ptrdiff_t)w->dims[d].count;
        copy.axes[d] = storing ? (tc_axis){count, own, step} : (tc_axis){count, step, own};
    }
    tc_copy_strided(&copy, 0, 1, 1);
}

/* The tile of one input, widened and weighted: in place if possible, and otherwise in `buffer`.
 * NULL if the input takes no part. */
static const char *load(const walk *w, size_t input, char *buffer) {
    const tc_leaf *leaf = w->leaf;
    const operand a = operand_at(leaf, input);
    if (!a.data)
        return NULL;
    bool widen = leaf->input != leaf->work;
    char *values;
    if (!locate(w, &a, a.alignment, &values)) {
        char *copy = widen ? w->buffers : buffer;
        copy_tile(w, &a, copy, values, false);
        values = copy;
    }
    if (widen) {
        leaf->input->widen(buffer, values, w->values);
        values = buffer;
    }
    if (leaf->weights && leaf->weights[input] != 1) {
        leaf->work->scale(buffer, values, leaf->weights[input], w->values);
        values = buffer;
    }
    return values;
}

/* Reduces the inputs [first, first + span), where span is a power of two; NULL if none takes part.
 * Only the last operation writes to `target`, once every input has been read. */
static const char *subtree(const walk *w, size_t first, size_t span, int level, char *target) {
    if (first >= w->leaf->num_inputs)
        return NULL;
    if (span == 1)
        return load(w, first, level_buffer(w, level));
    const char *left = subtree(w, first, span / 2, level, level_buffer(w, level));
    level += left != NULL;
    const char *right = subtree(w, first + span / 2, span / 2, level, level_buffer(w, level));
    if (!left || !right)
        return left ? left : right;
    w->leaf->combine(target, left, right, w->values);
    return target;
}

static void store(const walk *w, const operand *a, const char *result) {
    char *to;
    const bool contiguous = locate(w, a, 1, &to);
    if (to == result) /* it was written in place, or is an input's memory in the same view */
        return;
    if (contiguous)
        tc_active->copy->run(to, result, w->values * a->itemsize, w->leaf->stream);
    else
        copy_tile(w, a, to, result, true);
}

static void reduce_tile(const walk *w) {
    const tc_leaf *leaf = w->leaf;
    const size_t n = w->values;
    const bool narrow = leaf->output != leaf->work;
    char *target = level_buffer(w, 0), *rounded = w->buffers, *output;
    operand out = operand_at(leaf, leaf->num_inputs);
    if (!leaf->stream && locate(w, &out, out.alignment, &output))
        *(narrow ? &rounded : &target) = output;
    const char *result = subtree(w, 0, w->span, 0, target);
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
    for (size_t i = 0; i < leaf->num_outputs; i++) {
        out = operand_at(leaf, leaf->num_inputs + i);
        store(w, &out, result);
    }
}

static bool is_flat(const tc_leaf *leaf) {
    for (size_t tree = 0; tree < leaf->num_inputs + leaf->num_outputs; tree++) {
        const operand a = operand_at(leaf, tree);
        if (a.data && a.steps)
            return false;
    }
    return true;
}

/* Whether `outer` continues `inner` in every operand, so that the two can be merged. */
static bool continues(const walk *w, dim outer, dim inner) {
    for (size_t tree = 0; tree < w->leaf->num_inputs + w->leaf->num_outputs; tree++) {
        const operand a = operand_at(w->leaf, tree);
        if (a.data &&
            stride(w, &a, outer.axis) != (ptrdiff_t)inner.extent * stride(w, &a, inner.axis))
            return false;
    }
    return true;
}

/* Sorts the dimensions by the first output's strides, and merges those that all operands allow. */
static void order_dims(walk *w) {
    const operand first_output = operand_at(w->leaf, w->leaf->num_inputs), *out = &first_output;
    dim *dims = w->dims;
    int count = 0;
    tc_fill_strides(w->c_order, NULL, w->leaf->ndim, w->leaf->shape, 1);
    for (int axis = 0; axis < w->leaf->ndim; axis++) {
        if (w->leaf->shape[axis] == 1)
            continue;
        int at = count++;
        for (; at && tc_abs(stride(w, out, dims[at - 1].axis)) < tc_abs(stride(w, out, axis)); at--)
            dims[at] = dims[at - 1];
        dims[at] = (dim){.extent = (size_t)w->leaf->shape[axis], .axis = axis};
    }
    w->ndim = count > 0;
    for (int d = 1; d < count; d++) {
        dim *last = &dims[w->ndim - 1];
        if (continues(w, *last, dims[d]))
            *last = (dim){.extent = last->extent * dims[d].extent, .axis = dims[d].axis};
        else
            dims[w->ndim++] = dims[d];
    }
}

/* A bit for each dimension along which some operand runs fastest, of those that a tile does not yet
 * cover whole. */
static uint64_t fastest_dims(const walk *w) {
    uint64_t found = 0;
    for (size_t i = 0; i < w->leaf->num_outputs + w->leaf->num_inputs; i++) {
        const operand a = operand_at(w->leaf, i);
        ptrdiff_t least = PTRDIFF_MAX;
        uint64_t bit = 0;
        for (int d = w->ndim - 1; a.data && d >= 0; d--) {
            const ptrdiff_t step = tc_abs(stride(w, &a, w->dims[d].axis));
            if (step && step < least && w->dims[d].step < w->dims[d].extent)
                least = step, bit = (uint64_t)1 << d;
        }
        found |= bit;
    }
    return found;
}

/* Doubles the tile in each operand's fastest direction in turn, so all are read in long runs. */
static void shape_tiles(walk *w, size_t most) {
    const bool fits = w->leaf->count <= most;
    for (int d = 0; d < w->ndim; d++)
        w->dims[d].step = fits ? w->dims[d].extent : 1;
    for (size_t values = 1, before = 0; !fits && values != before;) {
        const uint64_t fastest = fastest_dims(w);
        before = values;
        for (int d = w->ndim - 1; d >= 0; d--) {
            dim *grown = w->dims + d;
            if (fastest >> d & 1) {
                values /= grown->step;
                grown->step = TC_MIN(TC_MIN(2 * grown->step, grown->extent), most / values);
                values *= grown->step;
            }
        }
    }
}

/* Reduces a fraction of the box's tiles. All threads must cut a leaf into the same tiles, so one
 * that could not allocate buffers of `tile_bytes` cuts each of its tiles into smaller ones. */
static void walk_box(walk *w, size_t tile_bytes, size_t begin, size_t end, size_t total) {
    shape_tiles(w, tile_bytes / w->leaf->work->itemsize);
    size_t num_tiles = 1;
    for (int d = 0; d < w->ndim; d++)
        num_tiles *= tc_ceil_div(w->dims[d].extent, w->dims[d].step);
    const size_t last = tc_slice_at(end, total, num_tiles);
    for (size_t tile = tc_slice_at(begin, total, num_tiles); tile < last; tile++) {
        size_t rest = tile;
        w->values = 1;
        for (int i = w->ndim - 1; i >= 0; i--) {
            dim *d = w->dims + i;
            const size_t tiles = tc_ceil_div(d->extent, d->step), at = rest % tiles * d->step;
            d->index = d->origin + at;
            d->count = TC_MIN(d->step, d->extent - at);
            w->values *= d->count;
            rest /= tiles;
        }
        if (tile_bytes <= w->tile_bytes) {
            reduce_tile(w);
            continue;
        }
        walk inner = *w;
        for (dim *d = inner.dims; d < inner.dims + inner.ndim; d++)
            d->origin = d->index, d->extent = d->count;
        walk_box(&inner, inner.tile_bytes, 0, 1, 1);
    }
}

static void walk_strided(walk *w, size_t begin, size_t end, size_t total) {
    order_dims(w);
    size_t tile_bytes = w->tile_bytes;
    char *heap = NULL;
    if (w->leaf->count * w->leaf->work->itemsize > tile_bytes) {
        const uint64_t fastest = fastest_dims(w);
        tile_bytes = fastest & (fastest - 1) ? TRANSPOSED_TILE_BYTES : STRIDED_TILE_BYTES;
        if ((heap = aligned_alloc(TC_LINE_BYTES, w->num_buffers * tile_bytes)))
            w->buffers = heap, w->tile_bytes = tile_bytes;
    }
    walk_box(w, tile_bytes, begin, end, total);
    free(heap);
}

static void walk_flat(walk *w, size_t begin, size_t end, size_t total) {
    const tc_leaf *leaf = w->leaf;
    const int shift = __builtin_ctzl(leaf->output->itemsize);
    /* Tiles are whole cache lines of the first output, and the same for any number of threads. */
    size_t step = w->tile_bytes >> __builtin_ctzl(leaf->work->itemsize);
    size_t first = 0, last = leaf->count;
    size_t lead =
        leaf->count <= step
            ? 0
            : ((uintptr_t)operand_at(leaf, leaf->num_inputs).data % TC_LINE_BYTES) >> shift;
    if (end - begin < total) {
        size_t num_tiles = tc_ceil_div(leaf->count + lead, step);
        first = tc_slice_at(begin, total, num_tiles) * step;
        last = tc_slice_at(end, total, num_tiles) * step;
    } else {
        last += lead;
    }
    for (size_t at = first; at < last; at += step) {
        w->start = TC_MAX(at, lead) - lead;
        w->values = TC_MIN(at + step - lead, leaf->count) - w->start;
        reduce_tile(w);
    }
}

void tc_reduce_leaf(const tc_leaf *leaf, size_t begin, size_t end, size_t total) {
    _Alignas(TC_LINE_BYTES) char buffers[STACK_BYTES];
    walk w;
    w.leaf = leaf;
    w.flat = is_flat(leaf);
    w.buffers = buffers;
    w.num_buffers = 2;
    for (w.span = 1; w.span < leaf->num_inputs; w.span *= 2)
        w.num_buffers++;
    for (w.tile_bytes = TILE_BYTES; w.num_buffers * w.tile_bytes > STACK_BYTES;)
        w.tile_bytes /= 2;
    (w.flat ? walk_flat : walk_strided)(&w, begin, end, total);
}
