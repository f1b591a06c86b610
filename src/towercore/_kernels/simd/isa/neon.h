/* The baseline of aarch64. vector.h says what each name means. */
#include <arm_neon.h>

#define TC_ISA baseline
#define TC_COPY_ISA baseline
#define TC_VECTOR_BYTES 16
#define TC_TILE_ROWS 6
#define TC_TILE_SUMS 12
#define TC_BLOCK_DEPTH 256
#define TC_FETCH_STEPS 0
#define TC_HALF_LANES 0

#include "types.h"

TC_INLINE tc_f32 tc_madd_32(tc_f32 a, tc_f32 b, tc_f32 c) { return vfmaq_f32(c, a, b); }
TC_INLINE tc_f64 tc_madd_64(tc_f64 a, tc_f64 b, tc_f64 c) { return vfmaq_f64(c, a, b); }
TC_INLINE tc_f32 tc_min_32(tc_f32 limit, tc_f32 x) { return vminq_f32(limit, x); }
TC_INLINE tc_f64 tc_min_64(tc_f64 limit, tc_f64 x) { return vminq_f64(limit, x); }
TC_INLINE tc_f32 tc_max_32(tc_f32 limit, tc_f32 x) { return vmaxq_f32(limit, x); }
TC_INLINE tc_f64 tc_max_64(tc_f64 limit, tc_f64 x) { return vmaxq_f64(limit, x); }

/* These cores bypass the cache by themselves once they see whole lines being written. */
TC_INLINE void tc_bypass_store(char *dst, tc_bytes value) { *(tc_bytes *)dst = value; }

TC_INLINE void tc_bypass_fence(void) {}

TC_INLINE void tc_zip(tc_bytes a, tc_bytes b, size_t size, tc_bytes *low, tc_bytes *high) {
    *low = size == 1   ? (tc_bytes)vzip1q_u8((uint8x16_t)a, (uint8x16_t)b)
           : size == 2 ? (tc_bytes)vzip1q_u16((uint16x8_t)a, (uint16x8_t)b)
           : size == 4 ? (tc_bytes)vzip1q_u32((uint32x4_t)a, (uint32x4_t)b)
                       : (tc_bytes)vzip1q_u64((uint64x2_t)a, (uint64x2_t)b);
    *high = size == 1   ? (tc_bytes)vzip2q_u8((uint8x16_t)a, (uint8x16_t)b)
            : size == 2 ? (tc_bytes)vzip2q_u16((uint16x8_t)a, (uint16x8_t)b)
            : size == 4 ? (tc_bytes)vzip2q_u32((uint32x4_t)a, (uint32x4_t)b)
                        : (tc_bytes)vzip2q_u64((uint64x2_t)a, (uint64x2_t)b);
}

TC_INLINE tc_bytes tc_load_quad(const char *src) { return *(const tc_bytes *)src; }

TC_INLINE void tc_store_quads(char *dst, ptrdiff_t step, tc_bytes value, bool all) {
    (void)step, (void)all;
    *(tc_bytes *)dst = value;
}

TC_INLINE tc_f32 tc_widen_halves(const uint16_t *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
