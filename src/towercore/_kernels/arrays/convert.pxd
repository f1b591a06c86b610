cimport numpy as cnp
from cpython.object cimport PyObject

from towercore cimport tc_array, tc_status


cdef enum:
    # Taking the GIL back can cost a whole switch interval, so a short call keeps it.
    GIL_BYTES = 512 << 10


cdef class Table:
    cdef tc_array *items
    cdef PyObject **arrays
    cdef Py_ssize_t count, capacity
    cdef size_t nbytes
    cdef ptrdiff_t *numbers
    cdef void *chunks
    cdef Py_ssize_t numbers_left

    cdef int add(self, cnp.ndarray array) except -1
    cdef void add_absent(self) noexcept


cdef Table new_table(Py_ssize_t capacity)
cdef cnp.ndarray read(value)
cdef cnp.ndarray writable(value)
cdef int check_status(tc_status status) except -1
cdef bint same_dtype(cnp.dtype a, cnp.dtype b) except -1
cdef int check_fit(cnp.ndarray array, cnp.dtype dtype, int ndim,
                   const cnp.npy_intp *shape) except -1
cdef bint same_view(const tc_array *a, const tc_array *b) noexcept
cdef tuple find_overlap(Table written, Table read, const char *harmless,
                        Py_ssize_t written_per_group, Py_ssize_t read_per_group)
cdef int copy_table(Table targets, Table sources, Py_ssize_t first_target,
                    Py_ssize_t first_source) except -1
cpdef Py_ssize_t as_integer(value, str name) except? -1
cpdef cnp.ndarray as_array(value, str name)
