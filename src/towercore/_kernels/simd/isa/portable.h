/* The baseline of any other processor, with neither FMA nor streaming stores. vector.h says what
 * each name means. */
#define TC_ISA baseline
#define TC_COPY_ISA baseline
#define TC_VECTOR_BYTES 16
#define TC_TILE_ROWS 6
#define TC_TILE_SUMS 12
#define TC_BLOCK_DEPTH 256
#define TC_FETCH_STEPS 0
#define TC_HALF_LANES 0

#include "types.h"

#define TC_SELECT(type, condition, yes, no)                                                        \
    (type)(((tc_bytes)(condition) & (tc_bytes)(yes)) | (~(tc_bytes)(condition) & (tc_bytes)(no)))

TC_INLINE tc_f32 tc_madd_32(tc_f32 a, tc_f32 b, tc_f32 c) { return a * b + c; }
TC_INLINE tc_f64 tc_madd_64(tc_f64 a, tc_f64 b, tc_f64 c) { return a * b + c; }
TC_INLINE tc_f32 tc_min_32(tc_f32 limit, tc_f32 x) {
    return TC_SELECT(tc_f32, x > limit, limit, x);
}
TC_INLINE tc_f64 tc_min_64(tc_f64 limit, tc_f64 x) {
    return TC_SELECT(tc_f64, x > limit, limit, x);
}
TC_INLINE tc_f32 tc_max_32(tc_f32 limit, tc_f32 x) {
    return TC_SELECT(tc_f32, x < limit, limit, x);
}
TC_INLINE tc_f64 tc_max_64(tc_f64 limit, tc_f64 x) {
    return TC_SELECT(tc_f64, x < limit, limit, x);
}

TC_INLINE void tc_bypass_store(char *dst, tc_bytes value) { *(tc_bytes *)dst = value; }

TC_INLINE void tc_bypass_fence(void) {}

TC_INLINE void tc_zip(tc_bytes a, tc_bytes b, size_t size, tc_bytes *low, tc_bytes *high) {
    TC_UNROLL
    for (size_t i = 0; i < 16; i++) {
        const size_t from = i / size / 2 * size + i % size;
        (*low)[i] = i / size % 2 ? b[from] : a[from];
        (*high)[i] = i / size % 2 ? b[8 + from] : a[8 + from];
    }
}

TC_INLINE tc_bytes tc_load_quad(const char *src) { return *(const tc_bytes *)src; }

TC_INLINE void tc_store_quads(char *dst, ptrdiff_t step, tc_bytes value, bool all) {
    (void)step, (void)all;
    *(tc_bytes *)dst = value;
}

#include "soft_halves.h"
