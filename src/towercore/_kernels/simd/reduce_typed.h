/* Elementwise arithmetic on one type. Included once for each TYPE and SUFFIX; integers also define
 * WRAPPING, an unsigned type no narrower than int, in which overflow is defined. */
#define NAME(name) TC_PASTE(name, SUFFIX)
#ifdef WRAPPING
#define WORK WRAPPING
#else
#define WORK TYPE
#endif

static void NAME(add)(void *dst, const void *a, const void *b, size_t n) {
    const TYPE *x = a, *y = b;
    TYPE *z = dst;
    TC_INDEPENDENT
    for (size_t i = 0; i < n; i++)
        z[i] = (TYPE)((WORK)x[i] + (WORK)y[i]);
}

static void NAME(add_twice)(void *dst, void *twin, const void *a, const void *b, size_t n) {
    const TYPE *x = a, *y = b;
    TYPE *z = dst, *w = twin;
    TC_INDEPENDENT
    for (size_t i = 0; i < n; i++)
        w[i] = z[i] = (TYPE)((WORK)x[i] + (WORK)y[i]);
}

static void NAME(multiply)(void *dst, const void *a, const void *b, size_t n) {
    const TYPE *x = a, *y = b;
    TYPE *z = dst;
    TC_INDEPENDENT
    for (size_t i = 0; i < n; i++)
        z[i] = (TYPE)((WORK)x[i] * (WORK)y[i]);
}

TC_INLINE bool NAME(is_nan)(TYPE x) {
#ifdef WRAPPING
    (void)x;
    return false;
#else
    return x != x;
#endif
}

static void NAME(min)(void *dst, const void *a, const void *b, size_t n) {
    const TYPE *x = a, *y = b;
    TYPE *z = dst;
    TC_INDEPENDENT
    for (size_t i = 0; i < n; i++) {
        TYPE p = x[i], q = y[i];
        z[i] = ((p < q) | NAME(is_nan)(p)) ? p : q;
    }
}

static void NAME(max)(void *dst, const void *a, const void *b, size_t n) {
    const TYPE *x = a, *y = b;
    TYPE *z = dst;
    TC_INDEPENDENT
    for (size_t i = 0; i < n; i++) {
        TYPE p = x[i], q = y[i];
        z[i] = ((p > q) | NAME(is_nan)(p)) ? p : q;
    }
}

static void NAME(scale)(void *dst, const void *a, double number, size_t n) {
    const TYPE *x = a;
    TYPE *z = dst;
#ifdef WRAPPING
    const WORK factor = (WORK)(int64_t)number;
#else
    const WORK factor = (WORK)number;
#endif
    TC_INDEPENDENT
    for (size_t i = 0; i < n; i++)
        z[i] = (TYPE)((WORK)x[i] * factor);
}

#ifdef WRAPPING

static void NAME(widen)(void *dst, const void *a, size_t n) {
    const TYPE *x = a;
    double *z = dst;
    TC_INDEPENDENT
    for (size_t i = 0; i < n; i++)
        z[i] = (double)x[i];
}

#else

static void NAME(divide)(void *dst, const void *a, double number, size_t n) {
    const TYPE *x = a, divisor = (TYPE)number;
    TYPE *z = dst;
    TC_INDEPENDENT
    for (size_t i = 0; i < n; i++)
        z[i] = x[i] / divisor;
}

static void NAME(complex_add)(void *dst, const void *a, const void *b, size_t n) {
    NAME(add)(dst, a, b, 2 * n);
}

static void NAME(complex_add_twice)(void *dst, void *twin, const void *a, const void *b, size_t n) {
    NAME(add_twice)(dst, twin, a, b, 2 * n);
}

static void NAME(complex_scale)(void *dst, const void *a, double number, size_t n) {
    NAME(scale)(dst, a, number, 2 * n);
}

static void NAME(complex_divide)(void *dst, const void *a, double number, size_t n) {
    NAME(divide)(dst, a, number, 2 * n);
}

/* This takes two passes, because GCC fuses the textbook loop into FMAs in spite of
 * -ffp-contract=off. */
static void NAME(complex_multiply)(void *dst, const void *a, const void *b, size_t n) {
    enum { STEP = 64 };
    const TYPE *x = a, *y = b;
    TYPE *z = dst, straight[2 * STEP], crossed[2 * STEP];
    for (size_t at = 0; at < 2 * n; at += 2 * STEP) {
        size_t count = TC_MIN(2 * STEP, 2 * n - at);
        for (size_t i = 0; i < count; i += 2) {
            straight[i] = x[at + i] * y[at + i];
            straight[i + 1] = x[at + i] * y[at + i + 1];
            crossed[i] = x[at + i + 1] * y[at + i + 1];
            crossed[i + 1] = x[at + i + 1] * y[at + i];
        }
        for (size_t i = 0; i < count; i += 2) {
            z[at + i] = straight[i] - crossed[i];
            z[at + i + 1] = straight[i + 1] + crossed[i + 1];
        }
    }
}

#endif

#undef TYPE
#undef SUFFIX
#undef WORK
#undef WRAPPING
