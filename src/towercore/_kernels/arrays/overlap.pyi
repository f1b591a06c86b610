# Only other Cython modules use this one.
