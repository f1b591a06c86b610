/* Matrix products on packed panels. Rows are given by address, so that strided and ragged sequences
 * need no copy. It uses tile_typed.h. */
#include "tile_typed.h"

static void tile_1(const tile *t, size_t panels) { run_tile_of(t, 1, panels, 1); }
static void tile_2(const tile *t, size_t panels) { run_tile_of(t, 2, panels, 1); }
static void tile_3(const tile *t, size_t panels) { run_tile_of(t, 3, panels, 1); }
static void tile_4(const tile *t, size_t panels) { run_tile_of(t, 4, panels, 1); }
static void tile_5(const tile *t, size_t panels) { run_tile_of(t, 5, panels, 1); }
static void tile_6(const tile *t, size_t panels) { run_tile_of(t, 6, panels, 1); }

static const tile_loop tiles[] = {NULL, tile_1, tile_2, tile_3, tile_4, tile_5, tile_6};
_Static_assert(sizeof tiles / sizeof *tiles == TC_TILE_ROWS + 1, "a loop for each height");

/* Goes across B in strips of a tile's width, and down each strip with all of the rows. Meanwhile
 * each tile prefetches a part of the next strip. `next` is what follows the last strip, or NULL. */
static void product_block(const tc_product *p, size_t first_row, size_t rows, size_t k,
                          size_t depth, const void *next) {
    tile t = {
        .a_offset = p->a_offset + k, .depth = depth, .panel_size = p->panel_depth * PANEL_COLS};
    t.mode = k || p->accumulate ? FROM_C : p->bias ? FROM_BIAS : FROM_ZERO;
    /* Tiles of even height: 16 rows are 6 + 5 + 5, since a short tile cannot fill the FMA units. */
    size_t num_tiles = 1, height = rows, num_taller = 0;
    t.upcoming_step = TC_MIN(TC_LINE_BYTES, 2 * WEIGHT_ROW_BYTES);
    if (rows > TC_TILE_ROWS) { /* Divisions would slow a small step down. */
        num_tiles = tc_ceil_div(rows, TC_TILE_ROWS);
        height = rows / num_tiles, num_taller = rows % num_tiles;
        t.upcoming_step = TC_MIN(TC_LINE_BYTES, tc_ceil_div(2 * WEIGHT_ROW_BYTES, num_tiles));
    }
    static const size_t widest[] = {0,
                                    TILE_PANELS(1),
                                    TILE_PANELS(2),
                                    TILE_PANELS(3),
                                    TILE_PANELS(4),
                                    TILE_PANELS(5),
                                    TILE_PANELS(6)};
    const size_t most = widest[height + (num_taller != 0)];
    for (size_t col = 0, width; col < p->cols; col += width) {
        const size_t left = p->cols - col;
        size_t panels = TC_MIN(most, left / PANEL_COLS);
        if (panels > 2 && left / PANEL_COLS == panels + 1)
            panels--; /* The last tile would otherwise have just one panel, which is slow. */
        width = panels ? panels * PANEL_COLS : left;
        t.a = p->a + first_row;
        t.c = p->c + first_row;
        t.c_offset = p->c_offset + col;
        t.b = (const weight *)p->panels + col * p->panel_depth + k * PANEL_COLS;
        t.bias = p->bias ? (const real *)p->bias + col : NULL;
        t.upcoming = width < left ? t.b + width * p->panel_depth : next ? next : t.b;
        for (size_t i = 0; i < num_tiles; i++) {
            const size_t tile_rows = height + (i < num_taller);
            pending next_c = {t.c,
                              num_tiles > 1 && width < left ? tile_rows : 0,
                              (t.c_offset + width) * sizeof(real),
                              width * sizeof(real),
                              4,
                              0};
            t.pending = &next_c;
            if (panels)
                tiles[tile_rows](&t, panels);
            else
                edge_tile(tiles[tile_rows], t, tile_rows, left);
            t.a += tile_rows;
            t.c += tile_rows;
            t.upcoming = tc_ahead(t.upcoming, depth / 2 * t.upcoming_step);
        }
    }
}

static void packed_product(const tc_product *p) {
    if (!p->rows)
        return;
    /* A single tile uses each value of B once, so blocking would only break up its stream. */
    if (p->rows <= TC_TILE_ROWS) {
        product_block(p, 0, p->rows, 0, p->depth, NULL);
        return;
    }
    const size_t depth_blocks = (p->depth + TC_BLOCK_DEPTH / 2) / TC_BLOCK_DEPTH;
    const size_t depth_step = tc_ceil_div(p->depth, TC_MAX(1, depth_blocks));
    /* A block of A takes a quarter of L2 at most. */
    const size_t most_rows =
        tc_l2_bytes / 4 / sizeof(real) / TC_MAX(depth_step, TC_BLOCK_DEPTH / 2);
    const size_t row_step = tc_ceil_div(p->rows, tc_ceil_div(p->rows, TC_MAX(48, most_rows)));
    for (size_t row = 0; row < p->rows; row += row_step) {
        size_t k = 0;
        do {
            const size_t end = TC_MIN(k + depth_step, p->depth);
            const void *next = end < p->depth ? (const weight *)p->panels + end * PANEL_COLS
                               : row + row_step < p->rows ? p->panels
                                                          : p->upcoming;
            product_block(p, row, TC_MIN(row_step, p->rows - row), k, end - k, next);
            k = end;
        } while (k < p->depth);
    }
}
