# What other extension modules may use of arrays.pyx, by the file that defines it.

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from towercore cimport tc_op, tc_status
from towercore._kernels.library cimport tc_layout, tc_place, tc_site, tc_span

# dtypes.pxi

cdef bint same_values(cnp.dtype a, cnp.dtype b) except -1
cpdef cnp.dtype native(cnp.dtype dtype)


# memory.pxi

cdef extern from "system/allocator.h" nogil:
    ctypedef struct tc_allocation:
        char *data


cdef class Block:
    cdef tc_allocation memory
    cdef bint holds_aggregates


cdef class Allocator:
    cdef tc_place place
    cdef object placement
    cdef bint aligned

    cdef Block block(self, size_t nbytes)
    cdef cnp.ndarray new(self, cnp.dtype dtype, int ndim, const cnp.npy_intp *shape,
                         const cnp.npy_intp *strides)


cdef Allocator allocator_for(placement)
cdef cnp.ndarray view_of(base, char *data, cnp.dtype dtype, int ndim, const cnp.npy_intp *shape,
                         const cnp.npy_intp *strides, bint writable)


# dlpack.pxi

cdef cnp.ndarray view_of_tensor(value)


# convert.pxi

cdef enum:
    # Taking the GIL back can cost a whole switch interval, so a short call keeps it.
    GIL_BYTES = 512 << 10


cpdef cnp.ndarray as_array(value, str name)
cdef int check_status(tc_status status) except -1


# keys.pxi

cdef class KeyOrder:
    cdef tuple keys
    # Each key's place in sorted order, and the position of the key that has each place.
    cdef Py_ssize_t[::1] rank, by_rank
    cdef bint is_literal  # whether all keys are strings, integers or tuples of those
    cdef uint64_t code  # a hash of the keys, if they are literal


# trees.pxi

cdef class Structure:
    cdef int kind
    # The class of a named tuple or a dataclass; or the class and the first arguments that rebuild
    # an OrderedDict, a defaultdict or an IndexedSlices; or None.
    cdef object detail
    cdef KeyOrder order
    cdef list children
    cdef list starts  # the position of each child's first leaf, once a path has needed them
    cdef Py_ssize_t size, num_nodes  # the number of children, and of all nodes below this one
    cdef readonly Py_ssize_t num_leaves
    # Whether it refers only to classes, strings and integers, so that a cache may keep it.
    cdef readonly bint is_literal
    cdef uint64_t code  # a hash, which is equal for structures that are the `same`

    cpdef list flatten(self, tree, label, error=*, bint lenient=*)
    cdef append_leaves(self, tree, list leaves, bint lenient)
    cpdef rebuild(self, list leaves)
    cpdef str path(self, Py_ssize_t index)
    cpdef str name(self, label, Py_ssize_t index)
    cdef bint same(self, Structure other) except -1
    cdef int append_matching(self, tree, list nodes, bint lenient) except -1
    cdef int collect(self, tree, list leaves, bint lenient, bint spreads) except -1
    cdef build(self, list leaves, Py_ssize_t start)
    cdef tuple locate(self, Py_ssize_t index)
    cdef key_at(self, Py_ssize_t position)


cdef inline uint64_t mix(uint64_t code, uint64_t word) noexcept nogil:
    code = (code ^ word) * 0x9E3779B97F4A7C15ULL
    return code ^ (code >> 32)


cdef Structure walk_tree(tree, list leaves, bint open_sparse, is_leaf=*)
cdef Structure list_structure(Py_ssize_t size)
cdef Structure leaf_structure()


# columns.pxi

cpdef bint is_column(node) except -1


# layout.pxi

# The kinds of leaf.
cdef enum:
    DENSE, ABSENT, SPARSE

# A layout stores each leaf as one word of flags, followed by its shape. From the lowest bit up,
# that word has the number of dimensions, the kind, and the dtype's position in `Layout.dtypes`.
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
    cdef Py_ssize_t used, room, count  # the words written, the words allocated, and the leaves
    cdef cnp.dtype first_dtype
    cdef dict numbers  # the number of each dtype, or None while there is only one
    cdef uint64_t dtypes_code  # a hash of the dtypes
    # The latest leaf's dtype, and what follows from it.
    cdef cnp.dtype dtype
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


# leaves.pxi

# The bits of `Leaves.doubts`, which say what to do before a leaf is written.
cdef enum:
    READ_ONLY = 1
    MAY_OVERLAP_ITSELF = 2
    MAY_BE_A_COPY = 4  # Converting the user's value may have copied it.
    UNTOUCHED = 8  # This call will not write to it after all.
    HAS_VERSION = 16  # It is a PyTorch tensor, whose version must be raised.


@cython.final
cdef class Leaves:
    cdef readonly Layout layout
    cdef readonly object tree  # None unless they were read from one
    cdef readonly list values  # None for leaves that are only places in others
    cdef dict converted  # by position, for values that are neither NumPy arrays nor tensors
    cdef list storages  # keeps the memory of tensors, or of scratch leaves, alive
    cdef readonly Leaves owner  # keeps the memory alive if `values` is None
    cdef tc_site *sites
    cdef unsigned char *doubts  # for each leaf, what to check before it is written
    cdef unsigned char all_doubts
    cdef uint64_t fingerprint[2]  # a hash of the sites
    # `take_words` hands out `nearby` first, so a small tree needs no allocation, and then memory
    # from `chunks`, a linked list.
    cdef void *chunks
    cdef ptrdiff_t *spare
    cdef Py_ssize_t num_spare
    cdef ptrdiff_t nearby[12]

    cdef int make_room(self, Py_ssize_t count) except -1
    cdef ptrdiff_t *take_words(self, Py_ssize_t count) except NULL
    cdef int place_strided(self, Py_ssize_t leaf, char *data, int ndim, const cnp.npy_intp *strides,
                           Py_ssize_t itemsize, int swap_bytes) except -1
    cdef int read_other(self, Py_ssize_t leaf, Draft draft) except -1
    cdef const unsigned char[::1] flat(self, Py_ssize_t leaf, Py_ssize_t *origin)
    cpdef cnp.ndarray array(self, Py_ssize_t leaf)
    cpdef str name(self, label, Py_ssize_t number, Py_ssize_t leaf)
    cdef str misfit(self, Py_ssize_t leaf, Layout expected, Py_ssize_t its_leaf, bint any_dtype=*)
    cpdef int check_fit(self, Layout expected, label, Py_ssize_t number=*,
                        bint only_dense=*) except -1
    cpdef int check_writable(self, label, Py_ssize_t number=*) except -1
    cpdef dict meanings(self)
    cpdef dict units(self)
    cpdef result(self, dict units)


cpdef Leaves read(tree, label, Py_ssize_t number=*, Layout like=*, error=*, bint lenient=*,
                  bint open_sparse=*)
cpdef Leaves read_list(list values, label, Py_ssize_t number=*, Layout like=*)
cdef Leaves read_values(list values, Structure structure, label, Py_ssize_t number, Layout like)
cdef Leaves read_array(value, str name)
cdef Leaves places_in(Leaves owner, Layout layout)


# overlap.pxi

cdef struct Operand:
    PyObject *leaves
    PyObject *twin  # as in `OverlapSearch.add`
    PyObject *label
    Py_ssize_t number
    Py_ssize_t first  # counts the leaves of the operands before it
    bint written


@cython.final
cdef class OverlapSearch:
    cdef Plan plan
    cdef uint64_t fingerprint[2]
    cdef Operand *operands
    cdef Py_ssize_t num_operands, room, num_leaves
    cdef bint by_leaf

    cdef int add(self, Leaves leaves, bint written, label, Py_ssize_t number,
                 Leaves twin=*) except -1
    cdef int run(self) except -1
    cdef bint finds_overlap(self, bint is_exact) except -1
    cdef list search(self, bint is_exact)
    cdef size_t list_spans(self, tc_span *spans) noexcept
    cdef list settle(self, const tc_span *spans, size_t count)


cdef OverlapSearch overlap_search(Plan plan, Py_ssize_t num_operands, bint by_leaf=*)
cpdef bint might_overlap(list targets, list sources) except -1


# results.pxi

cpdef Leaves allocate(Layout layout, placement=*, list models=*)
cdef Leaves allocate_scratch(Layout layout)
cdef Leaves blank(Layout layout)


# copy.pxi

cpdef int transfer(Layout layout, Leaves targets, Leaves sources) except -1
cpdef int put_leaf(Leaves target, Py_ssize_t leaf, source, placement) except -1


# pack_plan.pxi

@cython.final
cdef class PackInformation(Plan):
    cdef Layout layout
    cdef Layout packed  # a list of the buffers, and then of the values that pass through
    cdef Layout moved  # as `layout`, with None for the values that pass through
    cdef bint of_tree  # whether `tc.pack` made it, and not a packer
    cdef Py_ssize_t max_bytes, max_groups, num_buffers
    # For each value, its position in `packed` or else -1, and where in that it starts.
    cdef ptrdiff_t[::1] buffer_of, offsets
    cdef ptrdiff_t[::1] passing  # the values that pass through
    cdef object order  # the order in which the values are sent to other ranks, once it is needed

    cdef int assign_buffers(self) except -1
    cdef int describe_packed(self, const ptrdiff_t[:, ::1] groups) except -1
    cdef Leaves spots_in(self, Leaves packed)
    cdef tuple state(self)


cpdef PackInformation packer_plan(Layout layout, Py_ssize_t max_bytes, Py_ssize_t max_groups)


# partition_plan.pxi

@cython.final
cdef class Grid(Plan):
    cdef Layout whole, parts
    cdef Py_ssize_t num_parts
    cdef int[::1] axes
    cdef size_t[::1] num_splits
    cdef ptrdiff_t[:, ::1] corners  # where each part starts along each of `axes`
    cdef bint is_padded

    cdef int parse(self, num_splits, axis, int ndim) except -1
    cdef int cut(self, str uneven) except -1
    cdef int join(self, shape, label) except -1


cdef Grid cutting_plan(Layout whole, num_splits, axis, uneven)


# reduce_plan.pxi

@cython.final
cdef class ReducePlan(Plan):
    # What the inputs have in common. A leaf is sparse if it is so in any of them.
    cdef readonly Layout common
    # In these, a leaf is sparse only if no input is dense there. `partial` is the result of one
    # rank's part of a longer reduction, in which half types stay float32.
    cdef readonly Layout result, partial
    cdef readonly list sparse  # the positions of the leaves that are sparse in `common`
    cdef Py_ssize_t first_integer  # the position of a leaf of integers, or -1


# reduce.pxi

@cython.final
cdef class Reduction:
    cdef tc_op op
    cdef Py_ssize_t num_inputs, first
    cdef str noun, label
    cdef object mismatch
    cdef bint is_partial, has_whole_weights
    cdef readonly list weights, inputs
    cdef readonly ReducePlan plan
    cdef double[::1] factors  # the weights
    cdef tuple counted  # whether each input's weight is not 0, or None if that holds for all
    cdef list trees
    cdef list given  # the inputs as they were read, if their numbers have been settled

    cdef int set_up(self, op, weights, Py_ssize_t num_inputs) except -1
    cdef int read_weights(self, weights) except -1
    cdef str out_label(self, list outs)
    cdef int read_inputs(self, list trees) except -1
    cdef bint has_awkward_numbers(self, bint are_alike) except -1
    cdef bint is_awkward(self, integer, Py_ssize_t i) except -1
    cdef int settle_numbers(self) except -1
    cdef int check_weights(self) except -1
    cdef list read_outs(self, list outs)
    cdef bint has_converted(self, list outputs) noexcept
    cdef dict meanings(self, list outputs)
    cdef int write(self, list outputs) except -1
    cdef int check_outputs(self, list outputs) except -1
    cdef reduce_sparse(self, Py_ssize_t leaf, unit)
    cpdef list run(self, list trees, placements, list outs=*)


cdef int reduce_leaves(tc_op op, const double *weights, double divisor, Layout layout, list inputs,
                       list outputs) except -1
cdef dict compare_meanings(op, dict meanings)
