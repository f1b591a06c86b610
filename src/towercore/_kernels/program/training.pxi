# The loss, the embedding's gradient and the optimizers' update.
# It uses products.

cdef extern from "drivers/training.h" nogil:
    ctypedef struct tc_update_rule:
        double gradient_scale, rate, decay, beta1, beta2, epsilon, second_scale

    ctypedef struct tc_update:
        const void *gradient
        const void *weights
        const void *first
        const void *second
        void *new_weights
        void *new_first
        void *new_second
        tc_update_rule rule

    void tc_cross_entropy(const tc_team *, size_t, size_t, size_t, const void *, const int64_t *,
                          double, double *, void *)
    void tc_add_rows(size_t, size_t, size_t, const int64_t *, const void *, void *)
    double tc_sum_squares(const tc_team *, size_t, const void *, size_t)
    void tc_apply_updates(const tc_team *, size_t, size_t, const tc_update *, const size_t *)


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


cdef class Rule:
    """The coefficients of an update. See tc_update_rule."""

    cdef tc_update_rule rule

    def __cinit__(self, *, double gradient_scale, double rate, double decay, double beta1,
                  double beta2=0, double epsilon=0, double second_scale=0):
        self.rule = tc_update_rule(gradient_scale, rate, decay, beta1, beta2, epsilon, second_scale)


cdef inline char *moved(char *data, size_t nbytes) noexcept:
    return NULL if data == NULL else data + nbytes


def update(cnp.ndarray gradient not None, list moments not None, list new_moments not None,
           list weights not None, list rules not None):
    """Take one optimizer step, and return each parameter's new weights, in the gradient's dtype.

    `gradient` and each of up to two moments hold all the parameters end to end. A parameter whose
    rule is None keeps its moments, and gets None. Each of the others gets an allocation of its own,
    so that a reference to one does not keep the rest alive.
    """
    cdef size_t i, at, count = len(weights), num_moments = len(moments)
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(gradient), total = cnp.PyArray_SIZE(gradient)
    cdef char *flat_gradient = <char *>flat_data(gradient, total, size)
    cdef char *flat[2][2]
    if not len(moments) == len(new_moments) <= 2 or len(rules) != len(weights):
        raise ValueError("expected up to two moments, and a rule for each parameter")
    for i in range(2):
        flat[0][i] = <char *>flat_data(moments[i] if i < num_moments else None, total, size)
        flat[1][i] = <char *>flat_data(new_moments[i] if flat[0][i] else None, total, size)

    cdef list sources = [], results = [None] * len(weights)
    cdef cnp.ndarray old, new
    cdef tc_team team = tc_current_team()
    cdef tc_update *updates = <tc_update *>PyMem_Calloc(count, sizeof(tc_update))
    cdef size_t *starts = <size_t *>PyMem_Calloc(count + 1, sizeof(size_t))
    try:
        if updates == NULL or starts == NULL:
            raise MemoryError()
        for i in range(count):
            old, at = <cnp.ndarray?>weights[i], starts[i] * size
            starts[i + 1] = starts[i] + cnp.PyArray_SIZE(old)
            if starts[i + 1] > <size_t>total:
                raise ValueError(f"expected parameters of {total} values in all, got more")
            updates[i].gradient = flat_gradient + at
            updates[i].first, updates[i].new_first = moved(flat[0][0], at), moved(flat[1][0], at)
            updates[i].second, updates[i].new_second = moved(flat[0][1], at), moved(flat[1][1], at)
            if rules[i] is None:
                continue
            old = cnp.PyArray_FROM_OTF(old, cnp.PyArray_TYPE(gradient), cnp.NPY_ARRAY_IN_ARRAY)
            new = allocator_for(None).new(gradient.descr, old.ndim, old.shape, NULL)
            sources.append(old)
            results[i] = new
            updates[i].weights, updates[i].new_weights = old.data, new.data
            updates[i].rule = (<Rule?>rules[i]).rule
        with nogil:
            tc_apply_updates(&team, size, count, updates, starts)
    finally:
        PyMem_Free(updates)
        PyMem_Free(starts)
    return results
