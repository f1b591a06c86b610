/* towercore's C API. It has two forms, which run the same kernels as the Python package.
 *
 * - A program links to the library and needs no Python. It can pack, partition and reduce arrays,
 *   and step saved streams.
 * - A Python extension links to nothing, and takes the table `tc_api` from a capsule. That also has
 *   the collectives of the calling thread's tower.
 *
 * The caller owns all arrays. Every function checks its arguments before it writes anything, and
 * keeps no pointer to them after it returns, whatever the status. Unless a function says otherwise,
 * several threads may call it at once, and its outputs must overlap neither its inputs nor each
 * other. Unlike the Python API, this one does not check for such overlap. */
#ifndef TOWERCORE_H
#define TOWERCORE_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TC_MAX_DIMS 64      /* the most dimensions of an array */
#define TC_MAX_INPUTS 65536 /* the most inputs of a reduction */

/* What a call returns. tc_status_message gives a sentence for each. */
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

/* Does part number `share` of a parallel job, which is cut into `num_shares` parts. */
typedef void (*tc_task)(void *job, int share, int num_shares);

/* The threads that a call may use. A NULL team is the calling thread alone, and a zeroed one is all
 * usable CPUs. A small job uses fewer threads than the team has. Inside an OpenMP parallel region,
 * towercore's own threads are not used. */
typedef struct tc_team {
    int num_threads; /* 0: one for each CPU, within OpenMP's limit */
    int num_cpus;    /* 0: the other threads run wherever the calling thread may */
    const int *cpus;
    /* NULL for towercore's own threads. Otherwise it is your own thread pool, which must call
     * `task` once for each share, and return when all are done. It may run them in any order and on
     * any threads, even one after another. Each share takes on the caller's floating-point mode. */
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

/* Describes a reduction of trees. A tree is a list of `num_leaves` arrays, which are its leaves.
 * For each leaf, `num_inputs` arrays of one shape are reduced to one, which is written to each of
 * `num_outputs` outputs. Inputs combine pairwise, as in ((0+1)+(2+3))+4, so the result does not
 * depend on the team.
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
    double divisor;        /* for a mean; 0 stands for the sum of the weights */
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

/* One axis of a grid with `num_splits` blocks along it. Each block has a halo of `width` cells on
 * both sides, which holds copies of its neighbours' cells. */
typedef struct tc_halo {
    int axis, num_splits;
    ptrdiff_t width;
    tc_boundary boundary;
    const void *value; /* for TC_CONSTANT: one item in native byte order, or NULL for zeros */
} tc_halo;

/* A sentence that describes `status`. The string is static. */
const char *tc_status_message(tc_status status);

/* Copies values end to end, each in C order, into 1-D buffers that they must fill exactly. Value i
 * goes to buffer `buffer_of[i]`, or to buffer 0 if `buffer_of` is NULL, and must have that buffer's
 * item size. A value may already be the very memory that it is packed to. */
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

/* Performs the reduction that its argument describes. */
tc_status tc_reduce(const tc_team *team, const tc_reduction *reduction);

/* A model that Python's `Stream.save` has written, with a number of slots. A slot holds the state
 * of one sequence. Only one thread at a time may use a stream, so open one for each core. */
typedef struct tc_stream tc_stream;

/* The sizes count the items in one slot's row of `x` and of `y`. Several inputs or outputs lie end
 * to end in one row, in the order of their list, or of their sorted names. Each dtype is float32 or
 * float64, or int64 for inputs that are token ids. */
typedef struct tc_stream_info {
    size_t num_slots, input_size, output_size;
    tc_dtype input_dtype, output_dtype;
} tc_stream_info;

/* Reads the file, and takes all the memory that the stream will need. To find how much, it takes up
 * to 48 trial steps, so do not call it on a real-time thread. Every slot starts at the zero state.
 *
 * A file does not depend on the CPU, and opens in every later release. Its checksum and all its
 * sizes and offsets are checked, which may give TC_DAMAGED_FILE or TC_NEWER_FILE. Python's
 * `Stream.load` says which check a file fails. Past one of these limits the status is TC_TOO_LARGE:
 *
 *     the file                                           2 GiB
 *     slots                                              2^24
 *     items in a row of one value                        2^24
 *     items in all of one slot's values and state        2^26
 *     multiply-adds in one slot's step, where an
 *     elementwise result counts as 16                    about 2^33 */
tc_status tc_stream_open(const char *path, size_t num_slots, tc_stream **stream);

/* The number of slots, and the size and dtype of a row of `x` and of `y`. */
tc_stream_info tc_stream_describe(const tc_stream *stream);

/* Advances `count` slots by one step: those in `slots`, or the first ones if that is NULL. `x` and
 * `y` have a contiguous, aligned row for each. The results have the bits of `Stream.step` on the
 * same CPU. It runs on the calling thread, allocates nothing and takes no lock.
 *
 * It returns TC_INVALID_ARGUMENT, and changes nothing, if a slot is repeated, if a slot or a token
 * id is out of range, or if `x` and `y` overlap. */
tc_status tc_stream_step(tc_stream *stream, size_t count, const size_t *slots, const void *x,
                         void *y);

/* Puts slots back to the zero state, so that they begin new sequences. They are given as for a
 * step. */
tc_status tc_stream_reset(tc_stream *stream, size_t count, const size_t *slots);

/* Frees a stream. NULL is allowed. */
void tc_stream_close(tc_stream *stream);

/* The table of functions for Python extensions. After including Python.h, get it with
 *
 *     const tc_api *api = PyCapsule_Import(TC_CAPSULE_NAME, 0);
 *
 * and check that `api->version >= TC_API_VERSION`. Later versions only append to the table. No
 * function in it needs the GIL. */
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
    /* The team of the calling thread's tower or device scope, valid until that ends. */
    tc_team (*current_team)(void);
    tc_pack_function pack, unpack;
    tc_partition_function partition, unpartition;
    tc_status (*reduce)(const tc_team *, const tc_reduction *);

    /* Version 2: the id of the calling thread's tower, and the number of towers in all processes.
     * Both are -1 outside a tower. */
    int (*tower_id)(void);
    int (*num_towers)(void);

    /* The collectives work under any strategy. All towers make the same calls in the same order,
     * with arrays of one shape and type, and all from C: a call from C never meets one from Python.
     * An output may be the very same view as the input.
     *
     * If any tower's arguments are refused, every tower gets a status, nothing is written, and they
     * may go on. After TC_CANCELLED a tower should return, and for_each_tower then raises the
     * cause: another tower has failed or made another call, or the time has run out, or the user
     * has interrupted.
     *
     * Collectives and fills take the GIL only under `sequential=True` or a trace, for messages to
     * other hosts, in two towers' first exchange of halos, and briefly in a long wait for another
     * rank. */
    tc_status (*barrier)(void);
    /* Gives every tower the bits of ctx.all_reduce. A mean of integers is unsupported. */
    tc_status (*all_reduce)(tc_op op, tc_dtype dtype, const tc_array *input,
                            const tc_array *output);
    /* Tower i gets the input of tower i - offset. Unless `wrap`, one that has no such sender keeps
     * its output as it is. */
    tc_status (*shift)(const tc_array *input, const tc_array *output, int offset, int wrap);

    /* Version 3: ctx.exchange_halo, a collective like those above. The towers form a row-major grid
     * over the distinct axes in `halos`. All must give the same `halos`, except that each fills
     * with its own `value`. Neighbouring blocks may differ only in their length along the axis on
     * which they touch, and no two may share memory. An interior that is too short for the halos
     * gives TC_SHAPE_MISMATCH. */
    tc_status (*exchange_halo)(const tc_array *block, int num_axes, const tc_halo *halos);

    /* Version 4: the methods of a tc.Exchange, the plan that a tower has made in Python. They wait
     * only for the towers that it exchanges with. `exchange` is that Python object, which the
     * caller keeps alive. `arrays` has the arrays of the planned tree, with a mapping's in the
     * order of its sorted keys. Unless `dtypes` is NULL, it has their types, which must be the
     * planned ones.
     *
     * A refusal reaches only this tower, and nothing has been sent or written. It is
     * TC_NOT_IN_TOWER if the plan is not the calling tower's, TC_INVALID_ARGUMENT if the plan is
     * already filling, and TC_UNSUPPORTED for add_back on a plan of halos. */
    tc_fill_function fill, add_back;
    /* The two ends of `Exchange.filling`, which take the same arguments. The first reads the arrays
     * and starts to send, and the second waits and writes them. */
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
