/* Checks a reduction's weights, and chooses its dtypes and loops. */
#include "reduce_rules.h"

#include <math.h>
#include <stdlib.h>

static bool is_half(tc_dtype dtype) { return dtype == TC_FLOAT16 || dtype == TC_BFLOAT16; }

static bool is_whole(tc_dtype dtype) { return dtype <= TC_UINT64; }

bool tc_is_extreme(double divisor) { return abs(ilogb(divisor)) > 40; }

tc_status tc_weigh(tc_op op, const double *weights, size_t num_inputs, double divisor, double *room,
                   tc_weighing *w) {
    double total = weights ? 0 : (double)num_inputs;
    *w = (tc_weighing){weights ? room : NULL, 1, true};
    if (weights && op > TC_MEAN)
        return TC_UNSUPPORTED;
    for (size_t i = 0; weights && i < num_inputs; i++) {
        if (!isfinite(room[i] = weights[i]))
            return TC_INVALID_ARGUMENT;
        w->whole &= room[i] == floor(room[i]) && fabs(room[i]) <= 0x1p53;
        total += room[i];
    }
    if (op != TC_MEAN)
        return TC_OK;
    w->divisor = divisor != 0 ? divisor : total;
    if (w->divisor == 0 || !isfinite(w->divisor))
        return TC_INVALID_ARGUMENT;
    /* A mean does not depend on the weights' scale, so bring an extreme one into float32's range.
     * A power of two changes no rounding. */
    int exponent = ilogb(w->divisor);
    if (weights && divisor == 0 && tc_is_extreme(w->divisor)) {
        for (size_t i = 0; i < num_inputs; i++)
            room[i] = ldexp(room[i], -exponent);
        w->divisor = ldexp(w->divisor, -exponent);
    }
    return TC_OK;
}

tc_dtype tc_usual_output(tc_op op, tc_dtype input) {
    return is_whole(input) && op == TC_MEAN ? TC_FLOAT64 : input;
}

tc_status tc_choose_loops(tc_op op, const tc_weighing *w, tc_dtype input, tc_dtype output,
                          tc_leaf *leaf) {
    const tc_dtype work = is_half(input) ? TC_FLOAT32 : tc_usual_output(op, input);
    if ((unsigned)input > TC_CLONGDOUBLE || (unsigned)output > TC_CLONGDOUBLE)
        return TC_INVALID_ARGUMENT;
    const tc_reduce_loops *loops = tc_active->reduce;
    const tc_combine by_op[] = {loops[work].add, loops[work].add, loops[work].min, loops[work].max,
                                loops[work].multiply};
    *leaf = (tc_leaf){.weights = w->weights,
                      .divisor = w->divisor,
                      .input = loops + input,
                      .work = loops + work,
                      .output = loops + output,
                      .combine = by_op[op]};
    bool converts = output == work || (is_half(output) && work == TC_FLOAT32);
    bool weights_fit = w->whole || op != TC_SUM || !is_whole(input);
    return leaf->combine && converts && weights_fit ? TC_OK : TC_UNSUPPORTED;
}
