"""The C library, and the four extension modules through which Python calls it."""
