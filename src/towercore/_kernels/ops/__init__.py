"""Pack, copy, partition and reduce, on trees that have been read."""
