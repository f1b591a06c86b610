/* The leaves of a tree, as the kernels see them: a layout, and a site for each leaf. */
#ifndef TC_LEAVES_H
#define TC_LEAVES_H

#include "arrays.h"

/* What trees of the same shapes and dtypes share. The first four tables have a number for each
 * leaf. A leaf of no bytes is never looked at. */
typedef struct tc_layout {
    size_t count;
    const ptrdiff_t *ends; /* the bytes of this leaf and of all before it */
    const ptrdiff_t *itemsizes, *ndims;
    const ptrdiff_t *shape_at; /* an index into `shapes` */
    const ptrdiff_t *shapes;
} tc_layout;

/* How to walk a leaf that is not contiguous, aligned and in native byte order. */
typedef struct tc_steps {
    const ptrdiff_t *strides; /* or NULL for C order, with `step` bytes from value to value */
    ptrdiff_t step;
    int swap_bytes;
} tc_steps;

/* Where one leaf is. Most need no `steps`. NULL `data` stands for zeros. */
typedef struct tc_site {
    char *data;
    const tc_steps *steps;
} tc_site;

static inline size_t tc_start_of(const tc_layout *layout, size_t leaf) {
    return leaf ? (size_t)layout->ends[leaf - 1] : 0;
}

static inline size_t tc_total_bytes(const tc_layout *layout) {
    return tc_start_of(layout, layout->count);
}

/* The first leaf that ends after byte `position`. */
static inline size_t tc_leaf_at(const tc_layout *layout, size_t position) {
    size_t low = 0, high = position ? layout->count : 0;
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        if ((size_t)layout->ends[middle] > position)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static inline int tc_swap_of(tc_site site) { return site.steps ? site.steps->swap_bytes : 0; }

/* The leaf as the C API describes arrays. `strides` has room for its dimensions. */
static inline tc_array tc_array_at(const tc_layout *layout, size_t leaf, tc_site site,
                                   ptrdiff_t *strides) {
    tc_array a = {site.data,
                  layout->shapes + layout->shape_at[leaf],
                  site.steps ? site.steps->strides : NULL,
                  (size_t)layout->itemsizes[leaf],
                  (int)layout->ndims[leaf],
                  tc_swap_of(site)};
    if (site.steps && !a.strides && site.steps->step != (ptrdiff_t)a.itemsize) {
        tc_fill_strides(strides, NULL, a.ndim, a.shape, site.steps->step);
        a.strides = strides;
    }
    return a;
}

/* Builds a layout from arrays that C code describes. It also holds the sites of several trees of
 * that layout, such as a copy's targets and sources. Each tree's sites are called a column. */
typedef struct tc_listing {
    tc_layout layout;
    size_t capacity, dims_used;
    ptrdiff_t *numbers;
    tc_site *sites;
    tc_steps *steps;
} tc_listing;

/* Allocates room for `capacity` leaves with `num_dims` dimensions in all. Free `numbers` later. */
tc_status tc_open_listing(tc_listing *listing, size_t capacity, size_t num_dims,
                          size_t num_columns);

/* Forgets the leaves, and keeps the room. */
static inline void tc_clear_listing(tc_listing *listing) {
    listing->layout.count = listing->dims_used = 0;
}

/* Appends a leaf with the shape and itemsize of `model`, which has been checked. */
tc_status tc_list_leaf(tc_listing *listing, const tc_array *model);

/* Sets a leaf's site in one column. The strides of `a` must outlive the listing. A negative `ndim`
 * stands for an absent leaf. */
void tc_list_site(tc_listing *listing, size_t column, size_t leaf, const tc_array *a);

static inline tc_site *tc_column(const tc_listing *listing, size_t column) {
    return listing->sites + column * listing->capacity;
}

#endif
