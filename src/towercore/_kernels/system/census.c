/* Detects new threads from two files in /proc, which is much quicker than listing the threads. */
#include "census.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Both descriptors stay open, since opening one takes longer than a tower's whole call. They are
 * never closed, not even in a child, because the program may have reused their numbers. */
static atomic_int tasks = -1, load = -1;

static void forget_in_child(void) { tasks = -1; }

__attribute__((constructor)) static void survive_fork(void) {
    pthread_atfork(NULL, NULL, forget_in_child);
}

static int opened(atomic_int *descriptor, const char *path) {
    if (*descriptor < 0)
        *descriptor = open(path, O_RDONLY | O_CLOEXEC);
    return *descriptor;
}

uint64_t tc_sign_of_threads(void) {
    /* The folder has a link for each thread. */
    struct stat folder;
    const uint64_t count = fstat(opened(&tasks, "/proc/self/task"), &folder) ? 0 : folder.st_nlink;
    /* The last field of loadavg is the id of the machine's newest thread. It reveals a change when
     * one thread has ended and another has started. */
    char text[128] = "";
    const ssize_t length = pread(opened(&load, "/proc/loadavg"), text, sizeof text - 1, 0);
    const char *latest = length > 0 ? strrchr(text, ' ') : NULL;
    return count << 32 | (latest ? strtoul(latest, NULL, 10) : 0);
}
