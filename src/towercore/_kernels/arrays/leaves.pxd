cimport cython
cimport numpy as cnp
from libc.stdint cimport uint64_t

from towercore._kernels.arrays.layout cimport Draft, Layout
from towercore._kernels.arrays.trees cimport Structure
from towercore._kernels.library cimport tc_site


# What may be wrong with writing to a leaf, or else that a call will not write to it.
cdef enum:
    READ_ONLY = 1
    MAY_OVERLAP_ITSELF = 2
    MAY_BE_A_COPY = 4
    UNTOUCHED = 8
    HAS_VERSION = 16  # as a PyTorch tensor does


@cython.final
cdef class Leaves:
    cdef readonly Layout layout
    cdef readonly object tree  # None unless they were read from one
    cdef readonly list values  # None for leaves that are only places in others
    cdef dict converted  # by position, for values that are neither NumPy arrays nor tensors
    cdef list storages  # of tensors, or the memory of scratch
    cdef readonly Leaves owner  # of the memory, if `values` is None
    cdef tc_site *sites
    cdef unsigned char *doubts  # for each leaf, what to check before it is written
    cdef unsigned char all_doubts
    cdef uint64_t fingerprint[2]  # of the sites
    cdef void *chunks
    cdef ptrdiff_t *spare
    cdef Py_ssize_t num_spare
    cdef ptrdiff_t nearby[12]  # which spares a few leaves an allocation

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
