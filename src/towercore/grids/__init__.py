"""Arrays that are cut into a grid of blocks, one for each tower or more."""
