/* Runs a model that `Stream.save` wrote, with no Python. It reads frames of raw float32 from the
 * standard input, and prints a line of outputs for each:
 *
 *     filter model.stream <frames.f32
 */
#include <stdio.h>
#include <stdlib.h>

#include <towercore.h>

static void fail(const char *message) {
    fprintf(stderr, "filter: %s\n", message);
    exit(1);
}

static void check(tc_status status) {
    if (status != TC_OK)
        fail(tc_status_message(status));
}

int main(int argc, char **argv) {
    if (argc != 2)
        fail("expected the path of a saved stream");
    tc_stream *stream;
    check(tc_stream_open(argv[1], 1, &stream)); /* A server would have a slot for each caller. */

    const tc_stream_info info = tc_stream_describe(stream);
    if (info.input_dtype != TC_FLOAT32 || info.output_dtype != TC_FLOAT32)
        fail("expected a model of float32");
    float *x = malloc(info.input_size * sizeof *x), *y = malloc(info.output_size * sizeof *y);
    if (!x || !y)
        check(TC_NO_MEMORY);

    while (fread(x, sizeof *x, info.input_size, stdin) == info.input_size) {
        check(tc_stream_step(stream, 1, NULL, x, y)); /* The stream keeps the state. */
        for (size_t i = 0; i < info.output_size; i++)
            printf("%.9g%c", y[i], i + 1 < info.output_size ? ' ' : '\n');
    }

    free(x);
    free(y);
    tc_stream_close(stream);
    return 0;
}
