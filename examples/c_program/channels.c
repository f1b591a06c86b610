/* Splits pixels into their channels, averages those, and packs the results, with no Python. */
#include <stdio.h>
#include <stdlib.h>

#include <towercore.h>

static void check(tc_status status) {
    if (status != TC_OK) {
        fprintf(stderr, "towercore: %s\n", tc_status_message(status));
        exit(1);
    }
}

static tc_array floats(float *data, int ndim, const ptrdiff_t *shape) {
    return (tc_array){.data = data, .shape = shape, .itemsize = sizeof(float), .ndim = ndim};
}

int main(void) {
    float pixels[2][3] = {{1, 2, 6}, {4, 5, 9}}, channels[3][2], grey[2], flat[4];
    const ptrdiff_t image_shape[] = {2, 3}, channel_shape[] = {2, 1}, flat_shape[] = {4};
    const tc_team team = {0}; /* every usable CPU; NULL would be this thread alone */

    tc_array image = floats(&pixels[0][0], 2, image_shape), parts[3];
    for (int c = 0; c < 3; c++)
        parts[c] = floats(channels[c], 2, channel_shape);
    check(tc_partition(&team, &image, 1, (int[]){1}, (size_t[]){3}, parts));

    tc_array mean = floats(grey, 2, channel_shape);
    check(tc_reduce(&team, &(tc_reduction){.op = TC_MEAN,
                                           .num_leaves = 1,
                                           .num_inputs = 3,
                                           .num_outputs = 1,
                                           .inputs = parts,
                                           .outputs = &mean,
                                           .input_dtypes = (tc_dtype[]){TC_FLOAT32}}));

    tc_array values[] = {parts[0], mean}, buffer = floats(flat, 1, flat_shape);
    check(tc_pack(&team, 2, values, NULL, 1, &buffer));
    printf("red %g %g, grey %g %g\n", flat[0], flat[1], flat[2], flat[3]);

    printf("one value short: %s\n", tc_status_message(tc_pack(&team, 1, values, NULL, 1, &buffer)));
    return 0;
}
