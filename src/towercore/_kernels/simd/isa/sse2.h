/* The baseline of x86-64, which has no FMA. vector.h says what each name means. */
#include <emmintrin.h>

#define TC_ISA baseline
#define TC_COPY_ISA baseline
#define TC_VECTOR_BYTES 16
#define TC_TILE_ROWS 6
#define TC_TILE_SUMS 12
#define TC_BLOCK_DEPTH 256
#define TC_FETCH_STEPS 0
#define TC_HALF_LANES 0

#include "types.h"

TC_INLINE tc_f32 tc_madd_32(tc_f32 a, tc_f32 b, tc_f32 c) { return a * b + c; }
TC_INLINE tc_f64 tc_madd_64(tc_f64 a, tc_f64 b, tc_f64 c) { return a * b + c; }
TC_INLINE tc_f32 tc_min_32(tc_f32 limit, tc_f32 x) { return _mm_min_ps(limit, x); }
TC_INLINE tc_f64 tc_min_64(tc_f64 limit, tc_f64 x) { return _mm_min_pd(limit, x); }
TC_INLINE tc_f32 tc_max_32(tc_f32 limit, tc_f32 x) { return _mm_max_ps(limit, x); }
TC_INLINE tc_f64 tc_max_64(tc_f64 limit, tc_f64 x) { return _mm_max_pd(limit, x); }

TC_INLINE void tc_bypass_store(char *dst, tc_bytes value) {
    _mm_stream_si128((void *)dst, (__m128i)value);
}

TC_INLINE void tc_bypass_fence(void) { _mm_sfence(); }

TC_INLINE void tc_zip(tc_bytes a, tc_bytes b, size_t size, tc_bytes *low, tc_bytes *high) {
    const __m128i x = (__m128i)a, y = (__m128i)b;
    *low = (tc_bytes)(size == 1   ? _mm_unpacklo_epi8(x, y)
                      : size == 2 ? _mm_unpacklo_epi16(x, y)
                      : size == 4 ? _mm_unpacklo_epi32(x, y)
                                  : _mm_unpacklo_epi64(x, y));
    *high = (tc_bytes)(size == 1   ? _mm_unpackhi_epi8(x, y)
                       : size == 2 ? _mm_unpackhi_epi16(x, y)
                       : size == 4 ? _mm_unpackhi_epi32(x, y)
                                   : _mm_unpackhi_epi64(x, y));
}

TC_INLINE tc_bytes tc_load_quad(const char *src) { return *(const tc_bytes *)src; }

TC_INLINE void tc_store_quads(char *dst, ptrdiff_t step, tc_bytes value, bool all) {
    (void)step, (void)all;
    *(tc_bytes *)dst = value;
}

#include "soft_halves.h"
