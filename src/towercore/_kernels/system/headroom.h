#ifndef TC_HEADROOM_H
#define TC_HEADROOM_H

/* How many more threads, up to `wanted`, this process can start now. It finds out by starting them,
 * which covers the cgroup's pids.max, RLIMIT_NPROC and the room for stacks alike. */
int tc_thread_headroom(int wanted);

#endif
