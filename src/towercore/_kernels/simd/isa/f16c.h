/* Conversions of float16, for the instruction sets that include F16C. */
typedef __m256 tc_widened;

TC_INLINE tc_widened tc_load_halves(const uint16_t *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
}

TC_INLINE void tc_store_halves(uint16_t *to, tc_widened value) {
    _mm_storeu_si128((void *)to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}
