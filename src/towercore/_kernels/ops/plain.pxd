cimport numpy as cnp
from cpython.object cimport PyObject

from towercore cimport tc_reduction, tc_status, tc_team


cdef extern from "drivers/plain.h" nogil:
    enum:
        TC_MAX_PLAIN_OPERANDS

    ctypedef struct tc_run:
        char *dst
        const char *src
        size_t end

    ctypedef union tc_word:
        size_t number
        char *data

    void tc_copy_runs(const tc_team *, size_t, const tc_run *)
    tc_status tc_reduce_plain(const tc_team *, const tc_reduction *, const tc_word *)
    void tc_copy_past_cache(char *, const char *, size_t)
    void tc_split_plain(char *, size_t, size_t, size_t, char *const *)
    bint tc_runs_apart(size_t, const tc_run *)
    bint tc_leaves_apart(const tc_reduction *, const tc_word *)


cdef extern from *:
    """
    CYTHON_UNUSED
    static inline char *plain_data(PyObject *value, const void *dtype, int ndim,
                                   const npy_intp *shape, int flags) {
        PyArrayObject *array = (PyArrayObject *)value;
        if (!PyArray_CheckExact(value) || (void *)PyArray_DESCR(array) != dtype ||
            PyArray_NDIM(array) != ndim || !PyArray_CHKFLAGS(array, flags))
            return NULL;
        for (int d = 0; d < ndim; d++)
            if (PyArray_DIM(array, d) != shape[d])
                return NULL;
        return PyArray_BYTES(array);
    }
    #define item_at(list, index) PyList_GET_ITEM(list, index)
    CYTHON_UNUSED
    static inline void fetch_ahead(PyObject *list, Py_ssize_t index) {
        if (index + 48 < PyList_GET_SIZE(list)) {
            PyObject *far = item_at(list, index + 48), *near = item_at(list, index + 32);
            __builtin_prefetch(far);
            __builtin_prefetch(&((PyArrayObject_fields *)far)->flags);
            if (PyArray_CheckExact(near))
                __builtin_prefetch(PyArray_DIMS((PyArrayObject *)near));
        }
    }
    """
    # The data of a NumPy array with this very dtype object, this shape and these flags, or NULL.
    char *plain_data(PyObject *value, const void *dtype, int ndim, const cnp.npy_intp *shape,
                     int flags)
    PyObject *item_at(list values, Py_ssize_t index)
    # Starts to load the headers and shapes of arrays further down the list.
    void fetch_ahead(list values, Py_ssize_t index)


cdef bytes new_words(size_t nbytes)
cdef void copy_runs(size_t count, const tc_run *runs) noexcept
cdef bytes cleared_twin(bytes table)
cdef int remember_cleared(bytes table) except -1
