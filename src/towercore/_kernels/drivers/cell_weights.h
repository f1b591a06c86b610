/* A built-in cell: its sizes, and its weights as the products read them.
 *
 * Inside the kernels every gate, and the state, is padded with zeros to a multiple of
 * tc_unit_block, so that no loop has a tail. A padded unit stays at zero, and so does its gradient.
 */
#ifndef TC_CELL_WEIGHTS_H
#define TC_CELL_WEIGHTS_H

#include "matmul.h"

typedef enum tc_cell_kind {
    TC_BASIC_CELL,
    TC_LSTM_CELL,
    TC_GRU_AFTER_CELL, /* the reset gate applies after the recurrent product */
    TC_GRU_BEFORE_CELL
} tc_cell_kind;

/* A cell's parameters, or their gradients: contiguous, unpadded, and NULL where there is none. The
 * docstrings in nn/cells/_builtin.py give their shapes. */
typedef struct tc_cell_parameters {
    char *kernel, *recurrent, *bias, *recurrent_bias, *peepholes, *projection;
    const float *kernel_scales, *recurrent_scales, *projection_scales; /* of integer matrices */
} tc_cell_parameters;

/* For each step and batch row, the forward pass writes a record of what the backward pass needs.
 * The backward pass writes a row of deltas, which are the gradients of the products' results. Both
 * start with the gates. These are the offsets of the other parts, counted in values. */
typedef struct tc_cell_layout {
    size_t units, outputs; /* padded */
    size_t num_gates;
    size_t h_in, c_in, unprojected, unclipped, record_size;
    size_t d_projected, d_unprojected, delta_size;
} tc_cell_layout;

typedef struct tc_cell {
    tc_cell_kind kind;
    size_t itemsize;
    size_t inputs, units, outputs; /* unpadded; `outputs` differs only with a projection */
    bool projected, has_peepholes, uses_relu;
    tc_format format;   /* of its matrices; unless they are plain, it has no backward pass */
    bool is_transposed; /* whether its matrices and their gradients are transposed, as in PyTorch */
    bool is_unpacked;   /* whether products read those transposed matrices where they are */
    double forget_bias, cell_clip, projection_clip;
    tc_cell_layout at; /* set by tc_lay_out_cell */
    /* Set by tc_pack_cell. The matrices have padded columns and an unpadded depth. For the backward
     * pass they are transposed. */
    const void *kernel, *recurrent, *projection;
    const void *bias;           /* all that is added to each gate */
    const void *candidate_bias; /* the part that the reset gate of a TC_GRU_AFTER_CELL multiplies */
    const void *peepholes;
} tc_cell;

/* Units are padded, and shared among threads, in multiples of this many. */
size_t tc_unit_block(size_t itemsize);
/* Sets `cell->at` from the cell's kind, sizes and options. */
void tc_lay_out_cell(tc_cell *cell);

/* One of the cell's matrices as a pass multiplies by it: `depth` rows, and gates of `width` columns
 * that are `padded` apart. Going backward it has one gate. */
typedef struct tc_cell_matrix {
    const void *data;
    size_t depth, width, padded;
    bool backward;
} tc_cell_matrix;

/* Points a product, whose `cols` is already set, at part of a matrix: one gate's columns from `col`
 * on, and its rows from `k` on. */
static inline void tc_aim_product(tc_product *p, const tc_cell *cell, tc_cell_matrix m, size_t gate,
                                  size_t col, size_t k) {
    size_t at = (gate * m.padded + col) * tc_column_size(cell->format, m.depth) +
                k * tc_real(cell->itemsize)->panel_cols;
    p->panel_depth = m.depth;
    if (cell->is_unpacked) {
        p->depth_step = m.backward ? m.width : 1;
        p->panel_depth = m.backward ? 1 : m.depth;
        p->padding = p->cols - TC_MIN(p->cols, m.width - TC_MIN(m.width, col));
        at = (gate * m.width + TC_MIN(m.width, col)) * p->panel_depth + k * p->depth_step;
    }
    p->panels = (const char *)m.data + at * cell->itemsize;
}

/* How many values tc_pack_cell writes. */
size_t tc_packed_size(const tc_cell *cell, bool backward);

/* Packs the weights for one pass into `packed`, which starts a cache line, and points `cell` at
 * them. `weights` is only read. */
void tc_pack_cell(const tc_team *team, tc_cell *cell, const tc_cell_parameters *weights,
                  bool backward, char *packed);

#endif
