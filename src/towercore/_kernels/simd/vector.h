/* What differs between instruction sets. The build defines TC_ISA and TC_VECTOR_BYTES. */
#ifndef TC_VECTOR_H
#define TC_VECTOR_H

#include <stdint.h>
#include <string.h>

#include "loops.h"

#ifdef __SSE2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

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

typedef char tc_bytes __attribute__((vector_size(TC_VECTOR_BYTES), aligned(1), may_alias));

/* Copies one cache line to an aligned `dst` without reading `dst` into the cache. */
TC_INLINE void tc_stream_line(char *dst, const char *src) {
    TC_UNROLL
    for (size_t i = 0; i < TC_LINE_BYTES; i += TC_VECTOR_BYTES) {
        tc_bytes value = *(const tc_bytes *)(src + i);
#if defined(__AVX__) && TC_VECTOR_BYTES == 32
        _mm256_stream_si256((__m256i *)(dst + i), (__m256i)value);
#elif defined(__SSE2__) && TC_VECTOR_BYTES == 16
        _mm_stream_si128((__m128i *)(dst + i), (__m128i)value);
#else
        *(tc_bytes *)(dst + i) = value;
#endif
    }
}

TC_INLINE void tc_stream_fence(void) {
#ifdef __SSE2__
    _mm_sfence();
#endif
}

extern const tc_copy_loops TC_FOR_ISA(tc_copy);
extern const tc_reduce_loops TC_FOR_ISA(tc_reduce)[];
extern const tc_real_loops TC_FOR_ISA(tc_float32), TC_FOR_ISA(tc_float64);

#endif
