/* Reads a saved stream, and trusts nothing in it. nn/program/_file.py writes one, and describes the
 * format. */
#ifndef TC_PROGRAM_FILE_H
#define TC_PROGRAM_FILE_H

#include "program.h"

#define TC_FILE_VERSION 1
#define TC_MAX_FILE_BYTES ((size_t)1 << 31)
#define TC_MAX_OPERATIONS ((size_t)1 << 18) /* in one list */
#define TC_MAX_ITEMS ((size_t)1 << 24)      /* in one row of a value or of an arena */
#define TC_MAX_SLOT_ITEMS ((size_t)1 << 26) /* in all of one slot's values and state */
#define TC_MAX_STEP_COST ((size_t)1 << 33)  /* of one slot, as tc_cost_of_operation counts it */

typedef struct tc_saved_program {
    tc_run run; /* Only its operations, values and carried are set. Value 0 is the input. */
    size_t *outputs, num_outputs;
    size_t num_ids;        /* If this is not 0, the input is of int64 ids below it. */
    size_t description_at; /* where in the file the text for Python is */
    size_t description_bytes;
    size_t slot_items, step_cost; /* within TC_MAX_SLOT_ITEMS and TC_MAX_STEP_COST */
    struct tc_owned *memory;
} tc_saved_program;

/* `file` is aligned to 8 bytes, and is not needed afterwards. On a failure `problem` says what is
 * wrong, and there is nothing to free. */
tc_status tc_read_program(const char *file, size_t bytes, tc_saved_program *program,
                          const char **problem);
void tc_free_program(tc_saved_program *program);

#endif
