/* Lays out a built-in cell's records, and packs its weights into the panels that products read. */
#include "cell_weights.h"

#include <string.h>

size_t tc_unit_block(size_t itemsize) {
    return TC_MAX(tc_panel_cols(itemsize), TC_LINE_BYTES / itemsize);
}

static size_t padded(const tc_cell *cell, size_t width) {
    const size_t block = tc_unit_block(cell->itemsize);
    return tc_ceil_div(width, block) * block;
}

/* An odd number of cache lines, so that neighbouring rows fall in different cache sets. */
static size_t odd_lines(size_t values, size_t itemsize) {
    size_t line = TC_LINE_BYTES / itemsize;
    return (values / line | 1) * line;
}

void tc_lay_out_cell(tc_cell *cell) {
    bool lstm = cell->kind == TC_LSTM_CELL, basic = cell->kind == TC_BASIC_CELL;
    tc_cell_layout at = {.units = padded(cell, cell->units),
                         .outputs = padded(cell, cell->outputs),
                         .num_gates = basic  ? 1
                                      : lstm ? 4
                                             : 3};
    size_t projection = cell->projected ? at.units + at.outputs : 0;
    at.h_in = (basic ? 1 : 4) * at.units;
    at.c_in = at.h_in + at.outputs;
    at.unprojected = at.c_in + (lstm ? at.units : 0);
    at.unclipped = at.unprojected + at.units;
    at.record_size = odd_lines(at.unprojected + projection, cell->itemsize);
    at.d_projected = at.h_in + (cell->has_peepholes ? 3 * at.units : 0);
    at.d_unprojected = at.d_projected + at.outputs;
    at.delta_size = odd_lines(at.d_projected + projection, cell->itemsize);
    cell->at = at;
}

/* The packed weights start with the biases, the candidate's bias and the three peepholes. This is
 * their length, counted in padded gates. */
static size_t vector_gates(const tc_cell *cell) { return cell->at.num_gates + 1 + 3; }

size_t tc_packed_size(const tc_cell *cell, bool backward) {
    const tc_cell_layout *at = &cell->at;
    const size_t gate = backward ? cell->units * (padded(cell, cell->inputs) + at->outputs)
                                 : (tc_column_size(cell->format, cell->inputs) +
                                    tc_column_size(cell->format, cell->outputs)) *
                                       at->units;
    const size_t projection = backward ? cell->outputs * at->units
                                       : tc_column_size(cell->format, cell->units) * at->outputs;
    const size_t matrices = at->num_gates * gate + (cell->projected ? projection : 0);
    return vector_gates(cell) * at->units + (cell->is_unpacked ? 0 : matrices);
}

typedef struct packing {
    const tc_team *team;
    const tc_cell *cell;
    bool transposes;
    char *next; /* where the next matrix goes */
} packing;

static const void *pack_narrow(packing *p, const char *matrix, const float *scales, size_t rows,
                               size_t num_gates, size_t width) {
    const tc_format format = p->cell->format;
    const size_t cols = padded(p->cell, width), size = tc_weight_size(format, sizeof(float));
    const char *start = p->next;
    for (size_t gate = 0; gate < num_gates; gate++) {
        tc_narrow[format]->pack(p->next, matrix + gate * width * size, num_gates * width,
                                scales ? scales + gate * width : NULL, rows, width, cols);
        p->next += cols * tc_column_size(format, rows) * sizeof(float);
    }
    return start;
}

/* Packs a matrix of `rows` by `num_gates * width`, and returns where it is. */
static const void *pack(packing *p, const char *matrix, const float *scales, size_t rows,
                        size_t num_gates, size_t width) {
    if (p->cell->format != TC_PLAIN_WEIGHTS)
        return pack_narrow(p, matrix, scales, rows, num_gates, width);
    const size_t size = p->cell->itemsize, panel = tc_panel_cols(size), all = num_gates * width;
    const ptrdiff_t down = (ptrdiff_t)(p->cell->is_transposed ? size : all * size);
    const ptrdiff_t across = (ptrdiff_t)(p->cell->is_transposed ? rows * size : size);
    if (p->cell->is_unpacked)
        return matrix;
    /* Gates are packed one by one only where padding comes between them. */
    const size_t pieces = p->transposes || padded(p->cell, width) == width ? 1 : num_gates;
    const size_t depth = p->transposes ? all : rows, cols = p->transposes ? rows : all / pieces;
    const size_t written = depth * tc_ceil_div(cols, panel) * panel * size;
    const size_t bytes = depth * padded(p->cell, cols) * size;
    const char *start = p->next;
    for (size_t i = 0; i < pieces; i++, p->next += bytes) {
        tc_pack_matrix(p->team, size, p->next, matrix + (ptrdiff_t)(i * cols) * across,
                       p->transposes ? across : down, p->transposes ? down : across, depth, cols);
        memset(p->next + written, 0, bytes - written);
    }
    return start;
}

/* Adds a gate of `vector`, if there is one, to the padded gate `to` of `sums`. */
static void add_gate(const tc_cell *cell, char *sums, size_t to, const char *vector, size_t gate) {
    const size_t size = cell->itemsize;
    sums += to * cell->at.units * size;
    if (vector)
        tc_real_reduce(size)->add(sums, sums, vector + gate * cell->units * size, cell->units);
}

static void pack_vectors(tc_cell *cell, const tc_cell_parameters *weights, char *packed) {
    const size_t num_gates = cell->at.num_gates, gate_bytes = cell->at.units * cell->itemsize;
    memset(packed, 0, vector_gates(cell) * gate_bytes);
    for (size_t gate = 0; gate < num_gates; gate++) {
        const bool is_candidate = cell->kind == TC_GRU_AFTER_CELL && gate == 2;
        add_gate(cell, packed, is_candidate ? num_gates : gate, weights->recurrent_bias, gate);
        add_gate(cell, packed, gate, weights->bias, gate);
    }
    for (size_t unit = 0; cell->kind == TC_LSTM_CELL && unit < cell->units; unit++) {
        if (cell->itemsize == sizeof(float))
            ((float *)packed)[cell->at.units + unit] += (float)cell->forget_bias;
        else
            ((double *)packed)[cell->at.units + unit] += cell->forget_bias;
    }
    for (size_t gate = 0; gate < 3; gate++)
        add_gate(cell, packed, num_gates + 1 + gate, weights->peepholes, gate);
    cell->bias = packed;
    cell->candidate_bias = packed + num_gates * gate_bytes;
    cell->peepholes = cell->has_peepholes ? packed + (num_gates + 1) * gate_bytes : NULL;
}

void tc_pack_cell(const tc_team *team, tc_cell *cell, const tc_cell_parameters *weights,
                  bool backward, char *packed) {
    packing p = {team, cell, backward,
                 packed + vector_gates(cell) * cell->at.units * cell->itemsize};
    pack_vectors(cell, weights, packed);
    cell->kernel = pack(&p, weights->kernel, weights->kernel_scales, cell->inputs,
                        cell->at.num_gates, cell->units);
    cell->recurrent = pack(&p, weights->recurrent, weights->recurrent_scales, cell->outputs,
                           cell->at.num_gates, cell->units);
    if (cell->projected)
        cell->projection = pack(&p, weights->projection, weights->projection_scales, cell->units, 1,
                                cell->outputs);
}
