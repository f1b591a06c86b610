/* Bare loops over flat buffers: what the memory system allows. */
#include <stddef.h>
#include <string.h>
#ifdef __SSE2__
#include <immintrin.h>
#endif

/* Both buffers are aligned to 64 bytes, and sizes are multiples of 64. */
typedef void loop(char *restrict a, char *restrict b, size_t bytes);

static void copy(char *restrict to, char *restrict from, size_t bytes) { memcpy(to, from, bytes); }

static void stream(char *restrict to, char *restrict from, size_t bytes) {
#if defined(__AVX__)
    for (size_t i = 0; i < bytes; i += 32)
        _mm256_stream_si256((__m256i *)(to + i), _mm256_load_si256((__m256i *)(from + i)));
    _mm_sfence();
#elif defined(__SSE2__)
    for (size_t i = 0; i < bytes; i += 16)
        _mm_stream_si128((__m128i *)(to + i), _mm_load_si128((__m128i *)(from + i)));
    _mm_sfence();
#else
    memcpy(to, from, bytes);
#endif
}

static void add(char *restrict a, char *restrict b, size_t bytes) {
    float *x = (float *)a, *y = (float *)b;
    for (size_t i = 0; i < bytes / sizeof(float); i++)
        x[i] = y[i] = x[i] + y[i];
}

void repeat(int kind, char *a, char *b, size_t bytes, int threads, size_t calls) {
    static loop *const loops[] = {copy, stream, add};
    size_t lines = bytes / 64;
    for (size_t call = 0; call < calls; call++) {
        if (threads == 1) {
            loops[kind](a, b, lines * 64);
            continue;
        }
#pragma omp parallel for num_threads(threads)
        for (int t = 0; t < threads; t++) {
            size_t start = lines * t / threads * 64, stop = lines * (t + 1) / threads * 64;
            loops[kind](a + start, b + start, stop - start);
        }
    }
}
