/* Copies listed rows of a strided array to and from flat memory, where they lie end to end. */
#ifndef TC_ROWS_H
#define TC_ROWS_H

#include "leaves.h"
#include "team.h"

static inline size_t tc_row_bytes(const tc_array *a) {
    size_t bytes = a->itemsize;
    for (int d = 1; d < a->ndim; d++)
        bytes *= (size_t)a->shape[d];
    return bytes;
}

/* `flat` is in native byte order. tc_write_rows may swap its bytes in place. */
void tc_read_rows(const tc_array *a, const ptrdiff_t *rows, size_t count, char *flat);
void tc_write_rows(const tc_array *a, const ptrdiff_t *rows, size_t count, char *flat);

/* One or more rows of a leaf, in ascending order, and where they go. */
typedef struct tc_row_read {
    const tc_layout *layout;
    size_t leaf;
    tc_site site;
    const ptrdiff_t *rows;
    size_t count;
    char *flat;
} tc_row_read;

/* Shares the reads out among a team. */
void tc_read_all_rows(const tc_team *team, const tc_row_read *reads, size_t count);

/* Adds one row after another, and rounds each sum to the dtype, as np.add.at does. */
void tc_add_to_rows(const tc_array *a, tc_dtype dtype, const ptrdiff_t *rows, size_t count,
                    const char *flat);

/* A stable counting sort: `rows` gets the numbers of the rows in order of their keys. `starts` gets
 * the place of each key's first row, and then `count`. `cursors` is scratch, with an item for each
 * key. Returns the first row whose key is out of range, or else `count`. It stays in bounds even if
 * another thread changes the keys. */
size_t tc_sort_rows(const int64_t *keys, size_t count, size_t num_keys, ptrdiff_t *rows,
                    ptrdiff_t *starts, ptrdiff_t *cursors);

#endif
