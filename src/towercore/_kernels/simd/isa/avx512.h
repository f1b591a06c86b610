/* x86-64 with AVX-512 F, BW, DQ and VL. vector.h says what each name means.
 * With TC_SIMDE, SIMDe stands in for the instructions, so that the loops can be tested anywhere. */
#ifdef TC_SIMDE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#else
#include <immintrin.h>
#endif

#define TC_ISA avx512
/* Copies and reductions use AVX2's loops. They are bound by memory, and NumPy's arrays start
 * anywhere in a cache line, so nearly every 64-byte access would straddle two lines. */
#define TC_COPY_ISA avx2
#define TC_VECTOR_BYTES 64
/* Of 32 registers, 6 x 4 hold sums. B does not fit in L1, and streams from L2 in long runs. */
#define TC_TILE_ROWS 6
#define TC_TILE_SUMS 24
#define TC_BLOCK_DEPTH 512
#define TC_FETCH_STEPS 8

#include "types.h"

TC_INLINE tc_f32 tc_madd_32(tc_f32 a, tc_f32 b, tc_f32 c) { return _mm512_fmadd_ps(a, b, c); }
TC_INLINE tc_f64 tc_madd_64(tc_f64 a, tc_f64 b, tc_f64 c) { return _mm512_fmadd_pd(a, b, c); }
TC_INLINE tc_f32 tc_min_32(tc_f32 limit, tc_f32 x) { return _mm512_min_ps(limit, x); }
TC_INLINE tc_f64 tc_min_64(tc_f64 limit, tc_f64 x) { return _mm512_min_pd(limit, x); }
TC_INLINE tc_f32 tc_max_32(tc_f32 limit, tc_f32 x) { return _mm512_max_ps(limit, x); }
TC_INLINE tc_f64 tc_max_64(tc_f64 limit, tc_f64 x) { return _mm512_max_pd(limit, x); }

TC_INLINE void tc_bypass_store(char *dst, tc_bytes value) {
#ifdef TC_SIMDE /* which lacks the streaming store */
    _mm512_store_si512((void *)dst, (__m512i)value);
#else
    _mm512_stream_si512((void *)dst, (__m512i)value);
#endif
}

TC_INLINE void tc_bypass_fence(void) { _mm_sfence(); }

TC_INLINE void tc_zip(tc_bytes a, tc_bytes b, size_t size, tc_bytes *low, tc_bytes *high) {
    const __m512i x = (__m512i)a, y = (__m512i)b;
    *low = (tc_bytes)(size == 1   ? _mm512_unpacklo_epi8(x, y)
                      : size == 2 ? _mm512_unpacklo_epi16(x, y)
                      : size == 4 ? _mm512_unpacklo_epi32(x, y)
                                  : _mm512_unpacklo_epi64(x, y));
    *high = (tc_bytes)(size == 1   ? _mm512_unpackhi_epi8(x, y)
                       : size == 2 ? _mm512_unpackhi_epi16(x, y)
                       : size == 4 ? _mm512_unpackhi_epi32(x, y)
                                   : _mm512_unpackhi_epi64(x, y));
}

TC_INLINE tc_bytes tc_load_quad(const char *src) {
    return (tc_bytes)_mm512_castsi128_si512(_mm_loadu_si128((const void *)src));
}

TC_INLINE void tc_store_quads(char *dst, ptrdiff_t step, tc_bytes value, bool all) {
    _mm_storeu_si128((void *)dst, _mm512_castsi512_si128((__m512i)value));
    if (!all)
        return;
    _mm_storeu_si128((void *)(dst + step), _mm512_extracti32x4_epi32((__m512i)value, 1));
    _mm_storeu_si128((void *)(dst + 2 * step), _mm512_extracti32x4_epi32((__m512i)value, 2));
    _mm_storeu_si128((void *)(dst + 3 * step), _mm512_extracti32x4_epi32((__m512i)value, 3));
}

#ifdef TC_SIMDE /* which lacks the conversion */
#include "soft_halves.h"
#else
TC_INLINE tc_f32 tc_widen_halves(const uint16_t *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
}
#endif
