/* The schedule of a large all-reduce between hosts. */
#ifndef TC_HOST_SUMS_H
#define TC_HOST_SUMS_H

#include "sums.h"

/* The ranks must already have agreed on the job's ballot. */
tc_status tc_reduce_by_hosts(const tc_rank_job *job);

#endif
