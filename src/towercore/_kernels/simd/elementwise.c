/* The elementwise functions of imported graphs, and their sums and maxima over windows. */
#define REAL_BITS 32
#include "real.h"

typedef int32_t ints __attribute__((vector_size(TC_VECTOR_BYTES)));

#define IF(condition, yes, no) where((vec_bits)(condition), yes, no)

TC_INLINE vec magnitude(vec x) { return (vec)((vec_bits)x & 0x7fffffff); }

/* vec_exp clamps its argument. As the square of exp(x / 2), this reaches infinity and zero too. */
TC_INLINE vec whole_exp(vec x) {
    const vec root = vec_exp(x * 0.5f);
    return root * root;
}

TC_INLINE vec exp_minus_1(vec x) {
    vec power, rest = exp_parts(clamp(x, EXP_LIMIT), &power);
    return madd(rest, power, power - 1);
}

/* With x = 2^n m and m within a root of 2 of 1, log m = 2 atanh((m - 1) / (m + 1)). */
TC_INLINE vec vec_log(vec x) {
    const ints n = (ints)((vec_bits)x - 0x3f3504f3) >> FRACTION_BITS;
    const vec m = (vec)((vec_bits)x - ((vec_bits)n << FRACTION_BITS));
    const vec s = (m - 1) / (m + 1), square = s * s;
    vec series = splat(2.f / 9);
    for (int k = 7; k > 0; k -= 2)
        series = madd(series, square, splat(2.f / (float)k));
    const vec result = madd(__builtin_convertvector(n, vec), splat(0.69314718f), series * s);
    return IF(x > 0, IF(x < INFINITY, result, x), IF(x == 0, splat(-INFINITY), splat(NAN)));
}

/* Taylor's series near 0, and elsewhere Abramowitz and Stegun's 7.1.26, which is within 1.5e-7. */
TC_INLINE vec vec_erf(vec x) {
    static const float taylor[] = {-1.f / 1320, 1.f / 216, -1.f / 42, 1.f / 10, -1.f / 3, 1};
    static const float tail[] = {1.061405429f,  -1.453152027f, 1.421413741f,
                                 -0.284496736f, 0.254829592f,  0};
    const vec square = x * x, t = 1 / madd(magnitude(x), splat(0.3275911f), splat(1));
    vec near = {0}, far = {0};
    for (int k = 0; k < 6; k++) {
        near = madd(near, square, splat(taylor[k]));
        far = madd(far, t, splat(tail[k]));
    }
    far = 1 - far * vec_exp(-square);
    return IF(square < 0.25f, near * x * 1.12837917f, IF(x < 0, -far, far));
}

TC_INLINE vec apply(const tc_function function, vec a, vec b) {
    switch (function) {
    case TC_A_PLUS_B:
        return a + b;
    case TC_A_MINUS_B:
        return a - b;
    case TC_A_TIMES_B:
        return a * b;
    case TC_A_OVER_B:
        return a / b;
    case TC_A_TO_THE_B:
        for (size_t lane = 0; lane < LANES; lane++)
            a[lane] = powf(a[lane], b[lane]);
        return a;
    case TC_LESSER: /* NaN on either side passes through these two. */
        return IF(a != a, a, tc_min_32(a, b));
    case TC_GREATER:
        return IF(a != a, a, tc_max_32(a, b));
    case TC_A_EXCEEDS_B:
        return IF(a > b, splat(1), splat(0));
    case TC_B_WHERE_A: /* Adding -0 changes no value, so the sum of these two is a choice. */
        return IF(a != 0, b, -splat(0));
    case TC_B_UNLESS_A:
        return IF(a != 0, -splat(0), b);
    case TC_LEAKY_RELU:
        return IF(a < 0, a * b, a);
    case TC_ELU:
        return IF(a < 0, exp_minus_1(a) * b, a);
    case TC_ABS_OF_A:
        return magnitude(a);
    case TC_ROOT_OF_A:
        for (size_t lane = 0; lane < LANES; lane++)
            a[lane] = SQRT(a[lane]);
        return a;
    case TC_EXP_OF_A:
        return whole_exp(a);
    case TC_LOG_OF_A:
        return vec_log(a);
    case TC_ERF_OF_A:
        return vec_erf(a);
    case TC_SIGMOID_OF_A:
        return vec_sigmoid(a);
    default:
        return vec_tanh(a);
    }
}

/* The size is at least one vector. The last vector may overlap the one before it. */
TC_INLINE void map_vectors(const tc_function function, tc_mapping m) {
    for (size_t i = 0; i < m.size; i += LANES) {
        const size_t at = TC_MIN(i, m.size - LANES);
        store(m.c + at, apply(function, load(m.a + at * m.a_step), load(m.b + at * m.b_step)));
    }
}

/* An operand that is a single value, or shorter than a vector, is read from `spare`. */
static const float *as_vectors(const float *x, size_t size, size_t step, float *spare) {
    if (step && size >= LANES)
        return x;
    store(spare, splat(*x));
    for (size_t i = 1; step && i < size; i++)
        spare[i] = x[i];
    return spare;
}

static void map(const tc_mapping *given) {
    float spare[3][LANES];
    tc_mapping m = *given;
    m.a = as_vectors(m.a, m.size, m.a_step, spare[0]);
    m.b = as_vectors(m.b, m.size, m.b_step, spare[1]);
    if (m.size < LANES)
        m.c = spare[2], m.size = LANES;
    _Static_assert(TC_NUM_FUNCTIONS <= 32, "the loop below is unrolled in full");
#pragma GCC unroll 32
    for (int function = 0; function < TC_NUM_FUNCTIONS; function++)
        if (m.function == (tc_function)function)
            map_vectors((tc_function)function, m);
    for (size_t i = 0; given->size < LANES && i < given->size; i++)
        given->c[i] = spare[2][i];
}

/* The compiler turns the loops over `lanes` into vectors. */
TC_INLINE void fold_lanes(const tc_taps *t, float *c, const float *a, const float *weights,
                          const size_t lanes) {
    const int32_t *table = t->table;
    const size_t taps = t->taps, width = t->width;
    for (size_t row = 0; row < t->rows; row++, c += width, table += taps) {
        for (size_t i = 0; i < width; i += lanes) {
            const size_t at = TC_MIN(i, width - lanes);
            float results[16];
            for (size_t j = 0; j < lanes; j++)
                results[j] = t->is_maximum ? -INFINITY : 0;
            for (size_t k = 0; t->is_maximum && k < taps; k++) {
                for (size_t j = 0; table[k] >= 0 && j < lanes; j++) {
                    const float x = a[(size_t)table[k] + at + j];
                    results[j] = x > results[j] || x != x ? x : results[j];
                }
            }
            for (size_t k = 0; !t->is_maximum && k < taps; k++) {
                if (table[k] < 0)
                    continue;
                const float *x = a + (size_t)table[k] + at;
                const size_t first = (row * t->weight_step * taps + k) * width + at;
                for (size_t j = 0; weights && j < lanes; j++)
                    results[j] += x[j] * weights[first + j];
                for (size_t j = 0; !weights && j < lanes; j++)
                    results[j] += x[j];
            }
            memcpy(c + at, results, lanes * sizeof *c);
        }
    }
}

static void fold(const tc_taps *t, float *c, const float *a, const float *weights) {
    if (t->width >= 16)
        fold_lanes(t, c, a, weights, 16);
    else if (t->width >= 4)
        fold_lanes(t, c, a, weights, 4);
    else
        fold_lanes(t, c, a, weights, 1);
}

const tc_elementwise_loops TC_FOR_ISA(tc_elementwise) = {map, fold};
