/* The parts of DLPack 1's binary interface that towercore reads. */
#ifndef TC_DLPACK_H
#define TC_DLPACK_H

#include <stdint.h>

typedef struct tc_dl_tensor {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    const int64_t *shape;
    const int64_t *strides; /* in values; NULL means C order */
    uint64_t byte_offset;
} tc_dl_tensor;

/* What a capsule named "dltensor_versioned" holds. One named "dltensor" starts with the tensor. */
typedef struct tc_dl_versioned {
    uint32_t major, minor;
    void *manager, *deleter;
    uint64_t flags;
    tc_dl_tensor tensor;
} tc_dl_versioned;

/* What a type's `__dlpack_c_exchange_api__` holds. */
typedef struct tc_dl_table {
    uint32_t major, minor;
    const struct tc_dl_table *older;
    void *allocate, *export_owned, *import_owned;
    /* May be NULL. The result is valid only until Python code runs. */
    int (*describe)(void *object, tc_dl_tensor *tensor);
} tc_dl_table;

#endif
