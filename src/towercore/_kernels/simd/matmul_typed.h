/* Packs a matrix into panels, and chooses between the products of packed and unpacked matrices. It
 * uses move.h, packed_typed.h and unpacked_typed.h. */
#include "move.h"
#include "packed_typed.h"
#include "unpacked_typed.h"

/* Packs a whole panel whose columns are each contiguous, and at least a vector long. */
static void turn_panel(char *dst, const char *src, ptrdiff_t col, size_t depth) {
    enum { SIDE = QUAD_BYTES / sizeof(real) };
    const size_t bytes = depth * sizeof(real);
    for (size_t first = 0; first < PANEL_COLS; first += SIDE) {
        const char *from[SIDE];
        TC_UNROLL
        for (size_t i = 0; i < SIDE; i++)
            from[i] = src + (ptrdiff_t)(first + i) * col;
        for (size_t at = 0; at < bytes; at += TC_VECTOR_BYTES) {
            const size_t start = TC_MIN(at, bytes - TC_VECTOR_BYTES); /* The last one overlaps. */
            TC_UNROLL
            for (size_t i = 0; i < SIDE; i++)
                if (at % TC_LINE_BYTES == 0)
                    __builtin_prefetch(tc_ahead(from[i] + at, 2 * SIDE * col));
            turn(dst + start * PANEL_COLS + first * sizeof(real), PANEL_ROW_BYTES, from, start,
                 sizeof(real), true);
        }
    }
}

static void pack(void *panels, const char *b, ptrdiff_t row, ptrdiff_t col, size_t depth,
                 size_t cols) {
    size_t whole = cols / PANEL_COLS, rest = cols % PANEL_COLS;
    real *last = (real *)panels + whole * depth * PANEL_COLS;
    if (rest)
        memset(last, 0, depth * PANEL_COLS * sizeof(real));
    for (size_t p = 0; p < whole + (rest != 0); p++) {
        char *dst = (char *)((real *)panels + p * depth * PANEL_COLS);
        const char *src = b + (ptrdiff_t)(p * PANEL_COLS) * col;
        const size_t width = p < whole ? PANEL_COLS : rest;
        const tc_axis down = {(ptrdiff_t)depth, PANEL_ROW_BYTES, row};
        const tc_axis across = {(ptrdiff_t)width, sizeof(real), col};
        if (col == sizeof(real)) /* each row of the panel is one run */
            tc_move(dst, PANEL_ROW_BYTES, src, row, depth, width * sizeof(real));
        else if (row == sizeof(real) && width == PANEL_COLS && depth >= LANES)
            turn_panel(dst, src, col, depth);
        else
            tc_transpose(&(tc_transposition){
                dst, src, sizeof(real), {&down, 1, 0, depth}, {&across, 1, 0, width}, false});
    }
}

/* From this many rows, an unpacked B is packed a block at a time, just before it is used. */
#define MIN_PACKING_ROWS(p) ((p)->depth_step == 1 ? 24 : 8)
#define BLOCK_COLS (256 / sizeof(real))
#define BLOCK_DEPTH 128

static __attribute__((noinline)) void product_by_blocks(const tc_product *p) {
    _Alignas(TC_LINE_BYTES) real block[BLOCK_DEPTH * BLOCK_COLS];
    const size_t cols = p->cols - p->padding;
    const size_t step = tc_ceil_div(p->depth, tc_ceil_div(p->depth, BLOCK_DEPTH));
    tc_product rest = *p;
    rest.c_offset += cols, rest.cols = p->padding;
    rest.bias = p->bias ? (const real *)p->bias + cols : NULL;
    start_results(&rest);
    for (size_t col = 0; col < cols; col += BLOCK_COLS) {
        tc_product part = *p;
        part.c_offset += col, part.cols = TC_MIN(BLOCK_COLS, cols - col), part.panels = block;
        part.bias = p->bias ? (const real *)p->bias + col : NULL;
        for (size_t k = 0; k < p->depth; k += step, part.a_offset += step, part.accumulate = true) {
            part.panel_depth = TC_MIN(step, p->depth - k);
            pack(block,
                 (const char *)((const real *)p->panels + k * p->depth_step + col * p->panel_depth),
                 (ptrdiff_t)(p->depth_step * sizeof(real)),
                 (ptrdiff_t)(p->panel_depth * sizeof(real)), part.panel_depth, part.cols);
            product_block(&part, 0, p->rows, 0, part.panel_depth, NULL);
        }
    }
}

static void product(const tc_product *p) {
    if (!p->depth_step)
        packed_product(p);
    else if (p->rows)
        (p->depth && p->rows >= MIN_PACKING_ROWS(p) ? product_by_blocks : unpacked_product)(p);
}
