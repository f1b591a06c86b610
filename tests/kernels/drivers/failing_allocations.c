/* Preloaded into a process, this makes one chosen allocation by libtowercore fail. */
#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

void *__libc_malloc(size_t bytes);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *data, size_t bytes);
void *__libc_memalign(size_t alignment, size_t bytes);

static atomic_long countdown;
static atomic_bool lasting, failed;

/* Fails the `nth` allocation from now, and those after it too if `and_later`. With 0, fails none.
 * Returns whether any has failed since the last call. */
int fail_allocation(int nth, int and_later) {
    countdown = 0;
    const bool before = atomic_exchange(&failed, false);
    lasting = and_later;
    countdown = nth;
    return before;
}

static bool fails(void *caller) {
    Dl_info from;
    if ((countdown <= 0 && !(failed && lasting)) || !dladdr(caller, &from) ||
        !strstr(from.dli_fname, "libtowercore") || --countdown > 0)
        return false;
    failed = true;
    errno = ENOMEM;
    return true;
}

#define FAILS fails(__builtin_return_address(0))

void *malloc(size_t bytes) { return FAILS ? NULL : __libc_malloc(bytes); }

void *calloc(size_t count, size_t size) { return FAILS ? NULL : __libc_calloc(count, size); }

void *realloc(void *data, size_t bytes) { return FAILS ? NULL : __libc_realloc(data, bytes); }

void *aligned_alloc(size_t alignment, size_t bytes) {
    return FAILS ? NULL : __libc_memalign(alignment, bytes);
}

void *mmap(void *at, size_t bytes, int protection, int flags, int file, off_t offset) {
    return FAILS ? MAP_FAILED
                 : (void *)syscall(SYS_mmap, at, bytes, (long)protection, (long)flags, (long)file,
                                   offset);
}

/* The name that programs built for large files call. */
void *mmap64(void *at, size_t bytes, int protection, int flags, int file, off64_t offset)
    __attribute__((alias("mmap")));
