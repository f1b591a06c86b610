"""The loss, the embedding's gradient and the optimizers' update."""

cimport numpy as cnp
from libc.stdint cimport int64_t

from towercore cimport tc_team
from towercore._kernels.library cimport tc_current_team
from towercore._kernels.nn.matmul cimport flat_data

cnp.import_array()


cdef extern from "drivers/training.h" nogil:
    ctypedef struct tc_update:
        const void *gradient
        const void *weights
        const void *first
        const void *second
        void *new_weights
        void *new_first
        void *new_second
        double gradient_scale, rate, beta1, beta2, epsilon, second_scale

    void tc_cross_entropy(const tc_team *, size_t, size_t, size_t, const void *, const int64_t *,
                          double, double *, void *)
    void tc_add_rows(size_t, size_t, size_t, const int64_t *, const void *, void *)
    double tc_sum_squares(const tc_team *, size_t, const void *, size_t)
    void tc_apply_update(const tc_team *, size_t, const tc_update *, size_t)


cdef int check_below(const int64_t[::1] ids, Py_ssize_t limit) except -1:
    cdef Py_ssize_t i
    for i in range(ids.shape[0]):
        if ids[i] >= limit:
            raise ValueError(f"expected ids under {limit}, got {ids[i]}")
    return 0


def cross_entropy(cnp.ndarray logits not None, const int64_t[::1] labels not None, double scale,
                  double[::1] losses not None, cnp.ndarray gradient not None):
    """Write each row's loss, and its gradient times `scale`. A negative label gives zeros."""
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(logits), rows = labels.shape[0]
    if not rows or losses.shape[0] != rows:
        raise ValueError("expected one loss for each of one or more labels")
    cdef Py_ssize_t classes = cnp.PyArray_SIZE(logits) // rows
    cdef const void *x = flat_data(logits, rows * classes, size)
    cdef void *g = flat_data(gradient, rows * classes, size)
    cdef tc_team team = tc_current_team()
    check_below(labels, classes)
    with nogil:
        tc_cross_entropy(&team, size, rows, classes, x, &labels[0], scale, &losses[0], g)


def add_rows(cnp.ndarray table not None, const int64_t[::1] ids not None,
             cnp.ndarray values not None):
    """table[ids] += values, where ids may repeat and negative ones are skipped."""
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(table), rows = ids.shape[0]
    cdef Py_ssize_t num_ids, cols
    num_ids, cols = (<object>table).shape
    cdef void *sums = flat_data(table, num_ids * cols, size)
    cdef const void *terms = flat_data(values, rows * cols, size)
    check_below(ids, num_ids)
    if rows:
        with nogil:
            tc_add_rows(size, rows, cols, &ids[0], terms, sums)


def sum_squares(cnp.ndarray values not None):
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(values), count = cnp.PyArray_SIZE(values)
    cdef const void *data = flat_data(values, count, size)
    cdef tc_team team = tc_current_team()
    cdef double total
    with nogil:
        total = tc_sum_squares(&team, size, data, count)
    return total


def update(cnp.ndarray gradient not None, list old not None, list new not None, *,
           double gradient_scale, double rate, double beta1=0, double beta2=0, double epsilon=0,
           double second_scale=0):
    """One step. `old` and `new` list the weights and then their moments: none, one or two."""
    cdef Py_ssize_t i, size = cnp.PyArray_ITEMSIZE(gradient), count = cnp.PyArray_SIZE(gradient)
    cdef void *data[2][3]
    if not 1 <= len(old) == len(new) <= 3:
        raise ValueError("expected the weights and up to two moments")
    for i in range(3):
        data[0][i] = flat_data(old[i], count, size) if i < len(old) else NULL
        data[1][i] = flat_data(new[i], count, size) if i < len(old) else NULL
    cdef tc_update step = tc_update(
        flat_data(gradient, count, size), data[0][0], data[0][1], data[0][2], data[1][0],
        data[1][1], data[1][2], gradient_scale, rate, beta1, beta2, epsilon, second_scale)
    cdef tc_team team = tc_current_team()
    with nogil:
        tc_apply_update(&team, size, &step, count)
