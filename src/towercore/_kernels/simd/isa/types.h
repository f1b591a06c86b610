/* The vector types, once TC_VECTOR_BYTES is known. */
typedef char tc_bytes __attribute__((vector_size(TC_VECTOR_BYTES), aligned(1), may_alias));
typedef float tc_f32 __attribute__((vector_size(TC_VECTOR_BYTES)));
typedef double tc_f64 __attribute__((vector_size(TC_VECTOR_BYTES)));
