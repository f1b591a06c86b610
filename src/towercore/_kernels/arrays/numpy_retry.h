/* Makes NumPy empty the pool and try again before it fails for lack of memory.
 *
 * PyDataMem_SetHandler reaches only the current thread and context. So the capsule of the default
 * handler is pointed at a copy of it, whose functions call the original's. */
#ifndef TC_NUMPY_RETRY_H
#define TC_NUMPY_RETRY_H

#include <numpy/arrayobject.h>

#include "system/pool.h"

static PyDataMemAllocator tc_numpys_own;

static void *tc_retrying_malloc(void *context, size_t bytes) {
    void *data = tc_numpys_own.malloc(context, bytes);
    return data || !tc_pool_release() ? data : tc_numpys_own.malloc(context, bytes);
}

static void *tc_retrying_calloc(void *context, size_t count, size_t size) {
    void *data = tc_numpys_own.calloc(context, count, size);
    return data || !tc_pool_release() ? data : tc_numpys_own.calloc(context, count, size);
}

static void *tc_retrying_realloc(void *context, void *old, size_t bytes) {
    void *data = tc_numpys_own.realloc(context, old, bytes);
    /* With a size of zero, NULL can mean that `old` has been freed. */
    return data || !bytes || !tc_pool_release() ? data : tc_numpys_own.realloc(context, old, bytes);
}

/* Returns 0, or -1 with an exception set. */
static int tc_make_numpy_retry(void) {
    static PyDataMem_Handler retrying;
    const PyDataMem_Handler *own = PyCapsule_GetPointer(PyDataMem_DefaultHandler, "mem_handler");
    if (!own)
        return -1;
    /* A later version of the struct would be longer than the copy. */
    if (retrying.version || own->version != 1)
        return 0;
    tc_numpys_own = own->allocator;
    retrying = *own;
    retrying.allocator.malloc = tc_retrying_malloc;
    retrying.allocator.calloc = tc_retrying_calloc;
    retrying.allocator.realloc = tc_retrying_realloc;
    return PyCapsule_SetPointer(PyDataMem_DefaultHandler, &retrying);
}

#endif
