/* The loops of neural networks, in float64. */
#define REAL_BITS 64
#define TABLE TC_FOR_ISA(tc_float64)
#include "real_table.h"
