cimport cython
cimport numpy as cnp
from libc.stdint cimport uint64_t

from towercore._kernels.arrays.trees cimport Structure
from towercore._kernels.library cimport tc_layout


# The kinds of leaf.
cdef enum:
    DENSE, ABSENT, SPARSE

# A leaf is written as a header, and then its shape. The header has the number of dimensions, and
# above that the kind and the number of the dtype.
cdef enum:
    KIND_SHIFT = 8
    DTYPE_SHIFT = 10


cdef class Plan:
    cdef dict cleared


@cython.final
cdef class Layout:
    cdef readonly Structure structure
    cdef readonly Py_ssize_t count, nbytes
    cdef readonly tuple dtypes
    cdef ptrdiff_t[::1] table  # the leaves' words, and then five columns with a number for each
    cdef Py_ssize_t num_words
    cdef tc_layout tables  # the words and four of the columns, for the kernels
    cdef const ptrdiff_t *codes  # the last column, which has each leaf's tc_dtype
    cdef uint64_t code  # a hash of all of it
    cdef bint is_cached, has_sparse
    cdef dict plans  # None if the cache has never had this layout
    cdef Py_ssize_t cached_bytes
    cdef long long known_digest  # or 0

    cdef inline int kind_at(self, Py_ssize_t leaf) noexcept nogil:
        return self.tables.shapes[self.tables.shape_at[leaf] - 1] >> KIND_SHIFT & 3

    cdef inline Py_ssize_t dtype_number(self, Py_ssize_t leaf) noexcept:
        return self.tables.shapes[self.tables.shape_at[leaf] - 1] >> DTYPE_SHIFT

    cdef inline cnp.dtype dtype_at(self, Py_ssize_t leaf):
        return <cnp.dtype>self.dtypes[self.dtype_number(leaf)]

    cdef inline int ndim_at(self, Py_ssize_t leaf) noexcept:
        return <int>self.tables.ndims[leaf]

    cdef inline const cnp.npy_intp *shape_at(self, Py_ssize_t leaf) noexcept:
        return <const cnp.npy_intp *>self.tables.shapes + self.tables.shape_at[leaf]

    cdef inline Plan find(self, key):
        return None if self.plans is None else <Plan>self.plans.get(key)

    cdef Plan keep(self, key, Plan plan, Py_ssize_t num_leaves)
    cdef int fill(self, Draft draft) except -1
    cpdef tuple shape(self, Py_ssize_t leaf)
    cdef bint same_shape(self, Py_ssize_t leaf, Layout other, Py_ssize_t its_leaf) noexcept


@cython.final
cdef class Draft:
    cdef ptrdiff_t *words
    cdef Py_ssize_t used, room, count
    cdef cnp.dtype first_dtype
    cdef dict numbers  # of all dtypes, once there are two
    cdef uint64_t dtypes_code
    cdef cnp.dtype dtype  # the last one, of which these follow
    cdef ptrdiff_t header
    cdef int swap_bytes

    cdef int choose(self, cnp.dtype dtype) except -1
    cdef int reserve(self, Py_ssize_t count) except -1

    cdef inline int add(self, int kind, void *dtype, int ndim, const cnp.npy_intp *shape) except -1:
        cdef int d
        if dtype != <void *>self.dtype and kind != ABSENT:
            self.choose(<cnp.dtype>dtype)
        if self.used + ndim >= self.room:
            self.reserve(1 + ndim)
        cdef ptrdiff_t *words = self.words + self.used
        words[0] = (0 if kind == ABSENT else self.header) | kind << KIND_SHIFT | ndim
        for d in range(ndim):
            words[1 + d] = shape[d]
        self.used += 1 + ndim
        self.count += 1
        return 0

    cdef inline int add_absent(self) except -1:
        return self.add(ABSENT, NULL, 0, NULL)

    cdef inline int add_like(self, int kind, cnp.dtype dtype, Layout model,
                             Py_ssize_t leaf) except -1:
        return self.add(kind, <void *>dtype, model.ndim_at(leaf), model.shape_at(leaf))

    cdef inline int add_same(self, Layout model, Py_ssize_t leaf) except -1:
        if model.kind_at(leaf) == ABSENT:
            return self.add_absent()
        return self.add_like(model.kind_at(leaf), model.dtype_at(leaf), model, leaf)

    cdef int add_shaped(self, int kind, cnp.dtype dtype, shape) except -1
    cdef bint is_draft_of(self, Layout layout) except -1
    cdef uint64_t hash(self, Structure structure) noexcept
    cdef Layout finish(self, Structure structure, Layout like=*)


cdef Draft new_draft()
