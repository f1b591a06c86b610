/* Makes the calling thread treat subnormal numbers as zero, and restores its setting. Arithmetic on
 * them can be tens of times slower, and a recurrent state that decays passes through them.
 * tc_float_mode returns that setting and the rounding mode, as a number to compare. */
#ifndef TC_DENORMALS_H
#define TC_DENORMALS_H

#ifdef __SSE2__
#include <xmmintrin.h>

static inline unsigned long tc_float_mode(void) { return _mm_getcsr() & ~_MM_EXCEPT_MASK; }

static inline unsigned long tc_flush_denormals(void) {
    unsigned before = _mm_getcsr();
    _mm_setcsr(before | 0x8040); /* flush-to-zero and denormals-are-zero */
    return before;
}

static inline void tc_restore_denormals(unsigned long before) { _mm_setcsr((unsigned)before); }

#elif defined(__aarch64__)

static inline void tc_restore_denormals(unsigned long before) {
    __asm__ volatile("msr fpcr, %0" : : "r"(before) : "memory");
}

static inline unsigned long tc_float_mode(void) {
    unsigned long mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline unsigned long tc_flush_denormals(void) {
    unsigned long before = tc_float_mode();
    tc_restore_denormals(before | 1ul << 24); /* FZ */
    return before;
}

#else
#include <fenv.h>

static inline unsigned long tc_float_mode(void) { return (unsigned long)fegetround(); }

static inline unsigned long tc_flush_denormals(void) { return 0; }

static inline void tc_restore_denormals(unsigned long before) { (void)before; }

#endif
#endif
