# Only other extension modules use it.
