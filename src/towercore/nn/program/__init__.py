"""A model as a list of operations: how the list is built, and how it is run both ways."""
