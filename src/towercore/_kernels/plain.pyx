"""The short way for plain arrays, and the memory of which ones do not overlap.

Anything unusual, and so every error, is left to the general way. So is the search for overlap,
which costs more than moving small arrays does. Its answer depends only on addresses and sizes, and
a loop passes the same ones again and again: a table that it has cleared is not searched again.
"""

from cpython.bytes cimport PyBytes_FromStringAndSize

from collections import deque

cnp.import_array()

cdef enum:
    MAX_REMEMBERED_BYTES = 1 << 20

cdef object cleared = deque(maxlen=8)


cdef bytes new_words(size_t nbytes):
    """Uninitialised, for the caller to fill completely."""
    return PyBytes_FromStringAndSize(NULL, nbytes)


cdef bint was_cleared(bytes table) except -1:
    return table in tuple(cleared)


cdef int remember_cleared(bytes table) except -1:
    if table is not None and len(table) <= MAX_REMEMBERED_BYTES:
        cleared.appendleft(table)
    return 0
