/* Integer dot products for NEON, the baseline of aarch64. integers.c includes this, and describes
 * the names. */
#define TC_DOT baseline
typedef int16_t code;

#if WEIGHT_BITS == 8
TC_INLINE ints load_weights(const char *from) {
    return (ints)vmovl_s8(vld1_s8((const int8_t *)from));
}

/* One product of a code and a weight fits in 16 bits, and neighbours are added in 32. */
TC_INLINE ints dot(ints sums, ints codes, ints weights) {
    return (ints)vpadalq_s16((int32x4_t)sums, vmulq_s16((int16x8_t)codes, (int16x8_t)weights));
}
#else
/* The low half gets the first weight of each lane, and the high half the second. */
TC_INLINE ints load_weights(const char *from) {
    const int16x4x2_t halves = vld2_s16((const int16_t *)from);
    return (ints)vcombine_s16(halves.val[0], halves.val[1]);
}

TC_INLINE ints dot(ints sums, ints codes, ints weights) {
    const int16x8_t both = (int16x8_t)weights, pair = (int16x8_t)codes;
    return (ints)vmlal_high_laneq_s16(vmlal_laneq_s16((int32x4_t)sums, vget_low_s16(both), pair, 0),
                                      both, pair, 1);
}
#endif
