/* The message for each status of the C API. */
#include "towercore.h"

const char *tc_status_message(tc_status status) {
    switch (status) {
    case TC_OK:
        return "success";
    case TC_INVALID_ARGUMENT:
        return "an argument is null, negative, out of range or not finite, or a mean's divisor is "
               "0";
    case TC_SHAPE_MISMATCH:
        return "the shapes or item sizes of the arrays do not fit each other";
    case TC_UNSUPPORTED:
        return "the operation has no meaning for this dtype or these weights";
    case TC_TOO_LARGE:
        return "a size or a count is too large";
    case TC_NO_MEMORY:
        return "out of memory";
    case TC_NOT_IN_TOWER:
        return "a collective must be called by a tower's own thread, during for_each_tower";
    case TC_TOWER_MISMATCH:
        return "another tower refused its arguments, or they do not fit this tower's";
    case TC_CANCELLED:
        return "the call of for_each_tower has failed, and will raise the cause";
    case TC_UNREADABLE_FILE:
        return "the file does not exist, is not a regular file, or cannot be read";
    case TC_DAMAGED_FILE:
        return "the file is damaged, or is no saved stream";
    case TC_NEWER_FILE:
        return "the file was saved by a later version of towercore";
    }
    return "unknown status";
}
