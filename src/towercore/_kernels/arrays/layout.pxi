# A layout describes a tree without its values. Equal trees share one from a cache, and it keeps the
# plans that have been made for it.
# It uses dtypes, memory, others and trees.


cdef extern from *:
    bint sum_overflows "__builtin_add_overflow"(ptrdiff_t, ptrdiff_t, ptrdiff_t *)

cdef enum:
    NUM_CACHE_ENTRIES = 4096
    MAX_CACHED_BYTES = 128 << 20
    MAX_SPARE_WORDS = 1 << 16

# The cache counts the most that each of these can take.
cdef enum:
    LAYOUT_BYTES = 2 << 10
    NODE_BYTES = 128
    PLAN_BYTES = 32 << 10
    PLANNED_LEAF_BYTES = 192

Form = namedtuple("Form", ["shape", "dtype", "is_sparse"])

# A layout is in the entry that its hash names, or in the one beside it.
cdef list layout_cache = [None] * NUM_CACHE_ENTRIES
cdef Py_ssize_t cache_bytes = 0, next_evicted = 0
cdef Draft spare_draft = None


cdef int charge_cache(Layout layout, Py_ssize_t nbytes) except -1:
    """Count `nbytes` more for a layout, and evict layouts in turn until the cache fits."""
    global cache_bytes, next_evicted
    layout.cached_bytes += nbytes
    cache_bytes += nbytes
    while cache_bytes > MAX_CACHED_BYTES:
        next_evicted = (next_evicted + 1) % NUM_CACHE_ENTRIES
        set_cache_entry(next_evicted, None)
    return 0


cdef int set_cache_entry(Py_ssize_t entry, Layout layout) except -1:
    global cache_bytes
    cdef Layout old = layout_cache[entry]
    layout_cache[entry] = layout
    if old is not None:
        cache_bytes -= old.cached_bytes
        old.is_cached = False
        old.plans.clear()  # The plans would keep it and other layouts alive.
    return 0


cdef int cache_layout(Layout layout) except -1:
    """Cache a layout, unless that would keep a user's keys alive, or anything that can change."""
    cdef Py_ssize_t entry = layout.code % NUM_CACHE_ENTRIES
    cdef Py_ssize_t nbytes = (LAYOUT_BYTES + layout.structure.num_nodes * NODE_BYTES
                              + layout.num_words * sizeof(ptrdiff_t))
    for dtype in layout.dtypes:
        if cnp.PyDataType_HASFIELDS(<cnp.dtype>dtype):  # Their names can be assigned.
            return 0
    if layout.structure.is_literal and nbytes < MAX_CACHED_BYTES:
        layout.plans, layout.is_cached = {}, True
        with cython.critical_section(layout_cache):
            if layout_cache[entry] is not None:  # The one that was there moves over.
                layout_cache[entry], layout_cache[entry ^ 1] = (
                    layout_cache[entry ^ 1], layout_cache[entry])
            set_cache_entry(entry, layout)
            charge_cache(layout, nbytes)
    return 0


def cached_bytes():
    return cache_bytes


def digest_of(str text not None):
    """A hash that, unlike Python's, is the same in every process."""
    data = text.encode(errors="backslashreplace")
    return int.from_bytes(blake2b(data, digest_size=8).digest(), "little", signed=True)


cdef class Plan:
    """What one operation works out from layouts alone. It holds no array.

    `cleared` has the fingerprints of the addresses that have been found free of overlap.
    """

    def __cinit__(self):
        self.cleared = {}


@cython.final
cdef class Layout:
    """The structure of a tree, and the kind, shape and dtype of each leaf. It never changes."""

    cdef Plan keep(self, key, Plan plan, Py_ssize_t num_leaves):
        """Keep a plan for as long as this layout is cached. It describes `num_leaves` leaves."""
        with cython.critical_section(layout_cache):
            if self.is_cached:
                self.plans[key] = plan
                charge_cache(self, PLAN_BYTES + num_leaves * PLANNED_LEAF_BYTES)
        return plan

    cdef int fill(self, Draft draft) except -1:
        """Copy the draft's words, and work out the columns of the table from them."""
        cdef Py_ssize_t leaf, d, at = 0, count = draft.count
        cdef cnp.npy_intp size = draft.used + 5 * count + 1
        self.table = cnp.PyArray_EMPTY(1, &size, cnp.NPY_INTP, 0)
        cdef ptrdiff_t *words = &self.table[0]
        cdef ptrdiff_t *ends = words + draft.used
        cdef ptrdiff_t *itemsizes = ends + count
        cdef ptrdiff_t *ndims = ends + 2 * count
        cdef ptrdiff_t *shape_at = ends + 3 * count
        cdef ptrdiff_t *codes = ends + 4 * count
        cdef ptrdiff_t kind, ndim, nbytes, end = 0, number = -1, itemsize = 0, code = -1
        cdef bint too_large = False
        self.count, self.num_words, self.codes = count, draft.used, codes
        self.dtypes = (tuple(draft.numbers) if draft.numbers is not None else
                       () if draft.first_dtype is None else (draft.first_dtype,))
        self.tables = tc_layout(count, ends, itemsizes, ndims, shape_at, words)
        if count:
            memcpy(words, draft.words, draft.used * sizeof(ptrdiff_t))
        for leaf in range(count):
            kind, ndim = words[at] >> KIND_SHIFT & 3, words[at] & (1 << KIND_SHIFT) - 1
            if kind != ABSENT and words[at] >> DTYPE_SHIFT != number:
                number = words[at] >> DTYPE_SHIFT
                dtype = <cnp.dtype>self.dtypes[number]
                itemsize, code = dtype.itemsize, code_of(dtype)
            nbytes = itemsize if kind == DENSE else 0
            self.has_sparse |= kind == SPARSE
            for d in range(ndim):
                too_large |= product_overflows(nbytes, words[at + 1 + d], &nbytes)
            too_large |= sum_overflows(end, nbytes, &end)
            ends[leaf], itemsizes[leaf], codes[leaf] = end, itemsize, code
            ndims[leaf], shape_at[leaf] = ndim, at + 1
            at += 1 + ndim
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
        """A hash that is equal in any process for trees that match, whatever their byte order."""
        if not self.known_digest:
            names = {dtype: str(native(dtype)) for dtype in self.dtypes}
            forms = [form and (form.shape, names[form.dtype], form.is_sparse)
                     for form in self.forms()]
            self.known_digest = digest_of(repr((self.structure.outline(), forms)))
        return self.known_digest


@cython.final
@cython.no_gc
cdef class Draft:
    """A layout that is being written, leaf by leaf. Once finished, it must not be used again."""

    def __dealloc__(self):
        PyMem_Free(self.words)

    cdef int reserve(self, Py_ssize_t count) except -1:
        """Make room for `count` more words."""
        cdef Py_ssize_t room = 2 * self.room + count
        cdef void *words = PyMem_Realloc(self.words, room * sizeof(ptrdiff_t))
        if words == NULL:
            raise MemoryError()
        self.words, self.room = <ptrdiff_t *>words, room
        return 0

    cdef int choose(self, cnp.dtype dtype) except -1:
        """Set the dtype of the next leaves. Dtypes are numbered in order of first appearance."""
        cdef Py_ssize_t number = 0
        cdef bint is_number = cnp.PyDataType_ISNUMBER(dtype)
        if not is_number and (dtype.type_num != cnp.NPY_VOID or cnp.PyDataType_HASFIELDS(dtype)):
            check_fixed_size(dtype)
        if self.first_dtype is None:
            self.first_dtype = dtype
        elif dtype is not self.first_dtype:
            if self.numbers is not None:
                number = self.numbers.setdefault(dtype, len(self.numbers))
            elif dtype != self.first_dtype:
                self.numbers, number = {self.first_dtype: 0, dtype: 1}, 1
        self.dtype, self.header, self.swap_bytes = dtype, number << DTYPE_SHIFT, swap_bytes(dtype)
        self.dtypes_code |= <uint64_t>1 << (
            (dtype.type_num + 32 * (self.swap_bytes > 0) if is_number else hash(dtype)) & 63)
        return 0

    cdef int add_shaped(self, int kind, cnp.dtype dtype, shape) except -1:
        """Add a leaf whose shape comes from Python, and so must be checked."""
        cdef cnp.npy_intp dims[TC_MAX_DIMS]
        cdef tuple lengths = tuple(shape)
        cdef Py_ssize_t d
        cdef bint is_refused = len(lengths) > TC_MAX_DIMS or cnp.PyDataType_HASSUBARRAY(dtype)
        for d in range(0 if is_refused else len(lengths)):
            dims[d] = lengths[d]
            is_refused |= dims[d] < 0
        if is_refused:
            raise InvalidArgumentError(
                f"no array can have the shape {quoted(lengths)} and dtype {dtype}")
        return self.add(kind, <void *>dtype, <int>len(lengths), dims)

    cdef bint is_draft_of(self, Layout layout) except -1:
        if self.used != layout.num_words or self.used and memcmp(
                self.words, layout.tables.shapes, self.used * sizeof(ptrdiff_t)):
            return False
        if self.numbers is None:
            return len(layout.dtypes) == (self.first_dtype is not None) and (
                self.first_dtype is None
                or interchangeable(self.first_dtype, <cnp.dtype>layout.dtypes[0]))
        if len(self.numbers) != len(layout.dtypes):
            return False
        for dtype, number in self.numbers.items():
            if not interchangeable(<cnp.dtype>dtype, <cnp.dtype>layout.dtypes[number]):
                return False
        return True

    cdef uint64_t hash(self, Structure structure) noexcept:
        """Hash the words in three independent chains, which the CPU computes side by side."""
        cdef const ptrdiff_t *words = self.words
        cdef uint64_t a = structure.code, b = self.dtypes_code, c = 0, odd = 0x9E3779B97F4A7C15ULL
        cdef Py_ssize_t i, whole = self.used // 3 * 3
        for i in range(0, whole, 3):
            a, b, c = (a + words[i]) * odd, (b + words[i + 1]) * odd, (c + words[i + 2]) * odd
        for i in range(whole, self.used):
            c = mix(c, words[i])
        return mix(mix(mix(0, a), b), c)

    cdef Layout finish(self, Structure structure, Layout like=None):
        """The cache's layout for these leaves, or a new one. `like` is a guess at it."""
        global spare_draft
        cdef Layout layout = like
        cdef uint64_t code, way
        if like is None or like.structure is not structure or not self.is_draft_of(like):
            code = self.hash(structure)
            for way in range(2):
                with cython.critical_section(layout_cache):
                    layout = <Layout>layout_cache[code % NUM_CACHE_ENTRIES ^ way]
                if (layout is not None and layout.code == code and self.is_draft_of(layout)
                        and structure.same(layout.structure)):
                    break
            else:
                layout = Layout.__new__(Layout)
                layout.structure, layout.code = structure, code
                layout.fill(self)
                cache_layout(layout)
        if self.room <= MAX_SPARE_WORDS:
            self.used = self.count = self.dtypes_code = 0
            self.first_dtype, self.dtype, self.numbers = None, None, None
            with cython.critical_section(layout_cache):
                spare_draft = self
        return layout


cdef Draft new_draft():
    """An empty draft. The last one that was finished is reused, which saves an allocation."""
    global spare_draft
    cdef Draft draft
    with cython.critical_section(layout_cache):
        draft, spare_draft = spare_draft, None
    return Draft.__new__(Draft) if draft is None else draft


def layout_of(Structure structure not None, forms):
    """The inverse of `Layout.forms`."""
    cdef Draft draft = new_draft()
    for form in forms:
        if form is None:
            draft.add_absent()
        else:
            draft.add_shaped(SPARSE if form.is_sparse else DENSE, <cnp.dtype?>form.dtype,
                             form.shape)
    if draft.count != structure.num_leaves:
        raise InvalidArgumentError(f"expected {structure.num_leaves} leaves, got {draft.count}")
    return draft.finish(structure)
