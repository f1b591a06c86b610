/* Strided moves and transposes, which several of the loops share. */
#ifndef TC_MOVE_H
#define TC_MOVE_H

#include "vector.h"

#define tc_move TC_PASTE(tc_move, TC_COPY_ISA)
#define tc_transpose TC_PASTE(tc_transposing, TC_COPY_ISA)

/* Copies `n` elements of `size` bytes, with a step in bytes on each side. */
void tc_move(char *dst, ptrdiff_t dst_step, const char *src, ptrdiff_t src_step, size_t n,
             size_t size);
void tc_transpose(const tc_transposition *transposition);
void TC_FOR_ISA(tc_transposing)(const tc_transposition *transposition);

/* A quad is a 128-bit lane of a vector, within which all instruction sets can shuffle. */
#define QUAD_BYTES 16

/* Loads a vector, or if not `wide` one quad, from each of 16 / size columns, and stores them as
 * rows. The square in each quad is transposed by log2(16 / size) rounds of interleaving. */
TC_INLINE void turn(char *dst, ptrdiff_t pitch, const char *const *src, size_t at,
                    const size_t size, const bool wide) {
    const int side = (int)(QUAD_BYTES / size);
    tc_bytes rows[QUAD_BYTES], zipped[QUAD_BYTES];
    TC_UNROLL
    for (int i = 0; i < side; i++)
        rows[i] = wide ? *(const tc_bytes *)(src[i] + at) : tc_load_quad(src[i] + at);
    TC_UNROLL
    for (int round = 0; round < __builtin_ctz((unsigned)side); round++) {
        TC_UNROLL
        for (int i = 0; i < side / 2; i++)
            tc_zip(rows[i], rows[i + side / 2], size, &zipped[2 * i], &zipped[2 * i + 1]);
        TC_UNROLL
        for (int i = 0; i < side; i++)
            rows[i] = zipped[i];
    }
    TC_UNROLL
    for (int i = 0; i < side; i++)
        tc_store_quads(dst + i * pitch, side * pitch, rows[i], wide);
}

#endif
