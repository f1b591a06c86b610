/* Sends PMI-1's abort command on the socket that an MPI launcher gave to this rank. */
#include "launcher.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* The launcher needs this time to forward the rank's last output, which an abort would cut off. */
static const struct timespec report_time = {0, 200 * 1000 * 1000};

static int socket_descriptor = -1;
static ino_t socket_inode;
static pid_t rank_pid;

void tc_ask_launcher_to_abort(int status) {
    struct stat now;
    if (getpid() != rank_pid || fstat(socket_descriptor, &now) != 0 || !S_ISSOCK(now.st_mode) ||
        now.st_ino != socket_inode)
        return;
    char command[48];
    const int length = snprintf(command, sizeof command, "cmd=abort exitcode=%d\n", status);
    nanosleep(&report_time, NULL);
    send(socket_descriptor, command, (size_t)length, MSG_NOSIGNAL);
    socket_descriptor = -1;
}

#ifdef __GLIBC__
static void after_exit(int status, void *unused) {
    (void)unused;
    if (status & 0xff)
        tc_ask_launcher_to_abort(status & 0xff);
}
#endif

void tc_watch_launcher(int descriptor) {
    struct stat given;
    if (fstat(descriptor, &given) != 0 || !S_ISSOCK(given.st_mode))
        return;
    socket_descriptor = descriptor, socket_inode = given.st_ino, rank_pid = getpid();
#ifdef __GLIBC__
    on_exit(after_exit, NULL);
#endif
}
