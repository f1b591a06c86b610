/* Decides how many threads a job gets, and runs it on them. No other file uses OpenMP. */
#ifndef TC_TEAM_H
#define TC_TEAM_H

#include <stdbool.h>
#include <stddef.h>

#include "towercore.h"

/* Where the drivers change method. Tests shrink these, so that tiny inputs take every path. */
typedef struct tc_thresholds {
    size_t bytes_per_thread;    /* of a copy or a reduction */
    size_t products_per_thread; /* multiply-adds */
    size_t stream_bytes;        /* an output this large would not stay in the cache */
} tc_thresholds;

extern tc_thresholds tc_tuning;

/* The number of shares for `work`, of which a thread should have `work_per_thread` at least. */
int tc_team_shares(const tc_team *team, size_t work, size_t work_per_thread);

/* Calls task(job, share, n) for each share of n, where n <= num_shares. Unless the team has its own
 * `run`, all n are running at once. */
void tc_team_run(const tc_team *team, int num_shares, tc_task task, void *job);

/* Gives this thread's idle OpenMP threads its own binding again, since other libraries share them.
 */
void tc_team_settle(void);

/* The calling thread's team. It is only stored here; drivers use the team that they are handed. */
tc_team tc_current_team(void);
void tc_set_current_team(tc_team team);

/* The size of a team that names neither a thread count nor CPUs. */
int tc_default_threads(void);
/* 0 for no such limit. `requested` replaces the default; `quota` is the cgroup's, in cores. */
void tc_request_threads(int requested);
void tc_set_quota(int quota);

/* Says that the calling thread may have lost OpenMP threads in a fork, and must never use them. */
void tc_forbid_openmp_here(void);

/* The date of the OpenMP specification, as yyyymm; 0 in a build without it. */
int tc_openmp_version(void);

/* The start of share `share` when `total` is cut into `num_shares` even ones. */
static inline size_t tc_share_start(size_t total, size_t share, size_t num_shares) {
    return total / num_shares * share + total % num_shares * share / num_shares;
}

#endif
