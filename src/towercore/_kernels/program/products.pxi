# Matrix products over (time, batch, features) arrays of float32 or float64, and the checks with
# which the other files pass arrays to C.
# It uses no other included file.

ACTIVATIONS = (None, "relu", "tanh", "sigmoid")  # in the order of tc_activation
MAX_INTEGER_DEPTH = TC_MAX_INTEGER_DEPTH

cdef cnp.dtype FLOAT32 = np.dtype(np.float32)


cdef cnp.ndarray new_array(cnp.dtype dtype, int ndim, Py_ssize_t first, Py_ssize_t second=1,
                           Py_ssize_t third=1, bint aligned=False, placement=None):
    cdef cnp.npy_intp[3] shape = [first, second, third]
    cdef Allocator allocator = allocator_for(placement)
    allocator.aligned = aligned
    return allocator.new(dtype, ndim, shape, NULL)


cdef tc_format format_of(cnp.ndarray matrix) noexcept:
    cdef int kind = cnp.PyArray_TYPE(matrix)
    return (TC_FLOAT16_WEIGHTS if kind == cnp.NPY_FLOAT16 else
            TC_INT16_WEIGHTS if kind == cnp.NPY_INT16 else
            TC_INT8_WEIGHTS if kind == cnp.NPY_INT8 else TC_PLAIN_WEIGHTS)


cdef bint is_real(cnp.ndarray array, Py_ssize_t itemsize) noexcept:
    return (cnp.PyArray_TYPE(array) == <int>(cnp.NPY_FLOAT if itemsize == 4 else cnp.NPY_DOUBLE)
            and cnp.PyArray_ITEMSIZE(array) == itemsize and cnp.PyArray_ISBEHAVED_RO(array))


cdef tc_sequence sequence_of(cnp.ndarray array, Py_ssize_t steps, Py_ssize_t batch,
                             Py_ssize_t features, Py_ssize_t itemsize) except *:
    if array is None:
        return tc_sequence(NULL, 0, 0, NULL)
    if (not is_real(array, itemsize) or array.ndim != 3 or array.shape[0] != steps
            or array.shape[1] != batch or array.shape[2] != features
            or (features > 1 and steps * batch and array.strides[2] != itemsize)):
        raise ValueError(f"expected contiguous rows of shape {(steps, batch, features)}, "
                         f"got {(<object>array).shape} of {array.descr}")
    return tc_sequence(array.data, array.strides[0], array.strides[1], NULL)


cdef void *flat_data(cnp.ndarray array, Py_ssize_t size, Py_ssize_t itemsize,
                     tc_format format=TC_PLAIN_WEIGHTS) except? NULL:
    """The address of a contiguous array of `size` values, or NULL for None."""
    if array is None:
        return NULL
    if (not (format_of(array) == format if format else is_real(array, itemsize))
            or not cnp.PyArray_ISCARRAY_RO(array) or cnp.PyArray_SIZE(array) != size):
        raise ValueError(f"expected {size} contiguous values of {itemsize} bytes, "
                         f"got {(<object>array).shape} of {array.descr}")
    return array.data


cdef const float *scales_of(cnp.ndarray scales, Py_ssize_t cols, tc_format format) except? NULL:
    if scales is None and format in (TC_INT16_WEIGHTS, TC_INT8_WEIGHTS):
        raise ValueError("a matrix of integers needs scales")
    return <const float *>flat_data(scales, cols, sizeof(float))


cdef const unsigned char *mask_data(const unsigned char[:, ::1] mask, Py_ssize_t steps,
                                    Py_ssize_t batch) except? NULL:
    """The address of a mask of this shape, or NULL for None and for an empty mask."""
    if mask is None or not steps * batch:
        return NULL
    if mask.shape[0] != steps or mask.shape[1] != batch:
        raise ValueError(f"expected a mask of shape {(steps, batch)}")
    return &mask[0, 0]


@cython.final
cdef class Panels:
    """The right operand of products: a packed matrix, and the bias and activation that follow it.

    A matrix of integers has `scales`, one for each column. If the matrix is float16 or of integers,
    then the bias, the inputs and the results are float32.
    """

    cdef cnp.ndarray values, matrix
    cdef Panels turned
    cdef readonly object activation
    cdef readonly bint has_bias
    cdef const void *loops
    cdef tc_dense dense
    cdef readonly Py_ssize_t depth, cols

    def __cinit__(self, cnp.ndarray matrix not None, bias=None, activation=None, scales=None):
        cdef tc_team team = tc_current_team()
        cdef tc_matrix m
        m.format = format_of(matrix)
        cdef cnp.dtype dtype = FLOAT32 if m.format else matrix.descr
        m.itemsize = dtype.itemsize
        if matrix.ndim != 2 or not (m.format or is_real(matrix, m.itemsize)):
            raise ValueError("expected a matrix of weights")
        m.depth, m.cols = self.depth, self.cols = matrix.shape[0], matrix.shape[1]
        m.data, m.row, m.col = matrix.data, matrix.strides[0], matrix.strides[1]
        if m.format:
            flat_data(matrix, m.depth * m.cols, m.itemsize, m.format)
        m.scales, m.bias = scales_of(scales, m.cols, m.format), flat_data(bias, m.cols, m.itemsize)
        self.values = new_array(dtype, 1, tc_packed_bytes(&m) // m.itemsize, 1, 1, True)
        with nogil:
            self.dense = tc_pack_dense(&team, &m, self.values.data)
        self.dense.activation = <tc_activation><int>ACTIVATIONS.index(activation)
        self.loops, self.matrix = tc_active, matrix
        self.activation, self.has_bias = activation, bias is not None

    @property
    def dtype(self):
        return self.values.descr

    @property
    def transposed(self):
        """The transposed matrix, with no bias or activation, which the backward pass uses."""
        if self.turned is None:
            self.turned = Panels(self.matrix.T)
        return self.turned

    cdef tc_dense dense_for(self, Py_ssize_t itemsize) except *:
        if not is_real(self.values, itemsize) or self.loops != tc_active:
            raise ValueError("the matrix was packed for another shape, dtype or instruction set")
        return self.dense


cdef tc_rows rows_of(cnp.ndarray a, const unsigned char[:, ::1] active) except *:
    if a.ndim != 3:
        raise ValueError(f"expected three dimensions, got {a.ndim}")
    return tc_rows(a.shape[0], a.shape[1], cnp.PyArray_ITEMSIZE(a),
                   mask_data(active, a.shape[0], a.shape[1]), False)


def matmul(cnp.ndarray a not None, Panels b not None, cnp.ndarray out not None,
           const unsigned char[:, ::1] active=None):
    """out = activation(a @ b + bias), in the active rows."""
    cdef tc_rows rows = rows_of(a, active)
    cdef tc_sequence left = sequence_of(a, rows.steps, rows.batch, b.depth, rows.itemsize)
    cdef tc_sequence result = sequence_of(out, rows.steps, rows.batch, b.cols, rows.itemsize)
    cdef tc_dense dense = b.dense_for(rows.itemsize)
    cdef tc_team team = tc_current_team()
    cdef tc_status status
    with nogil:
        status = tc_matmul(&team, &rows, left, result, dense)
    check_status(status)


def outer_sums(cnp.ndarray a not None, cnp.ndarray b not None, cnp.ndarray out not None,
               cnp.ndarray b_sums=None, const unsigned char[:, ::1] active=None):
    """out = a.T @ b and b_sums = b's sum, both over the active rows."""
    cdef tc_rows rows = rows_of(a, active)
    cdef tc_outer_sum s
    if out.ndim != 2:
        raise ValueError(f"expected a matrix, got {out.ndim} dimensions")
    memset(&s, 0, sizeof(s))
    s.rows, s.cols = out.shape[0], out.shape[1]
    cdef tc_sequence left = sequence_of(a, rows.steps, rows.batch, s.rows, rows.itemsize)
    cdef tc_sequence right = sequence_of(b, rows.steps, rows.batch, s.cols, rows.itemsize)
    cdef tc_sequence result = sequence_of(out.reshape(1, s.rows, s.cols), 1, s.rows, s.cols,
                                          rows.itemsize)
    cdef tc_team team = tc_current_team()
    cdef tc_status status
    s.c, s.c_row_bytes, s.b_sums = result.data, result.row, flat_data(b_sums, s.cols, rows.itemsize)
    with nogil:
        status = tc_outer_sums(&team, tc_current_place(), &rows, left, right, s)
    check_status(status)
