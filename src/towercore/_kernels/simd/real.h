/* Vectors of the floating-point type that REAL_BITS selects, and their elementary functions. The
 * including file defines REAL_BITS as 32 or 64. It uses vector.h. */
#ifndef TC_REAL_H
#define TC_REAL_H

#include <math.h>

#include "vector.h"

#if REAL_BITS == 32
typedef float real;
typedef uint32_t real_bits;
#define FRACTION_BITS 23
#define EXP_LIMIT 87 /* e to this power, and its inverse, are normal numbers */
#define EXP_TERMS 7  /* the next Taylor term is under half a unit in the last place */
#define SQRT __builtin_sqrtf
#else
typedef double real;
typedef uint64_t real_bits;
#define FRACTION_BITS 52
#define EXP_LIMIT 708
#define EXP_TERMS 13
#define SQRT __builtin_sqrt
#endif

typedef real vec __attribute__((vector_size(TC_VECTOR_BYTES)));
typedef real_bits vec_bits __attribute__((vector_size(TC_VECTOR_BYTES)));
typedef real loose_vec __attribute__((vector_size(TC_VECTOR_BYTES), aligned(1), may_alias));

#define LANES (TC_VECTOR_BYTES / sizeof(real))

TC_INLINE vec load(const real *from) { return *(const loose_vec *)from; }

TC_INLINE void store(real *to, vec value) { *(loose_vec *)to = value; }

/* Subtracting zero, unlike adding it, keeps -0 and so compiles to a plain broadcast. */
TC_INLINE vec splat(real value) { return value - (vec){0}; }

/* a * b + c, fused where the instruction set can. It is spelt out, and contraction is off, so that
 * the compiler's choices cannot make one tile shape round differently from another. */
TC_INLINE vec madd(vec a, vec b, vec c) { return TC_PASTE(tc_madd, REAL_BITS)(a, b, c); }

TC_INLINE vec where(vec_bits condition, vec yes, vec no) {
    return (vec)((condition & (vec_bits)yes) | (~condition & (vec_bits)no));
}

/* NaN passes through. */
TC_INLINE vec clamp(vec x, real limit) {
    return TC_PASTE(tc_max, REAL_BITS)(splat(-limit), TC_PASTE(tc_min, REAL_BITS)(splat(limit), x));
}

/* For |x| <= EXP_LIMIT, returns `rest` and sets `power`, with exp(x) = power * (1 + rest). */
TC_INLINE vec exp_parts(vec x, vec *power) {
    static const double inverse_factorial[] = {1,
                                               1,
                                               1. / 2,
                                               1. / 6,
                                               1. / 24,
                                               1. / 120,
                                               1. / 720,
                                               1. / 5040,
                                               1. / 40320,
                                               1. / 362880,
                                               1. / 3628800,
                                               1. / 39916800,
                                               1. / 479001600,
                                               1. / 6227020800};
    /* ln 2 in two pieces. The first has few bits, so that its product with n is exact. */
    const double ln2_high = 355. / 512, ln2_low = -2.1219444005469058e-4;
    /* Adding this leaves round(x / ln 2) in the low bits of the fraction. */
    const vec shifter = splat((real)(1.5 * (double)((real_bits)1 << FRACTION_BITS)));
    vec shifted = madd(x, splat((real)1.4426950408889634), shifter), n = shifted - shifter;
    vec r = madd(n, splat((real)-ln2_low), madd(n, splat((real)-ln2_high), x));
    vec series = splat((real)inverse_factorial[EXP_TERMS]);
    TC_UNROLL
    for (int k = EXP_TERMS - 1; k >= 2; k--)
        series = madd(series, r, splat((real)inverse_factorial[k]));
    *power = (vec)(((vec_bits)shifted << FRACTION_BITS) + (vec_bits)splat(1));
    return madd(series, r * r, r);
}

TC_INLINE vec vec_exp(vec x) {
    vec power, rest = exp_parts(clamp(x, EXP_LIMIT), &power);
    return madd(rest, power, power);
}

TC_INLINE vec vec_sigmoid(vec x) { return 1 / (1 + vec_exp(-x)); }

/* This uses exp(2x) - 1, which keeps its relative accuracy near 0. Past 20, tanh rounds to 1. */
TC_INLINE vec vec_tanh(vec x) {
    vec power, rest = exp_parts(clamp(x + x, 40), &power);
    vec e = madd(rest, power, power - 1);
    return e / (e + 2);
}

#endif
