"""Trees of arrays: reading them, describing them and allocating them."""
