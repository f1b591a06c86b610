/* A compiled loop of all-reduces through the C API. ctypes calls it without the GIL. */
#include <towercore.h>

tc_status repeat(const tc_api *api, float *values, ptrdiff_t length, long calls) {
    const tc_array array = {values, &length, NULL, sizeof *values, 1, 0};
    tc_status status = TC_OK;
    while (!status && calls-- > 0)
        status = api->all_reduce(TC_SUM, TC_FLOAT32, &array, &array);
    return status;
}
