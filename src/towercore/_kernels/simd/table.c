/* Gathers one instruction set's loops. */
#include "move.h"

#define QUOTE_(name) #name
#define QUOTE(name) QUOTE_(name)

const tc_loops TC_FOR_ISA(tc_loops) = {
    .isa = QUOTE(TC_ISA),
    .copy = &TC_PASTE(tc_copy, TC_COPY_ISA),
    .wide_transpose = TC_FOR_ISA(tc_transposing),
    .reduce = TC_PASTE(tc_reduce, TC_COPY_ISA),
    .float32 = &TC_FOR_ISA(tc_float32),
    .float64 = &TC_FOR_ISA(tc_float64),
    .elementwise = &TC_FOR_ISA(tc_elementwise),
    .float16 = &TC_FOR_ISA(tc_float16),
};
