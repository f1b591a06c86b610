# Sparse leaves, which are zero outside some of their rows, and their dense forms for a reduction.
# It uses convert.


class IndexedSlices:
    """An array that is zero outside some of its rows, such as an embedding's gradient.

    Parameters
    ----------
    indices : array of integers, shape (n,)
        Row numbers, in any order. Rows that are listed more than once add up.
    values : array, shape (n, *dense_shape[1:])
        The rows themselves.
    dense_shape : tuple of int
        The shape of the array that this stands for.

    Examples
    --------
    >>> tc.IndexedSlices([2, 2], [[1.0], [4.0]], (3, 1)).to_dense().ravel()
    array([0., 0., 5.])
    """

    def __init__(self, indices, values, dense_shape):
        rows = as_array(indices, "indices")
        self.indices = rows if rows.size else rows.astype(np.int64)
        self.values = as_array(values, "values")
        self._unit = unit_in(values)  # `self.values` has only the numbers.
        if not isinstance(dense_shape, Sequence) and getattr(dense_shape, "ndim", 0) != 1:
            raise InvalidArgumentError(f"dense_shape must be a tuple, got {quoted(dense_shape)}")
        self.dense_shape = tuple(_checks.integer(n, "dense_shape") for n in dense_shape)
        self._check()

    @classmethod
    def _of(cls, indices, values, dense_shape, unit=None):
        """An instance from arrays that are known to be valid."""
        self = cls.__new__(cls)
        self.indices, self.values, self.dense_shape = indices, values, dense_shape
        self._unit = unit
        return self

    def _check(self):
        if not self.dense_shape or min(self.dense_shape) < 0:
            raise InvalidArgumentError(
                f"dense_shape must have rows, got {quoted(self.dense_shape)}"
            )
        if self.indices.ndim != 1 or self.indices.dtype.kind not in "iu":
            raise InvalidArgumentError(
                "indices: expected a 1-D array of integers, "
                f"got shape {self.indices.shape} and dtype {self.indices.dtype}"
            )
        expected = (len(self.indices), *self.dense_shape[1:])
        if self.values.shape != expected:
            raise InvalidArgumentError(
                f"values: expected shape {expected}, got {self.values.shape}"
            )
        outside = self.indices[(self.indices < 0) | (self.indices >= self.dense_shape[0])]
        if outside.size:
            raise InvalidArgumentError(
                f"indices: expected rows in [0, {self.dense_shape[0]}), got {outside[0]}"
            )

    def to_dense(self):
        """The array of shape `dense_shape` that this stands for, in the unit of its values."""
        self._check()
        total = _spread(self, self.indices, self.dense_shape[0])
        return attached(total.astype(self.values.dtype, copy=False), self._unit)

    def __reduce__(self):
        make = self._of if self._unit is None else type(self)
        return make, (self.indices, attached(self.values, self._unit), self.dense_shape)

    def __repr__(self):
        return (
            f"IndexedSlices(indices={self.indices!r}, values={self.values!r}, "
            f"dense_shape={self.dense_shape})"
        )


def working_dtype(dtype):
    """The dtype in which values of `dtype` are added."""
    half = dtype.name in ("float16", "bfloat16")
    return np.dtype(np.float32) if half else dtype.newbyteorder("=")


def _spread(leaf, rows, num_rows):
    """An array of `num_rows` rows, in which row i of the leaf has been added to row `rows[i]`."""
    total = np.zeros((num_rows, *leaf.dense_shape[1:]), working_dtype(leaf.values.dtype))
    np.add.at(total, rows, leaf.values.astype(total.dtype, copy=False))
    return total


def densify(leaves, dtype, counted):
    """Dense stand-ins, in the working dtype, for leaves of one shape of which some are sparse.

    If none is dense, the stand-ins have only the rows that some leaf has, which are returned too.
    A leaf that is not `counted` may be of any dtype, and is not read.
    """
    sparse = [leaf for leaf in leaves if isinstance(leaf, IndexedSlices)]
    rows = None
    if all(leaf is None or isinstance(leaf, IndexedSlices) for leaf in leaves):
        rows = np.unique(np.concatenate([leaf.indices.astype(np.int64) for leaf in sparse]))

    shape = sparse[0].dense_shape if rows is None else (len(rows), *sparse[0].dense_shape[1:])

    def stand_in(leaf, counts):
        if leaf is not None and not counts:
            return np.broadcast_to(np.zeros((), working_dtype(dtype)), shape)
        if not isinstance(leaf, IndexedSlices):
            return None if leaf is None else leaf.astype(working_dtype(dtype), copy=False)
        if rows is None:
            return _spread(leaf, leaf.indices, leaf.dense_shape[0])
        return _spread(leaf, np.searchsorted(rows, leaf.indices.astype(np.int64)), len(rows))

    return list(map(stand_in, leaves, counted or [True] * len(leaves))), rows
