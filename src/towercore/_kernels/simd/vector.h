/* What the loops know of the instruction set that they are compiled for.
 *
 * The build names one header of isa/ in TC_ISA_HEADER, and no loop tests for a CPU's
 * features. That header defines all of the following, and nothing here stands in for one that is
 * missing.
 *
 *   TC_ISA               its name in the table of loops
 *   TC_COPY_ISA          the instruction set whose copy.c and reduce.c it uses
 *   TC_VECTOR_BYTES      the width of tc_bytes, tc_f32 and tc_f64
 *   TC_TILE_ROWS         the most rows in a tile of a matrix product
 *   TC_TILE_SUMS         the most vectors in such a tile, which are held in registers
 *   TC_BLOCK_DEPTH       about how much of the summed dimension a tile covers at once
 *   TC_FETCH_STEPS       how many steps ahead a tile fetches B into L1; 0 if B stays there
 *   tc_madd_32, _64      a * b + c, with one rounding if the instruction set has FMA
 *   tc_min_32, tc_max_32, _64   clamp x to a limit, and give NaN where x is NaN
 *   tc_bypass_store      an aligned store that does not read the line into the cache
 *   tc_bypass_fence      orders those stores before later ones
 *   tc_zip               interleaves the low halves of each quad of 16 bytes, and the high halves
 *   tc_load_quad         loads the first quad of a vector
 *   tc_store_quads       stores the first quad, or all of them `step` bytes apart
 *   tc_widen_halves      loads a vector of float32 from float16 values, exactly, subnormal ones too
 *   TC_HALF_LANES        how many float16 values tc_load_halves and tc_store_halves convert, or 0
 *                        if there are no such instructions. Only a TC_COPY_ISA needs these three.
 */
#ifndef TC_VECTOR_H
#define TC_VECTOR_H

#include <stdint.h>
#include <string.h>

#include "loops.h"

#define TC_PASTE_(a, b) a##_##b
#define TC_PASTE(a, b) TC_PASTE_(a, b)
#define TC_FOR_ISA(name) TC_PASTE(name, TC_ISA)

#define TC_INLINE static inline __attribute__((always_inline))
/* TC_INDEPENDENT says that a loop's iterations are independent, though its pointers may be equal.
 * Both are hints, and Clang would warn wherever it does not follow one. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#define TC_UNROLL _Pragma("clang loop unroll(full)")
#define TC_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define TC_UNROLL _Pragma("GCC unroll 16")
#define TC_INDEPENDENT _Pragma("GCC ivdep")
#endif

#include TC_ISA_HEADER

/* Copies one cache line to an aligned `dst` without reading `dst` into the cache. */
TC_INLINE void tc_bypass_line(char *dst, const char *src) {
    TC_UNROLL
    for (size_t i = 0; i < TC_LINE_BYTES; i += TC_VECTOR_BYTES)
        tc_bypass_store(dst + i, *(const tc_bytes *)(src + i));
}

/* A prefetch past the end of an array is harmless, but forming its pointer in C is not. */
TC_INLINE const void *tc_ahead(const void *start, ptrdiff_t bytes) {
    return (const void *)((uintptr_t)start + (uintptr_t)bytes);
}

extern const tc_copy_loops TC_PASTE(tc_copy, TC_COPY_ISA);
extern const tc_reduce_loops TC_PASTE(tc_reduce, TC_COPY_ISA)[];
extern const tc_real_loops TC_FOR_ISA(tc_float32), TC_FOR_ISA(tc_float64);
extern const tc_narrow_loops TC_FOR_ISA(tc_float16);
extern const tc_elementwise_loops TC_FOR_ISA(tc_elementwise);

#endif
