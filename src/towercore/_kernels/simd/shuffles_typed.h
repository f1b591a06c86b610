/* Moves of elements of one size, which the compiler turns into vector shuffles.
 * Included once for each BITS. */
#define NAME(name) TC_PASTE(name, BITS)
#define PASTE3_(a, b, c) a##b##c
#define PASTE3(a, b, c) PASTE3_(a, b, c)
#define WORD NAME(word)

typedef PASTE3(uint, BITS, _t) WORD __attribute__((aligned(1), may_alias));

TC_INLINE void NAME(split_into)(char *const *parts, const WORD *whole, size_t n, size_t count) {
    WORD *to[MAX_SHUFFLED_PARTS];
    TC_UNROLL
    for (size_t p = 0; p < count; p++)
        to[p] = (WORD *)parts[p];
    TC_INDEPENDENT
    for (size_t i = 0; i < n; i++) {
        TC_UNROLL
        for (size_t p = 0; p < count; p++)
            to[p][i] = whole[i * count + p];
    }
}

TC_INLINE void NAME(join_from)(char *const *parts, WORD *whole, size_t n, size_t count) {
    const WORD *from[MAX_SHUFFLED_PARTS];
    TC_UNROLL
    for (size_t p = 0; p < count; p++)
        from[p] = (const WORD *)parts[p];
    TC_INDEPENDENT
    for (size_t i = 0; i < n; i++) {
        TC_UNROLL
        for (size_t p = 0; p < count; p++)
            whole[i * count + p] = from[p][i];
    }
}

static void NAME(split)(char *const *parts, char *whole, size_t n, size_t count) {
    if (count == 2)
        NAME(split_into)(parts, (WORD *)whole, n, 2);
    else if (count == 3)
        NAME(split_into)(parts, (WORD *)whole, n, 3);
    else if (count == 4)
        NAME(split_into)(parts, (WORD *)whole, n, 4);
    else
        NAME(split_into)(parts, (WORD *)whole, n, 8);
}

static void NAME(join)(char *const *parts, char *whole, size_t n, size_t count) {
    if (count == 2)
        NAME(join_from)(parts, (WORD *)whole, n, 2);
    else if (count == 3)
        NAME(join_from)(parts, (WORD *)whole, n, 3);
    else if (count == 4)
        NAME(join_from)(parts, (WORD *)whole, n, 4);
    else
        NAME(join_from)(parts, (WORD *)whole, n, 8);
}

TC_INLINE void NAME(gather_every)(WORD *restrict dst, const WORD *restrict src, ptrdiff_t step,
                                  ptrdiff_t n) {
    for (ptrdiff_t i = 0; i < n; i++)
        dst[i] = src[i * step];
}

static void NAME(move)(char *dst, ptrdiff_t dst_step, const char *src, ptrdiff_t src_step,
                       size_t n) {
    const ptrdiff_t size = sizeof(WORD);
    if (dst_step == size && src_step == 0) {
        NAME(gather_every)((WORD *)dst, (const WORD *)src, 0, (ptrdiff_t)n);
    } else if (dst_step == size && src_step == -size) {
        NAME(gather_every)((WORD *)dst, (const WORD *)src, -1, (ptrdiff_t)n);
    } else if (dst_step == size && src_step == 2 * size) {
        NAME(gather_every)((WORD *)dst, (const WORD *)src, 2, (ptrdiff_t)n);
    } else {
#pragma GCC unroll 4
        for (ptrdiff_t i = 0; i < (ptrdiff_t)n; i++)
            *(WORD *)(dst + i * dst_step) = *(const WORD *)(src + i * src_step);
    }
}

static const shuffles NAME(shuffles) = {NAME(split), NAME(join), NAME(move)};

#undef BITS
