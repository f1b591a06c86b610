/* Ends an MPI job from a rank that has not started MPI.
 *
 * Launchers that speak PMI-1, such as MPICH's, overlook the exit status of such a rank, and leave
 * the others waiting for it in MPI_Init. They do obey an abort on the rank's PMI socket. */
#ifndef TC_LAUNCHER_H
#define TC_LAUNCHER_H

/* Notes the socket, unless the descriptor is something else. With glibc, `tc_ask_launcher_to_abort`
 * is from then on also called if the process exits with a status other than 0. */
void tc_watch_launcher(int descriptor);

/* Ends the job. It does nothing in a forked child, or once the socket has been closed. */
void tc_ask_launcher_to_abort(int status);

#endif
