/* Usage: watch_steps SLOTS FILE...
 *
 * For each saved stream, prints how many calls of the functions below it took to open it, and then
 * to step and reset each count of slots. They take the place of the C library's own. */
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include <towercore.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t), __libc_free(void *);

static volatile size_t calls;

void *malloc(size_t bytes) { return calls++, __libc_malloc(bytes); }
void *calloc(size_t count, size_t bytes) { return calls++, __libc_calloc(count, bytes); }
void *realloc(void *old, size_t bytes) { return calls++, __libc_realloc(old, bytes); }
void *aligned_alloc(size_t unit, size_t bytes) { return calls++, __libc_memalign(unit, bytes); }
void free(void *old) { calls += old != NULL, __libc_free(old); }

int posix_memalign(void **made, size_t unit, size_t bytes) {
    return (*made = aligned_alloc(unit, bytes)) ? 0 : ENOMEM;
}

/* With only one thread, a lock need do nothing. */
int pthread_mutex_lock(pthread_mutex_t *mutex) { return calls++, 0; }
int pthread_mutex_unlock(pthread_mutex_t *mutex) { return calls++, 0; }

int pthread_create(pthread_t *thread, const pthread_attr_t *options, void *(*run)(void *),
                   void *job) {
    return calls++, EAGAIN;
}

int main(int argc, char **argv) {
    const size_t num_slots = strtoul(argv[1], NULL, 10);
    for (int i = 2; i < argc; i++) {
        tc_stream *stream;
        calls = 0;
        if (tc_stream_open(argv[i], num_slots, &stream) != TC_OK)
            return 1;
        const size_t to_open = calls;
        const tc_stream_info info = tc_stream_describe(stream);
        void *x = calloc(num_slots, info.input_size * 8),
             *y = calloc(num_slots, info.output_size * 8);
        calls = 0;
        for (size_t count = 0; count <= num_slots; count++)
            if (tc_stream_step(stream, count, NULL, x, y) ||
                tc_stream_reset(stream, count / 2, NULL))
                return 1;
        printf("%zu %zu\n", to_open, calls);
        tc_stream_close(stream);
        free(x);
        free(y);
    }
    return 0;
}
