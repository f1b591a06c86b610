/* tc_widen_halves, for an instruction set with no conversion of its own. No step makes a subnormal
 * float32, which the cells would take for zero. */
TC_INLINE tc_f32 tc_widen_halves(const uint16_t *from) {
    typedef uint16_t halves
        __attribute__((vector_size(TC_VECTOR_BYTES / 2), aligned(1), may_alias));
    typedef int32_t words __attribute__((vector_size(TC_VECTOR_BYTES)));
    const words bits = __builtin_convertvector(*(const halves *)from, words);
    const words magnitude = bits & 0x7fff, sign = (bits > 0x7fff) & INT32_MIN;
    const tc_f32 normal = (tc_f32)((magnitude << 13) + ((127 - 15) << 23));
    /* A subnormal half lacks the leading 1, and for it alone the second reading is the smaller. */
    const tc_f32 value = tc_min_32(normal, normal + normal - 0x1p-14f);
    return (tc_f32)((words)value | ((magnitude >= 0x7c00) & 0x7f800000) | sign);
}
