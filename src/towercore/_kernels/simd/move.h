/* Strided moves of items of any size, which copy.c provides to the other loops. */
#ifndef TC_MOVE_H
#define TC_MOVE_H

#include "vector.h"

#define tc_move TC_FOR_ISA(tc_move)
#define tc_transpose TC_FOR_ISA(tc_transpose)

void tc_move(char *dst, ptrdiff_t dst_step, const char *src, ptrdiff_t src_step, size_t n,
             size_t size);
void tc_transpose(const tc_transposition *transposition);

#endif
