# Declares the C drivers that program.pyx calls. Their headers document each name.

from libc.stdint cimport int32_t

from towercore cimport tc_status, tc_team
from towercore._kernels.library cimport tc_place


cdef extern from "drivers/program_file.h" nogil:
    ctypedef struct tc_sequence:
        char *data
        ptrdiff_t step, row
        const ptrdiff_t *first_rows

    ctypedef struct tc_rows:
        size_t steps, batch, itemsize
        const unsigned char *active
        bint flush_denormals

    ctypedef struct tc_product:
        size_t depth, cols

    ctypedef struct tc_outer_sum:
        size_t rows, cols, c_row_bytes
        char *c
        void *b_sums

    ctypedef struct tc_room:
        pass

    ctypedef enum tc_activation:
        pass

    ctypedef enum tc_format:
        TC_PLAIN_WEIGHTS, TC_FLOAT16_WEIGHTS, TC_INT16_WEIGHTS, TC_INT8_WEIGHTS

    ctypedef struct tc_matrix:
        tc_format format
        size_t itemsize, depth, cols
        const char *data
        ptrdiff_t row, col
        const float *scales
        const void *bias

    ctypedef struct tc_dense:
        tc_product product
        tc_format format
        tc_activation activation

    const void *tc_active
    const size_t TC_MAX_INTEGER_DEPTH
    size_t tc_packed_bytes(const tc_matrix *)
    tc_dense tc_pack_dense(const tc_team *, const tc_matrix *, char *)
    tc_status tc_matmul(const tc_team *, const tc_rows *, tc_sequence, tc_sequence, tc_dense)
    tc_status tc_outer_sums(const tc_team *, const tc_place *, const tc_rows *, tc_sequence,
                            tc_sequence, tc_outer_sum)

    ctypedef enum tc_cell_kind:
        TC_BASIC_CELL, TC_LSTM_CELL, TC_GRU_AFTER_CELL

    ctypedef struct tc_cell_parameters:
        char *kernel
        char *recurrent
        char *bias
        char *recurrent_bias
        char *peepholes
        char *projection
        const float *kernel_scales
        const float *recurrent_scales
        const float *projection_scales

    ctypedef struct tc_cell_layout:
        size_t units, outputs, num_gates, record_size

    ctypedef struct tc_cell:
        tc_cell_kind kind
        tc_format format
        size_t itemsize, inputs, units, outputs
        bint projected, has_peepholes, uses_relu, is_transposed, is_unpacked
        double forget_bias, cell_clip, projection_clip
        tc_cell_layout at

    void tc_lay_out_cell(tc_cell *)
    size_t tc_packed_size(const tc_cell *, bint)
    void tc_pack_cell(const tc_team *, tc_cell *, const tc_cell_parameters *, bint, char *)

    ctypedef struct tc_unroll:
        tc_sequence x, records
        bint starts_at_zero, drops_d_state

    ctypedef struct tc_value:
        size_t size, itemsize, made_by, last_read_by
        bint is_given
        tc_sequence rows
        ptrdiff_t item_stride

    ctypedef struct tc_carried:
        size_t bytes
        const char *before
        const char *start
        char *after

    ctypedef enum tc_operation_kind:
        TC_LOAD_STATE, TC_STORE_STATE, TC_COPY_ROWS, TC_CONVERT_ROWS, TC_ADD_ROWS, TC_MULTIPLY_ROWS
        TC_LOOK_UP, TC_PRODUCT, TC_CELL_FORWARD, TC_CELL_BACKWARD, TC_CALL, TC_GRAPH, TC_GATHER
        TC_MAP, TC_FOLD, TC_INNER_SEQUENCE

    ctypedef struct tc_cell_pass:
        const tc_cell *cell
        tc_unroll whole
        bint keeps_records, adds_to_target
        tc_cell_parameters sums

    ctypedef struct tc_stretch:
        int32_t count

    ctypedef struct tc_detail:
        const char *table "look_up.table"
        size_t num_ids "look_up.num_ids"
        tc_dense dense "product.dense"
        size_t vectors "product.vectors"
        size_t stride "product.stride"
        const tc_stretch *stretches "gather.stretches"
        size_t num_stretches "gather.count"
        tc_cell_pass cell_pass

    ctypedef struct tc_operation:
        tc_operation_kind kind
        size_t source, other, target, first_carried, num_carried
        tc_detail detail

    ctypedef struct tc_run:
        tc_operation *operations
        tc_value *values
        tc_carried *carried
        size_t num_operations, num_values, num_carried
        bint is_backward, is_odd_call
        size_t steps, batch, chunk_steps, buffer_steps, tile_rows, ring_steps, segment_steps
        const unsigned char *active
        const unsigned char *resets
        const ptrdiff_t *slots

    size_t tc_lay_out_run(tc_run *, size_t first, size_t end, char *memory)
    tc_sequence tc_rows_from(const tc_run *, const tc_value *, size_t start)
    tc_status tc_run_chunk(const tc_team *, tc_run *, size_t first, size_t end, size_t start,
                           tc_room *)
    size_t tc_cost_of_operation(const tc_run *, const tc_operation *)
    void tc_free_room(tc_room *)
    const size_t TC_STEP_ROWS

    ctypedef struct tc_saved_program:
        tc_run run
        size_t *outputs
        size_t num_outputs, num_ids, description_at, description_bytes

    const size_t TC_FILE_VERSION, TC_MAX_FILE_BYTES, TC_MAX_OPERATIONS, TC_MAX_ITEMS
    tc_status tc_read_program(const char *, size_t, tc_saved_program *, const char **problem)
    void tc_free_program(tc_saved_program *)
