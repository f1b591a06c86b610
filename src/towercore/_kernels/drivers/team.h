/* Decides how many threads a job gets, and runs it on them. */
#ifndef TC_TEAM_H
#define TC_TEAM_H

#include <stdbool.h>
#include <stddef.h>

#include "system/crew.h"
#include "towercore.h"

/* Where the drivers change method. Tests shrink these, so that tiny inputs take every path. */
typedef struct tc_thresholds {
    size_t bytes_per_thread;    /* the least that is worth a thread, in a copy or a reduction */
    size_t products_per_thread; /* the same, in multiply-adds */
    size_t stream_bytes;        /* an output this large would not stay in the cache */
} tc_thresholds;

extern tc_thresholds tc_tuning;

/* How one job is shared out. The thread that made it must run it before any other job, and may
 * first lower `count`. */
typedef struct tc_shares {
    int count;
    const tc_team *team;
    tc_crew *crew; /* NULL if the team has its own pool, or the job is too small to ask */
} tc_shares;

/* Shares out `work`, of which a thread should have `work_per_thread` at least. */
tc_shares tc_share_out(const tc_team *team, size_t work, size_t work_per_thread);

/* Calls task(job, share, count) for each share, in the caller's floating-point mode. Shares may run
 * one after another, so none may wait for work that another has not begun. */
void tc_run_shares(tc_shares shares, tc_task task, void *job);

/* Calls `task` for each chunk. No two chunks with the same `share` run at once. */
typedef void (*tc_chunk_task)(const void *job, size_t chunk, int share);
void tc_run_chunks(tc_shares shares, size_t num_chunks, tc_chunk_task task, const void *job);

/* The most threads that a job gets from `team`. */
int tc_team_size(const tc_team *team);

/* A team that follows only towercore's settings. One that a C caller fills in also follows
 * OpenMP's, which PyTorch and others change for their own ends. */
tc_team tc_own_team(int num_threads, int num_cpus, const int *cpus);

/* The calling thread's team. It is only stored here; drivers use the team that they are handed. */
tc_team tc_current_team(void);
void tc_set_current_team(tc_team team);
/* The same team, as a C caller would fill it in. */
tc_team tc_exported_team(void);

/* The least of the calling thread's number of CPUs, the cgroup's quota and OMP_NUM_THREADS. */
int tc_default_threads(void);
/* In these, 0 clears the setting. `requested` replaces the default, `quota` is the cgroup's in
 * cores, and `limit` caps the calling thread's teams. */
void tc_request_threads(int requested);
void tc_set_quota(int quota);
void tc_limit_threads(int limit);
int tc_thread_limit(void);

#endif
