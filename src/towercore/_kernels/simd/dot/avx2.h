/* Integer dot products for AVX2, which multiplies pairs of 16-bit numbers. Its product of bytes
 * saturates, so bytes are widened first. integers.c includes this, and describes the names. */
#define TC_DOT avx2
typedef int16_t code;

TC_INLINE ints load_weights(const char *from) {
    return WEIGHT_BITS == 8 ? (ints)_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)from))
                            : (ints) * (const tc_bytes *)from;
}

TC_INLINE ints dot(ints sums, ints codes, ints weights) {
    return sums + (ints)_mm256_madd_epi16((__m256i)codes, (__m256i)weights);
}
