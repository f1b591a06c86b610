# Ends an MPI job from a rank that has not started MPI. system/launcher.h explains how.


cdef extern from "system/launcher.h" nogil:
    void tc_watch_launcher(int descriptor)
    void tc_ask_launcher_to_abort(int status)


def watch_launcher(int descriptor):
    tc_watch_launcher(descriptor)


def ask_launcher_to_abort(int status):
    with nogil:
        tc_ask_launcher_to_abort(status)
