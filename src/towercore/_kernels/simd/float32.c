/* The loops of neural networks, in float32. */
#define REAL_BITS 32
#define TABLE TC_FOR_ISA(tc_float32)
#include "real_table.h"
