# A cheap test of whether threads may have started or ended. system/census.h has the details.


cdef extern from "system/census.h":
    uint64_t tc_sign_of_threads()


def sign_of_threads():
    return tc_sign_of_threads()
