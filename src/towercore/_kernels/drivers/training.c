/* Shares the loss, the gradient's norm and an optimizer's update among a team's threads. */
#include "training.h"

#include <string.h>

#include "ranges.h"

typedef struct entropy_job {
    const tc_real_loops *loops;
    size_t classes;
    const char *logits;
    const int64_t *labels;
    double scale, *losses;
    char *gradient;
} entropy_job;

static void entropy_range(const void *job, size_t begin, size_t end) {
    const entropy_job *j = job;
    const size_t row_bytes = j->classes * j->loops->itemsize;
    for (size_t row = begin / row_bytes; row < end / row_bytes; row++) {
        char *gradient = j->gradient + row * row_bytes;
        j->losses[row] = 0;
        if (j->labels[row] < 0)
            memset(gradient, 0, row_bytes);
        else
            j->losses[row] = j->loops->cross_entropy(gradient, j->logits + row * row_bytes,
                                                     j->classes, (size_t)j->labels[row], j->scale);
    }
}

void tc_cross_entropy(const tc_team *team, size_t itemsize, size_t rows, size_t classes,
                      const void *logits, const int64_t *labels, double scale, double *losses,
                      void *gradient) {
    entropy_job job = {tc_real(itemsize), classes, logits, labels, scale, losses, gradient};
    tc_run_ranges(team, rows * classes * itemsize, entropy_range, &job);
}

void tc_add_rows(size_t itemsize, size_t rows, size_t cols, const int64_t *ids, const void *values,
                 void *table) {
    tc_combine add = tc_real_reduce(itemsize)->add;
    for (size_t r = 0; r < rows; r++) {
        if (ids[r] >= 0) {
            char *row = (char *)table + (size_t)ids[r] * cols * itemsize;
            add(row, row, (const char *)values + r * cols * itemsize, cols);
        }
    }
}

/* The values are cut into this many pieces whatever the team, and their sums added in order. */
#define NUM_PIECES 128

typedef struct squares_job {
    const tc_real_loops *loops;
    const char *values;
    size_t count;
    double *sums;
} squares_job;

static void squares_piece(const void *job, size_t piece, int share) {
    const squares_job *j = job;
    const size_t first = tc_share_start(j->count, piece, NUM_PIECES);
    (void)share;
    j->sums[piece] = j->loops->sum_squares(j->values + first * j->loops->itemsize,
                                           tc_share_start(j->count, piece + 1, NUM_PIECES) - first);
}

double tc_sum_squares(const tc_team *team, size_t itemsize, const void *values, size_t count) {
    double sums[NUM_PIECES];
    squares_job job = {tc_real(itemsize), values, count, sums};
    tc_run_chunks(tc_share_out(team, count * itemsize, tc_tuning.bytes_per_thread), NUM_PIECES,
                  squares_piece, &job);
    double total = 0;
    for (size_t i = 0; i < NUM_PIECES; i++)
        total += sums[i];
    return total;
}

typedef struct update_job {
    const tc_real_loops *loops;
    size_t count;
    const tc_update *updates;
    const size_t *starts;
} update_job;

static void keep_moment(char *target, const char *source, size_t begin, size_t end) {
    if (source)
        memcpy(target + begin, source + begin, end - begin);
}

static void update_range(const void *job, size_t begin, size_t end) {
    const update_job *j = job;
    const size_t itemsize = j->loops->itemsize, first = begin / itemsize, last = end / itemsize;
    for (size_t i = 0; i < j->count && j->starts[i] < last; i++) {
        const tc_update *u = &j->updates[i];
        const size_t start = j->starts[i], stop = j->starts[i + 1];
        if (stop <= first)
            continue;
        const size_t from = first > start ? first - start : 0, to = TC_MIN(last, stop) - start;
        if (u->new_weights) {
            j->loops->update(u, from, to);
        } else {
            keep_moment(u->new_first, u->first, from * itemsize, to * itemsize);
            keep_moment(u->new_second, u->second, from * itemsize, to * itemsize);
        }
    }
}

void tc_apply_updates(const tc_team *team, size_t itemsize, size_t count, const tc_update *updates,
                      const size_t *starts) {
    update_job job = {tc_real(itemsize), count, updates, starts};
    tc_run_ranges(team, starts[count] * itemsize, update_range, &job);
}
