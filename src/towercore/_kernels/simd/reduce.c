/* The arithmetic of reductions. Every instruction set gives the same bits. */
#include "vector.h"

#define TYPE int8_t
#define SUFFIX int8
#define WRAPPING uint32_t
#include "reduce_typed.h"
#define TYPE int16_t
#define SUFFIX int16
#define WRAPPING uint32_t
#include "reduce_typed.h"
#define TYPE int32_t
#define SUFFIX int32
#define WRAPPING uint32_t
#include "reduce_typed.h"
#define TYPE int64_t
#define SUFFIX int64
#define WRAPPING uint64_t
#include "reduce_typed.h"
#define TYPE uint8_t
#define SUFFIX uint8
#define WRAPPING uint32_t
#include "reduce_typed.h"
#define TYPE uint16_t
#define SUFFIX uint16
#define WRAPPING uint32_t
#include "reduce_typed.h"
#define TYPE uint32_t
#define SUFFIX uint32
#define WRAPPING uint32_t
#include "reduce_typed.h"
#define TYPE uint64_t
#define SUFFIX uint64
#define WRAPPING uint64_t
#include "reduce_typed.h"
#define TYPE float
#define SUFFIX float32
#include "reduce_typed.h"
#define TYPE double
#define SUFFIX float64
#include "reduce_typed.h"
#define TYPE long double
#define SUFFIX longdouble
#include "reduce_typed.h"

/* NumPy takes any byte but 0 as true. */
static void bool_and(void *dst, const void *a, const void *b, size_t n) {
    const uint8_t *x = a, *y = b;
    uint8_t *z = dst;
    TC_INDEPENDENT
    for (size_t i = 0; i < n; i++)
        z[i] = (x[i] != 0) & (y[i] != 0);
}

static void bool_or(void *dst, const void *a, const void *b, size_t n) {
    const uint8_t *x = a, *y = b;
    uint8_t *z = dst;
    TC_INDEPENDENT
    for (size_t i = 0; i < n; i++)
        z[i] = (x[i] | y[i]) != 0;
}

static void widen_bool(void *dst, const void *a, size_t n) {
    const uint8_t *x = a;
    double *z = dst;
    TC_INDEPENDENT
    for (size_t i = 0; i < n; i++)
        z[i] = x[i] != 0;
}

TC_INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

TC_INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The exponent's bias is 127 in float32 and 15 in float16, and the fractions differ by 13 bits. */
#define REBIAS ((127u - 15u) << 23)

/* Like the hardware's conversions, these two make a NaN quiet and round to nearest even. */
TC_INLINE float from_half(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7fffu;
    uint32_t bits = (magnitude << 13) + REBIAS;
    if (magnitude < 0x0400)
        bits = bits_of((float)(int32_t)magnitude * 0x1p-24f);
    if (magnitude >= 0x7c00)
        bits = (magnitude << 13) | (magnitude > 0x7c00 ? 0x7fc00000u : 0x7f800000u);
    return float_of(sign | bits);
}

TC_INLINE uint16_t to_half(float value) {
    uint32_t sign = bits_of(value) >> 16 & 0x8000, magnitude = bits_of(value) & 0x7fffffffu;
    uint32_t half = (magnitude - REBIAS + 0x0fff + (magnitude >> 13 & 1)) >> 13;
    if (magnitude < bits_of(0x1p-14f)) /* one unit in the last place of 0.5 is 2^-24 */
        half = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    if (magnitude >= bits_of(65520.0f))
        half = magnitude > 0x7f800000u ? 0x7e00 | (magnitude >> 13 & 0x03ff) : 0x7c00;
    return (uint16_t)(sign | half);
}

static void widen_float16(void *dst, const void *a, size_t n) {
    const uint16_t *x = a;
    float *z = dst;
    size_t i = 0;
#if TC_HALF_LANES
    for (; i + TC_HALF_LANES <= n; i += TC_HALF_LANES) {
        const tc_widened values = tc_load_halves(x + i);
        memcpy(z + i, &values, sizeof values);
    }
#endif
    for (; i < n; i++)
        z[i] = from_half(x[i]);
}

static void narrow_float16(void *dst, const void *a, size_t n) {
    const float *x = a;
    uint16_t *z = dst;
    size_t i = 0;
#if TC_HALF_LANES
    for (tc_widened values; i + TC_HALF_LANES <= n; i += TC_HALF_LANES) {
        memcpy(&values, x + i, sizeof values);
        tc_store_halves(z + i, values);
    }
#endif
    for (; i < n; i++)
        z[i] = to_half(x[i]);
}

static void add_twice_float16(void *dst, void *twin, const void *a, const void *b, size_t n) {
    const uint16_t *x = a, *y = b;
    uint16_t *z = dst, *w = twin;
    size_t i = 0;
#if TC_HALF_LANES
    for (; i + TC_HALF_LANES <= n; i += TC_HALF_LANES) {
        const tc_widened sum = tc_load_halves(x + i) + tc_load_halves(y + i);
        tc_store_halves(z + i, sum);
        tc_store_halves(w + i, sum);
    }
#endif
    for (; i < n; i++)
        w[i] = z[i] = to_half(from_half(x[i]) + from_half(y[i]));
}

TC_INLINE float from_bfloat16(uint16_t value) { return float_of((uint32_t)value << 16); }

TC_INLINE uint16_t to_bfloat16(float value) {
    uint32_t bits = bits_of(value), rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (uint16_t)((value != value ? bits | 0x00400000 : rounded) >> 16);
}

static void widen_bfloat16(void *dst, const void *a, size_t n) {
    const uint16_t *x = a;
    float *z = dst;
    for (size_t i = 0; i < n; i++)
        z[i] = from_bfloat16(x[i]);
}

static void narrow_bfloat16(void *dst, const void *a, size_t n) {
    const float *x = a;
    uint16_t *z = dst;
    for (size_t i = 0; i < n; i++)
        z[i] = to_bfloat16(x[i]);
}

static void add_twice_bfloat16(void *dst, void *twin, const void *a, const void *b, size_t n) {
    const uint16_t *x = a, *y = b;
    uint16_t *z = dst, *w = twin;
    TC_INDEPENDENT
    for (size_t i = 0; i < n; i++)
        w[i] = z[i] = to_bfloat16(from_bfloat16(x[i]) + from_bfloat16(y[i]));
}

#define ORDERED(type, s)                                                                           \
    sizeof(type), _Alignof(type), add_##s, min_##s, max_##s, multiply_##s, scale_##s
#define INTEGER(s) {ORDERED(s##_t, s), NULL, widen_##s, NULL, add_twice_##s}
#define REAL(type, s) {ORDERED(type, s), divide_##s, NULL, NULL, add_twice_##s}
#define HALF(s)                                                                                    \
    {.itemsize = 2,                                                                                \
     .alignment = 2,                                                                               \
     .widen = widen_##s,                                                                           \
     .narrow = narrow_##s,                                                                         \
     .add_twice = add_twice_##s}
#define COMPLEX(type, s)                                                                           \
    {.itemsize = 2 * sizeof(type),                                                                 \
     .alignment = _Alignof(type),                                                                  \
     .add = complex_add_##s,                                                                       \
     .add_twice = complex_add_twice_##s,                                                           \
     .multiply = complex_multiply_##s,                                                             \
     .scale = complex_scale_##s,                                                                   \
     .divide = complex_divide_##s}

const tc_reduce_loops TC_FOR_ISA(tc_reduce)[] = {
    [TC_BOOL] = {1, 1, NULL, bool_and, bool_or, bool_and, NULL, NULL, widen_bool, NULL, NULL},
    [TC_INT8] = INTEGER(int8),
    [TC_INT16] = INTEGER(int16),
    [TC_INT32] = INTEGER(int32),
    [TC_INT64] = INTEGER(int64),
    [TC_UINT8] = INTEGER(uint8),
    [TC_UINT16] = INTEGER(uint16),
    [TC_UINT32] = INTEGER(uint32),
    [TC_UINT64] = INTEGER(uint64),
    [TC_FLOAT16] = HALF(float16),
    [TC_BFLOAT16] = HALF(bfloat16),
    [TC_FLOAT32] = REAL(float, float32),
    [TC_FLOAT64] = REAL(double, float64),
    [TC_LONGDOUBLE] = REAL(long double, longdouble),
    [TC_COMPLEX64] = COMPLEX(float, float32),
    [TC_COMPLEX128] = COMPLEX(double, float64),
    [TC_CLONGDOUBLE] = COMPLEX(long double, longdouble),
};
