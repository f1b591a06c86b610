/* Compiles the floating-point loops for REAL_BITS, and puts them in a table named TABLE. The
 * including file defines both. It uses the four files below. */
#include "cells_typed.h"
#include "matmul_typed.h"
#include "outer_typed.h"
#include "training_typed.h"

const tc_real_loops TABLE = {
    .itemsize = sizeof(real),
    .panel_cols = PANEL_COLS,
    .pack = pack,
    .product = product,
    .outer_sum = outer_sum,
    .cell = {[TC_BASIC_FORWARD] = basic_forward,
             [TC_BASIC_BACKWARD] = basic_backward,
             [TC_LSTM_FORWARD] = lstm_forward,
             [TC_LSTM_BACKWARD] = lstm_backward,
             [TC_GRU_AFTER_FORWARD] = gru_after_forward,
             [TC_GRU_AFTER_BACKWARD] = gru_after_backward,
             [TC_GRU_RESET_FORWARD] = gru_reset_forward,
             [TC_GRU_RESET_BACKWARD] = gru_reset_backward,
             [TC_GRU_BLEND_FORWARD] = gru_blend_forward,
             [TC_GRU_BLEND_BACKWARD] = gru_blend_backward},
    .activate = activate,
    .clip = clip,
    .clip_backward = clip_backward,
    .cross_entropy = cross_entropy,
    .sum_squares = sum_squares,
    .update = update,
};
