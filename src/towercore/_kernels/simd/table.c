/* Gathers one instruction set's loops. */
#include "vector.h"

#define QUOTE_(name) #name
#define QUOTE(name) QUOTE_(name)

const tc_loops TC_FOR_ISA(tc_loops) = {
    .isa = QUOTE(TC_ISA),
    .copy = &TC_FOR_ISA(tc_copy),
    .reduce = TC_FOR_ISA(tc_reduce),
    .float32 = &TC_FOR_ISA(tc_float32),
    .float64 = &TC_FOR_ISA(tc_float64),
};
