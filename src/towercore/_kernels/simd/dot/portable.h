/* Integer dot products for any other processor, with one product in each lane. integers.c includes
 * this, and describes the names. */
#define TC_DOT baseline
typedef int32_t code;

TC_INLINE ints load_weights(const char *from) {
    const weight *weights = (const weight *)from;
    return (ints){weights[0], weights[1], weights[2], weights[3]};
}

TC_INLINE ints dot(ints sums, ints codes, ints weights) { return sums + codes * weights; }
