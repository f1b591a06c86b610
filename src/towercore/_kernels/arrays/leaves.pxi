# Reads a tree once: the one way by which arrays reach the kernels for trees.
#
# NumPy's arrays are read through its C API, and tensors through DLPack's. A memoryview of each
# would cost several times as much as moving a small leaf, and cannot show every dtype. The few flat
# buffers that hold many values or parts cross into C as memoryviews of their bytes.
#
# A label is what messages call a tree's leaves. It is a function of the leaf's position, or a
# format with the fields `{0}` for that position, `{n}` for the tree's number and `{at}` for the
# leaf's path.
# It uses convert, dlpack, dtypes, layout, others, sparse and trees.


cdef extern from *:
    """
    static inline void fetch_ahead(PyObject *list, Py_ssize_t index) {
        if (index + 48 < PyList_GET_SIZE(list)) {
            PyObject *far = PyList_GET_ITEM(list, index + 48);
            PyObject *near = PyList_GET_ITEM(list, index + 32);
            __builtin_prefetch(far);
            __builtin_prefetch(&((PyArrayObject_fields *)far)->flags);
            if (PyArray_CheckExact(near))
                __builtin_prefetch(PyArray_DIMS((PyArrayObject *)near));
        }
    }
    """
    # Starts to load the headers and shapes of arrays further down the list.
    void fetch_ahead(list values, Py_ssize_t index)

cdef enum:
    STEPS_WORDS = 3  # the size of a tc_steps


cdef str name_of(label, Py_ssize_t number, Structure structure, Py_ssize_t leaf):
    if callable(label):
        return label(leaf)
    path = structure.path(leaf)
    return label.format(leaf, n=number, at=f" at {shortened(path)}" if path else "")


cdef inline void extend_hash(uint64_t *fingerprint, uint64_t word) noexcept:
    """Add a word to a fingerprint: two unrelated 64-bit hashes, so none collide in practice."""
    cdef uint64_t second = (fingerprint[1] + word) * 0xD6E8FEB86659FD93ULL
    fingerprint[0], fingerprint[1] = mix(fingerprint[0], word), second ^ (second >> 29)


cdef Py_ssize_t read_ndarrays(Leaves leaves, list arrays, Py_ssize_t at, Py_ssize_t leaf,
                              Draft draft) except -1:
    """Read `arrays[at]`, a NumPy array, as `leaf`, and go on while those that follow are of its
    dtype. Returns how many it read.

    It appends to the draft by hand, so that the loop's state can stay in registers.
    """
    cdef PyObject *array = PyList_GET_ITEM(arrays, at)
    # Choosing may run Python code, and so another thread, which may change the array.
    while <void *>cnp.PyArray_DESCR(<cnp.ndarray>array) != <void *>draft.dtype:
        draft.choose((<cnp.ndarray>array).descr)
    if draft.used + TC_MAX_DIMS >= draft.room:
        draft.reserve(1 + TC_MAX_DIMS)
    cdef const void *dtype = <void *>draft.dtype
    cdef ptrdiff_t header = draft.header
    cdef ptrdiff_t *words = draft.words + draft.used
    cdef const ptrdiff_t *last_word = draft.words + draft.room - 1 - <int>TC_MAX_DIMS
    cdef const cnp.npy_intp *shape
    cdef tc_site *site = leaves.sites + leaf
    cdef uint64_t[2] fingerprint = [leaves.fingerprint[0], leaves.fingerprint[1]]
    cdef Py_ssize_t d, ndim, first = at, count = len(arrays)
    # The flags of a contiguous, aligned and writable array. No swapped array matches -1.
    cdef int flags, usual = -1 if draft.swap_bytes else cnp.NPY_ARRAY_CARRAY
    while True:
        fetch_ahead(arrays, at)
        ndim, shape = cnp.PyArray_NDIM(<cnp.ndarray>array), cnp.PyArray_DIMS(<cnp.ndarray>array)
        words[0] = header | ndim
        for d in range(ndim):
            words[1 + d] = shape[d]
        words += 1 + ndim
        site[0] = tc_site(<char *>cnp.PyArray_DATA(<cnp.ndarray>array), NULL)
        extend_hash(fingerprint, <size_t>site.data)
        flags = cnp.PyArray_FLAGS(<cnp.ndarray>array)
        if flags & cnp.NPY_ARRAY_CARRAY != usual:
            leaves.fingerprint[0], leaves.fingerprint[1] = fingerprint[0], fingerprint[1]
            note_flags(leaves, site - leaves.sites, <cnp.ndarray>array, flags, draft.swap_bytes)
            fingerprint[0], fingerprint[1] = leaves.fingerprint[0], leaves.fingerprint[1]
        at, site = at + 1, site + 1
        if at == count or words > last_word:
            break
        array = PyList_GET_ITEM(arrays, at)
        if (not cnp.PyArray_CheckExact(<object>array)
                or <void *>cnp.PyArray_DESCR(<cnp.ndarray>array) != dtype):
            break
    leaves.fingerprint[0], leaves.fingerprint[1] = fingerprint[0], fingerprint[1]
    draft.used, draft.count = words - draft.words, draft.count + at - first
    return at - first


cdef int note_flags(Leaves leaves, Py_ssize_t leaf, cnp.ndarray array, int flags,
                    int swap_bytes) except -1:
    """Record that an array is read-only, or that it needs steps."""
    if not flags & cnp.NPY_ARRAY_WRITEABLE:
        leaves.doubts[leaf] |= READ_ONLY
        leaves.all_doubts |= READ_ONLY
    if flags & cnp.NPY_ARRAY_CARRAY_RO != cnp.NPY_ARRAY_CARRAY_RO or swap_bytes:
        leaves.place_strided(leaf, array.data, array.ndim,
                             NULL if flags & cnp.NPY_ARRAY_C_CONTIGUOUS else array.strides,
                             cnp.PyArray_ITEMSIZE(array), swap_bytes)
    return 0


@cython.final
@cython.freelist(8)
@cython.no_gc
cdef class Extent:
    """Exports a leaf's memory as bytes. NumPy's own export refuses dtypes such as bfloat16."""

    cdef Leaves owner
    cdef tc_span span

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, <void *>self.span.low, self.span.high - self.span.low, True,
                          flags)


@cython.final
@cython.freelist(8)
@cython.no_gc
cdef class Leaves:
    """A layout, and where each leaf is.

    It holds a reference to each value, and its own copy of their shapes and strides, so a kernel is
    safe from other threads unless one of them resizes an array's memory in place.
    """

    def __dealloc__(self):
        cdef void *chunk
        while self.chunks != NULL:
            chunk, self.chunks = self.chunks, (<void **>self.chunks)[0]
            PyMem_Free(chunk)

    cdef ptrdiff_t *take_words(self, Py_ssize_t count) except NULL:
        """Memory that lasts as long as the leaves, and never moves."""
        cdef Py_ssize_t room = max(count, 48 if self.chunks == NULL else 512)
        cdef void **chunk
        if count > self.num_spare:
            chunk = <void **>PyMem_Malloc((1 + room) * sizeof(ptrdiff_t))
            if chunk == NULL:
                raise MemoryError()
            chunk[0], self.chunks = self.chunks, chunk
            self.spare, self.num_spare = <ptrdiff_t *>(chunk + 1), room
        self.spare += count
        self.num_spare -= count
        return self.spare - count

    cdef int make_room(self, Py_ssize_t count) except -1:
        """Allocate the sites and the doubts of `count` leaves."""
        self.spare, self.num_spare = self.nearby, sizeof(self.nearby) // sizeof(ptrdiff_t)
        self.sites = <tc_site *>self.take_words(2 * count + count // sizeof(ptrdiff_t) + 1)
        self.doubts = <unsigned char *>memset(self.sites + count, 0, count)
        self.fingerprint[0], self.fingerprint[1] = count, 0x2545F4914F6CDD1DULL
        return 0

    cdef int place_strided(self, Py_ssize_t leaf, char *data, int ndim, const cnp.npy_intp *strides,
                           Py_ssize_t itemsize, int swap_bytes) except -1:
        """Set the site of a leaf that is not contiguous, aligned and in native byte order.

        `strides` is NULL for C order. A 1-D leaf gets only a step, so that if it is a packed
        buffer, the spots in it can share its `tc_steps`.
        """
        cdef int d, num_strides = ndim if strides != NULL and ndim > 1 else 0
        cdef ptrdiff_t *words = self.take_words(STEPS_WORDS + num_strides)
        cdef tc_steps *steps = <tc_steps *>words
        steps.strides = words + <int>STEPS_WORDS if num_strides else NULL
        steps.step = strides[0] if strides != NULL and ndim == 1 else itemsize
        steps.swap_bytes = swap_bytes
        extend_hash(self.fingerprint, ~<uint64_t>swap_bytes)
        extend_hash(self.fingerprint, steps.step)
        for d in range(num_strides):
            words[STEPS_WORDS + d] = strides[d]
            extend_hash(self.fingerprint, strides[d])
        self.sites[leaf] = tc_site(data, steps)
        self.doubts[leaf] |= MAY_OVERLAP_ITSELF
        self.all_doubts |= MAY_OVERLAP_ITSELF
        return 0

    cdef int read_other(self, Py_ssize_t leaf, Draft draft) except -1:
        """Read a leaf whose type is not exactly ndarray, and add it to the draft."""
        cdef Tensor tensor
        value = self.values[leaf]
        if self.storages is None:
            self.storages = []
        cdef cnp.dtype dtype = describe_tensor(value, &tensor, self.storages)
        if dtype is not None:
            draft.add(DENSE, <void *>dtype, tensor.ndim, tensor.shape)
            self.sites[leaf] = tc_site(tensor.data, NULL)
            extend_hash(self.fingerprint, <size_t>tensor.data)
            if not tensor.is_contiguous or <size_t>tensor.data & (dtype.alignment - 1):
                self.place_strided(leaf, tensor.data, tensor.ndim, tensor.strides,
                                   dtype.itemsize, 0)
            if tensor.is_writable:
                self.doubts[leaf] |= HAS_VERSION
                self.all_doubts |= HAS_VERSION
                return 0
        elif value is None or isinstance(value, IndexedSlices):
            self.sites[leaf] = tc_site(NULL, NULL)
            extend_hash(self.fingerprint, 0)
            if value is None:
                return draft.add_absent()
            if value._unit is not None:
                self.converted = {leaf: None, **(self.converted or {})}
            return draft.add_shaped(SPARSE, <cnp.dtype?>value.values.dtype, value.dense_shape)
        else:
            if self.converted is None:
                self.converted = {}
            self.converted[leaf] = array = to_ndarray(value)
            read_ndarrays(self, [array], 0, leaf, draft)
        self.doubts[leaf] |= MAY_BE_A_COPY
        self.all_doubts |= MAY_BE_A_COPY
        return 0

    cdef const unsigned char[::1] flat(self, Py_ssize_t leaf, Py_ssize_t *origin):
        """A view of the bytes that a dense leaf spans, whatever its strides.

        `origin` gets the offset of its first value. An empty leaf gives the byte at its address.
        """
        cdef ptrdiff_t strides[TC_MAX_DIMS]
        cdef const tc_layout *tables = &self.layout.tables
        cdef tc_array view = tc_array_at(tables, leaf, self.sites[leaf], strides)
        cdef Extent extent = Extent.__new__(Extent)
        extent.owner, extent.span.low = self, <size_t>view.data
        extent.span.high = extent.span.low + 1
        if <size_t>tables.ends[leaf] > tc_start_of(tables, leaf):
            tc_span_of(&view, &extent.span)
        origin[0] = <size_t>view.data - extent.span.low
        return extent

    cpdef cnp.ndarray array(self, Py_ssize_t leaf):
        """One dense leaf as a NumPy array."""
        if self.converted is not None and leaf in self.converted:
            return self.converted[leaf]
        if not 0 <= leaf < len(self.values):
            raise IndexError(leaf)
        return to_ndarray(self.values[leaf])

    def arrays(self):
        """The values, with each dense one as a NumPy array."""
        return [self.array(leaf) if self.layout.kind_at(leaf) == DENSE else self.values[leaf]
                for leaf in range(self.layout.count)]

    cpdef dict meanings(self):
        """The labels and units of the leaves that have any, by position."""
        cdef dict found = {}
        for leaf in self.converted or ():
            if not cnp.PyArray_IsAnyScalar(self.values[leaf]):
                value = self.values[leaf]
                is_sparse = isinstance(value, IndexedSlices)
                meaning = Meaning(unit=value._unit) if is_sparse else meaning_of(value)
                if meaning is not None:
                    found[leaf] = meaning
        return found

    cpdef dict units(self):
        """The units of the leaves that have one, by position."""
        cdef dict found = {}
        for leaf in self.converted or ():
            value = self.values[leaf]
            if not cnp.PyArray_IsAnyScalar(value):
                unit = value._unit if isinstance(value, IndexedSlices) else unit_in(value)
                if unit is not None:
                    found[leaf] = unit
        return found

    cpdef result(self, dict units):
        """The tree of these new leaves, with each of those in `units` as a quantity."""
        cdef list values = self.values
        if units:
            values = list(values)
            for leaf, unit in units.items():
                if isinstance(values[leaf], IndexedSlices):
                    values[leaf]._unit = unit
                elif values[leaf] is not None:
                    values[leaf] = unit.attach(values[leaf])
        return self.layout.structure.rebuild(values)

    cpdef str name(self, label, Py_ssize_t number, Py_ssize_t leaf):
        return name_of(label, number, self.layout.structure, leaf)

    cdef str misfit(self, Py_ssize_t leaf, Layout expected, Py_ssize_t its_leaf,
                    bint any_dtype=False):
        """How a leaf differs from the one that is expected, for a message; or None if it fits."""
        cdef Layout own = self.layout
        cdef int kind = expected.kind_at(its_leaf)
        if own.kind_at(leaf) != kind:
            value = self.values[leaf]
            wanted = ("None" if kind == ABSENT else "IndexedSlices" if kind == SPARSE else
                      "an array" if value is None else
                      f"shape {expected.shape(its_leaf)} in an array")
            got = "None" if value is None else f"a {type(value).__name__}"
            return f"expected {wanted}, got {got}"
        if kind != DENSE:  # A sparse output is given new indices and values.
            return None
        if not own.same_shape(leaf, expected, its_leaf):
            return f"expected shape {expected.shape(its_leaf)}, got {own.shape(leaf)}"
        if any_dtype or same_values(own.dtype_at(leaf), expected.dtype_at(its_leaf)):
            return None
        return f"expected dtype {expected.dtype_at(its_leaf)}, got {own.dtype_at(leaf)}"

    cpdef int check_fit(self, Layout expected, label, Py_ssize_t number=0,
                        bint only_dense=False) except -1:
        """Refuse other kinds, shapes and dtypes. With `only_dense`, check only dense leaves."""
        cdef Py_ssize_t leaf
        if self.layout.count != expected.count:
            raise AssertionError("the layout is of another structure")
        for leaf in range(0 if self.layout is expected else expected.count):
            if only_dense and expected.kind_at(leaf) != DENSE:
                continue
            problem = self.misfit(leaf, expected, leaf)
            if problem is not None:
                raise InvalidArgumentError(f"{self.name(label, number, leaf)}: {problem}")
        return 0

    cpdef int check_writable(self, label, Py_ssize_t number=0) except -1:
        """Refuse leaves that cannot be written, and raise the versions of PyTorch's tensors.

        Every write to a user's leaves must call this first.
        """
        cdef Py_ssize_t leaf = 0
        cdef ptrdiff_t strides[TC_MAX_DIMS]
        cdef tc_array view
        if not self.all_doubts:
            return 0
        try:
            for leaf in range(self.layout.count):
                if self.doubts[leaf] & MAY_BE_A_COPY:
                    check_is_view(self.values[leaf], <size_t>self.sites[leaf].data)
                if self.doubts[leaf] & READ_ONLY:
                    raise InvalidArgumentError("expected a writable array, got a read-only one")
                if self.doubts[leaf] & MAY_OVERLAP_ITSELF:
                    view = tc_array_at(&self.layout.tables, leaf, self.sites[leaf], strides)
                    if tc_may_overlap_itself(&view):
                        raise InvalidArgumentError(
                            "the array overlaps itself, as a broadcast one does")
        except InvalidArgumentError as error:
            name = self.name(label, number, leaf)
            raise InvalidArgumentError(f"{name}: {error}") from error.__cause__
        if self.all_doubts & HAS_VERSION:
            raise_versions([self.values[leaf] for leaf in range(self.layout.count)
                            if self.doubts[leaf] & HAS_VERSION])
        return 0


cdef Leaves read_values(list values, Structure structure, label, Py_ssize_t number, Layout like):
    """Read the leaves of a flattened tree. No other thread may have the list `values`."""
    cdef Leaves leaves = Leaves.__new__(Leaves)
    cdef Draft draft = new_draft()
    cdef Py_ssize_t leaf = 0, count = len(values)
    leaves.values = values
    leaves.make_room(count)
    try:
        while leaf < count:
            if cnp.PyArray_CheckExact(<object>PyList_GET_ITEM(values, leaf)):
                leaf += read_ndarrays(leaves, values, leaf, leaf, draft)
            else:
                leaves.read_other(leaf, draft)
                leaf += 1
    except InvalidArgumentError as error:
        name = name_of(label, number, structure, leaf)
        raise InvalidArgumentError(f"{name}: {error}") from error.__cause__
    leaves.layout = draft.finish(structure, like)
    return leaves


cpdef Leaves read(tree, label, Py_ssize_t number=0, Layout like=None, error=None,
                  bint lenient=False, bint open_sparse=False):
    """The leaves of a tree, or of the tree that some `Leaves` were read from.

    A tree that lacks the structure of `like` raises `error`. If `lenient`, any sequence matches any
    other. With `open_sparse`, an `IndexedSlices` is its two arrays.
    """
    cdef Leaves leaves
    cdef list values
    cdef Structure structure
    if type(tree) is Leaves:
        leaves = <Leaves>tree
        if like is None or like.structure.same(leaves.layout.structure):
            return leaves
        tree = leaves.tree
    values = []
    if like is None:
        structure = walk_tree(tree, values, open_sparse)
    else:
        structure = like.structure
        problem = structure.append_leaves(tree, values, lenient)
        if problem is not None:
            raise problem.error(error or InvalidArgumentError,
                                name_of(label, number, leaf_structure(), 0))
    leaves = read_values(values, structure, label, number, like)
    leaves.tree = tree
    return leaves


cpdef Leaves read_list(list values, label, Py_ssize_t number=0, Layout like=None):
    """Read a list of leaves. The result keeps the list, so the caller must not change it."""
    cdef bint is_like = like is not None and like.count == len(values)
    return read_values(values, like.structure if is_like else list_structure(len(values)), label,
                       number, like)


cdef Leaves read_array(value, str name):
    """Read a single array argument, for which nested lists of numbers will also do."""
    if value is None or not cnp.PyArray_CheckExact(value) and isinstance(
            value, (list, tuple, range, IndexedSlices)):
        value = as_array(value, name)
    return read_values([value], leaf_structure(), name, 0, None)


cdef Leaves places_in(Leaves owner, Layout layout):
    """Leaves in the memory of others. The caller fills in their sites."""
    cdef Leaves leaves = Leaves.__new__(Leaves)
    leaves.owner, leaves.layout = owner, layout
    leaves.make_room(layout.count)
    return leaves
