/* Detects the CPU and chooses a table of loops. */
#include <string.h>

#include "loops.h"

extern const tc_loops tc_loops_baseline;

const tc_loops *tc_active = &tc_loops_baseline;

static const tc_loops *available[2];
static size_t num_available;

#ifdef TC_HAVE_AVX2
#include <cpuid.h>

extern const tc_loops tc_loops_avx2;

static bool runs_avx2(void) {
    unsigned a, b, c, d;
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}
#endif

__attribute__((constructor)) static void detect(void) {
#ifdef TC_HAVE_AVX2
    if (runs_avx2())
        available[num_available++] = &tc_loops_avx2;
#endif
    available[num_available++] = &tc_loops_baseline;
    tc_active = available[0];
}

const char *tc_available_isa(size_t index) {
    return index < num_available ? available[index]->isa : NULL;
}

bool tc_select_isa(const char *isa) {
    for (size_t i = 0; i < num_available; i++) {
        if (strcmp(available[i]->isa, isa) == 0) {
            tc_active = available[i];
            return true;
        }
    }
    return false;
}
