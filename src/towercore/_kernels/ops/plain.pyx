"""The short way for plain arrays, and the memory of which ones do not overlap.

Anything unusual, and so every error, is left to the general way. The search for overlap costs more
than moving small arrays does. Its answer depends only on addresses and sizes, and a loop passes the
same ones again and again: a table that it has cleared is not searched again.
"""

from cpython.bytes cimport PyBytes_FromStringAndSize

from towercore._kernels.arrays.convert cimport GIL_BYTES
from towercore._kernels.library cimport tc_current_team

cnp.import_array()

cdef enum:
    NUM_REMEMBERED = 8
    MIN_REMEMBERED_BYTES = 256
    MAX_REMEMBERED_BYTES = 4 << 20

cdef list cleared = []


cdef bytes new_words(size_t nbytes):
    """Uninitialised, for the caller to fill completely."""
    return PyBytes_FromStringAndSize(NULL, nbytes)


cdef void copy_runs(size_t count, const tc_run *runs) noexcept:
    cdef tc_team team = tc_current_team()
    if not count or runs[count - 1].end < GIL_BYTES:
        tc_copy_runs(&team, count, runs)
    else:
        with nogil:
            tc_copy_runs(&team, count, runs)


def address_of(cnp.ndarray array not None):
    return <size_t>array.data


def copy_past_cache(cnp.ndarray target not None, cnp.ndarray source not None):
    """For bytes that another core reads next. The two do not overlap."""
    if not (cnp.PyArray_ISCARRAY(target) and cnp.PyArray_IS_C_CONTIGUOUS(source)
            and cnp.PyArray_NBYTES(target) == cnp.PyArray_NBYTES(source)):
        raise ValueError("expected two contiguous arrays of one size")
    tc_copy_past_cache(target.data, source.data, cnp.PyArray_NBYTES(source))


cdef bytes cleared_twin(bytes table):
    """An equal table that was cleared, or None. Other cores may still have it in their caches."""
    if len(table) >= MIN_REMEMBERED_BYTES:
        for known in cleared:
            if <bytes>known == table:
                return known
    return None


cdef int remember_cleared(bytes table) except -1:
    if table is not None and MIN_REMEMBERED_BYTES <= len(table) <= MAX_REMEMBERED_BYTES:
        cleared.insert(0, table)
        del cleared[NUM_REMEMBERED:]
    return 0


def fingerprint(list leaves not None):
    """Equal for NumPy arrays of the same shapes and dtype objects; None if any is something else.

    It holds the dtypes' addresses, so it means something only while they are alive.
    """
    cdef Py_ssize_t index, count = len(leaves), words = 0
    cdef int d, ndim
    cdef PyObject *leaf
    for index in range(count):
        if not cnp.PyArray_CheckExact(<object>item_at(leaves, index)):
            return None
        words += 2 + cnp.PyArray_NDIM(<cnp.ndarray>item_at(leaves, index))
    cdef bytes table = new_words(words * sizeof(size_t))
    cdef size_t *at = <size_t *><char *>table
    for index in range(count):
        leaf = item_at(leaves, index)
        ndim = cnp.PyArray_NDIM(<cnp.ndarray>leaf)
        words -= 2 + ndim
        if words < 0:  # another thread has reshaped one
            return None
        at[0], at[1] = <size_t>cnp.PyArray_DESCR(<cnp.ndarray>leaf), ndim
        for d in range(ndim):
            at[2 + d] = cnp.PyArray_DIM(<cnp.ndarray>leaf, d)
        at += 2 + ndim
    return None if words else table
