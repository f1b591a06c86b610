/* Integer dot products for SSE2, the baseline of x86-64, which multiplies pairs of 16-bit numbers.
 * integers.c includes this, and describes the names. */
#define TC_DOT baseline
typedef int16_t code;

TC_INLINE ints load_weights(const char *from) {
    if (WEIGHT_BITS == 16)
        return (ints) * (const tc_bytes *)from;
    const __m128i bytes = _mm_loadl_epi64((const void *)from);
    return (ints)_mm_srai_epi16(_mm_unpacklo_epi8(bytes, bytes), 8);
}

TC_INLINE ints dot(ints sums, ints codes, ints weights) {
    return sums + (ints)_mm_madd_epi16((__m128i)codes, (__m128i)weights);
}
