"""Layouts: all that there is to a tree but its values, and the cache that plans are kept in."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.string cimport memcmp, memcpy

from towercore cimport TC_MAX_DIMS
from towercore._kernels.arrays.dtypes cimport code_of, interchangeable, native, swap_bytes
from towercore._kernels.arrays.trees cimport mix

import hashlib
from collections import namedtuple

from towercore._kernels.arrays.foreign import check_fixed_size
from towercore.errors import InvalidArgumentError

cnp.import_array()


cdef extern from *:
    bint product_overflows "__builtin_mul_overflow"(ptrdiff_t, ptrdiff_t, ptrdiff_t *)
    bint sum_overflows "__builtin_add_overflow"(ptrdiff_t, ptrdiff_t, ptrdiff_t *)

# The cache counts the most that each of these can take.
cdef enum:
    MAX_CACHED_BYTES = 128 << 20
    LAYOUT_BYTES = 2 << 10
    NODE_BYTES = 128
    PLAN_BYTES = 32 << 10
    PLANNED_LEAF_BYTES = 192

Form = namedtuple("Form", ["shape", "dtype", "is_sparse"])

cdef dict cache = {}  # by a hash of the layout, oldest first
cdef Py_ssize_t total_bytes = 0


cdef int charge(Layout layout, Py_ssize_t nbytes) except -1:
    """Count `nbytes` more for a layout, and drop the oldest until the cache is within its bound."""
    global total_bytes
    with cython.critical_section(cache):
        layout.cached_bytes += nbytes
        total_bytes += nbytes
        while total_bytes > MAX_CACHED_BYTES and cache:
            forget(next(iter(cache)))
    return 0


cdef int forget(code) except -1:
    global total_bytes
    cdef Layout layout = cache.pop(code, None)
    if layout is not None:
        total_bytes -= layout.cached_bytes
        layout.plans = None  # They refer to it, and to other layouts.
    return 0


def cached_bytes():
    return total_bytes


def digest_of(str text not None):
    """A hash that, unlike Python's, is the same in every process."""
    data = text.encode(errors="backslashreplace")
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)


cdef class Plan:
    """What one operation works out from layouts alone. It holds no array.

    `cleared` has the fingerprints of the addresses that have been found free of overlap.
    """


@cython.final
cdef class Layout:
    """The structure of a tree, and the kind, shape and dtype of each leaf. It never changes."""

    cdef Plan keep(self, key, Plan plan, Py_ssize_t num_leaves):
        """Keep a plan for as long as this layout is cached. It describes `num_leaves` leaves."""
        with cython.critical_section(cache):
            if self.plans is not None:
                self.plans[key] = plan
                charge(self, PLAN_BYTES + num_leaves * PLANNED_LEAF_BYTES)
        return plan

    cdef int fill(self, Draft draft) except -1:
        cdef Py_ssize_t leaf, d, at = 0, count = draft.count
        cdef cnp.npy_intp size = draft.used + 5 * count + 1
        cdef ptrdiff_t[::1] table = cnp.PyArray_EMPTY(1, &size, cnp.NPY_INTP, 0)
        cdef ptrdiff_t *ends = &table[draft.used]
        cdef ptrdiff_t *itemsizes = ends + count
        cdef ptrdiff_t *ndims = ends + 2 * count
        cdef ptrdiff_t *shape_at = ends + 3 * count
        cdef ptrdiff_t header, nbytes, end = 0, number = -1, itemsize = 0, code = -1
        cdef bint too_large = False
        self.count, self.dtypes = count, tuple(draft.dtypes or ())
        self.words, self.codes = table[:draft.used], table[draft.used + 4 * count:]
        self.tables = tc_layout(count, ends, itemsizes, ndims, shape_at, &table[0])
        memcpy(&table[0], draft.words, draft.used * sizeof(ptrdiff_t))
        for leaf in range(count):
            header = table[at]
            ndims[leaf], shape_at[leaf] = header & (1 << KIND_SHIFT) - 1, at + 1
            if self.kind_at(leaf) != ABSENT and header >> DTYPE_SHIFT != number:
                number = header >> DTYPE_SHIFT
                itemsize, code = self.dtype_at(leaf).itemsize, code_of(self.dtype_at(leaf))
            nbytes = itemsize if self.kind_at(leaf) == DENSE else 0
            for d in range(ndims[leaf]):
                too_large |= product_overflows(nbytes, table[at + 1 + d], &nbytes)
            too_large |= sum_overflows(end, nbytes, &end)
            ends[leaf], itemsizes[leaf], self.codes[leaf] = end, itemsize, code
            at += 1 + ndims[leaf]
        if too_large:
            raise InvalidArgumentError("the values are too large: together they pass 2**63 bytes")
        self.nbytes = end
        return 0

    cpdef tuple shape(self, Py_ssize_t leaf):
        if not 0 <= leaf < self.count:
            raise IndexError(leaf)
        return tuple([self.shape_at(leaf)[d] for d in range(self.ndim_at(leaf))])

    cdef bint same_shape(self, Py_ssize_t leaf, Layout other, Py_ssize_t its_leaf) noexcept:
        cdef int ndim = self.ndim_at(leaf)
        return ndim == other.ndim_at(its_leaf) and not memcmp(
            self.shape_at(leaf), other.shape_at(its_leaf), ndim * sizeof(ptrdiff_t))

    def forms(self):
        """A `Form` for each leaf, or None."""
        return [None if self.kind_at(leaf) == ABSENT else
                Form(self.shape(leaf), self.dtype_at(leaf), self.kind_at(leaf) == SPARSE)
                for leaf in range(self.count)]

    @property
    def digest(self):
        """Equal in any process for trees that match, whatever their byte order."""
        if self.known_digest is None:
            names = {dtype: str(native(dtype)) for dtype in self.dtypes}
            forms = [form and (form.shape, names[form.dtype], form.is_sparse)
                     for form in self.forms()]
            self.known_digest = digest_of(repr((self.structure.outline(), forms)))
        return self.known_digest


@cython.final
@cython.freelist(8)
@cython.no_gc
cdef class Draft:
    """A layout that is being written, leaf by leaf."""

    def __cinit__(self):
        self.words, self.room = self.nearby, sizeof(self.nearby) // sizeof(ptrdiff_t)

    def __dealloc__(self):
        if self.words != self.nearby:
            PyMem_Free(self.words)

    cdef int reserve(self, Py_ssize_t count) except -1:
        """Make room for `count` more words."""
        if self.used + count <= self.room:
            return 0
        cdef Py_ssize_t room = max(2 * self.room, self.used + count)
        cdef ptrdiff_t *words = <ptrdiff_t *>PyMem_Malloc(room * sizeof(ptrdiff_t))
        if words == NULL:
            raise MemoryError()
        memcpy(words, self.words, self.used * sizeof(ptrdiff_t))
        if self.words != self.nearby:
            PyMem_Free(self.words)
        self.words, self.room = words, room
        return 0

    cdef int choose(self, cnp.dtype dtype) except -1:
        """Dtypes are numbered in the order in which they first appear."""
        cdef Py_ssize_t number = 0
        if not cnp.PyDataType_ISNUMBER(dtype):
            check_fixed_size(dtype)
        if self.dtypes is None:
            self.dtypes = [dtype]
        else:
            if self.numbers is None:
                self.numbers = {self.dtypes[0]: 0}
            number = self.numbers.setdefault(dtype, len(self.dtypes))
            if number == len(self.dtypes):
                self.dtypes.append(dtype)
        self.dtype, self.header, self.swap_bytes = dtype, number << DTYPE_SHIFT, swap_bytes(dtype)
        return 0

    cdef int add_shaped(self, int kind, cnp.dtype dtype, shape) except -1:
        """For a shape that comes from Python, and so may be anything."""
        cdef cnp.npy_intp dims[TC_MAX_DIMS]
        cdef tuple lengths = tuple(shape)
        cdef Py_ssize_t d
        if len(lengths) > TC_MAX_DIMS or min(lengths, default=0) < 0 or dtype.shape:
            raise InvalidArgumentError(f"no array can have the shape {lengths} and dtype {dtype}")
        for d in range(len(lengths)):
            dims[d] = lengths[d]
        return self.add(kind, <void *>dtype, <int>len(lengths), dims)

    cdef bint is_draft_of(self, Layout layout) except -1:
        cdef Py_ssize_t i, num_dtypes = 0 if self.dtypes is None else len(self.dtypes)
        if (self.used != layout.words.shape[0] or num_dtypes != len(layout.dtypes)
                or memcmp(self.words, layout.tables.shapes, self.used * sizeof(ptrdiff_t))):
            return False
        for i in range(num_dtypes):
            if not interchangeable(<cnp.dtype>self.dtypes[i], <cnp.dtype>layout.dtypes[i]):
                return False
        return True

    cdef Layout finish(self, Structure structure, Layout like=None):
        """The cache's layout for these leaves, or a new one. `like` is a guess at it."""
        if like is not None and like.structure is structure and self.is_draft_of(like):
            return like
        # Four hashes, which the CPU computes side by side.
        cdef uint64_t[4] codes = [structure.code, 1, 2, 3]
        cdef Py_ssize_t i, lane
        for i in range(0, self.used - 3, 4):
            for lane in range(4):
                codes[lane] = mix(codes[lane], self.words[i + lane])
        cdef uint64_t code = mix(mix(mix(mix(0, codes[0]), codes[1]), codes[2]), codes[3])
        for i in range(self.used // 4 * 4, self.used):
            code = mix(code, self.words[i])
        for dtype in self.dtypes or ():
            code = mix(code, <uint64_t>hash(dtype))
        key = code >> 4  # which Python hashes in one step
        cdef Layout layout = cache.get(key)
        if layout is not None and self.is_draft_of(layout) and structure.same(layout.structure):
            return layout
        layout = Layout.__new__(Layout)
        layout.structure, layout.code = structure, code
        layout.fill(self)
        cdef Py_ssize_t nbytes = (LAYOUT_BYTES + structure.num_nodes * NODE_BYTES
                                  + self.used * sizeof(ptrdiff_t))
        # The names of a structured dtype's fields can be changed.
        if (structure.is_literal and nbytes < MAX_CACHED_BYTES
                and not any([dtype.names for dtype in layout.dtypes])):
            with cython.critical_section(cache):
                forget(key)
                cache[key], layout.plans = layout, {}
                charge(layout, nbytes)
        return layout


def layout_of(Structure structure not None, forms):
    """The inverse of `Layout.forms`."""
    cdef Draft draft = Draft.__new__(Draft)
    for form in forms:
        if form is None:
            draft.add_absent()
        else:
            draft.add_shaped(SPARSE if form.is_sparse else DENSE, <cnp.dtype?>form.dtype,
                             form.shape)
    if draft.count != structure.num_leaves:
        raise InvalidArgumentError(f"expected {structure.num_leaves} leaves, got {draft.count}")
    return draft.finish(structure)
