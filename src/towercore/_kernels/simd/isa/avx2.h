/* x86-64 with AVX2, FMA and F16C. vector.h says what each name means. */
#include <immintrin.h>

#define TC_ISA avx2
#define TC_COPY_ISA avx2
#define TC_VECTOR_BYTES 32
/* 6 x 2 sums, two vectors of B and one of A fit in 16 registers. A panel takes half of L1. */
#define TC_TILE_ROWS 6
#define TC_TILE_SUMS 12
#define TC_BLOCK_DEPTH 256
#define TC_FETCH_STEPS 0
#define TC_HALF_LANES 8

#include "types.h"

TC_INLINE tc_f32 tc_madd_32(tc_f32 a, tc_f32 b, tc_f32 c) { return _mm256_fmadd_ps(a, b, c); }
TC_INLINE tc_f64 tc_madd_64(tc_f64 a, tc_f64 b, tc_f64 c) { return _mm256_fmadd_pd(a, b, c); }
TC_INLINE tc_f32 tc_min_32(tc_f32 limit, tc_f32 x) { return _mm256_min_ps(limit, x); }
TC_INLINE tc_f64 tc_min_64(tc_f64 limit, tc_f64 x) { return _mm256_min_pd(limit, x); }
TC_INLINE tc_f32 tc_max_32(tc_f32 limit, tc_f32 x) { return _mm256_max_ps(limit, x); }
TC_INLINE tc_f64 tc_max_64(tc_f64 limit, tc_f64 x) { return _mm256_max_pd(limit, x); }

TC_INLINE void tc_bypass_store(char *dst, tc_bytes value) {
    _mm256_stream_si256((void *)dst, (__m256i)value);
}

TC_INLINE void tc_bypass_fence(void) { _mm_sfence(); }

TC_INLINE void tc_zip(tc_bytes a, tc_bytes b, size_t size, tc_bytes *low, tc_bytes *high) {
    const __m256i x = (__m256i)a, y = (__m256i)b;
    *low = (tc_bytes)(size == 1   ? _mm256_unpacklo_epi8(x, y)
                      : size == 2 ? _mm256_unpacklo_epi16(x, y)
                      : size == 4 ? _mm256_unpacklo_epi32(x, y)
                                  : _mm256_unpacklo_epi64(x, y));
    *high = (tc_bytes)(size == 1   ? _mm256_unpackhi_epi8(x, y)
                       : size == 2 ? _mm256_unpackhi_epi16(x, y)
                       : size == 4 ? _mm256_unpackhi_epi32(x, y)
                                   : _mm256_unpackhi_epi64(x, y));
}

TC_INLINE tc_bytes tc_load_quad(const char *src) {
    return (tc_bytes)_mm256_castsi128_si256(_mm_loadu_si128((const void *)src));
}

TC_INLINE void tc_store_quads(char *dst, ptrdiff_t step, tc_bytes value, bool all) {
    _mm_storeu_si128((void *)dst, _mm256_castsi256_si128((__m256i)value));
    if (!all)
        return;
    _mm_storeu_si128((void *)(dst + step), _mm256_extracti128_si256((__m256i)value, 1));
}

TC_INLINE tc_f32 tc_widen_halves(const uint16_t *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
}

typedef __m256 tc_widened;

TC_INLINE tc_widened tc_load_halves(const uint16_t *from) { return tc_widen_halves(from); }

TC_INLINE void tc_store_halves(uint16_t *to, tc_widened value) {
    _mm_storeu_si128((void *)to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}
