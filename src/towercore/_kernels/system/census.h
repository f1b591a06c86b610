/* A cheap test of whether this process's threads may have changed. */
#ifndef TC_CENSUS_H
#define TC_CENSUS_H

#include <stdint.h>

/* Returns a number that changes when a thread starts or ends, and may change at other times. It is
 * 0 without /proc. */
uint64_t tc_sign_of_threads(void);

#endif
