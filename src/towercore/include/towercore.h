/* towercore's C API: pack, unpack, partition, reduce and saved streams, with no Python.
 *
 * Every function checks its arguments before it writes anything, keeps no pointer after it
 * returns, and may be called from several threads at once. Unless a function says otherwise, its
 * outputs must overlap neither its inputs nor each other; that is not checked. */
#ifndef TOWERCORE_H
#define TOWERCORE_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TC_MAX_DIMS 64
#define TC_MAX_INPUTS 65536

typedef enum tc_status {
    TC_OK = 0,
    TC_INVALID_ARGUMENT = 1,
    TC_SHAPE_MISMATCH = 2,
    TC_UNSUPPORTED = 3,
    TC_TOO_LARGE = 4,
    TC_NO_MEMORY = 5,
    TC_NOT_IN_TOWER = 6,
    TC_TOWER_MISMATCH = 7,
    TC_CANCELLED = 8,
    TC_UNREADABLE_FILE = 9,
    TC_DAMAGED_FILE = 10,
    TC_NEWER_FILE = 11
} tc_status;

/* A view of memory that the caller owns. It need not be aligned. */
typedef struct tc_array {
    void *data;
    const ptrdiff_t *shape;
    const ptrdiff_t *strides; /* in bytes; NULL means C order */
    size_t itemsize;
    int ndim;
    int swap_bytes; /* 0 in native byte order, otherwise the size of each reversed unit */
} tc_array;

/* One share of a parallel job. */
typedef void (*tc_task)(void *job, int share, int num_shares);

/* The threads that a call may use. A NULL team is the calling thread alone. */
typedef struct tc_team {
    int num_threads; /* 0: one for each CPU, within OpenMP's limit */
    int num_cpus;    /* 0: the other threads run wherever the calling thread may */
    const int *cpus;
    /* NULL for towercore's workers. Otherwise your own pool: it calls `task` once for each share,
     * in any order and on any threads, and returns when all are done. */
    void (*run)(void *pool, tc_task task, void *job, int num_shares);
    void *pool;
} tc_team;

typedef enum tc_dtype {
    TC_BOOL = 0,
    TC_INT8,
    TC_INT16,
    TC_INT32,
    TC_INT64,
    TC_UINT8,
    TC_UINT16,
    TC_UINT32,
    TC_UINT64,
    TC_FLOAT16,
    TC_BFLOAT16,
    TC_FLOAT32,
    TC_FLOAT64,
    TC_LONGDOUBLE,
    TC_COMPLEX64,
    TC_COMPLEX128,
    TC_CLONGDOUBLE
} tc_dtype;

typedef enum tc_op { TC_SUM = 0, TC_MEAN, TC_MIN, TC_MAX, TC_PROD } tc_op;

/* Reduces `num_inputs` arrays to one, for each of `num_leaves` leaves, and writes it to that leaf's
 * `num_outputs` outputs. Inputs combine pairwise, ((0+1)+(2+3))+4, whatever the team.
 *
 * An input whose `ndim` is -1 is absent: like one of weight 0, it is left out of a sum or mean. An
 * output may be the very same view as an input of its leaf. */
typedef struct tc_reduction {
    tc_op op;
    size_t num_leaves, num_inputs, num_outputs;
    const tc_array *inputs;       /* [leaf][input] */
    const tc_array *outputs;      /* [leaf][output] */
    const tc_dtype *input_dtypes; /* [leaf] */
    /* [leaf], or NULL for the input's dtype (float64 for a mean of integers or bools). To reduce in
     * stages with one rounding, float32 may stand on one side and a half type on the other. */
    const tc_dtype *output_dtypes;
    const double *weights; /* [input], or NULL; whole numbers for a sum of integers */
    double divisor;        /* of a mean; 0 stands for the sum of the weights */
} tc_reduction;

/* What lies past an array's edge. TC_KEEP writes nothing there, and the others are np.pad's. */
typedef enum tc_boundary {
    TC_KEEP = 0,
    TC_WRAP,
    TC_EDGE,
    TC_REFLECT,
    TC_SYMMETRIC,
    TC_CONSTANT
} tc_boundary;

/* One axis of a grid of blocks, each of which has a halo of `width` cells on both sides. */
typedef struct tc_halo {
    int axis, num_splits;
    ptrdiff_t width;
    tc_boundary boundary;
    const void *value; /* for TC_CONSTANT: one item in native byte order, or NULL for zeros */
} tc_halo;

/* A sentence that describes `status`. The string is static. */
const char *tc_status_message(tc_status status);

/* Lays values end to end, each in logical C order, in 1-D buffers that they must fill exactly.
 * Value i goes to buffer `buffer_of[i]`, or to buffer 0 if that is NULL. A value may already be the
 * very memory that it is packed to. */
tc_status tc_pack(const tc_team *team, size_t num_values, const tc_array *values,
                  const size_t *buffer_of, size_t num_buffers, const tc_array *buffers);

/* The inverse of tc_pack: reads `buffers` and writes `values`. */
tc_status tc_unpack(const tc_team *team, size_t num_values, const tc_array *values,
                    const size_t *buffer_of, size_t num_buffers, const tc_array *buffers);

/* Cuts `whole` into a grid of `num_splits[k]` parts along each of the distinct `axes[k]`. `parts`
 * is in row-major order, and its shapes say where the cuts fall. Whatever of a part lies past the
 * end of `whole` is set to zero. */
tc_status tc_partition(const tc_team *team, const tc_array *whole, int num_axes, const int *axes,
                       const size_t *num_splits, const tc_array *parts);

/* The inverse of tc_partition. Whatever of a part lies past the end of `whole` is dropped. */
tc_status tc_unpartition(const tc_team *team, const tc_array *whole, int num_axes, const int *axes,
                         const size_t *num_splits, const tc_array *parts);

tc_status tc_reduce(const tc_team *team, const tc_reduction *reduction);

/* A model from Python's `Stream.save`, and the state of its slots. One thread at a time uses it. */
typedef struct tc_stream tc_stream;

/* A row has so many items. Several inputs or outputs lie end to end in one row, in the order of a
 * list, or of their sorted names. Each dtype is float32 or float64, or int64 for input ids. */
typedef struct tc_stream_info {
    size_t num_slots, input_size, output_size;
    tc_dtype input_dtype, output_dtype;
} tc_stream_info;

/* Reads and checks the file, and takes all the memory that the stream will need. Every slot starts
 * at the zero state. */
tc_status tc_stream_open(const char *path, size_t num_slots, tc_stream **stream);

tc_stream_info tc_stream_describe(const tc_stream *stream);

/* Takes `count` distinct slots one step further, or with NULL for `slots` the first `count`. `x`
 * and `y` have a contiguous, aligned row for each, and an overlap of the two is refused. It runs on
 * the calling thread, allocates nothing and takes no lock. */
tc_status tc_stream_step(tc_stream *stream, size_t count, const size_t *slots, const void *x,
                         void *y);

/* Returns slots, which are given as for a step, to the zero state. */
tc_status tc_stream_reset(tc_stream *stream, size_t count, const size_t *slots);

/* NULL is allowed. */
void tc_stream_close(tc_stream *stream);

/* The same functions for Python extensions, which link to nothing: after Python.h,
 *
 *     const tc_api *api = PyCapsule_Import(TC_CAPSULE_NAME, 0);
 *
 * Later versions only append, so any `version >= TC_API_VERSION` serves. */
#define TC_API_VERSION 5
#define TC_CAPSULE_NAME "towercore._C_API"

typedef tc_status (*tc_pack_function)(const tc_team *, size_t, const tc_array *, const size_t *,
                                      size_t, const tc_array *);
typedef tc_status (*tc_partition_function)(const tc_team *, const tc_array *, int, const int *,
                                           const size_t *, const tc_array *);

typedef tc_status (*tc_fill_function)(void *exchange, size_t num_arrays, const tc_array *arrays,
                                      const tc_dtype *dtypes);

typedef struct tc_api {
    unsigned version;
    const char *(*status_message)(tc_status);
    /* The team of the calling thread's device scope, valid until that scope ends. Needs no GIL. */
    tc_team (*current_team)(void);
    tc_pack_function pack, unpack;
    tc_partition_function partition, unpartition;
    tc_status (*reduce)(const tc_team *, const tc_reduction *);

    /* Version 2: the calling thread's tower, under any strategy. None of these needs the GIL. The
     * first two return -1 outside a tower. */
    int (*tower_id)(void);
    int (*num_towers)(void);

    /* All towers make the same calls in the same order, with arrays of one shape and type. An
     * output may be the very same view as the input. A refusal reaches every tower with nothing
     * written, and they may go on. After TC_CANCELLED a tower should return: another has failed
     * or made another call, or for_each_tower has timed out or been interrupted. */
    tc_status (*barrier)(void);
    /* Gives every tower the bits of ctx.all_reduce. A mean of integers is unsupported. */
    tc_status (*all_reduce)(tc_op op, tc_dtype dtype, const tc_array *input,
                            const tc_array *output);
    /* Tower i gets the input of tower i - offset. Unless `wrap`, one that has no such sender keeps
     * its output as it is. */
    tc_status (*shift)(const tc_array *input, const tc_array *output, int offset, int wrap);

    /* Version 3: ctx.exchange_halo, a collective like those above. The towers form a row-major grid
     * over the distinct axes in `halos`, and all give the same ones, though each fills with its own
     * `value`. Blocks that touch differ only in their length along the axis on which they do, and
     * no two share memory. TC_SHAPE_MISMATCH also stands for an interior that is too short. */
    tc_status (*exchange_halo)(const tc_array *block, int num_axes, const tc_halo *halos);

    /* Version 4: the methods of a tc.Exchange, which wait only for the towers that it exchanges
     * with. `exchange` is that Python object, which the caller keeps alive. `arrays` has one for
     * each of the planned tree's, with a mapping's in the order of its sorted keys. Unless `dtypes`
     * is NULL, it has their types, which must be the planned ones.
     *
     * A refusal is this tower's alone, and nothing has been sent or written. It is TC_NOT_IN_TOWER
     * if the plan is not the calling tower's, and TC_INVALID_ARGUMENT if it is already filling. */
    tc_fill_function fill, add_back;
    /* The two ends of `filling`. The first reads the arrays, and the second writes them. */
    tc_fill_function begin_fill, end_fill;

    /* Version 5: saved streams. */
    tc_status (*stream_open)(const char *path, size_t num_slots, tc_stream **stream);
    tc_stream_info (*stream_describe)(const tc_stream *);
    tc_status (*stream_step)(tc_stream *, size_t count, const size_t *slots, const void *x,
                             void *y);
    tc_status (*stream_reset)(tc_stream *, size_t count, const size_t *slots);
    void (*stream_close)(tc_stream *);
} tc_api;

#ifdef __cplusplus
}
#endif

#endif
