/* Matrix products with float16 weights. They use the loops of float32, which widen each weight as
 * they load it. */
#define REAL_BITS 32
#define HALF_WEIGHTS
#include "packed_typed.h"

/* The depth is padded to an even number, so that a column fills whole float32 values. */
static size_t even_depth(size_t depth) { return 2 * tc_column_size(TC_FLOAT16_WEIGHTS, depth); }

static void pack(void *panels, const void *b, size_t row, const float *scales, size_t depth,
                 size_t cols, size_t padded_cols) {
    (void)scales;
    memset(panels, 0, padded_cols * even_depth(depth) * sizeof(weight));
    for (size_t first = 0; first < cols; first += PANEL_COLS)
        for (size_t k = 0; k < depth; k++)
            memcpy((weight *)panels + first * even_depth(depth) + k * PANEL_COLS,
                   (const weight *)b + k * row + first,
                   TC_MIN(PANEL_COLS, cols - first) * sizeof(weight));
}

static void product(const tc_product *given) {
    tc_product p = *given;
    p.panel_depth = even_depth(p.panel_depth);
    packed_product(&p);
}

const tc_narrow_loops TC_FOR_ISA(tc_float16) = {.pack = pack, .product = product};
