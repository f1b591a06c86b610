/* A quick sign of whether the process may have other threads than before. */
#ifndef TC_CENSUS_H
#define TC_CENSUS_H

#include <stdint.h>

/* It changes when a thread starts or ends, and may change at other times. It is 0 without /proc. */
uint64_t tc_sign_of_threads(void);

#endif
