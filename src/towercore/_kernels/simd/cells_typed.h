/* The elementwise part of each recurrent cell, on one batch row. It uses real.h.
 *
 * Going forward, `gates` holds the matrix products and is overwritten with what the backward pass
 * needs. Going backward, `h` and `c` hold the gradient of the new state, and `deltas` receives the
 * gradient of the products. */
#include "real.h"

TC_INLINE vec get(const void *row, size_t at) { return load((const real *)row + at); }

TC_INLINE void put(void *row, size_t at, vec value) { store((real *)row + at, value); }

/* As in PyTorch's clamp, the gradient passes at the limit itself. */
TC_INLINE vec unless_clipped(vec gradient, vec x, real limit) {
    return where((vec_bits)(x > limit) | (vec_bits)(x < -limit), splat(0), gradient);
}

/* NaN passes through. */
TC_INLINE vec vec_relu(vec x) { return where((vec_bits)(x <= 0), splat(0), x); }

/* A cell's activation, and the gradient that passes through it where its result was `y`. */
TC_INLINE vec act(const tc_cell_row *r, vec x) { return r->uses_relu ? vec_relu(x) : vec_tanh(x); }

TC_INLINE vec act_backward(const tc_cell_row *r, vec gradient, vec y) {
    return r->uses_relu ? where((vec_bits)(y <= 0), splat(0), gradient) : gradient * (1 - y * y);
}

static void basic_forward(const tc_cell_row *row) {
    const tc_cell_row r = *row;
    for (size_t u = 0; u < r.units; u += LANES) {
        vec h = act(&r, get(r.gates, u));
        put(r.gates, u, h);
        put(r.h, u, h);
    }
}

static void basic_backward(const tc_cell_row *row) {
    const tc_cell_row r = *row;
    for (size_t u = 0; u < r.units; u += LANES)
        put(r.deltas, u, act_backward(&r, get(r.h, u), get(r.gates, u)));
}

/* c = clip(f c_in + i g) and h = o act(c). The gates are i f g o; the peepholes are i f o.
 * Each activation has a short loop of its own, whose iterations the CPU can overlap. */
static void lstm_forward(const tc_cell_row *row) {
    const tc_cell_row r = *row;
    const size_t s = r.stride;
    for (size_t gate = 0; gate < 2; gate++) {
        for (size_t u = 0, at = gate * s; u < r.units; u += LANES, at += LANES) {
            vec x = get(r.gates, at);
            if (r.peepholes)
                x = madd(get(r.peepholes, at), get(r.c_in, u), x);
            put(r.gates, at, vec_sigmoid(x));
        }
    }
    for (size_t u = 0; u < r.units; u += LANES) {
        vec i = get(r.gates, u), f = get(r.gates, s + u), g = act(&r, get(r.gates, 2 * s + u));
        put(r.gates, 2 * s + u, g);
        put(r.c, u, clamp(madd(f, get(r.c_in, u), i * g), (real)r.clip));
    }
    for (size_t u = 0; u < r.units; u += LANES) {
        vec x = get(r.gates, 3 * s + u);
        if (r.peepholes)
            x = madd(get(r.peepholes, 2 * s + u), get(r.c, u), x);
        put(r.gates, 3 * s + u, vec_sigmoid(x));
    }
    for (size_t u = 0; u < r.units; u += LANES)
        put(r.h, u, get(r.gates, 3 * s + u) * act(&r, get(r.c, u)));
}

/* With peepholes, three more deltas hold this row's terms of their gradient. */
static void lstm_backward(const tc_cell_row *row) {
    const tc_cell_row r = *row;
    const size_t s = r.stride;
    for (size_t u = 0; u < r.units; u += LANES) {
        vec i = get(r.gates, u), f = get(r.gates, s + u), g = get(r.gates, 2 * s + u);
        vec o = get(r.gates, 3 * s + u), c_in = get(r.c_in, u), dh = get(r.h, u);
        vec unclipped = madd(f, c_in, i * g), c = clamp(unclipped, (real)r.clip);
        vec squashed = act(&r, c), d_o = dh * squashed * o * (1 - o);
        vec dc = act_backward(&r, dh * o, squashed) + get(r.c, u);
        if (r.peepholes)
            dc = madd(d_o, get(r.peepholes, 2 * s + u), dc);
        dc = unless_clipped(dc, unclipped, (real)r.clip);
        vec d_i = dc * g * i * (1 - i), d_f = dc * c_in * f * (1 - f), dc_in = dc * f;
        put(r.deltas, u, d_i);
        put(r.deltas, s + u, d_f);
        put(r.deltas, 2 * s + u, act_backward(&r, dc * i, g));
        put(r.deltas, 3 * s + u, d_o);
        if (r.peepholes) {
            dc_in = madd(d_i, get(r.peepholes, u), madd(d_f, get(r.peepholes, s + u), dc_in));
            put(r.deltas, 4 * s + u, d_i * c_in);
            put(r.deltas, 5 * s + u, d_f * c_in);
            put(r.deltas, 6 * s + u, d_o * c);
        }
        put(r.c, u, dc_in);
    }
}

/* In both GRUs the gates are r z n and one more, and h = n + z (h_in - n). */
static void gru_gates(const tc_cell_row *row) {
    const tc_cell_row r = *row;
    for (size_t gate = 0; gate < 2; gate++)
        for (size_t u = 0, at = gate * r.stride; u < r.units; u += LANES, at += LANES)
            put(r.gates, at, vec_sigmoid(get(r.gates, at)));
}

static void gru_blend_forward(const tc_cell_row *row) {
    const tc_cell_row r = *row;
    const size_t s = r.stride;
    for (size_t u = 0; u < r.units; u += LANES) {
        vec n = act(&r, get(r.gates, 2 * s + u));
        put(r.gates, 2 * s + u, n);
        put(r.h, u, madd(get(r.gates, s + u), get(r.h_in, u) - n, n));
    }
}

/* Leaves in `h` the gradient that reaches h_in directly. */
static void gru_blend_backward(const tc_cell_row *row) {
    const tc_cell_row r = *row;
    const size_t s = r.stride;
    for (size_t u = 0; u < r.units; u += LANES) {
        vec z = get(r.gates, s + u), n = get(r.gates, 2 * s + u), dh = get(r.h, u);
        put(r.deltas, s + u, dh * (get(r.h_in, u) - n) * z * (1 - z));
        put(r.deltas, 2 * s + u, act_backward(&r, dh * (1 - z), n));
        put(r.h, u, dh * z);
    }
}

/* Reset after the product: the fourth gate is h_in U + b, and n = act(x W + r * fourth). */
static void gru_after_forward(const tc_cell_row *row) {
    const tc_cell_row r = *row;
    const size_t s = r.stride;
    gru_gates(row);
    for (size_t u = 0; u < r.units; u += LANES)
        put(r.gates, 2 * s + u,
            madd(get(r.gates, u), get(r.gates, 3 * s + u), get(r.gates, 2 * s + u)));
    gru_blend_forward(row);
}

static void gru_after_backward(const tc_cell_row *row) {
    const tc_cell_row r = *row;
    const size_t s = r.stride;
    gru_blend_backward(row);
    for (size_t u = 0; u < r.units; u += LANES) {
        vec reset = get(r.gates, u), d_fourth = get(r.deltas, 2 * s + u) * reset;
        put(r.deltas, u, d_fourth * get(r.gates, 3 * s + u) * (1 - reset));
        put(r.deltas, 3 * s + u, d_fourth);
    }
}

/* Reset before the product: the fourth gate is r * h_in, and n = act(x W + fourth U). */
static void gru_reset_forward(const tc_cell_row *row) {
    const tc_cell_row r = *row;
    gru_gates(row);
    for (size_t u = 0; u < r.units; u += LANES)
        put(r.gates, 3 * r.stride + u, get(r.gates, u) * get(r.h_in, u));
}

static void gru_reset_backward(const tc_cell_row *row) {
    const tc_cell_row r = *row;
    for (size_t u = 0; u < r.units; u += LANES) {
        vec reset = get(r.gates, u), through = get(r.deltas, 3 * r.stride + u) * reset;
        put(r.deltas, u, through * get(r.h_in, u) * (1 - reset));
        put(r.h, u, get(r.h, u) + through);
    }
}

/* For these two, `n` is a whole number of vectors. */
static void clip(void *dst, const void *x, double limit, size_t n) {
    for (size_t u = 0; u < n; u += LANES)
        put(dst, u, clamp(get(x, u), (real)limit));
}

static void clip_backward(void *dst, const void *gradient, const void *x, double limit, size_t n) {
    for (size_t u = 0; u < n; u += LANES)
        put(dst, u, unless_clipped(get(gradient, u), get(x, u), (real)limit));
}

TC_INLINE vec activated(vec x, tc_activation activation) {
    return activation == TC_RELU   ? vec_relu(x)
           : activation == TC_TANH ? vec_tanh(x)
                                   : vec_sigmoid(x);
}

static void activate(void *x, size_t n, tc_activation activation) {
    size_t u = 0;
    for (; u + LANES <= n; u += LANES)
        put(x, u, activated(get(x, u), activation));
    if (u == n)
        return;
    vec last = {0};
    memcpy(&last, (real *)x + u, (n - u) * sizeof(real));
    last = activated(last, activation);
    memcpy((real *)x + u, &last, (n - u) * sizeof(real));
}
