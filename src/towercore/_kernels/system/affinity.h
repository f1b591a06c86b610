/* Where the calling thread runs, and where its new pages go. A function that can fail returns 0
 * or an errno, which is ENOSYS on systems other than Linux. */
#ifndef TC_AFFINITY_H
#define TC_AFFINITY_H

#include <stdbool.h>
#include <stddef.h>

/* The largest values that Linux can be configured with. */
#define TC_MAX_CPUS 8192
#define TC_MAX_NODES 1024
#define TC_WORD_BITS (8 * sizeof(unsigned long))

typedef struct tc_cpu_mask {
    unsigned long words[TC_MAX_CPUS / TC_WORD_BITS];
} tc_cpu_mask;

typedef struct tc_memory_policy {
    long mode;
    unsigned long nodes[TC_MAX_NODES / TC_WORD_BITS];
} tc_memory_policy;

static inline void tc_drop_cpu(tc_cpu_mask *mask, int cpu) {
    mask->words[cpu / TC_WORD_BITS] &= ~(1ul << cpu % TC_WORD_BITS);
}

/* CPUs out of range are left out. */
void tc_mask_of(tc_cpu_mask *mask, const int *cpus, int num_cpus);
int tc_get_affinity(tc_cpu_mask *mask);
int tc_set_affinity(const tc_cpu_mask *mask);
/* Gives the calling thread the mask that the main thread had when this library was loaded. */
void tc_unpin(void);
/* The number of CPUs in `mask`, or of the machine's if it is empty because reading it failed. */
int tc_count_cpus(const tc_cpu_mask *mask);

/* The calling thread's id for tc_move_thread, and the CPU that it is on. Each is -1 if unknown. */
long tc_thread_id(void);
int tc_current_cpu(void);
/* Moves a thread of this process to one of the CPUs in `where`, and then gives it `mask`. */
void tc_move_thread(long id, const tc_cpu_mask *where, const tc_cpu_mask *mask);

/* A policy that prefers `node`, or if `strict`, allows no other. */
void tc_policy_of(tc_memory_policy *policy, int node, bool strict);
int tc_get_policy(tc_memory_policy *policy);
int tc_set_policy(const tc_memory_policy *policy);
/* Whether tc_set_policy has ever succeeded. Until then, all threads have the process's policy. */
bool tc_policy_in_use(void);
int tc_bind_pages(void *start, size_t bytes, const tc_memory_policy *policy);

/* Sets each page's node, or a negative number if the page has never been written. */
int tc_page_nodes(size_t count, void **pages, int *nodes);

#endif
