/* The arithmetic of the loss and the optimizers. It uses real.h. */
#include "real.h"

/* Loads the `n` values that are left, or a whole vector if there are more; the rest is -inf. */
TC_INLINE vec load_logits(const real *from, size_t n) {
    if (n >= LANES)
        return load(from);
    vec value = splat((real)-INFINITY);
    for (size_t j = 0; j < n; j++)
        value[j] = from[j];
    return value;
}

static double cross_entropy(void *gradient, const void *logits, size_t n, size_t label,
                            double scale) {
    const real *x = logits;
    real *g = gradient, top = x[0];
    vec tops = splat(top);
    for (size_t i = 0; i < n; i += LANES) {
        vec value = load_logits(x + i, n - i);
        tops = where((vec_bits)(value > tops), value, tops);
    }
    for (size_t j = 0; j < LANES; j++)
        top = tops[j] > top ? tops[j] : top;

    double total = 0;
    for (size_t block = 0; block < n; block += 64 * LANES) { /* short sums keep float32 accurate */
        vec sums = splat(0);
        for (size_t i = block; i < TC_MIN(n, block + 64 * LANES); i += LANES) {
            vec shifted = load_logits(x + i, n - i) - top;
            vec e = where((vec_bits)(shifted < -EXP_LIMIT), splat(0), vec_exp(shifted));
            sums += e;
            if (n - i >= LANES)
                store(g + i, e);
            for (size_t j = 0; n - i < LANES && j < n - i; j++)
                g[i + j] = e[j];
        }
        for (size_t j = 0; j < LANES; j++)
            total += sums[j];
    }
    const real factor = (real)(scale / total);
    for (size_t i = 0; i < n; i++)
        g[i] *= factor;
    g[label] -= (real)scale;
    return log(total) - ((double)x[label] - top);
}

/* The sum is in float64, so that float32 gradients cannot overflow it. Every instruction set keeps
 * 16 partial sums, so that all give the same bits. */
static double sum_squares(const void *values, size_t n) {
    enum { SUMS = 16 };
    const real *x = values;
    double sums[SUMS] = {0}, total = 0;
    size_t i = 0;
    for (; i + SUMS <= n; i += SUMS)
        for (size_t j = 0; j < SUMS; j++)
            sums[j] += (double)x[i + j] * x[i + j];
    for (; i < n; i++)
        total += (double)x[i] * x[i];
    for (size_t j = 0; j < SUMS; j++)
        total += sums[j];
    return total;
}

/* With no decay the weight is left out, since 0 times an infinite one is NaN. */
TC_INLINE real decayed(real gradient, real weight, real decay) {
    return decay == 0 ? gradient : gradient + decay * weight;
}

/* Adam if there is a second moment, SGD with momentum if there is only a first, or else plain
 * SGD. */
static void update(const tc_update *u, size_t begin, size_t end) {
    const tc_update_rule *rule = &u->rule;
    const real *g = u->gradient, *w = u->weights, *m = u->first, *v = u->second;
    real *new_w = u->new_weights, *new_m = u->new_first, *new_v = u->new_second;
    const real scale = (real)rule->gradient_scale, rate = (real)rule->rate;
    const real beta1 = (real)rule->beta1, decay = (real)rule->decay;
    if (v) {
        const real beta2 = (real)rule->beta2, epsilon = (real)rule->epsilon;
        const real share1 = (real)(1 - rule->beta1), share2 = (real)(1 - rule->beta2);
        const real second_scale = (real)rule->second_scale, kept = (real)(1 - rule->decay);
        TC_INDEPENDENT
        for (size_t i = begin; i < end; i++) {
            real gradient = g[i] * scale, first = beta1 * m[i] + share1 * gradient;
            real second = beta2 * v[i] + share2 * gradient * gradient;
            new_m[i] = first;
            new_v[i] = second;
            new_w[i] = kept * w[i] - rate * first / (SQRT(second) * second_scale + epsilon);
        }
    } else if (m) {
        TC_INDEPENDENT
        for (size_t i = begin; i < end; i++) {
            real first = beta1 * m[i] + decayed(g[i] * scale, w[i], decay);
            new_m[i] = first;
            new_w[i] = w[i] - rate * first;
        }
    } else {
        TC_INDEPENDENT
        for (size_t i = begin; i < end; i++)
            new_w[i] = w[i] - rate * decayed(g[i] * scale, w[i], decay);
    }
}
