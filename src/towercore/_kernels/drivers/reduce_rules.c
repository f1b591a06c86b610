#include "reduce_rules.h"

#include <math.h>
#include <stdlib.h>

static bool is_half(tc_dtype dtype) { return dtype == TC_FLOAT16 || dtype == TC_BFLOAT16; }

static bool is_whole(tc_dtype dtype) { return dtype <= TC_UINT64; }

tc_status tc_weigh(const tc_reduction *r, double *room, tc_weighing *w) {
    double total = r->weights ? 0 : (double)r->num_inputs;
    *w = (tc_weighing){r->weights ? room : NULL, 1, true};
    if (r->weights && r->op > TC_MEAN)
        return TC_UNSUPPORTED;
    for (size_t i = 0; r->weights && i < r->num_inputs; i++) {
        if (!isfinite(room[i] = r->weights[i]))
            return TC_INVALID_ARGUMENT;
        w->whole &= room[i] == floor(room[i]) && fabs(room[i]) <= 0x1p53;
        total += room[i];
    }
    if (r->op != TC_MEAN)
        return TC_OK;
    w->divisor = r->divisor != 0 ? r->divisor : total;
    if (w->divisor == 0 || !isfinite(w->divisor))
        return TC_INVALID_ARGUMENT;
    /* A mean does not depend on the weights' scale, so bring an extreme one into float32's range.
     * A power of two changes no rounding. */
    int exponent = ilogb(w->divisor);
    if (r->weights && r->divisor == 0 && abs(exponent) > 40) {
        for (size_t i = 0; i < r->num_inputs; i++)
            room[i] = ldexp(room[i], -exponent);
        w->divisor = ldexp(w->divisor, -exponent);
    }
    return TC_OK;
}

tc_status tc_choose_loops(const tc_reduction *r, const tc_weighing *w, tc_dtype input,
                          const tc_dtype *given_output, tc_leaf *leaf) {
    tc_dtype work = input;
    if (is_half(input))
        work = TC_FLOAT32;
    else if (is_whole(input) && r->op == TC_MEAN)
        work = TC_FLOAT64;
    tc_dtype output = given_output ? *given_output : is_half(input) ? input : work;
    if ((unsigned)input > TC_CLONGDOUBLE || (unsigned)output > TC_CLONGDOUBLE)
        return TC_INVALID_ARGUMENT;
    const tc_reduce_loops *loops = tc_active->reduce;
    const tc_combine by_op[] = {loops[work].add, loops[work].add, loops[work].min, loops[work].max,
                                loops[work].multiply};
    *leaf = (tc_leaf){.num_inputs = r->num_inputs,
                      .num_outputs = r->num_outputs,
                      .weights = w->weights,
                      .divisor = w->divisor,
                      .input = loops + input,
                      .work = loops + work,
                      .output = loops + output,
                      .combine = by_op[r->op]};
    bool converts = output == work || (is_half(output) && work == TC_FLOAT32);
    bool weights_fit = w->whole || r->op != TC_SUM || !is_whole(input);
    return leaf->combine && converts && weights_fit ? TC_OK : TC_UNSUPPORTED;
}
