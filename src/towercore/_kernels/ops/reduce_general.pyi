"""Only other extension modules call this one."""
