# Declares towercore's C API for Cython: `cimport towercore`. include/towercore.h documents each
# name.

from cpython.pycapsule cimport PyCapsule_Import


cdef extern from "towercore.h" nogil:
    enum:
        TC_MAX_DIMS
        TC_MAX_INPUTS
        TC_API_VERSION

    const char *TC_CAPSULE_NAME

    ctypedef enum tc_status:
        TC_OK
        TC_INVALID_ARGUMENT
        TC_SHAPE_MISMATCH
        TC_UNSUPPORTED
        TC_TOO_LARGE
        TC_NO_MEMORY
        TC_NOT_IN_TOWER
        TC_TOWER_MISMATCH
        TC_CANCELLED
        TC_UNREADABLE_FILE
        TC_DAMAGED_FILE
        TC_NEWER_FILE

    ctypedef enum tc_dtype:
        TC_BOOL
        TC_INT8
        TC_INT16
        TC_INT32
        TC_INT64
        TC_UINT8
        TC_UINT16
        TC_UINT32
        TC_UINT64
        TC_FLOAT16
        TC_BFLOAT16
        TC_FLOAT32
        TC_FLOAT64
        TC_LONGDOUBLE
        TC_COMPLEX64
        TC_COMPLEX128
        TC_CLONGDOUBLE

    ctypedef enum tc_op:
        TC_SUM
        TC_MEAN
        TC_MIN
        TC_MAX
        TC_PROD

    ctypedef struct tc_array:
        void *data
        const ptrdiff_t *shape
        const ptrdiff_t *strides
        size_t itemsize
        int ndim
        int swap_bytes

    ctypedef void (*tc_task)(void *job, int share, int num_shares) noexcept nogil

    ctypedef struct tc_team:
        int num_threads
        int num_cpus
        const int *cpus
        void (*run)(void *pool, tc_task task, void *job, int num_shares) noexcept nogil
        void *pool

    ctypedef struct tc_reduction:
        tc_op op
        size_t num_leaves, num_inputs, num_outputs
        const tc_array *inputs
        const tc_array *outputs
        const tc_dtype *input_dtypes
        const tc_dtype *output_dtypes
        const double *weights
        double divisor

    ctypedef enum tc_boundary:
        TC_KEEP
        TC_WRAP
        TC_EDGE
        TC_REFLECT
        TC_SYMMETRIC
        TC_CONSTANT

    ctypedef struct tc_halo:
        int axis, num_splits
        ptrdiff_t width
        tc_boundary boundary
        const void *value

    ctypedef tc_status (*_pack_function "tc_pack_function")(
        const tc_team *, size_t, const tc_array *, const size_t *, size_t, const tc_array *
    ) noexcept nogil
    ctypedef tc_status (*_partition_function "tc_partition_function")(
        const tc_team *, const tc_array *, int, const int *, const size_t *, const tc_array *
    ) noexcept nogil

    ctypedef tc_status (*tc_fill_function)(void *exchange, size_t num_arrays, const tc_array *,
                                           const tc_dtype *) noexcept nogil

    ctypedef struct tc_stream:
        pass

    ctypedef struct tc_stream_info:
        size_t num_slots, input_size, output_size
        tc_dtype input_dtype, output_dtype

    ctypedef struct tc_api:
        unsigned version
        const char *(*status_message)(tc_status) noexcept nogil
        tc_team (*current_team)() noexcept nogil
        _pack_function pack
        _pack_function unpack
        _partition_function partition
        _partition_function unpartition
        tc_status (*reduce)(const tc_team *, const tc_reduction *) noexcept nogil
        int (*tower_id)() noexcept nogil
        int (*num_towers)() noexcept nogil
        tc_status (*barrier)() noexcept nogil
        tc_status (*all_reduce)(tc_op, tc_dtype, const tc_array *, const tc_array *) noexcept nogil
        tc_status (*shift)(const tc_array *, const tc_array *, int offset, int wrap) noexcept nogil
        tc_status (*exchange_halo)(const tc_array *, int num_axes, const tc_halo *) noexcept nogil
        tc_fill_function fill
        tc_fill_function add_back
        tc_fill_function begin_fill
        tc_fill_function end_fill
        tc_status (*stream_open)(const char *path, size_t num_slots, tc_stream **) noexcept nogil
        tc_stream_info (*stream_describe)(const tc_stream *) noexcept nogil
        tc_status (*stream_step)(tc_stream *, size_t count, const size_t *slots, const void *x,
                                 void *y) noexcept nogil
        tc_status (*stream_reset)(tc_stream *, size_t count, const size_t *slots) noexcept nogil
        void (*stream_close)(tc_stream *) noexcept nogil


cdef inline const tc_api *import_towercore() except NULL:
    """Import towercore and return its table of functions. Call this once, with the GIL."""
    cdef const tc_api *api = <const tc_api *>PyCapsule_Import(TC_CAPSULE_NAME, 0)
    if api.version < TC_API_VERSION:
        raise ImportError("this extension was built for a newer towercore; upgrade towercore")
    return api
