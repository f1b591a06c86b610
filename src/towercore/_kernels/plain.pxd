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
    bint tc_runs_apart(size_t, const tc_run *)
    bint tc_leaves_apart(const tc_reduction *, const tc_word *)


cdef extern from *:
    """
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
    """
    # The data of a NumPy array with this very dtype object, this shape and these flags, or NULL.
    char *plain_data(PyObject *value, const void *dtype, int ndim, const cnp.npy_intp *shape,
                     int flags)
    PyObject *item_at(list values, Py_ssize_t index)


cdef bytes new_words(size_t nbytes)
cdef bint was_cleared(bytes table) except -1
cdef int remember_cleared(bytes table) except -1
