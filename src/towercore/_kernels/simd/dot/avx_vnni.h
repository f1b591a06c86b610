/* Integer dot products for AVX2 with VNNI, which sums four products of bytes, or two of 16-bit
 * numbers, into each lane. integers.c includes this, and describes the names. */
#define TC_DOT avx_vnni

#if WEIGHT_BITS == 8
typedef uint8_t code;
#define ADD_PRODUCTS _mm256_dpbusd_avx_epi32
#else
typedef int16_t code;
#define ADD_PRODUCTS _mm256_dpwssd_avx_epi32
#endif

TC_INLINE ints load_weights(const char *from) { return (ints) * (const tc_bytes *)from; }

TC_INLINE ints dot(ints sums, ints codes, ints weights) {
    return (ints)ADD_PRODUCTS((__m256i)sums, (__m256i)codes, (__m256i)weights);
}
