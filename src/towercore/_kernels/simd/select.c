/* Detects the CPU and chooses a table of loops. */
#include <string.h>
#include <unistd.h>

#include "loops.h"

extern const tc_loops tc_loops_baseline;
extern const tc_narrow_loops tc_int16_baseline, tc_int8_baseline;

const tc_loops *tc_active = &tc_loops_baseline;
const tc_narrow_loops *tc_narrow[TC_NUM_FORMATS];

size_t tc_l2_bytes = 512 << 10;

/* The instruction sets that this CPU runs, from the widest down. */
static struct choice {
    const tc_loops *loops;
    const tc_narrow_loops *int16, *int8;
} available[3];
static size_t num_available;

#ifdef TC_HAVE_AVX
#include <cpuid.h>

extern const tc_loops tc_loops_avx2, tc_loops_avx512;
extern const tc_narrow_loops tc_int16_avx2, tc_int16_avx_vnni, tc_int16_avx512_vnni;
extern const tc_narrow_loops tc_int8_avx2, tc_int8_avx_vnni, tc_int8_avx512_vnni;

static bool runs_avx2(void) {
    unsigned a, b, c, d;
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

/* __builtin_cpu_supports also checks that the operating system saves the wide registers. */
static bool runs_avx512(void) {
#ifdef TC_SIMDE
    return runs_avx2();
#else
    return runs_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
}

static struct choice with_avx2(void) {
#ifdef TC_HAVE_AVX_VNNI
    unsigned a, b, c, d;
    if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI))
        return (struct choice){&tc_loops_avx2, &tc_int16_avx_vnni, &tc_int8_avx_vnni};
#endif
    return (struct choice){&tc_loops_avx2, &tc_int16_avx2, &tc_int8_avx2};
}

static struct choice with_avx512(void) {
#ifndef TC_SIMDE
    if (!__builtin_cpu_supports("avx512vnni"))
        return (struct choice){&tc_loops_avx512, &tc_int16_avx2, &tc_int8_avx2};
#endif
    return (struct choice){&tc_loops_avx512, &tc_int16_avx512_vnni, &tc_int8_avx512_vnni};
}
#endif

__attribute__((constructor)) static void detect(void) {
#ifdef TC_HAVE_AVX
    if (runs_avx512())
        available[num_available++] = with_avx512();
    if (runs_avx2())
        available[num_available++] = with_avx2();
#endif
    available[num_available++] =
        (struct choice){&tc_loops_baseline, &tc_int16_baseline, &tc_int8_baseline};
    tc_select_isa(available[0].loops->isa);
#ifdef _SC_LEVEL2_CACHE_SIZE
    /* Some virtual machines report no size, and some CPUs that of a cache that many cores share. */
    const long l2_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
    if (l2_bytes >= 128 << 10)
        tc_l2_bytes = (size_t)TC_MIN(l2_bytes, 2 << 20);
#endif
}

const char *tc_available_isa(size_t index) {
    return index < num_available ? available[index].loops->isa : NULL;
}

bool tc_select_isa(const char *isa) {
    for (size_t i = 0; i < num_available; i++) {
        if (strcmp(available[i].loops->isa, isa) == 0) {
            tc_active = available[i].loops;
            tc_narrow[TC_FLOAT16_WEIGHTS] = tc_active->float16;
            tc_narrow[TC_INT16_WEIGHTS] = available[i].int16;
            tc_narrow[TC_INT8_WEIGHTS] = available[i].int8;
            return true;
        }
    }
    return false;
}
