/* Makes Linux's system calls for CPU affinity and memory policy, so that libnuma is not needed. */
#include "affinity.h"

#include <errno.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#ifdef __linux__
#include <sched.h>
#include <sys/syscall.h>
#define CALL(name, ...) (syscall(SYS_##name, __VA_ARGS__) < 0 ? errno : 0)

long tc_thread_id(void) { return syscall(SYS_gettid); }

int tc_current_cpu(void) { return sched_getcpu(); }
#else
long tc_thread_id(void) { return -1; }

int tc_current_cpu(void) { return -1; }

static int unavailable(long first, ...) {
    (void)first;
    return ENOSYS;
}
#define CALL(name, ...) unavailable(0, __VA_ARGS__)
#endif

/* These are Linux's MPOL_PREFERRED and MPOL_BIND. */
enum { PREFERRED = 1, BOUND = 2 };
/* Linux's calls take one more than the number of bits in a node mask. */
#define NODE_BITS ((unsigned long)TC_MAX_NODES + 1)

static atomic_bool policy_in_use;

void tc_mask_of(tc_cpu_mask *mask, const int *cpus, int num_cpus) {
    memset(mask, 0, sizeof *mask);
    for (int i = 0; i < num_cpus; i++)
        if (cpus[i] >= 0 && cpus[i] < TC_MAX_CPUS)
            mask->words[cpus[i] / TC_WORD_BITS] |= 1ul << cpus[i] % TC_WORD_BITS;
}

int tc_get_affinity(tc_cpu_mask *mask) {
    memset(mask, 0, sizeof *mask);
    return CALL(sched_getaffinity, 0L, sizeof *mask, mask);
}

int tc_set_affinity(const tc_cpu_mask *mask) {
    return CALL(sched_setaffinity, 0L, sizeof *mask, mask);
}

static tc_cpu_mask first_mask;

/* The mask is read at load time, because later the main thread may be inside a device scope. */
__attribute__((constructor)) static void note_first_mask(void) {
    (void)CALL(sched_getaffinity, (long)getpid(), sizeof first_mask, &first_mask);
}

void tc_unpin(void) { tc_set_affinity(&first_mask); }

int tc_count_cpus(const tc_cpu_mask *mask) {
    long count = 0;
    for (size_t i = 0; i < TC_MAX_CPUS / TC_WORD_BITS; i++)
        if (mask->words[i])
            count += __builtin_popcountl(mask->words[i]);
    count = count ? count : sysconf(_SC_NPROCESSORS_ONLN);
    return count > 0 ? (int)count : 1;
}

void tc_move_thread(long id, const tc_cpu_mask *where, const tc_cpu_mask *mask) {
    if (CALL(sched_setaffinity, id, sizeof *where, where) == 0)
        (void)CALL(sched_setaffinity, id, sizeof *mask, mask);
}

void tc_policy_of(tc_memory_policy *policy, int node, bool strict) {
    memset(policy, 0, sizeof *policy);
    policy->mode = strict ? BOUND : PREFERRED;
    if (node >= 0 && node < TC_MAX_NODES)
        policy->nodes[node / TC_WORD_BITS] = 1ul << node % TC_WORD_BITS;
}

int tc_get_policy(tc_memory_policy *policy) {
    int mode = 0;
    memset(policy, 0, sizeof *policy);
    int error = CALL(get_mempolicy, &mode, policy->nodes, NODE_BITS, NULL, 0L);
    policy->mode = mode;
    return error;
}

int tc_set_policy(const tc_memory_policy *policy) {
    int error = CALL(set_mempolicy, policy->mode, policy->nodes, NODE_BITS);
    if (!error && !tc_policy_in_use())
        atomic_store(&policy_in_use, true);
    return error;
}

bool tc_policy_in_use(void) { return atomic_load(&policy_in_use); }

int tc_bind_pages(void *start, size_t bytes, const tc_memory_policy *policy) {
    return CALL(mbind, start, bytes, policy->mode, policy->nodes, NODE_BITS, 0L);
}

int tc_page_nodes(size_t count, void **pages, int *nodes) {
    return CALL(move_pages, 0L, count, pages, NULL, nodes, 0L);
}
